"""The package's shape: which way imports point, and what a wheel holds."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).parent.parent
# A part imports only from the rows below its own.
TIERS = [
    {"__main__", "register"},
    {"cli"},
    {"plugin", "engine", "results", "pretraining"},
    {"training"},
    {"data", "models", "recipes"},
    {"config", "repairs", "tasks"},
    {"method"},
    {"options"},
    {"errors", "__init__"},
]


def test_imports_point_one_way():
    tier = {part: number for number, parts in enumerate(TIERS) for part in parts}
    crossings = set()
    for path in (REPO / "wilds_icon").rglob("*.py"):
        part = path.relative_to(REPO / "wilds_icon").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("wilds_icon."):
                crossings.add((part, node.module.split(".")[1]))
    assert ("engine", "training") in crossings
    assert [(a, b) for a, b in crossings if a != b and tier[a] >= tier[b]] == []


@pytest.mark.slow
def test_a_wheel_runs_in_an_empty_folder(tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    shutil.copytree(REPO / "wilds_icon", source / "wilds_icon")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(REPO / name, source)
    subprocess.run([sys.executable, "-m", "build", source], check=True)
    (wheel,) = (source / "dist").glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel], check=True
    )
    assert (site / "wilds_icon" / "py.typed").exists()

    empty.mkdir()
    flags = "train --algorithm ICON --dataset digits --frac 0.1 --n_epochs 1"
    command = [sys.executable, "-X", "importtime", site / "bin" / "wilds-icon", *flags.split()]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        command, cwd=empty, env=environment, capture_output=True, text=True, check=True
    )
    assert json.loads((empty / "logs" / "summary.json").read_text())["algorithm"] == "ICON"
    assert [path.name for path in empty.iterdir()] == ["logs"]
    assert "transformers" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_the_example_in_the_docs_trains_all_three_heads():
    page = (REPO / "docs" / "method.md").read_text(encoding="utf-8")
    scope = {}
    exec(page.split("```python")[1].split("```")[0], scope)
    assert all(parameter.grad.any() for parameter in scope["heads"].parameters())

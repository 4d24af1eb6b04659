"""The package's shape: which way imports point, and what a wheel holds."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

REPO = Path(__file__).parent.parent
# A part imports only from the rows below its own.
TIERS = [
    {"__init__", "__main__", "register"},
    {"cli"},
    {"api", "estimators"},
    {"plugin", "pretraining", "demo"},
    {"runs"},
    {"results"},
    {"training", "judging"},
    {"storage"},
    {"data"},
    {"models"},
    {"settings", "processes", "repairs", "seeds", "signals", "tasks"},
    {"method"},
    {"devices", "loggers", "options", "stopwatch"},
    {"errors"},
]


def test_imports_point_one_way():
    tier = {part: number for number, parts in enumerate(TIERS) for part in parts}
    crossings = set()
    for path in (REPO / "wilds_icon").rglob("*.py"):
        part = path.relative_to(REPO / "wilds_icon").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("wilds_icon."):
                crossings.add((part, node.module.split(".")[1]))
    assert ("runs", "training") in crossings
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
    for name in (
        "py.typed",
        "results/report.html",
        "settings/recipes/adapt.toml",
        "settings/recipes/datasets/digits.toml",
    ):
        assert (site / "wilds_icon" / name).exists()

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


def test_the_loop_in_the_docs_learns_a_shifted_target():
    def sample(shift):
        labels = torch.randint(3, (32,))
        points = 3 * torch.eye(3, 8)[labels] + shift + torch.randn(32, 8) / 2
        return points, points + torch.randn(32, 8) / 2, labels

    torch.manual_seed(0)
    scope = {
        "n_features": 32,
        "n_classes": 3,
        "backbone": torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU()),
        "batches": [(sample(0), sample(0.5)[:2]) for _ in range(100)],
    }
    page = (REPO / "docs" / "python.md").read_text(encoding="utf-8")
    exec(
        page.split("## The objective in your own loop")[1].split("```python")[1].split("```")[0],
        scope,
    )
    assert all(parameter.grad.any() for parameter in scope["heads"].parameters())
    points, _, labels = sample(0.5)
    assert (scope["model"](points).argmax(1) == labels).float().mean() > 0.9

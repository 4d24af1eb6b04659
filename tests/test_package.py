"""The package's shape: which way imports point, and what a wheel holds."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch

REPO = Path(__file__).parent.parent
PACKAGE = REPO / "wilds_icon"
# A part imports only from the rows below its own.
TIERS = [
    {"__init__", "__main__", "register"},
    {"cli"},
    {"api", "estimators"},
    {"pipeline"},
    {"saved_models"},
    {"wilds"},
    {"outputs"},
    {"adapting"},
    {"runs"},
    {"training", "judging"},
    {"modalities"},
    {"models"},
    {"data"},
    {"config", "tasks"},
    {"method"},
    {"runtime", "options"},
    {"errors"},
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).replace(".__init__", "")


@pytest.fixture(scope="module")
def imports():
    """The modules of ours that each imports: at its top, within functions, or only for types."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "wilds_icon":
                parent = node.module.removeprefix("wilds_icon").lstrip(".")
                for alias in node.names:
                    inner = f"{parent}.{alias.name}".lstrip(".")
                    found[name] |= {inner if inner in paths else parent} - {""}
    return found


def test_imports_point_one_way(imports):
    tier = {part: number for number, parts in enumerate(TIERS) for part in parts}
    assert "training.fit" in imports["adapting.trainer"]
    upward = [
        (name, other)
        for name, others in imports.items()
        for other in others
        if (first := name.split(".")[0]) != (second := other.split(".")[0])
        and tier[first] >= tier[second]
    ]
    assert upward == []


def test_there_is_no_circle_of_imports(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_only_the_doors_import_the_wilds_folder(imports):
    importers = {
        name.split(".")[0]
        for name, others in imports.items()
        if any(other.split(".")[0] == "wilds" for other in others)
    }
    assert importers == {"wilds", "cli", "register", "saved_models"}


def test_fitting_a_table_imports_nothing_for_images_texts_or_wilds():
    code = (
        "import sys, numpy as np; from wilds_icon import ICONClassifier;"
        "X = np.random.default_rng(0).normal(size=(80, 3));"
        "ICONClassifier().fit(X[:40], X[:40, 0] > 0, X[40:] + 1).predict(X);"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split())
    assert "wilds_icon.adapting.adapt" in loaded
    heavy = {"torchvision", "timm", "transformers", "wilds", "tensorboard", "wilds_icon.wilds"}
    assert loaded & heavy == set()


def test_a_table_takes_the_way_that_the_docs_give(cli, numbers):
    page = (REPO / "docs" / "architecture.md").read_text(encoding="utf-8")
    way = re.findall(r"^\| \d+ \| `(\S+)` \| `(\w+)` \|", page, re.M)
    steps, entered = {(str(PACKAGE / file), name): (file, name) for file, name in way}, {}

    def note(frame, *_):
        if step := steps.get((frame.f_code.co_filename, frame.f_code.co_name)):
            entered.setdefault(step)

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        cli(numbers, "--n_epochs 1 --steps_per_epoch 2 --stack False").ok()
    finally:
        sys.setprofile(before)
    assert len(way) == 10
    assert list(entered) == way


def test_every_file_that_the_architecture_names_exists():
    page = (REPO / "docs" / "architecture.md").read_text(encoding="utf-8")
    ours = [
        path.as_posix()
        for part in ("wilds_icon", "tests", "benchmarks")
        for path in (REPO / part).rglob("*")
    ]
    names = {name.rstrip("/") for name in re.findall(r"`([\w/]+(?:\.py|/))`", page)}
    assert len(names) > 50
    assert [
        name for name in names - {"wilds_icon"} if not any(x.endswith(f"/{name}") for x in ours)
    ] == []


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
        "judging/rule.json",
        "outputs/report/report.html",
        "config/adapt.toml",
        "wilds/settings/datasets/digits.toml",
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

"""Forks of WILDS: real ones, named by WILDS_FORKS, and changed copies of the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import REPO, Outcome
from small import checkpoint, summary

PATCH = REPO / "patches" / "register_icon.patch"
# Clones of forks that have the seams, separated as in PATH.
FORKS = list(filter(None, os.environ.get("WILDS_FORKS", "").split(os.pathsep)))
ICON = (
    "--algorithm ICON --dataset digits --frac 0.1 --n_epochs 1 --icon_self_training noisy_student "
    "--teacher_n_epochs 1"
)
# A regression data set with a model that comes only whole, as a fork's author might add them.
OWN_DATASET = """
import torch, wilds
from wilds.common.metrics.all_metrics import MSE
from wilds.datasets.unlabeled.wilds_unlabeled_dataset import WILDSUnlabeledDataset
from wilds.datasets.wilds_dataset import WILDSDataset

class Sums(WILDSDataset):
    _dataset_name, _data_dir, _split_scheme, _y_size = "Sums_v2", ".", "official", 1

    def __init__(self, splits=(0, 0, 1, 2)):
        self.x = torch.randn(400, 6, generator=torch.Generator().manual_seed(splits[0]))
        self._y_array = self._metadata_array = self.x[:, :2].sum(1, keepdim=True)
        self._metadata_fields, self._split_array = ["y"], torch.tensor(splits * 100).numpy()
        super().__init__(".", False, "official")

    def get_input(self, index):
        return self.x[index]

    def eval(self, y_pred, y_true, metadata):
        return self.standard_eval(MSE(), y_pred, y_true)

class UnlabeledSums(WILDSUnlabeledDataset, Sums):
    def __init__(self):
        Sums.__init__(self, (12,) * 4)

wilds.supported_datasets.append("sums")
wilds.unlabeled_datasets.append("sums")
wilds.get_dataset = lambda *_, unlabeled=False, **__: UnlabeledSums() if unlabeled else Sums()
"""
OWN_DEFAULTS = """
dataset_defaults["sums"] = dict(
    split_scheme="official", model="mlp", loss_function="mse", val_metric="mse_avg", lr=0.02,
    val_metric_decreasing=True, optimizer="Adam", batch_size=10, weight_decay=0.0, n_epochs=4,
    loader_kwargs={"num_workers": 0}, unlabeled_loader_kwargs={"num_workers": 0},
)
"""
OWN_MODEL = """    elif config.model == 'mlp':
        class MLP(nn.Module):
            def forward(self, x):
                return self.out(self.body(x).relu())
        model = MLP()
        model.body, model.out = nn.Linear(6, 32), nn.Linear(32, d_out)
"""


def git(folder, *words):
    return subprocess.run(["git", "-C", folder, *words], capture_output=True, check=True).stdout


@pytest.fixture
def fork(wilds_dir, tmp_path):
    for part in ("wilds", "examples"):
        shutil.copytree(wilds_dir / part, tmp_path / "fork" / part)
    return tmp_path / "fork"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1) if old else text + new)


@pytest.mark.upstream
@pytest.mark.parametrize("origin", ["WILDS_DIR", *FORKS])
def test_icon_trains_and_resumes_with_and_without_the_patch(
    script, wilds_dir, tmp_path, origin, monkeypatch
):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    clone = tmp_path / "clone"
    git(tmp_path, "clone", wilds_dir if origin == "WILDS_DIR" else Path(origin).resolve(), clone)
    script(ICON, "--wilds_dir clone --log_dir plugin").ok()
    assert (
        "Resuming from epoch 1"
        in script(ICON, "--wilds_dir clone --log_dir plugin --resume").ok().out
    )
    assert git(clone, "status", "--porcelain", "--ignored") == b""

    git(clone, "apply", "--unidiff-zero", PATCH)
    command = [sys.executable, "examples/run_expt.py", *ICON.split(), "--log_dir", "../patched"]
    done = subprocess.run(command, cwd=clone, capture_output=True, text=True, check=False)
    Outcome(done.returncode, done.stdout, done.stderr).ok()
    assert summary(tmp_path / "patched")["metrics"] == summary(tmp_path / "plugin")["metrics"]
    assert "icon" in checkpoint(tmp_path / "patched")
    git(clone, "apply", "--unidiff-zero", "-R", PATCH)
    assert git(clone, "status", "--porcelain", "--ignored") == b""


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_the_patch_needs_no_context_and_is_undone_exactly(tmp_path, ending):
    target, before = tmp_path / "examples" / "run_expt.py", b"import anything" + ending
    target.parent.mkdir()
    target.write_bytes(before)
    git(tmp_path, "init")
    git(tmp_path, "apply", "--unidiff-zero", PATCH)
    assert target.read_bytes().endswith(b"register_icon(__name__, __file__)\n" + before)
    git(tmp_path, "apply", "--unidiff-zero", "-R", PATCH)
    assert target.read_bytes() == before


def test_a_checkout_without_the_seams_is_told_which_and_is_not_run(cli, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "run_expt.py").write_text("raise SystemExit\ndef main(config): ...\n")
    (tmp_path / "old" / "train.py").write_text("def run_epoch(algorithm, epoch, train): ...\n")
    outcome = cli("train --wilds_dir old", ICON)
    outcome.refused("run_epoch in train.py takes no unlabeled_dataset", "--loop builtin")
    outcome.refused("run_expt.py has no populate_defaults", "no transforms.py", "does not parse")
    assert "run_epoch" in cli("doctor --wilds_dir old").out
    cli("train --wilds_dir old --loop builtin --dry_run", ICON).ok()


@pytest.mark.upstream
def test_a_forks_own_data_set_and_model_get_a_recipe_and_learn(script, fork, tmp_path):
    edit(fork / "wilds/__init__.py", "", OWN_DATASET)
    edit(fork / "examples/configs/datasets.py", "", OWN_DEFAULTS)
    edit(fork / "examples/configs/model.py", "", "\nmodel_defaults['mlp'] = {}\n")
    last = "    elif config.model == 'unet-seq':\n"
    edit(fork / "examples/models/initializer.py", last, OWN_MODEL + last)
    assert "no recipe of its own" in script("--algorithm ICON -d sums --wilds_dir", fork).ok().err
    found = summary(tmp_path / "logs")
    config = found["config"]
    assert (config["lr"], config["unlabeled_batch_size"], config["icon_cluster_weight"]) == (
        0.02,
        10,
        1,
    )
    assert found["metrics"]["test"]["mse_avg"] < 0.2  # the labels' variance is 2
    assert checkpoint(tmp_path / "logs")["icon"]["heads"]["cluster_head.bias"].shape == (150,)
    script("--algorithm ICON -d sums --recipe released --wilds_dir", fork).refused("no command")


@pytest.mark.upstream
def test_a_forks_habits_do_not_derail_a_run(script, fork, tmp_path):
    main = fork / "examples/run_expt.py"
    edit(main, "import wilds\n", "import wilds\nfrom IPython import embed\nimport ipdb\n")
    edit(main, "type=float, default=1.0", "type=float, default=0.001")
    edit(
        main,
        "    config = parser.parse_args()",
        "    parser.add_argument('--mix', required=True)\n    config = parser.parse_args()",
    )
    edit(main, "    # Set device", "    config.log_dir += '/exp'\n    # Set device")
    script(ICON.replace("--frac 0.1", ""), "--mix 3 --wilds_dir", fork / "examples").ok()
    for folder in ("logs", "logs/teacher"):
        config = summary(tmp_path / folder)["config"]
        assert (config["mix"], config["frac"]) == ("3", 1)


@pytest.mark.upstream
def test_wilds_domainnet_gets_the_recipe_for_classification(cli, wilds_dir):
    config = cli("train --dry_run --algorithm ICON -d domainnet --wilds_dir", wilds_dir).json()
    assert (config["batch_size"], config["transform"]) == (96, "image_resize")
    assert (config["icon_self_training"], config["icon_consistency_weight"]) == ("noisy_student", 1)
    text = cli("train --dry_run --algorithm ICON -d yelp --wilds_dir", wilds_dir).json()
    assert text["icon_self_training"] == "pseudo_label"

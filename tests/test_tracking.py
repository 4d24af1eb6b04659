"""The curves that reach TensorBoard and Weights & Biases."""

import os
from pathlib import Path
from unittest.mock import Mock, create_autospec

import pandas as pd
import pytest
from own_files import FROZEN
from small import ICON, STATEFUL
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wilds_icon.training.log import require_tracker


def curve(folder, name):
    return EventAccumulator(f"{folder}/tensorboard").Reload().Scalars(name)


def test_tensorboard_has_each_epochs_score_on_val(cli, loop):
    cli(ICON, loop).ok()
    events = curve("logs", "val/acc_avg")
    assert [it.value for it in events] == pytest.approx(pd.read_csv("logs/val_eval.csv")["acc_avg"])
    assert [it.step for it in events] == pd.read_csv("logs/terms.csv")["step"].tolist()


def test_tensorboard_has_the_scores_that_adapt_chooses_by(cli, folders):
    cli(folders, FROZEN).ok()
    for name in ("ami", "source_val"):
        found = [it.value for it in curve("run", f"val/{name}")]
        assert found == pytest.approx(pd.read_csv("run/epochs.csv")[name])


@pytest.mark.slow
def test_wandb_gets_the_curves_offline(cli, folders, monkeypatch, tmp_path):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        cli(ICON, "--use_wandb --wandb_kwargs project=my_project name=my_run").ok()
        cli(folders, FROZEN, "--use_wandb").ok()
    finally:
        wandb.teardown()
    (train,), (adapt,) = (list(Path(run).rglob("*.wandb")) for run in ("logs", "run"))
    for word in (b"my_project", b"my_run", b"train/objective", b"val/acc_avg", b"icon_topk"):
        assert word in train.read_bytes()
    assert b"val/ami" in adapt.read_bytes()


def test_wandb_that_is_not_installed_is_named_at_the_start(cli, folders, monkeypatch):
    monkeypatch.setattr("wilds_icon.training.log.find_spec", lambda _: None)
    cli(ICON, "--use_wandb").refused("pip install wandb")
    cli(ICON, "--use_wandb --trial").refused("pip install wandb")
    cli(folders, FROZEN, "--use_wandb").refused("pip install wandb")
    assert not [*Path().glob("logs/*"), *Path().glob("run/*")]


@pytest.fixture
def refused_keys(monkeypatch):
    """A wandb that is online, refuses every login, and starts no run. Returns the keys it saw."""
    import wandb

    keys = []

    def login(verify=False):
        keys.append(os.environ["WANDB_API_KEY"])
        if verify:
            raise wandb.errors.AuthenticationError("The key is not valid.")

    monkeypatch.setenv("WANDB_API_KEY", "from the environment")
    monkeypatch.setattr(wandb, "login", login)
    monkeypatch.setattr(wandb, "setup", lambda: Mock(settings=Mock(mode="online")))
    monkeypatch.setattr(wandb, "init", create_autospec(wandb.init, side_effect=AssertionError))
    return keys


def test_a_failed_login_ends_train_before_its_teacher(cli, loop, refused_keys):
    Path("key").write_text("from the file\n")
    flags = ICON, STATEFUL, loop, "--use_wandb --wandb_api_key_path key"
    cli(*flags).refused("Cannot log in", "The key is not valid")
    cli(*flags, "--trial").refused("Cannot log in")
    assert refused_keys == ["from the file"] * 2
    assert not list(Path().glob("logs/*"))


def test_a_failed_login_ends_adapt_before_it_trains(cli, folders, refused_keys):
    cli(folders, FROZEN, "--use_wandb").refused("Cannot log in")
    assert not list(Path().glob("run/*"))


def test_a_misspelt_argument_for_wandb_is_named_at_the_start(cli, refused_keys):
    cli(ICON, "--use_wandb --wandb_kwargs projet=mine").refused("--wandb_kwargs", "projet")
    assert not list(Path().glob("logs/*"))


@pytest.mark.parametrize("flags", [{"wandb_kwargs": {"mode": "offline"}}, {"eval_only": True}])
def test_a_run_that_sends_nothing_needs_no_login(refused_keys, flags):
    require_tracker({"use_wandb": True, "loop": "builtin", **flags})
    assert not refused_keys

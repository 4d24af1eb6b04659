"""The curves that reach TensorBoard and Weights & Biases."""

from pathlib import Path

import pandas as pd
import pytest
from own_files import FROZEN
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_training import ICON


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
    monkeypatch.setattr("wilds_icon.training.tracking.find_spec", lambda _: None)
    cli(ICON, "--use_wandb").refused("pip install wandb")
    cli(ICON, "--use_wandb --trial").refused("pip install wandb")
    cli(folders, FROZEN, "--use_wandb").refused("pip install wandb")
    assert not [*Path().glob("logs/*"), *Path().glob("run/*")]

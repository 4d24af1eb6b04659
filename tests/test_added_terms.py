"""A user's own term, defined here and not in the package, and changing one weight."""

import json
import logging
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from own_files import TINY
from small import ICON

from wilds_icon.errors import UserError
from wilds_icon.method import terms
from wilds_icon.method.config import IconConfig
from wilds_icon.method.heads import Heads
from wilds_icon.method.objective import Domain, Objective
from wilds_icon.method.terms import DEFAULT_WEIGHTS, register_term
from wilds_icon.outputs.report import figures
from wilds_icon.tasks.classification import Classification


def mean_gap(source, target):
    return (source.features[0].mean(0) - target.features[0].mean(0)).square().mean()


@pytest.fixture(autouse=True)
def registered():
    register_term("mean_gap", mean_gap)
    yield
    terms.ADDED_TERMS.clear()


def loss_of(config, **when):
    torch.manual_seed(0)
    s, t = torch.randn(2, 2, 6, 8)
    heads, objective = Heads(torch.nn.Linear(8, 3), 3), Objective(config, Classification(3))
    loss = objective(heads, Domain(*s, torch.arange(6) % 3), Domain(*t), **when)
    return loss, (s[0].mean(0) - t[0].mean(0)).square().mean()


def test_an_added_term_counts_by_its_weight_from_its_start_epoch():
    without, gap = loss_of(IconConfig())
    assert "mean_gap" not in without.terms
    config = IconConfig(start_epochs={"mean_gap": 1}).with_weights(mean_gap=3)
    assert loss_of(config, epoch=0)[0].total == without.total
    torch.testing.assert_close(loss_of(config, epoch=1)[0].total, without.total + 3 * gap)


def test_an_added_term_trains_the_backbone_through_the_weak_view(cli, loop):
    """With these flags no other term learns from that view, so it would have no graph."""
    gaps = []
    for weight in (1e-9, 10):
        flags = f"--recipe robust --icon_mean_gap_weight {weight} --log_every 1 --overwrite"
        cli(ICON, loop, flags, "--icon_both_views False --align False --verdict False").ok()
        gaps.append(pd.read_csv("logs/terms.csv")["mean_gap"].tail(5).mean())
    assert gaps[1] < gaps[0] / 2


@pytest.mark.usefixtures("no_pictures")
def test_a_run_with_an_added_term_opens_without_it_but_does_not_resume(cli, folders):
    flags = [folders, TINY, "--freeze_backbone --n_epochs 1 --steps_per_epoch 2"]
    cli(flags, "--icon_mean_gap_weight 2").ok()
    assert json.loads(Path("run/summary.json").read_text())["config"]["icon_mean_gap_weight"] == 2
    assert "mean_gap" not in pd.read_csv("run/source_only/terms.csv")
    terms.ADDED_TERMS.clear()
    cli(flags, "--resume").refused("--icon_mean_gap_weight was 2.0, not 0.0")
    cli("predict run T --out again.csv").ok()
    with patch.object(figures, "curves", wraps=figures.curves) as curves:
        cli("report run").ok()
    assert any("mean_gap" in call.args[2] for call in curves.call_args_list)


def test_a_train_run_takes_no_new_term_midway_and_is_evaluated_without_its_own(cli):
    cli(ICON, "--icon_mean_gap_weight 1 --log_dir with").ok()
    cli(ICON, "--log_dir without").ok()
    cli(ICON, "--log_dir without --icon_mean_gap_weight 1 --resume").refused("was 0.0, not 1.0")
    terms.ADDED_TERMS.clear()
    cli(ICON, "--log_dir with --eval_only").ok()


@pytest.mark.parametrize("name", ["source", "objective", "pairs_same", "step", "Mean gap", ""])
def test_a_name_that_cannot_be_a_flag_and_a_column_is_refused(name):
    with pytest.raises(UserError, match="name"):
        register_term(name, mean_gap)


@pytest.mark.parametrize("term", [lambda s, t: s.outputs, lambda s, t: 1.0])
def test_a_term_that_is_not_one_tensor_number_is_named(term):
    register_term("mean_gap", term)
    with pytest.raises(UserError, match="`mean_gap` must return"):
        loss_of(IconConfig().with_weights(mean_gap=1))


def test_one_weight_changes_alone_and_a_missing_source_is_pointed_out(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("wilds_icon"), "propagate", True)
    assert IconConfig().with_weights(entropy=0.2).weights == {**DEFAULT_WEIGHTS, "entropy": 0.2}
    assert IconConfig(weights={"source": 0, "entropy": 0.2}).terms == ("entropy",)
    assert not caplog.records
    assert IconConfig(weights={"entropy": 0.2}).terms == ("entropy",)
    assert "leaves out `source`" in caplog.text

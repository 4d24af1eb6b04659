"""The verdict on an adaptation, and the fall-back to the baseline."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from own_files import FROZEN, TUNED, read_csv
from safetensors.torch import load_file
from small import assert_same_weights, interrupt, summary, weights
from test_robust import blobs

from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.judging.reference import RidgeReference
from wilds_icon.judging.verdict import Comparison
from wilds_icon.method.alignment import sampled_rows
from wilds_icon.method.config import IconConfig
from wilds_icon.method.space import FeatureSpace


def shift(counts=(240, 40, 20), seed=2, labelled=(100, 100, 100)):
    (source, labels), (target, truth) = blobs(labelled, 1), blobs(counts, seed)
    comparison = Comparison(RidgeReference(FeatureSpace.of(source, labels, target, 3)))
    return partial(comparison.verdict, is_frozen=True), truth


# The baseline shares these settings with the run.
SHARED = f"{FROZEN} --optimizer sgd --icon_dropout 0.5 --icon_source_weight 2"
HARMS = {
    "a large class is split": lambda truth: truth.index_fill(0, torch.arange(80), 1),
    "all fall into one class": torch.zeros_like,
    "two classes swap names": lambda truth: torch.tensor([0, 2, 1])[truth],
}


@settings(max_examples=5)
@pytest.mark.parametrize("harm", HARMS)
@given(seed=st.integers(2, 999))
def test_harm_is_flagged_and_its_repair_is_praised(harm, seed):
    judge, truth = shift(seed=seed)
    harmed = HARMS[harm](truth)
    found = judge(truth, harmed)
    assert (found.outcome, judge(harmed, truth).outcome) == ("hurt", "helped")
    assert found.changed == pytest.approx((harmed != truth).float().mean())
    assert min(found.checks["source_only"].values()) > 0.9


def test_little_change_cannot_be_judged():
    judge, truth = shift()
    found = judge(truth, truth.index_fill(0, torch.arange(2), 1))
    assert (found.outcome, "too little" in found.reason) == ("unclear", True)


def test_few_samples_cannot_be_judged(cli, folders):
    assert "cannot be judged with under 30 samples" in cli(folders, FROZEN).ok().out
    assert summary("run")["verdict"]["model"] == "adapted"


@pytest.mark.parametrize("counts", [(100, 0, 100), (100, 100, 0)])
def test_predictions_of_a_class_that_the_labelled_data_lacks_are_judged(counts):
    judge, truth = shift((90, 90, 90), labelled=counts)
    found = judge(truth, truth.masked_fill(truth == 0, counts.index(0)))
    assert (found.outcome, found.changed) == ("hurt", pytest.approx(1 / 3))


def test_a_large_domain_is_sampled_and_keeps_every_class():
    labels = np.r_[np.zeros(10**6, int), 1, 2]
    rows = sampled_rows(labels)
    assert len(rows) < 5010
    assert set(labels[rows]) == {0, 1, 2}


@pytest.mark.parametrize(
    "flags",
    [SHARED, pytest.param(f"{TUNED} --n_epochs 1", marks=pytest.mark.slow)],
    ids=["frozen", "tuned"],
)
def test_the_baseline_is_erms_model_and_leaves_the_adapted_one_as_it_is(
    cli, aligned_folders, flags
):
    flags += " --calibrate False"  # the baseline has a say in the estimate
    printed = cli(aligned_folders, flags, "--fall_back False").ok().out
    cli(aligned_folders, flags, "--log_dir erm --algorithm ERM").ok()
    cli(aligned_folders, flags, "--log_dir alone --verdict False").ok()
    assert_same_weights("run/source_only", "erm")
    assert_same_weights("run", "alone")
    assert summary("run")["source_only"]["metrics"] == summary("erm")["metrics"]
    assert summary("run")["verdict"]["reason"] in printed
    assert "verdict" not in summary("erm").keys() | summary("alone").keys()


def test_a_baseline_that_began_without_dropout_resumes_without(cli, folders, monkeypatch):
    for_baseline = AdaptConfig.for_baseline

    def as_released(config):
        return replace(for_baseline(config), icon=IconConfig(weights={"source": 1}))

    with monkeypatch.context() as patch:
        patch.setattr(AdaptConfig, "for_baseline", as_released)
        cli(folders, SHARED, "--log_dir whole").ok()
        interrupt(cli, folders, SHARED, adapting=False)
    assert "has finished" in cli(folders, SHARED, "--log_dir whole --resume").ok().err
    cli(folders, SHARED, "--resume --icon_dropout 0").refused("--icon_dropout was 0.5")
    assert "Resuming from epoch 1" in cli(folders, SHARED, "--resume").ok().err
    assert_same_weights("run/source_only", "whole/source_only")


@pytest.mark.usefixtures("adapting_hurts", "no_pictures")
def test_where_adapting_hurts_the_user_gets_the_baseline(cli, aligned_folders):
    assert "You get the model of your labelled data alone" in cli(aligned_folders, FROZEN).ok().out
    cli(aligned_folders, FROZEN, "--fall_back False --calibrate False --log_dir kept").ok()
    assert_same_weights("run", "run/source_only")
    assert (summary("run")["algorithm"], summary("kept")["algorithm"]) == ("ERM", "ICON")
    torch.testing.assert_close(load_file("run/adapted.safetensors"), weights("kept"))
    cli("predict run T --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")
    assert read_csv("again.csv") == read_csv("run/source_only/predictions.csv")
    cli("report run").ok()
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("adapting hurt", "and not the adapted one"))
    cli(aligned_folders, FROZEN, "--overwrite --verdict False").ok()
    assert not Path("run/adapted.safetensors").exists()
    assert not Path("run/source_only/summary.json").exists()

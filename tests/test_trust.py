"""What a run says of itself: the estimate, the confidence, new classes, and the verdict."""

import numpy as np
import pandas as pd
import pytest
import torch
from own_files import read_csv
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score
from small import summary
from test_ensemble import LABELS, blobs

from wilds_icon import api
from wilds_icon.judging.estimate import (
    acceptance,
    estimate_from_labels,
    estimate_without_labels,
)
from wilds_icon.judging.novelty import UNFAMILIAR, novelty
from wilds_icon.judging.reference import RidgeReference
from wilds_icon.judging.rule import Signs, fitted_rule
from wilds_icon.judging.verdict import Comparison
from wilds_icon.method.space import FeatureSpace

WILSON = [np.ptp(binomtest(n, 40).proportion_ci(0.9, "wilson")) for n in range(41)]


def write_blobs(name, labels, spread, seed):
    means = np.random.default_rng(0).normal(0, spread, (6, 20))
    rows = means[labels] + np.random.default_rng(seed).normal(0, 1, (len(labels), 20))
    pd.DataFrame(rows).add_prefix("x").assign(label=labels).to_csv(name, index=False)


@pytest.mark.parametrize("spread", [0.25, 0.45])
def test_the_estimate_and_the_confidence_are_near_the_truth(cli, spread):
    labels = np.arange(900) % 3
    write_blobs("S.csv", labels, spread, 1)
    write_blobs("T.csv", labels, spread, 2)
    printed = cli("adapt --source S.csv --target T.csv --log_dir run --n_epochs 2").ok().out
    found, rows = summary("run"), pd.read_csv("run/predictions.csv")
    estimate, truth = found["estimate"], found["metrics"]["target"]["acc_avg"]
    assert 0.55 < truth < 0.95
    assert abs(estimate["accuracy"] - truth) < 0.1
    assert rows.confidence.mean() == pytest.approx(truth, abs=0.04)
    assert f"about {estimate['accuracy']:.0%} right, probably between" in printed
    assert printed.splitlines()[-1].startswith("Measured on the new data's 900 labels")

    if truth < 0.75:  # too few are sure enough
        assert not any(row["share"] for row in found["accept"])
        return
    wanted = found["accept"][2]
    cli("predict run T.csv --out sure.csv --min_confidence", wanted["min_confidence"]).ok()
    accepted = (pd.read_csv("sure.csv").check == "no").to_numpy()
    assert accepted.mean() == pytest.approx(wanted["share"], abs=0.01)
    assert (rows.prediction == labels)[accepted].mean() > truth + 0.04


def test_a_model_near_chance_is_never_said_to_be_fine(cli):
    for name, seed in (("S.csv", 1), ("T.csv", 2)):
        write_blobs(name, np.arange(300) % 3, 0, seed)
    printed = cli("adapt --source S.csv --target T.csv --log_dir run --n_epochs 2").ok().out
    assert "little better than guessing" in printed
    assert summary("run")["verdict"]["outcome"] != "helped"
    assert pd.read_csv("run/predictions.csv").confidence.mean() < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_the_estimate_follows_how_many_classes_are_spoilt(seed):
    comparison = Comparison(RidgeReference(blobs(seed, 0)[0]))
    for share in (0.1, 0.3, 0.6):
        spoilt = torch.where(torch.arange(300) < 300 * share, (LABELS + 1) % 5, LABELS)
        estimate = estimate_without_labels(comparison.signs(spoilt), [], fitted_rule())
        assert estimate.low < 1 - share < estimate.high < estimate.low + 0.25


def test_there_is_no_number_for_data_that_lies_wholly_apart_and_a_range_spans_the_rivals():
    near = Signs(agreement=0.8, usual=0.9, chance=0.2, overlap=0.9, cohesion=0.5, noise=1e-4)
    assert estimate_without_labels(near._replace(overlap=0), [], fitted_rule()) is None
    alone, spanning = (estimate_without_labels(near, x, fitted_rule()) for x in ([], [0.4]))
    assert spanning.low < 0.4 < alone.low
    assert (spanning.accuracy, spanning.high) == (alone.accuracy, alone.high)


@pytest.mark.parametrize("telling", [0, 1, -1], ids=["useless", "true", "misleading"])
@pytest.mark.parametrize("accuracy", [0.55, 0.75, 0.9])
def test_forty_random_labels_give_a_valid_range_that_is_no_wider_than_wilsons(accuracy, telling):
    rng, found, wilson = np.random.default_rng(0), [], []
    chances = rng.beta(2 * accuracy / (1 - accuracy), 2, 5000)
    right = rng.random(5000) < chances
    believed = {0: rng.permutation(chances), 1: chances, -1: 1 - chances}[telling]
    for rows in rng.integers(5000, size=(400, 40)):
        found.append(estimate_from_labels(right[rows], believed[rows], believed.mean(), 0.5))
        wilson.append(WILSON[right[rows].sum()])
    assert np.mean([x.low <= right.mean() <= x.high for x in found]) >= 0.86
    assert np.mean([x.high - x.low for x in found]) <= 1.005 * np.mean(wilson)


def test_labels_of_the_hardest_samples_are_not_taken_for_typical():
    rng = np.random.default_rng(0)
    chances = rng.beta(6, 2, 1000)
    right, hard = rng.random(1000) < chances, chances.argsort()[:60]
    found = estimate_from_labels(right[hard], chances[hard], chances.mean(), 0.5)
    assert right[hard].mean() < found.low < right.mean() < found.high


def test_samples_are_accepted_only_as_far_as_the_low_end_of_the_estimate_allows():
    confidence = np.repeat([1, 0.9, 0.75, 0.5], [80, 40, 40, 40])
    shares = {
        low: [row["share"] for row in acceptance(confidence, confidence, low)]
        for low in (0.83, 0.6, 0.1)
    }
    assert shares[0.83] == [1, 0.8, 0.6, 0.4]
    assert shares[0.6] == [0.6, 0.4, 0.4, 0.4]
    assert shares[0.1] == [0] * 4
    few_are_sure = np.repeat([1, 0.5], [100, 900])
    assert not any(row["share"] for row in acceptance(few_are_sure, few_are_sure, 0.55))
    assert not any(row["share"] for row in acceptance(np.ones(20), np.ones(20), 0.99))


def test_a_new_class_is_warned_of_and_marked(cli):
    labels = np.arange(360) % 6
    write_blobs("S.csv", labels % 4, 1.5, 1)
    write_blobs("T.csv", labels, 1.5, 2)
    write_blobs("later.csv", labels, 1.5, 3)
    flags = "adapt --source S.csv --target T.csv --n_epochs 2 --log_dir"
    assert "looks like nothing in the labelled data" in cli(flags, "run").ok().out
    assert "unknown" not in {row["prediction"] for row in read_csv("run/predictions.csv")}
    cli("predict run later.csv --out marked.csv --unknown").ok()
    marked = pd.read_csv("marked.csv")
    assert roc_auc_score(labels > 3, marked.novelty) > 0.95
    assert ((marked.prediction == "unknown") == (labels > 3)).mean() > 0.8
    cli(flags, "asked --unknown").ok()
    again = [row.prediction for row in api.predict("asked", "T.csv")]
    assert again == [row["prediction"] for row in read_csv("asked/predictions.csv")]
    assert "unknown" in again
    cli("predict run T.csv --out old.csv --unknown --domain source").refused("not --domain source")


@pytest.mark.parametrize("seed", range(3))
def test_a_class_that_is_only_commoner_is_not_unfamiliar(seed):
    space, _ = blobs(seed, 0)
    target = space.target[(LABELS == 0) | (torch.arange(300) < 25)]
    lopsided = FeatureSpace.of(space.source[None], LABELS, target[None], 5)
    assert (novelty(lopsided) > UNFAMILIAR).float().mean() < 0.05

"""What a run says of itself: the estimate, the confidence, new classes, and the verdict."""

import numpy as np
import pandas as pd
import pytest
import torch
from own_files import read_csv
from sklearn.metrics import roc_auc_score
from small import summary
from test_ensemble import LABELS, blobs

from wilds_icon import api
from wilds_icon.judging.estimate import Estimate, ReferenceClassifier, acceptance, cross_checked
from wilds_icon.judging.novelty import UNFAMILIAR, novelty
from wilds_icon.judging.verdict import withdraw_if_contradicted
from wilds_icon.method.ensemble import Hints, ensemble
from wilds_icon.method.space import FeatureSpace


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

    wanted = found["accept"][0 if truth < 0.75 else 2]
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
def test_the_judge_follows_how_many_classes_are_spoilt(seed):
    space, _ = blobs(seed, 0)
    opinion = ReferenceClassifier(space)
    for share in (0.1, 0.3, 0.6):
        spoilt = torch.where(torch.arange(300) < 300 * share, (LABELS + 1) % 5, LABELS)
        estimate = opinion.estimate(spoilt)
        assert estimate.low < 1 - share < estimate.high < estimate.low + 0.2


def test_given_labels_narrow_the_range_and_never_vouch_for_themselves():
    space, rng = blobs(0, 1)
    opinion, rows = ReferenceClassifier(space), torch.arange(300) < 60
    alone = opinion.estimate(LABELS)
    true = opinion.estimate(LABELS, cross_checked(space, Hints(LABELS.where(rows, -1))))
    assert true.high - true.low < (alone.high - alone.low) / 2
    noise = torch.randint(5, (300,), generator=rng).where(rows, -1)
    assert cross_checked(space, Hints(noise)).right.float().mean() < 0.4
    assert cross_checked(space, Hints(LABELS)).typical == 1


@pytest.mark.parametrize("seed", range(3))
def test_labels_of_the_hardest_samples_are_not_taken_for_typical(seed):
    rng = torch.Generator().manual_seed(seed)
    means = 0.5 * torch.randn(5, 20, generator=rng)
    source, target = means[LABELS] + torch.randn(2, 1, 300, 20, generator=rng)
    space = FeatureSpace.of(source, LABELS, target, 5)
    confidence, classes = ensemble(space, None, Hints()).max(1)
    hard = confidence < confidence.quantile(0.2)
    checked = cross_checked(space, Hints(LABELS.where(hard, -1)))
    truth, opinion = (classes == LABELS)[~hard].float().mean(), ReferenceClassifier(space)
    allowed, naive = (opinion.estimate(classes, x) for x in (checked, checked._replace(typical=1)))
    assert checked.typical < 0.5
    assert naive.accuracy < allowed.accuracy
    assert abs(allowed.accuracy - truth) < abs(naive.accuracy - truth)


def test_the_least_confidence_keeps_the_most_samples_that_reach_the_wanted_accuracy():
    found = acceptance(np.array([1, 1, 0.9, 0.75, 0.5]))
    assert [(row["min_confidence"], row["share"]) for row in found] == [
        (0, 1), (0.75, 0.8), (0.9, 0.6), (1, 0.4),
    ]  # fmt: skip


def test_a_class_that_s_lacks_is_warned_of_and_marked(cli):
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


@pytest.mark.parametrize(
    ("outcome", "neighbours", "after", "near_chance", "expected"),
    [
        ("helped", 5, 0.75, False, "helped"),
        ("helped", 5, 0.75, True, "unclear"),
        ("helped", -1, 0.75, False, "unclear"),
        ("helped", 5, 0.65, False, "unclear"),
        ("hurt", -5, 0.65, False, "hurt"),
        ("hurt", 15, 0.65, False, "unclear"),
        ("hurt", -5, 0.75, False, "unclear"),
    ],
)
def test_a_finding_stands_only_if_nothing_speaks_against_it(
    outcome, neighbours, after, near_chance, expected
):
    estimates = Estimate(0.7, 0, 1, 9, False), Estimate(after, 0, 1, 9, near_chance)
    assert (
        withdraw_if_contradicted(outcome, "", 0.2, {"neighbours": neighbours}, *estimates)[0]
        == expected
    )

"""Estimates a model's accuracy on T. docs/trust.md says how near that has come."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.ensemble import Hints, ensemble, given_weight
from wilds_icon.method.names import fitted_factor
from wilds_icon.method.space import FeatureSpace

RIDGE, SMOOTHING = 0.1, 0.01
# The judge's usual error where T lies among S, and what is added where it lies wholly apart.
NEAR_ERROR, FAR_ERROR = 0.025, 0.10
TAUGHT_GAIN, TAUGHT_DOUBT = 0.2, 0.2
# The model errs less often than its stand-in does on the given labels, and by an uncertain share.
STAND_IN_POWER, STAND_IN_DOUBT, FOLDS = 1.2, 0.2, 3
TYPICAL_DOUBT = 0.5  # of the correction for samples that are harder than most
NINE_IN_TEN = 1.645  # standard deviations
NEAR_CHANCE = 0.15  # of the way from guessing to always being right
WANTED = (0.8, 0.9, 0.95, 0.99)


class Estimate(NamedTuple):
    """An accuracy, and a range that is meant to hold the true one in 9 of 10 runs.

    Checking `labels_to_halve` random samples by hand would halve the range.
    """

    accuracy: float
    low: float
    high: float
    labels_to_halve: int
    near_chance: bool


class LabelCheck(NamedTuple):
    """Whether each sample that the user labelled is classified rightly without its label.

    `typical` is the doubt about the rest of T as a share of that about these, and at most 1. It is
    low for samples that were chosen for being hard, as those of `suggest` are.
    """

    right: Tensor
    typical: float


class ReferenceClassifier:
    """A linear classifier that learns from S alone, and so owes nothing to adapting.

    Its probabilities are calibrated on S, each sample of which is scored by a fit without it.
    """

    def __init__(self, space: FeatureSpace) -> None:
        self.space = space
        source, target = (
            functional.pad(x - space.source.mean(0), (0, 1), value=1).double()
            for x in (space.source, space.target)
        )
        gram = source.T @ source
        ridge = RIDGE * gram.diagonal()[:-1].mean() + 1e-9
        inverse = torch.linalg.inv(gram + ridge * torch.eye(len(gram)))
        wanted = functional.one_hot(space.labels, space.n_classes).double()
        weights, leverage = inverse @ source.T @ wanted, ((source @ inverse) * source).sum(1)
        left_out = (source @ weights - leverage[:, None] * wanted) / (1 - leverage[:, None])
        self._accuracy = float((left_out.argmax(1) == space.labels).float().mean())
        self._logits = (target @ weights * fitted_factor(left_out, space.labels)).float()

    def agreement(self, classes: Tensor) -> float:
        """Average its probability for these classes of T, and how often it picks them.

        The first alone is too low where there are many classes. The second counts shared mistakes,
        so it is cut to its accuracy on S. The classes' shares are half believed: in full, a model
        would gain by giving every sample one class.
        """
        space = self.space
        shares = classes.bincount(minlength=space.n_classes) / len(classes)
        change = (shares + SMOOTHING) / (space.counts / len(space.labels) + SMOOTHING)
        probability = (self._logits + change.log() / 2).softmax(1).gather(1, classes[:, None])
        soft, hard = (
            float(probability.mean()),
            float((self._logits.argmax(1) == classes).float().mean()),
        )
        return (soft + min(hard, max(soft, self._accuracy))) / 2

    def estimate(self, classes: Tensor, checked: LabelCheck | None = None) -> Estimate:
        """Estimate how many of these classes are right."""
        space, accuracy = self.space, self.agreement(classes)
        noise = accuracy * (1 - accuracy) * (1 / len(classes) + 1 / len(space.labels))
        variance = (NEAR_ERROR + FAR_ERROR * (1 - space.overlap)) ** 2 + noise
        if checked is not None:
            # The judge knows nothing of what the labels have taught.
            count = len(checked.right)
            taught = given_weight(space, count)
            accuracy += TAUGHT_GAIN * taught * (1 - accuracy)
            variance += (TAUGHT_DOUBT * taught) ** 2
            seen = (float((~checked.right).sum()) + 0.5) / (count + 1)
            wrong = seen * checked.typical
            measured = 1 - wrong**STAND_IN_POWER
            own = (wrong * (1 - wrong) + 0.02) / count + (STAND_IN_DOUBT * wrong) ** 2
            own += (TYPICAL_DOUBT * (seen - wrong)) ** 2
            accuracy += (measured - accuracy) * variance / (variance + own)
            variance = 1 / (1 / variance + 1 / own)
        return _with_range(accuracy, variance, space.n_classes)


def _with_range(accuracy: float, variance: float, n_classes: int) -> Estimate:
    reach, chance = NINE_IN_TEN * math.sqrt(variance), 1 / n_classes
    low, high = max(accuracy - reach, 0.0), min(accuracy + reach, 1.0)
    # Halving the range takes four times the precision, of which the labels bring three.
    labels = math.ceil(3 * max(accuracy * (1 - accuracy), 0.05) / variance)
    return Estimate(accuracy, low, high, labels, low < chance + NEAR_CHANCE * (1 - chance))


def lowered(estimate: Estimate, by: float, n_classes: int) -> Estimate:
    """Move an estimate and its range down."""
    reach = max(estimate.high - estimate.accuracy, estimate.accuracy - estimate.low)
    return _with_range(estimate.accuracy - by, (reach / NINE_IN_TEN) ** 2, n_classes)


def cross_checked(space: FeatureSpace, hints: Hints) -> LabelCheck:
    """Classify the samples that the user labelled, a third at a time, without their labels.

    The network has learnt these labels, so the rest of the ensemble stands in for it.
    """
    assert hints.given is not None
    rows = (hints.given >= 0).nonzero()[:, 0]
    rows = rows[hints.given[rows].argsort(stable=True)]  # so that each fold has each class
    right, doubts, usual = [], [], []
    for fold in range(min(FOLDS, len(rows))):
        hidden = rows[fold::FOLDS]
        others = hints._replace(given=hints.given.index_fill(0, hidden, -1))
        confidence, classes = ensemble(space, None, others).max(1)
        right.append(classes[hidden] == hints.given[hidden])
        doubts.append(1 - confidence[hidden])
        usual.append(1 - confidence[hints.given < 0])
    rest, own = (float(torch.cat(x).mean()) for x in (usual, doubts))
    return LabelCheck(
        torch.cat(right), rest / own if rest < own else 1.0
    )  # NaN, if there is no rest


def acceptance(confidence: np.ndarray) -> list[dict[str, float]]:
    """For some wanted accuracies, find the least confidence to accept, and the share with it."""
    ranked = np.sort(confidence.astype(float))[::-1]
    expected = ranked.cumsum() / np.arange(1, len(ranked) + 1)
    rows = []
    for wanted in WANTED:
        count = int((expected >= wanted).sum())
        least = math.ceil(1000 * ranked[count - 1]) / 1000 if count else 1.0
        least = 0.0 if count == len(ranked) else least
        share = float((confidence >= least).mean()) if count else 0.0
        rows.append({"accuracy": wanted, "min_confidence": least, "share": share})
    return rows

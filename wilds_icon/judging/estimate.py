"""Estimates a model's accuracy on the new data, with a range. docs/trust.md has the method."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from wilds_icon.judging.rule import Signs, forecast_accuracy

NINE_IN_TEN = 1.645  # standard deviations
NEAR_CHANCE = 0.15  # of the way from guessing to always being right
TAUGHT_GAIN, TAUGHT_REACH = 0.2, 0.6  # of the errors that a few given labels mend: usually, at most
SLOPE_PRIOR, LEAST_VARIANCE = 0.5, 0.6
WANTED = (0.8, 0.9, 0.95, 0.99)
LEAST_ACCEPTED, LEAST_SHARE = 30, 0.25  # the very surest rows are less often right than they seem
TOO_FAR = (
    "The new data lies so far from your labelled data, as the model sees them, that nothing "
    "without labels says how often it is right."
)


class Estimate(NamedTuple):
    """An accuracy, and a range that is meant to hold the true one in 9 of 10 runs.

    Checking `labels_to_halve` random samples by hand would halve the range.
    """

    accuracy: float
    low: float
    high: float
    labels_to_halve: int
    near_chance: bool

    @classmethod
    def of(cls, accuracy: float, low: float, high: float, chance: float) -> "Estimate":
        accuracy, low, high = np.clip([accuracy, low, high], 0, 1).tolist()
        variance = max((high - low) / (2 * NINE_IN_TEN), 1e-3) ** 2
        labels = math.ceil(4 * max(accuracy * (1 - accuracy), 0.05) / variance)
        return cls(accuracy, low, high, labels, low < chance + NEAR_CHANCE * (1 - chance))


def estimate_without_labels(
    signs: Signs, rivals: Sequence[float], rule: Mapping[str, Any], taught: float = 0.0
) -> Estimate | None:
    """Estimate an accuracy by the rule, or return None where its doubt is too great for a number.

    `rivals` has the accuracy under each other reading that still stands, and the range spans them.
    `taught` is the weight, from 0 to 1, of labels that the model learnt and the references did not.
    """
    accuracy, doubt = forecast_accuracy(signs, rule)
    if doubt > rule["most_doubt"]:
        return None
    low, high = accuracy - rule["reach"] * doubt, accuracy + rule["reach"] * doubt
    margin = rule["reach"] * forecast_accuracy(signs._replace(overlap=1), rule).doubt
    low = min([low, *(x - margin for x in rivals)])
    high = max([high, *(x + margin for x in rivals)])
    accuracy += TAUGHT_GAIN * taught * (1 - accuracy)
    high += TAUGHT_REACH * taught * max(1 - high, 0)
    return Estimate.of(accuracy, low, max(high, accuracy), signs.chance)


def estimate_from_labels(
    right: np.ndarray, chances: np.ndarray, mean_chance: float, chance: float
) -> Estimate:
    """Estimate an accuracy from random labels, by prediction-powered inference.

    `right` says which labelled rows a model got right without having learnt them. `chances` are
    what was expected of those rows, and `mean_chance` of all. As in PPI++ (Angelopoulos et al.,
    2023), the expectation corrects for an easy or a hard draw, as far as it proves to tell. The
    range is Wilson's, for as many labels as would be this precise alone.
    """
    right, centred = right.astype(float), chances - chances.mean()
    slope = (centred @ right + SLOPE_PRIOR) / (centred @ centred + SLOPE_PRIOR)
    slope = float(np.clip(slope, 0, 1))
    accuracy = float(np.clip(right.mean() + slope * (mean_chance - chances.mean()), 0, 1))
    kept = np.var(right - slope * chances) / right.var() if right.var() else 1
    pull = NINE_IN_TEN**2 * np.clip(kept, LEAST_VARIANCE, 1) / len(right)
    centre = (accuracy + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4) / (1 + pull)
    return Estimate.of(accuracy, centre - reach, centre + reach, chance)


def acceptance(confidence: np.ndarray, chances: np.ndarray, low: float) -> list[dict[str, float]]:
    """For some wanted accuracies, find the least confidence to accept, and the share that has it.

    `chances` are each row's of being right. They are first lowered until their mean is the `low`
    end of the estimate, so that the advice holds for any accuracy in its range.
    """
    odds = logit(chances.astype(float).clip(1e-3, 1 - 1e-3))
    low = float(np.clip(low, 1e-3, expit(odds).mean()))
    lowering = brentq(lambda x: expit(odds - x).mean() - low, -1, 30)
    order = np.argsort(-confidence, kind="stable")
    expected = expit(odds - lowering)[order].cumsum() / np.arange(1, len(order) + 1)
    # A cut lies at a whole thousandth, and never between rows that it could not tell apart.
    cuts = np.floor(1000 * confidence[order].astype(float)) / 1000
    is_enough = np.arange(len(order)) + 1 >= max(LEAST_ACCEPTED, LEAST_SHARE * len(order))
    can_cut = np.r_[cuts[1:] < cuts[:-1], True] & is_enough
    cuts[-1], rows = 0, []
    for wanted in WANTED:
        least, share = 1.0, 0.0
        if len(enough := np.flatnonzero(can_cut & (expected >= wanted))):
            least, share = float(cuts[enough[-1]]), float(enough[-1] + 1) / len(order)
        rows.append({"accuracy": wanted, "min_confidence": least, "share": share})
    return rows

"""Checks, without the new data's labels, how a model's predictions fall among the classes."""

from typing import NamedTuple

from torch import Tensor

from wilds_icon.method.alignment import LEAST_SAMPLES

# Predictions have collapsed if the other classes keep under this part of their labelled share.
LEAST_KEPT = 0.25
# The widest gap that passes between a class's predicted and expected shares.
WIDEST_GAP = 0.25


class ClassShares(NamedTuple):
    """Each class's share of the labels, and of the predictions for the labelled and the new data.

    `warning` says what is wrong with the last, if anything is.
    """

    labelled: list[float]
    expected: list[float]
    predicted: list[float]
    warning: str | None


def check_shares(labels: Tensor, on_labelled: Tensor, on_new: Tensor) -> ClassShares:
    """Compare a model's probabilities for the new data with those for the labelled data.

    The expected shares are not estimated from the new data's features. A shift that misleads the
    classifier misleads that estimate in the same direction, and further.
    """
    labelled, expected, predicted = (
        classes.bincount(minlength=on_new.shape[1]) / len(classes)
        for classes in (labels, on_labelled.argmax(1), on_new.argmax(1))
    )
    is_measurable = min(len(labels), len(on_new)) >= LEAST_SAMPLES
    warning = _warning(labelled, expected, predicted) if is_measurable else None
    return ClassShares(labelled.tolist(), expected.tolist(), predicted.tolist(), warning)


def _warning(labelled: Tensor, expected: Tensor, predicted: Tensor) -> str | None:
    top, worst = int(predicted.argmax()), int((predicted - expected).argmax())
    if 1 - predicted[top] < LEAST_KEPT * (1 - labelled[top]):
        return (
            f"The predictions for the new data have collapsed: {predicted[top]:.0%} are class "
            f"{top}, which is {labelled[top]:.0%} of the labelled data."
        )
    if predicted[worst] - expected[worst] > WIDEST_GAP:
        return (
            f"The model calls {predicted[worst]:.0%} of the new data class {worst}, against "
            f"{expected[worst]:.0%} of the labelled data. Either that class is so much commoner "
            f"there, or the shift misleads the model."
        )
    return None

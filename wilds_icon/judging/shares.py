"""Checks, without the new data's labels, how a model's predictions fall among the classes."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from wilds_icon.method.alignment import LEAST_SAMPLES, estimate_shares

# Predictions have collapsed if the other classes keep under this part of their labelled share.
LEAST_KEPT = 0.25
# The widest gap that passes between a class's predicted and estimated shares.
WIDEST_GAP = 0.2


class ClassShares(NamedTuple):
    """Each class's share of the labelled data, of the predictions, and of the new data by estimate.

    `warning` says what is wrong with the predictions, if anything is.
    """

    labelled: list[float]
    predicted: list[float]
    estimated: list[float]
    warning: str | None


def check_shares(source: Tensor, labels: Tensor, new: Tensor, probabilities: Tensor) -> ClassShares:
    """Compare the predicted classes with the labels, and with an estimate from the features.

    `source` and `new` are features, (rows, width). `probabilities` are those of the new data.
    """
    n_classes = probabilities.shape[1]
    labelled, predicted = (
        classes.bincount(minlength=n_classes) / len(classes)
        for classes in (labels, probabilities.argmax(1))
    )
    estimated = estimate_shares(source, labels, new)
    estimated = functional.pad(estimated, (0, n_classes - len(estimated)))
    is_measurable = min(len(source), len(new)) >= LEAST_SAMPLES
    warning = _warning(labelled, predicted, estimated) if is_measurable else None
    return ClassShares(labelled.tolist(), predicted.tolist(), estimated.tolist(), warning)


def _warning(labelled: Tensor, predicted: Tensor, estimated: Tensor) -> str | None:
    top = int(predicted.argmax())
    if 1 - predicted[top] < LEAST_KEPT * (1 - labelled[top]):
        return (
            f"The predictions for the new data have collapsed: {predicted[top]:.0%} are class "
            f"{top}, which is {labelled[top]:.0%} of the labelled data."
        )
    gaps = predicted - estimated
    if gaps.max() > WIDEST_GAP:
        worst = int(gaps.argmax())
        return (
            f"The model calls {predicted[worst]:.0%} of the new data class {worst}, but the "
            f"features suggest that about {estimated[worst]:.0%} is."
        )
    return None

"""Scores predictions against labels. This is the only code that reads T's."""

from typing import Any

import numpy as np

from wilds_icon.inputs.samples import UNKNOWN


def class_accuracies(predictions: Any, labels: np.ndarray) -> dict[int, float]:
    """The accuracy on each class that is among the labels."""
    known = labels != UNKNOWN
    right = np.bincount(labels[known], weights=(np.asarray(predictions) == labels)[known])
    counts = np.bincount(labels[known])
    return {int(label): float(right[label] / counts[label]) for label in counts.nonzero()[0]}


def metrics(predictions: Any, labels: np.ndarray) -> dict[str, float]:
    """Accuracy and the mean of the classes' accuracies, under WILDS' names, if there are labels."""
    if not (by_class := class_accuracies(predictions, labels)):
        return {}
    accuracy = (np.asarray(predictions) == labels)[labels != UNKNOWN].mean()
    return {"acc_avg": float(accuracy), "recall-macro_all": float(np.mean([*by_class.values()]))}

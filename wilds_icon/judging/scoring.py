"""Scores predictions against labels. This is the only code that reads T's."""

import warnings
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, recall_score

from wilds_icon.data.files.samples import UNKNOWN


def class_accuracies(predictions: Any, labels: np.ndarray) -> dict[int, float]:
    """Return the accuracy on each class that is among the labels."""
    classes = np.unique(labels[labels != UNKNOWN]).tolist()
    if not classes:
        return {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # many small classes
        recalls = recall_score(labels, np.asarray(predictions), labels=classes, average=None)
    return dict(zip(classes, recalls.tolist(), strict=True))


def metrics(predictions: Any, labels: np.ndarray) -> dict[str, float]:
    """Return the accuracy and the classes' mean one, under WILDS' names, if there are labels."""
    if not (by_class := class_accuracies(predictions, labels)):
        return {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        accuracy = accuracy_score(labels, np.asarray(predictions), sample_weight=labels != UNKNOWN)
    return {"acc_avg": float(accuracy), "recall-macro_all": float(np.mean([*by_class.values()]))}

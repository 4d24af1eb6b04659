"""Scores predictions against labels. This is the only code that reads T's."""

from typing import Any

import numpy as np
from sklearn.metrics import f1_score, r2_score

from wilds_icon.data.files.samples import UNKNOWN
from wilds_icon.data.labels import has_label


def class_accuracies(predictions: Any, labels: np.ndarray) -> dict[int, float]:
    """Return the accuracy on each class that is among the labels, where they are classes."""
    if labels.dtype.kind == "f":
        return {}
    known = labels != UNKNOWN
    counts = np.bincount(labels[known])
    right = np.bincount(labels[known], (np.asarray(predictions) == labels)[known])
    return {int(label): float(right[label] / counts[label]) for label in counts.nonzero()[0]}


def metrics(predictions: Any, labels: np.ndarray) -> dict[str, float]:
    """Score the rows that have labels, if any do. data/labels.py explains the arrays' forms.

    Classes get the accuracy and the classes' mean one, under WILDS' names.
    """
    if labels.dtype.kind == "f":
        known = has_label(labels)
        score = _of_numbers if labels.ndim == 1 else _of_label_sets
        return score(np.asarray(predictions)[known], labels[known]) if known.any() else {}
    if not (by_class := class_accuracies(predictions, labels)):
        return {}
    accuracy = (np.asarray(predictions) == labels)[labels != UNKNOWN].mean()
    return {"acc_avg": float(accuracy), "recall-macro_all": float(np.mean([*by_class.values()]))}


def _of_numbers(predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    errors = predictions.astype(float) - labels
    return {
        "r2": float(r2_score(labels, predictions)) if len(labels) > 1 else 0.0,
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "mae": float(np.abs(errors).mean()),
    }


def _of_label_sets(predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return the share of known cells that are right, and the mean F1 of the labels that occur."""
    known = ~np.isnan(labels)
    scores = [
        f1_score(truth[rows] == 1, found[rows] == 1)
        for truth, found, rows in zip(labels.T, predictions.T, known.T, strict=True)
        if (truth == 1).any()
    ]
    accuracy = float((predictions == labels)[known].mean())
    return {"acc_avg": accuracy, "F1-macro_all": float(np.mean(scores or [0]))}

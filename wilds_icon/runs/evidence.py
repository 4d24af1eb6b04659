"""Gathers what the verdict and a report need of a run's data. The run keeps the report's part."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from wilds_icon.data.shift import SOURCE, TARGET
from wilds_icon.judging.verdict import Start
from wilds_icon.training.learner import Learner

POINTS, DIRECTIONS, DOUBTFUL = 1000, 32, 24


def starting_features(learner: Learner) -> Start:
    """Sample both domains' features from a learner that has not been trained yet."""
    shift = learner.shift
    source, rows = learner.sampled_features(SOURCE, np.arange(len(shift.source)))
    target, target_rows = learner.sampled_features(TARGET, np.arange(len(shift.domain(TARGET))))
    return Start(source, shift.source.labels[rows], target, target_rows)


def pictured_rows(count: int) -> np.ndarray:
    """Choose the rows of a domain that the report's picture shows."""
    return np.sort(np.random.default_rng(0).permutation(count)[:POINTS])


def gather_evidence(
    classes: Sequence[str],
    labels: np.ndarray,
    source_features: Tensor,
    target_features: Tensor,
    probabilities: Tensor,
    describe_row: Callable[[int], dict[str, Any]],
) -> dict[str, Any]:
    """Return the content of evidence.json.

    `labels` are all of S's, and `source_features` those of its `pictured_rows`. `describe_row`
    gives the id and the preview of the sample in a row of `target_features` and `probabilities`.
    """
    confidence, predictions = (column.numpy() for column in probabilities.max(1))
    source_rows, target_rows = pictured_rows(len(labels)), pictured_rows(len(predictions))
    features = np.concatenate([source_features, target_features[target_rows]])
    centred = features - features.mean(0)
    points = centred @ np.linalg.svd(centred, full_matrices=False)[2][:DIRECTIONS].T
    doubtful = [
        {"prediction": classes[predictions[row]], "confidence": float(confidence[row])}
        | describe_row(row)
        for row in confidence.argsort(kind="stable")[:DOUBTFUL].tolist()
    ]
    return {
        "source_counts": np.bincount(labels, minlength=len(classes)).tolist(),
        "target_counts": np.bincount(predictions, minlength=len(classes)).tolist(),
        "points": points.astype(float).round(3).tolist(),
        "point_classes": [*labels[source_rows].tolist(), *predictions[target_rows].tolist()],
        "source_points": len(source_rows),
        "doubtful": doubtful,
    }

"""Gathers what the verdict and a report need of a run's data. The run keeps the report's part."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from wilds_icon.data.labels import common_sets, range_edges, strata
from wilds_icon.data.own_data import Answers, OwnData
from wilds_icon.data.shift import SOURCE, TARGET
from wilds_icon.judging.verdict import Start
from wilds_icon.runs.adapt_summary import Outcome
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


def evidence_of(outcome: Outcome, data: OwnData, answers: Answers) -> dict[str, Any]:
    """Return the content of evidence.json for a model of `adapt` or `classic`."""
    ids = dict(zip(answers.rows.tolist(), answers.ids, strict=True))

    def describe_row(row: int) -> dict[str, Any]:
        return {"id": ids[row], **data.modality.preview(data.target.contents[row])}

    classes, labels, predicted = as_classes(data.classes, data.labels, outcome.scores)
    return gather_evidence(
        classes, labels, outcome.pictured, outcome.features, predicted, describe_row
    )


def as_classes(
    names: Sequence[str], labels: np.ndarray, scores: Tensor
) -> tuple[Sequence[str], np.ndarray, Tensor]:
    """Return classes, S's and T's probabilities of them, as the report shows any task.

    A regression's classes are ranges, and where there are several labels they are the common sets.
    """
    if labels.dtype.kind != "f":
        return names, labels, scores
    if labels.ndim == 1:
        edges = [f"{edge:.4g}" for edge in range_edges(labels)]
        classes = [*(f"up to {edge}" for edge in edges), f"over {edges[-1]}" if edges else "all"]
        predicted, confidence = scores[:, 0], torch.ones(len(scores))
    else:
        sets = ["; ".join(np.array(names)[row]) or "(none)" for row in common_sets(labels)]
        classes = [*sets, "(another set)"]
        predicted, confidence = (scores > 0.5).float(), torch.maximum(scores, 1 - scores).amin(1)
    chosen = torch.from_numpy(strata(predicted.numpy(), like=labels))
    return classes, strata(labels), one_hot(chosen, len(classes)) * confidence[:, None]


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
        "classes": list(classes),
        "source_counts": np.bincount(labels, minlength=len(classes)).tolist(),
        "target_counts": np.bincount(predictions, minlength=len(classes)).tolist(),
        "points": points.astype(float).round(3).tolist(),
        "point_classes": [*labels[source_rows].tolist(), *predictions[target_rows].tolist()],
        "source_points": len(source_rows),
        "doubtful": doubtful,
    }

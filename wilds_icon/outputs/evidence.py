"""Gathers what a report shows of a run's data. The run keeps it as evidence.json."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from wilds_icon.adapting.result import Candidate, pictured_rows
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.labels import common_sets, range_edges, strata
from wilds_icon.data.samples import UNKNOWN
from wilds_icon.judging.novelty import UNFAMILIAR

DIRECTIONS, DOUBTFUL, MOST_UNFAMILIAR = 32, 24, 12
EXAMPLE_CLASSES, EXAMPLES = 6, 4
MISTAKES = 200  # all of them, up to 14 classes
Describer = Callable[[int], dict[str, Any]]


def evidence_of(
    candidate: Candidate, labelled: Dataset, new: Dataset, hidden: np.ndarray
) -> dict[str, Any]:
    """Return the content of evidence.json for a model of `adapt` or `classic`."""
    modality, about = labelled.modality, labelled.description
    ids = dict(zip(new.rows.tolist(), new.ids, strict=True))
    classes, labels, predicted = as_classes(labelled, candidate.scores)
    truth = _true_classes(hidden, labelled)
    chosen = candidate.predictions if labelled.task == "classification" else predicted.argmax(1)

    def describe_row(row: int) -> dict[str, Any]:
        label = {} if truth[row] == UNKNOWN else {"label": classes[truth[row]]}
        return {"id": ids[row], **label, **modality.show(new.contents[row], about)}

    def describe_labelled_row(row: int) -> dict[str, Any]:
        return modality.show(labelled.contents[row], about)

    evidence = gather_evidence(
        classes,
        labels,
        candidate.pictured,
        candidate.features,
        predicted,
        describe_row,
        describe_labelled_row if modality.shows_examples and not labelled.is_drawn else None,
        chosen.numpy(),
    )
    evidence |= confusion(chosen.numpy(), truth, len(classes))
    if not labelled.is_drawn or (len(labelled) and "columns" in about):
        evidence |= modality.compare(labelled.contents, new.contents, about)
    if candidate.novelty is not None:
        scores, rows = candidate.novelty.topk(min(MOST_UNFAMILIAR, len(truth)))
        evidence["unfamiliar"] = [
            _prediction(classes, predicted[row], int(chosen[row])) | describe_row(row)
            for row in rows[scores > UNFAMILIAR].tolist()
        ]
    return evidence


def _true_classes(hidden: np.ndarray, labelled: Dataset) -> np.ndarray:
    """Sort labels into the classes of `as_classes`. One that is partly missing is UNKNOWN."""
    if labelled.task == "classification":
        return hidden
    missing = np.isnan(hidden).reshape(len(hidden), -1).any(1)
    return np.where(missing, UNKNOWN, strata(hidden, labelled.task, like=labelled.labels))


def confusion(predictions: np.ndarray, labels: np.ndarray, n_classes: int) -> dict[str, Any]:
    """Count each class's labels, and the commonest mistakes as [label, prediction, count]."""
    known = labels != UNKNOWN
    if not known.any():
        return {}
    pairs = np.stack([labels, predictions], 1)[known & (labels != predictions)].astype(int)
    pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MISTAKES]
    return {
        "label_counts": np.bincount(labels[known], minlength=n_classes).tolist(),
        "mistakes": np.column_stack([pairs, counts])[commonest].tolist(),
    }


def as_classes(labelled: Dataset, scores: Tensor) -> tuple[Sequence[str], np.ndarray, Tensor]:
    """Put any task in terms of classes: their names, the labels, and the new data's probabilities.

    A regression's classes are ranges, and where there are several labels they are the common sets.
    """
    names, labels, task = labelled.classes, labelled.known_labels, labelled.task
    if task == "classification":
        return names, labels, scores
    if task == "regression":
        digits = 4 if labels.dtype == np.float32 else 14
        edges = [f"{edge:.{digits}g}" for edge in range_edges(labels)]
        classes = [*(f"up to {edge}" for edge in edges), f"over {edges[-1]}" if edges else "all"]
        predicted, confidence = scores[:, 0], torch.ones(len(scores))
    else:
        sets = ["; ".join(np.array(names)[row]) or "(none)" for row in common_sets(labels)]
        classes = [*sets, "(another set)"]
        predicted, confidence = (scores > 0.5).float(), torch.maximum(scores, 1 - scores).amin(1)
    chosen = torch.from_numpy(strata(predicted.numpy(), task, like=labels))
    return classes, strata(labels, task), one_hot(chosen, len(classes)) * confidence[:, None]


def gather_evidence(
    classes: Sequence[str],
    labels: np.ndarray,
    source_features: Tensor,
    target_features: Tensor,
    probabilities: Tensor,
    describe_row: Describer,
    describe_source_row: Describer | None = None,
    predictions: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return the content of evidence.json.

    `labels` are all the labelled data's, and `source_features` those of its `pictured_rows`.
    `describe_row` gives the id and the preview of the sample in a row of `target_features` and
    `probabilities`. With `describe_source_row`, both data sets have samples to compare.
    `predictions` are the likeliest classes, unless given.
    """
    predictions = probabilities.argmax(1).numpy() if predictions is None else predictions
    confidence = probabilities.numpy()[range(len(predictions)), predictions]
    source_rows, target_rows = pictured_rows(len(labels)), pictured_rows(len(predictions))
    features = np.concatenate([source_features, target_features[target_rows]])
    centred = features - features.mean(0)
    points = centred @ np.linalg.svd(centred, full_matrices=False)[2][:DIRECTIONS].T
    doubtful = [
        _prediction(classes, probabilities[row], predictions[row]) | describe_row(row)
        for row in confidence.argsort(kind="stable")[:DOUBTFUL].tolist()
    ]
    counts = np.bincount(predictions, minlength=len(classes))
    sureness = np.bincount(predictions, confidence, len(classes)) / counts.clip(1)
    evidence = {
        "classes": list(classes),
        "source_counts": np.bincount(labels, minlength=len(classes)).tolist(),
        "target_counts": counts.tolist(),
        "class_confidence": sureness.round(4).tolist(),
        "points": points.astype(float).round(3).tolist(),
        "point_classes": [*labels[source_rows].tolist(), *predictions[target_rows].tolist()],
        "source_points": len(source_rows),
        "doubtful": doubtful,
    }
    if describe_source_row is not None:
        commonest = np.argsort(-counts, kind="stable")[:EXAMPLE_CLASSES]
        evidence["examples"] = [
            {
                "class": classes[number],
                "source": [*map(describe_source_row, _drawn(labels == number))],
                "target": [*map(describe_row, _drawn(predictions == number))],
            }
            for number in sorted(commonest[counts[commonest] > 0].tolist())
        ]
    return evidence


def _prediction(classes: Sequence[str], probabilities: Tensor, chosen: int) -> dict[str, Any]:
    """Name a sample's class and, if another has any probability, the likeliest other."""
    others = probabilities.numpy() * (np.arange(len(classes)) != chosen)
    found = {"prediction": classes[chosen], "confidence": float(probabilities[chosen])}
    return found | ({"runner_up": classes[others.argmax()]} if others.any() else {})


def _drawn(members: np.ndarray) -> list[int]:
    """Draw a few rows at random, since the surest ones would flatter the model."""
    return np.random.default_rng(0).permutation(np.flatnonzero(members))[:EXAMPLES].tolist()

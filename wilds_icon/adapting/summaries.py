"""Gives the finished models of a run the summaries of its data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wilds_icon.adapting.result import Candidate, Result, head_of, pictured_rows
from wilds_icon.data.batches import TrainingData
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.data.labels import has_label, strata
from wilds_icon.judging.data_summary import summarise_columns, summarise_features, summarise_scores
from wilds_icon.method.alignment import sampled_rows
from wilds_icon.models.model import chance_of_new


def with_summaries(
    result: Result, labelled: Dataset, new: Dataset | None, data: TrainingData
) -> Result:
    """Summarise the labelled data for each model, and the new data for those that may serve it."""
    if labelled.is_drawn:  # the model keeps the summary that the rows came from
        return result
    inputs, classes = data.source.inputs, data.classes
    count, shared = int(classes.max()) + 1, None
    if is_frozen := isinstance(inputs, FrozenInputs):
        rows = sampled_rows(classes.numpy())
        shared = _summary(labelled, rows, inputs.features[0, rows], classes[rows], count)

    def summarised(candidate: Candidate, new: Dataset | None) -> Candidate:
        model, samples, source = candidate.model, candidate.samples, shared
        if not is_frozen:  # each model has its own backbone, which has already seen these rows
            rows = pictured_rows(len(labelled))
            source = _summary(labelled, rows, samples.pictured, classes[rows], count)
        scores = model.scores(head_of(model.for_domain("source"), samples.held_out).outputs)
        held_out = summarise_scores(scores, samples.held_out_labels, candidate.held_out, model.task)
        found = {"source": source and source | {"held_out": held_out}}
        if new is not None:
            found["target"] = summarise_new_data(candidate, new, labelled)
            is_adapted = "target" in model.description.get("outlines", ())
            is_judged = result.falls_back and (candidate.estimate or result.findings.error)
            if found["target"] and (is_adapted or is_judged) and candidate is result.chosen:
                found["target"]["expected"] = expected_of(candidate, result.findings.error)
        summaries = {place: record for place, record in found.items() if record}
        return candidate._replace(model=model.changed(model.description | {"summaries": summaries}))

    baseline = result.baseline and summarised(result.baseline, new if result.falls_back else None)
    return result._replace(adapted=summarised(result.adapted, new), baseline=baseline)


def summarise_new_data(
    candidate: Candidate, new: Dataset, labelled: Dataset
) -> dict[str, Any] | None:
    """Summarise the new data by the classes that a model gives it.

    Where part of it is from the old place, only the rest counts.
    """
    rows, gate = sampled_rows(np.zeros(len(new))), candidate.model.description.get("gate", {})
    if gate.get("is_partial"):
        is_new = chance_of_new(candidate.samples.target[rows], gate)[:, 0].numpy() > 0.5
        rows = rows[is_new] if is_new.any() else rows
    classes = strata(candidate.predictions[rows].numpy(), new.task, like=labelled.labels)
    count = len(new.classes) if new.task == "classification" else int(classes.max()) + 1
    found = _summary(new, rows, candidate.samples.target[rows], torch.from_numpy(classes), count)
    n_given = 0 if new.labels is None else int(has_label(new.labels).sum())
    return found and found | {"n_given": n_given}


def expected_of(candidate: Candidate, error: dict[str, Any] | None) -> dict[str, Any]:
    """Say how a model should do on the new data. A task without classes has the run's `error`."""
    if candidate.model.task != "classification":
        return {"error": error and [error[key] for key in ("value", "low", "high")]}
    scores, estimate = candidate.scores, candidate.estimate
    own = summarise_scores(scores, scores.argmax(1).numpy(), {}, "classification") or {}
    return {
        "error": estimate and [1 - estimate.accuracy, 1 - estimate.high, 1 - estimate.low],
        "confidence": own.get("confidence"),
    }


def _summary(
    data: Dataset, rows: np.ndarray, features: Tensor, classes: Tensor, count: int
) -> dict[str, Any] | None:
    found = summarise_features(features, classes, count)
    if found is not None and "columns" in data.description:
        cells = np.stack([data.contents[row] for row in rows])
        found["columns"] = summarise_columns(cells, data.description["columns"])
    return found

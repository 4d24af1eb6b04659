"""Chooses between the models of a task without classes, and estimates the chosen one's error."""

import math
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV
from torch import Tensor

from wilds_icon.adapting.choose import ALIKE, WHY_NOT_ADAPTED
from wilds_icon.adapting.columns import ColumnReading
from wilds_icon.adapting.result import Candidate, Findings, Result, pictured_rows
from wilds_icon.config.adapt import ReviewOptions
from wilds_icon.data.batches import TrainingData
from wilds_icon.judging.estimate import NINE_IN_TEN, TOO_FAR
from wilds_icon.judging.places import PartialAlignment, can_tell_apart
from wilds_icon.judging.verdict import CANNOT_TELL, Verdict, can_judge, unjudged
from wilds_icon.method.alignment import sampled_rows
from wilds_icon.method.space import FeatureSpace

# The doubt about the log of the error: where the data sets mingle, added where they lie apart, and
# added where an alignment has made them mingle.
NEAR_DOUBT, FAR_DOUBT, ALIGNED_DOUBT = 0.05, 0.3, 0.1
LEAST_OVERLAP = 0.05  # for a number


def choose_without_classes(
    options: ReviewOptions,
    data: TrainingData,
    adapted: Candidate,
    baseline: Candidate | None,
    columns: ColumnReading | None,
) -> Result:
    """Judge a regression, or a task with several labels, against a ridge regression."""
    rows = sampled_rows(np.zeros(len(adapted.scores)))
    samples, task = (baseline or adapted).samples, adapted.model.task
    if not can_judge(len(samples.pictured), len(rows), 1) or len(samples.held_out) < 2:
        verdict = unjudged(1, 0.0) if baseline and options.verdict else None
        return Result(adapted, baseline, verdict)
    pictured = pictured_rows(len(data.source))
    old, new, strata = samples.pictured[None], samples.target[None, rows], data.classes[pictured]
    labels = data.source.labels[pictured].double().reshape(len(pictured), -1)
    labels = labels.where(~labels.isnan(), labels.nanmean(0)).numpy()
    spread = old[0].std(0).double() + 0.03
    ridge = RidgeCV(np.logspace(-1, 4, 6)).fit((old[0] / spread).numpy(), labels)

    def reference(features: Tensor) -> np.ndarray:
        found = ridge.predict((features / spread).numpy()).reshape(len(features), -1)
        return found > 0.5 if task == "multilabel" else found.clip(labels.min(), labels.max())

    def aligned(moves: Tensor | None) -> Tensor:
        return PartialAlignment.of(old, strata, new, moves)(new)

    def error(candidate: Candidate, features: Tensor) -> float:
        """Add to the held-out loss what the model now departs further from the reference."""
        held_out = candidate.held_out_predictions
        usual = _loss(held_out, reference(samples.held_out))
        now = _loss(candidate.predictions[rows].numpy(), reference(features))
        return _loss(held_out, samples.held_out_labels) + max(now - usual, 0)

    features, verdict, falls_back = aligned(columns.moves if columns else None), None, False
    shift: Any = "other" if columns is None else "instrument" if columns.aligned else "people"
    overlap = FeatureSpace.of(old, strata, features, int(strata.max()) + 1).overlap
    is_alike = shift != "instrument" and data.given is None and overlap > ALIKE
    if is_alike and not can_tell_apart(old[0], new[0]):
        shift = "none"
    if baseline is not None and options.verdict:
        before, after = (error(each, features[0]) for each in (baseline, adapted))
        verdict = _verdict(before, after, _share_changed(baseline, adapted), shift)
        is_trained = baseline.epoch is not None
        if is_needless := is_trained and options.ensemble and shift in WHY_NOT_ADAPTED:
            verdict = verdict._replace(outcome="unclear", reason=WHY_NOT_ADAPTED[shift])
        falls_back = options.fall_back and (is_needless or verdict.outcome == "hurt")
    result = Result(adapted, baseline, verdict, falls_back, Findings(shift, columns))
    if not options.estimate:
        return result
    if overlap < LEAST_OVERLAP:
        return result._replace(findings=result.findings._replace(no_estimate=TOO_FAR))
    losses = [error(result.chosen, features[0])]
    if columns is not None and columns.rival is not None:
        losses.append(error(result.chosen, aligned(columns.rival)[0]))
    doubt = NEAR_DOUBT + FAR_DOUBT * (1 - overlap) + ALIGNED_DOUBT * (shift == "instrument")
    found = _with_range(losses, task, doubt, len(samples.held_out))
    return result._replace(findings=result.findings._replace(error=found))


def _loss(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean squared difference, which for labels is the share of cells that differ."""
    first, second = (x.astype(float).reshape(len(x), -1) for x in (first, second))
    return float(np.nanmean(np.square(first - second)))


def _share_changed(baseline: Candidate, adapted: Candidate) -> float:
    """Count a number as changed if it moved by over half of the baseline's usual error."""
    difference = (adapted.predictions.double() - baseline.predictions.double()).abs()
    usual = math.sqrt(_loss(baseline.held_out_predictions, baseline.samples.held_out_labels))
    return float((difference.reshape(len(difference), -1) > usual / 2).any(1).float().mean())


def _verdict(before: float, after: float, changed: float, shift: str) -> Verdict:
    """Only where a table shows that an instrument changed can the reference vouch for a gain."""
    if shift == "instrument" and before > 2 * after:
        return Verdict("helped", "Adapting seems to have helped.", changed, {})
    if after > 1.2 * before:
        return Verdict("hurt", "Adapting may well have hurt.", changed, {})
    return Verdict("unclear", CANNOT_TELL, changed, {})


def _with_range(losses: list[float], task: str, doubt: float, n_held_out: int) -> dict[str, Any]:
    """Turn the loss under each reading, the run's own first, into an error with its range."""
    doubt = math.sqrt(doubt**2 + 1 / n_held_out)
    if task == "regression":
        name, errors, reach = "rmse", np.sqrt(losses), math.exp(NINE_IN_TEN * doubt)
        low, high = errors.min() / reach, errors.max() * reach
    else:
        name, errors, reach = "wrong_labels", np.array(losses), math.exp(2 * NINE_IN_TEN * doubt)
        low, high = errors.min() / reach, min((errors.max() + 1 / n_held_out) * reach, 1)
    return {"metric": name, "value": float(errors[0]), "low": float(low), "high": float(high)}

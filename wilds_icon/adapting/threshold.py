"""`--min_recall`: sets a model's threshold on the held-out rows. judging/recall.py has the sums."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import norm
from torch import Tensor

from wilds_icon.adapting.result import Candidate, Result, head_of
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.labels import strata
from wilds_icon.data.samples import UNKNOWN, class_numbers
from wilds_icon.data.sampling import hold_out
from wilds_icon.errors import UserError, listed, suggestion
from wilds_icon.judging.recall import LEAST_ROWS, MARGIN, least_raise, recall_range, rows_needed
from wilds_icon.models.model import Model, model_file, read_description
from wilds_icon.runs.earlier_runs import earlier_run

MOST_HELD_OUT = 0.3
PLENTY = 3  # times the rows that the recall needs, so that no single row sets the threshold
SLACK = 0.5  # standard deviations, for rows that are only drawn
NOT_ESTIMATED = "Without labels, the accuracy cannot be told once a threshold changes predictions."

logger = logging.getLogger(__name__)


def settle_min_recall(config: AdaptConfig, labelled: Dataset) -> AdaptConfig:
    """Keep an earlier run's wanted recall, hold out enough rows for it, or refuse it."""
    config = _inherited(config, labelled)
    if config.wanted_recall is None:
        return config
    name, recall = config.wanted_recall
    number, labels = _number_of(name, labelled.classes), labelled.known_labels
    count = int((labels == number).sum())
    if "source_val" not in config.given:
        share = round(min(PLENTY * rows_needed(recall) / count, MOST_HELD_OUT), 2)
        config = replace(config, source_val=max(share, config.source_val))
    rows = hold_out(
        strata(labels, labelled.task),
        config.source_val,
        config.seed,
        stratify=config.stratify,
        groups=labelled.groups,
    )
    if (held_out := int((labels[rows] == number).sum())) < LEAST_ROWS:
        raise UserError(
            f"--min_recall needs at least {LEAST_ROWS} held-out rows of {name}, and --source_val "
            f"{config.source_val:g} holds out {held_out} of its {count}. Raise that, label more, "
            f"or give {name}=0 for no threshold."
        )
    return config


def _inherited(config: AdaptConfig, labelled: Dataset) -> AdaptConfig:
    path = None if "min_recall" in config.given else earlier_run(config, config.log_dir)
    if path is None or not model_file(path).is_file() or not config.classifies:
        return config
    record = read_description(path).get("threshold")
    if record is None or class_numbers([(record["class"],)], labelled.classes) == [UNKNOWN]:
        return config
    wanted = f"{record['class']}={record['recall']}"
    logger.info("Note: %s has --min_recall %s, and so has this run.", config.model, wanted)
    return replace(config, min_recall=(wanted,))


def _number_of(name: str, classes: list[str]) -> int:
    number = classes.index(name) if name in classes else class_numbers([(name,)], classes)[0]
    if number == UNKNOWN:
        raise UserError(
            f"--min_recall names {name}, which is no class of your labelled data."
            f"{suggestion(name, classes)} The classes are: {listed(classes)}."
        )
    return number


def with_thresholds(result: Result, wanted: tuple[str, float] | None) -> Result:
    """Give each finished model its threshold. What was estimated of other decisions is dropped."""
    if wanted is None:
        return result
    baseline = result.baseline and _with_threshold(result.baseline, *wanted)
    after = result._replace(adapted=_with_threshold(result.adapted, *wanted), baseline=baseline)
    if result.chosen.estimate is None or after.chosen.estimate is not None:
        return after
    return after._replace(findings=result.findings._replace(accept=(), no_estimate=NOT_ESTIMATED))


def describe_threshold(candidate: Candidate) -> dict[str, Any] | None:
    """Say how sure a model's threshold is, and what it changes. docs/reference.md has the keys."""
    if (record := candidate.model.description.get("threshold")) is None:
        return None
    changed = (candidate.predictions != candidate.scores.argmax(1)).sum()
    record = record | {"changed": float(changed) / max(len(candidate.scores), 1)}
    if not len(candidate.samples.held_out):  # an earlier run set it
        return record
    recall, found = record["recall"], candidate.held_out_scores()["classes"][record["class"]]
    low, high = recall_range(found["rows"], found["right"], recall, is_raised=record["source"] > 0)
    return record | {
        "rows": found["rows"],
        "rows_needed": rows_needed(recall),
        "low": low,
        "high": high,
        "without": candidate.held_out_scores(with_threshold=False),
    }


def carried_threshold(first: Model, place: Model, drawn: Dataset) -> Model:
    """Give a place the threshold that held-out rows once set for the `first`, if it has one.

    Among `drawn` rows of the class it lies as many standard deviations out as it does there. If
    the first needed none, it lies no further out than the recall asks for.
    """
    if (record := first.description.get("threshold")) is None:
        return place
    number, raised = first.classes.index(record["class"]), record["source"]
    if len(drawn):
        rows = drawn.features[0, drawn.known_labels == number]
        old = _shortfalls(first, rows, number)
        new = _shortfalls(place.for_domain("target"), place.as_in_the_new_place(rows), number)
        reach = (raised - old.mean()) / max(old.std(), MARGIN)
        reach = reach if raised else min(reach, norm.ppf(record["recall"]) + SLACK)
        raised = max(float(new.mean() + reach * new.std()), 0.0)
    return place.changed(place.description | {"threshold": record | {"target": raised}})


def _shortfalls(model: Model, features: Tensor, number: int) -> np.ndarray:
    logits = head_of(model, features).outputs.double().numpy()
    return np.delete(logits, number, 1).max(1) - logits[:, number]


def _with_threshold(candidate: Candidate, name: str, recall: float) -> Candidate:
    """Set the threshold once for each place, since each has its own scale of logits."""
    model, samples = candidate.model, candidate.samples
    number = _number_of(name, model.classes)
    rows = samples.held_out[samples.held_out_labels == number]

    def raise_for(place: Model, features: Tensor) -> float:
        return least_raise(_shortfalls(place, features, number), recall)

    record = {
        "class": model.classes[number],
        "recall": recall,
        "source": raise_for(model.for_domain("source"), rows),
        "target": raise_for(model.for_domain("target"), model.as_in_the_new_place(rows)),
    }
    after = candidate.with_model(model.changed(model.description | {"threshold": record}))
    if after.predictions.equal(candidate.predictions):
        return after
    return after._replace(estimate=None, by_epoch=[])

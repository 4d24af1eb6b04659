"""Adapts a classifier of which only the head is known, by given labels and the new data's clusters.

Nothing says where its own data lay, or in which shares. So nothing is aligned, only labels give an
estimate, and the classifier stays as it is unless its answers clearly cut through neighbourhoods.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from wilds_icon.adapting.adapt import FOLDS, LEAST_CHECKED
from wilds_icon.adapting.result import head_of
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.labels import has_label, without_labels
from wilds_icon.judging.estimate import Estimate, estimate_from_labels
from wilds_icon.judging.scoring import class_scores
from wilds_icon.judging.verdict import can_judge
from wilds_icon.method.alignment import sampled_rows
from wilds_icon.method.ensemble import sharpening
from wilds_icon.method.regrouping import regrouped
from wilds_icon.method.space import DIRECTIONS, FeatureSpace
from wilds_icon.models.model import Model
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.heads import fit_linear

ROWS_A_CLASS = 5  # on average, of the classes that are predicted
Outcome = Literal["regrouped", "taught", "few", "table", "settled"]
REASONS: dict[Outcome, str] = {
    "regrouped": "Similar samples get the same class more often now. With only the model's head "
    "to go by, whether that helped cannot be told without labels.",
    "taught": "The model learnt the labels that you gave, and only others can say if that helped.",
    "few": "The new data has too few samples to adapt a model by its head alone.",
    "table": "A table's clusters need not be its classes, so with only the model's head to go by, "
    "adapting is not safe. Labels that you give with --target_labels are learnt.",
    "settled": "With only the model's head to go by, the new data shows no safe way to do better.",
}


def adapt_head(start: Model, new: Dataset) -> tuple[Model, Outcome]:
    """Return a model whose last layer is fitted to the new data, or `start`, and what happened."""
    features, model = new.features[0], start
    outcome: Outcome | None = None
    rows, given = sampled_rows(np.zeros(len(new))), None
    if new.labels is not None:
        known = np.flatnonzero(has_label(new.labels))
        rows = np.union1d(rows, known)
        given = torch.from_numpy(new.labels[rows])
        model = _refitted(start, features[rows], given[given >= 0], given >= 0)
        outcome = "taught"
    logits, count = head_of(model, features[rows]).outputs, len(start.classes)
    classes = logits.argmax(1)
    if not can_judge(len(rows), len(rows), count) or len(rows) < ROWS_A_CLASS * len(
        {*classes.tolist()}
    ):
        return model, outcome or "few"
    # A table that is this wide holds embeddings.
    if len(new.description.get("columns", range(DIRECTIONS))) < DIRECTIONS:
        return model, outcome or "table"
    plain = features[None, rows]
    wanted = regrouped(FeatureSpace.of(plain, classes, plain, count), logits, given)
    if wanted is None:
        return model, outcome or "settled"
    # Nothing here can calibrate it, so it is left as sure as it was.
    wanted = (wanted * sharpening(wanted, float(logits.softmax(1).amax(1).mean()))).softmax(1)
    return _refitted(model, features[rows], wanted, slice(None)), "regrouped"


def checked_by_labels(start: Model, new: Dataset) -> tuple[Estimate, dict[str, Any]] | None:
    """Estimate the accuracy and score each class, by models that each lack some given labels."""
    if new.labels is None or len(rows := np.flatnonzero(has_label(new.labels))) < LEAST_CHECKED:
        return None
    labels, scores = new.labels[rows], torch.zeros(len(rows), len(start.classes))
    folds = labels.argsort(kind="stable").argsort() % FOLDS
    for hidden in (folds == fold for fold in range(FOLDS)):
        model, _ = adapt_head(start, replace(new, labels=without_labels(new.labels, rows[hidden])))
        scores[hidden] = head_of(model, new.features[0, rows[hidden]]).outputs.softmax(1)
    found = class_scores(scores, labels, start.classes)
    right, chance = scores.argmax(1).numpy() == labels, found["commonest"]["accuracy"]
    return estimate_from_labels(right, np.zeros(len(rows)), 0, chance), found


def _refitted(model: Model, features: Tensor, wanted: Tensor, rows: Tensor | slice) -> Model:
    """Change the last layer as little as gives some of these rows the wanted classes."""
    about = {key: x for key, x in model.description.items() if key != "network_share"}
    head: Any = deepcopy(model[2])
    model = model.changed(about, head=head, stack=None)
    found, task = head_of(model, features), Classification(len(model.classes))
    samples = found.embedded[rows], wanted, task, task.n_classes
    weight, bias = fit_linear(*samples, start=found.outputs[rows], like=found.embedded)
    head.load_state_dict({"weight": head.weight + weight, "bias": head.bias + bias})
    return model

"""Predictions for people's own data, and the CSV file that holds them."""

import csv
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from wilds_icon.data.files.samples import Sample
from wilds_icon.data.own_data import arrange
from wilds_icon.models.network import infer
from wilds_icon.results.classifier import Classifier
from wilds_icon.storage.files import replacing
from wilds_icon.training.hardware import default_device
from wilds_icon.training.passes import apply_to_all


class Prediction(NamedTuple):
    """`id` is an image's path within its folder, or a data row's number from 0."""

    id: str | int
    prediction: str
    confidence: float


def named(
    ids: Sequence[str | int], rows: np.ndarray, probabilities: Tensor, classes: Sequence[str]
) -> list[Prediction]:
    """`rows` has the row of `probabilities` for each id."""
    confidence, numbers = (column[rows].tolist() for column in probabilities.max(1))
    return list(map(Prediction, ids, (classes[number] for number in numbers), confidence))


def predict_samples(
    model: Classifier,
    samples: Sequence[Sample],
    *,
    workers: int | None = None,
    progress_bar: bool = False,
) -> list[Prediction]:
    """Classify samples that the model's modality has read."""
    model.modality.check([sample.content for sample in samples])
    arranged, order = arrange(model.modality, samples)
    batches = model.split_of(arranged.contents, workers).in_order()
    model.to(default_device())
    logits = apply_to_all(model, partial(infer, model), batches, "Predicting" * progress_bar)
    ids = [sample.id for sample in samples]
    return named(ids, order.argsort(), logits.softmax(1), model.description["classes"])


def write_predictions(path: Path, predictions: Sequence[Prediction]) -> None:
    with (
        replacing(path) as aside,
        aside.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(Prediction._fields)
        writer.writerows(
            (_as_text(name), _as_text(label), f"{p:.4f}") for name, label, p in predictions
        )


def _as_text(cell: str | int) -> str:
    """A quote keeps a spreadsheet from taking a name for a formula. A plain number is none."""
    text = str(cell)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" * (formula and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)) + text

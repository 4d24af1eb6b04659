"""Predictions for people's own data, and the CSV file that holds them."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from wilds_icon.adapting.assembly import default_passes, raw_inputs
from wilds_icon.errors import UserError
from wilds_icon.inputs.samples import Sample
from wilds_icon.inputs.shift import arrange, require_readable
from wilds_icon.models.classifier import Classifier
from wilds_icon.training.files import replacing


class Prediction(NamedTuple):
    """`id` is an image's path within its folder, or a data row's number from 0."""

    id: str | int
    prediction: str
    confidence: float


def named(
    ids: Sequence[str | int], rows: np.ndarray, probabilities: Tensor, classes: Sequence[str]
) -> list[Prediction]:
    """`rows` has the row of `probabilities` for each id."""
    confidence, numbers = (it[rows].tolist() for it in probabilities.max(1))
    return list(map(Prediction, ids, (classes[number] for number in numbers), confidence))


def predict_samples(
    model: Classifier,
    samples: Sequence[Sample],
    *,
    workers: int | None = None,
    progress_bar: bool = False,
) -> list[Prediction]:
    kind = model.description["input"]
    if isinstance(samples[0].content, Path) != (kind == "image"):
        raise UserError(
            f"This model takes {'a folder of images' if kind == 'image' else 'a table of texts'}."
        )
    require_readable(samples)
    contents, order = arrange(samples)
    passes = default_passes(workers, progress_bar)
    (logits,) = passes(model.to(passes.device), raw_inputs(contents.contents, model.description))
    return named(
        [it.id for it in samples], order.argsort(), logits.softmax(1), model.description["classes"]
    )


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

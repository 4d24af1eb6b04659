"""Predictions for people's own data, and the files that hold them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wilds_icon.data.files.samples import Listing
from wilds_icon.data.own_data import arrange
from wilds_icon.models.network import infer
from wilds_icon.results.classifier import Classifier
from wilds_icon.settings.reading import Reading
from wilds_icon.storage.files import replacing
from wilds_icon.training.hardware import default_device
from wilds_icon.training.passes import apply_to_all


class Prediction(NamedTuple):
    """`id` is an image's path within its folder, a row's id, or a data row's number from 0.

    `prediction` is a class, a list of labels, or a regression's number, which has no `confidence`.
    That of several labels is the least of their own.
    """

    id: str | int
    prediction: Any
    confidence: Any


class Outputs(NamedTuple):
    """A model's outputs, with a row for each of the `ids`.

    `scores` has a probability for each of the `classes`, or a regression's number. `features` are
    the embeddings that the last layer reads.
    """

    ids: Sequence[str | int]
    task: str
    classes: Sequence[str]
    scores: np.ndarray
    features: np.ndarray | None = None

    def predictions(self) -> list[Prediction]:
        scores, names = self.scores, np.array(self.classes, object)
        if self.task == "regression":
            found, confidence = scores[:, 0].tolist(), [None] * len(scores)
        elif self.task == "multilabel":
            found = [names[row > 0.5].tolist() for row in scores]
            confidence = np.maximum(scores, 1 - scores).min(1).tolist()
        else:
            found, confidence = names[scores.argmax(1)].tolist(), scores.max(1).tolist()
        return list(map(Prediction, self.ids, found, confidence))


def compute_outputs(
    model: Classifier,
    listing: Listing,
    reading: Reading | None = None,
    *,
    where: str = "the new data",
    domain: str = "target",
    features: bool = False,
    workers: int | None = None,
    progress_bar: bool = False,
) -> Outputs:
    """Run a model on samples from the `domain` that it serves."""
    modality, about = model.modality, model.description
    contents = modality.convert(listing.contents, about, reading or Reading(), domain, where)
    modality.check(contents)
    arranged, order, _ = arrange(modality, contents)

    def outputs_of(inputs: Tensor) -> Tensor:
        embedded = model[1](infer(model[0], inputs))
        scores = model.scores(model[2](embedded))
        return torch.cat([scores, embedded], dim=1) if features else scores

    batches = model.split_of(arranged.contents, workers).in_order()
    model.to(default_device())
    found = apply_to_all(model, outputs_of, batches, "Predicting" * progress_bar).numpy()
    scores, embedded = np.split(found[order.argsort()], [len(model.classes)], axis=1)
    return Outputs(listing.ids, model.task, model.classes, scores, embedded if features else None)


def write_predictions(path: Path, outputs: Outputs, *, probabilities: bool = False) -> None:
    """Write a row for each sample. With `probabilities`, each class has a column too."""
    names = [f"p_{name}" for name in outputs.classes] if probabilities else []
    rows = (
        [name, _as_cell(found), "" if sure is None else f"{sure:.4f}"]
        + [f"{p:.6f}" for p in scores[: len(names)]]
        for (name, found, sure), scores in zip(outputs.predictions(), outputs.scores, strict=True)
    )
    write_csv(path, [*Prediction._fields, *names], rows)


def write_features(path: Path, features: np.ndarray) -> None:
    with replacing(path) as aside, aside.open("wb") as file:
        np.save(file, features)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | int]]) -> None:
    """Write a table in which no cell is a formula."""
    with (
        replacing(path) as aside,
        aside.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        writer.writerows(map(_as_text, row) for row in rows)


def _as_cell(prediction: Any) -> str:
    if isinstance(prediction, float):
        return np.format_float_positional(np.float32(prediction), trim="0")
    return ";".join(prediction) if isinstance(prediction, list) else prediction


def _as_text(cell: str | int) -> str:
    """A quote keeps a spreadsheet from taking a name for a formula. A plain number is none."""
    text = str(cell)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" * (formula and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)) + text

"""Predictions for people's own data, and the files that hold them."""

import csv
import logging
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.batches import split_of
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.labels import (
    NO,
    SEPARATORS,
    YES,
    LabelEncoder,
    decisions,
    has_label,
    split_labels,
    without_labels,
)
from wilds_icon.data.modality import Description
from wilds_icon.data.readers.csv_files import encoding_of
from wilds_icon.data.readers.folders import is_path
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing, class_key
from wilds_icon.errors import DataWarning, UserError, listed, suggestion
from wilds_icon.judging.alarm import Check, Checker, checked_rows, known_places
from wilds_icon.judging.novelty import UNFAMILIAR
from wilds_icon.judging.places import is_outside
from wilds_icon.judging.scoring import class_scores, metrics
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.modalities import list_samples, modality_named
from wilds_icon.models.inference import infer
from wilds_icon.models.model import Model
from wilds_icon.options import options
from wilds_icon.runs.upgrade import upgrade_reading
from wilds_icon.runtime.devices import default_device
from wilds_icon.runtime.files import replacing
from wilds_icon.training.passes import apply_to_all

UNKNOWN_CLASS = "unknown"
LEAST_JUDGED = 5  # fewer samples may all be unusual by chance

logger = logging.getLogger(__name__)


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
    the embeddings that the last layer reads. Where `novelty` is high, the prediction is "unknown".
    A model with a `threshold` has `decided` each row's class, which need not be the likeliest.
    `measured` has the scores on any labels that the data holds, and `check` what its inputs say.
    """

    ids: Sequence[str | int]
    task: str
    classes: Sequence[str]
    scores: np.ndarray
    features: np.ndarray | None = None
    novelty: np.ndarray | None = None
    threshold: Mapping[str, Any] | None = None
    decided: np.ndarray | None = None
    measured: Mapping[str, Any] | None = None
    check: Check | None = None

    def decisions(self) -> np.ndarray:
        """Return each row's class by its number, or its amount, or whether it has each label."""
        return decisions(self.scores, self.task) if self.decided is None else self.decided

    def measure(self, labels: np.ndarray) -> dict[str, Any]:
        """Score the rows that have one of these encoded labels. The result is empty if none has."""
        if self.task == "classification":
            return class_scores(self.scores, labels, self.classes, self.decisions())
        found = metrics(self.decisions(), labels, self.task)
        return found and {"rows": int(has_label(labels).sum()), **found}

    def predictions(self) -> list[Prediction]:
        scores, names = self.scores, np.array(self.classes, object)
        if self.task == "regression":
            found, confidence = scores[:, 0].tolist(), [None] * len(scores)
        elif self.task == "multilabel":
            found = [names[row > 0.5].tolist() for row in scores]
            confidence = np.maximum(scores, 1 - scores).min(1).tolist()
        else:
            chosen = self.decisions()
            found, confidence = names[chosen].tolist(), scores[range(len(scores)), chosen].tolist()
        for row in () if self.novelty is None else np.flatnonzero(self.novelty > UNFAMILIAR):
            if not self.threshold or found[row] != self.threshold["class"]:  # or its recall falls
                found[row], confidence[row] = UNKNOWN_CLASS, None
        return list(map(Prediction, self.ids, found, confidence))


def reading_for(
    about: Description, flags: Mapping[str, Any], of_run: Mapping[str, Any] | None = None
) -> ReadOptions:
    """Return the options that a model records, with `flags` in place of some."""
    known = [item.name for item in options(ReadOptions)]
    if unknown := [name for name in flags if name not in known]:
        raise TypeError(f"There is no option {unknown[0]}.{suggestion(unknown[0], known)}")
    stored = upgrade_reading(about, of_run or {})
    if stored.get("decimal") == "auto":
        stored["decimal"] = about.get("decimal") or "auto"
    given = {name: value for name, value in flags.items() if value is not None}
    inherited = frozenset(stored.keys() - given.keys())
    return replace(ReadOptions.from_values(stored | given), inherited=inherited)


def read_for(
    model: Model,
    data: Any,
    reading: ReadOptions,
    role: str = "the new data",
    without: Sequence[Path] = (),
) -> Listing:
    """List a path or an object as this model takes it, and a folder `without` these."""
    if is_path(data) and "encoding" in reading.inherited:
        reading = replace(reading, encoding=encoding_of(Path(data), reading.encoding))
    modality = modality_named(model.description["input"])
    return list_samples(modality, UserData(data, reading, role, without=without), labelled=False)


def labels_in(model: Model, listing: Listing, reading: ReadOptions) -> np.ndarray:
    """Encode the labels that lie in some data, to score by. One that is no class is unknown."""
    classes, names = model.classes, listing.names
    separators = "".join(x for x in SEPARATORS if not any(x in name for name in classes)) or ";"
    vectors = False
    if model.task == "multilabel" and classes == [*map(str, range(len(classes)))]:
        cells = [split_labels(row[-1], separators) for row in names if row]
        marks = {class_key(mark) for cell in cells for mark in cell}
        vectors = {*map(len, cells)} == {len(classes)} and marks <= {*YES, *NO, "nan"}
    encoder = LabelEncoder(model.task, classes, reading, separators, vectors)
    return encoder.encode(names, listing.where)


def measured_on(
    outputs: Outputs,
    model: Model,
    listing: Listing,
    reading: ReadOptions,
    learnt: Collection[str | int] = (),
) -> dict[str, Any] | None:
    """Score outputs on the labels that lie in their data, if any, but for the `learnt` ids."""
    if not any(listing.names):
        return None
    try:
        labels = labels_in(model, listing, reading)
    except UserError as error:
        logger.info("Note: %s is not scored. %s", listing.where, error)
        return None
    is_folder = Path(listing.where).is_dir()  # whose own folders may have any names
    if model.task != "classification" and is_folder:
        return None
    others = [listing.names[row] for row in np.flatnonzero(~has_label(labels))]
    marks = {"", *map(class_key, reading.missing_label)}
    strange = {row for row in set(others) if row and class_key(row[0]) not in marks}
    if strange and model.task == "classification" and (len(others) < len(labels) or not is_folder):
        logger.info(
            "Note: %d samples are not scored, as the model has no class: %s.",
            sum(row in strange for row in others), listed(sorted(map("/".join, strange))),
        )  # fmt: skip
    if learnt:
        logger.info("Note: the %d samples whose labels the run learnt are not scored.", len(learnt))
        labels = without_labels(labels, np.array([name in learnt for name in listing.ids]))
    return outputs.measure(labels) or None


def dataset_for(model: Model, listing: Listing, reading: ReadOptions, domain: str) -> Dataset:
    """Prepare samples for a model. Their `domain` is "source", "target" or "auto"."""
    about, where = model.description, listing.where
    modality = modality_named(about["input"])
    if domain == "auto":
        contents = modality.convert_either(listing.contents, about, reading, where)
    else:
        contents = modality.convert(listing.contents, about, reading, domain, where)
    modality.check(contents)
    return Dataset.arranged(modality, model.task, model.classes, about, listing.ids, contents)


def compute_outputs(
    model: Model,
    listing: Listing,
    reading: ReadOptions,
    *,
    domain: str = "auto",
    check: bool = False,
    **how: Any,
) -> Outputs:
    """Run a model on samples. `domain` is that which `Model.for_domain` has set it for.

    `how` is for `apply_model`. With `check`, they are checked as `monitor` checks a batch.
    """
    if how.get("unknown") and "novelty" not in model.description:
        raise UserError(
            "This model cannot tell unfamiliar samples. That needs a run of --recipe ensemble or "
            "with --unknown, on classes, with 30 samples in each domain, and not --domain source."
        )
    data = dataset_for(model, listing, reading, domain)
    outputs, sample, outside = apply_model(model, data, **how)
    if len(data) >= LEAST_JUDGED and outside > 0.5:
        warnings.warn(
            f"{outside:.0%} of the samples in {listing.where} are like no place that this model "
            f"has seen. Its answers and its confidence may be far off.",
            DataWarning,
            stacklevel=2,
        )
    if not (check and len(data) >= LEAST_SAMPLES and known_places(model)):
        return outputs
    try:
        return outputs._replace(check=Checker(model).check(sample.features, sample.cells))
    except (ArithmeticError, RuntimeError, ValueError) as error:  # the predictions matter more
        logger.info("Note: %s could not be checked for drift: %s", listing.where, error)
        return outputs


class CheckedSample(NamedTuple):
    """The `rows` of a `Dataset` that a check reads: their `features`, and a table's `cells`."""

    rows: np.ndarray
    features: Tensor
    cells: np.ndarray | None


def apply_model(
    model: Model,
    data: Dataset,
    *,
    features: bool = False,
    unknown: bool = False,
    workers: int | None = None,
    progress_bar: bool = False,
) -> tuple[Outputs, CheckedSample, float]:
    """Return the outputs, what a check needs, and the share of rows like no place that it knows."""
    about, rows = model.description, checked_rows(len(data))
    outlines = list(about.get("outlines", {}).values())
    sampled, done = list[Tensor](), 0

    def outputs_of(inputs: Tensor) -> Tensor:
        nonlocal done
        wide = infer(model[0], inputs)
        if len(own := rows[(done <= rows) & (rows < done + len(wide))]):
            sampled.append(wide[own - done].cpu())
        done += len(wide)
        head, nothing = model.head(wide), wide.new_zeros(len(wide))
        outside = is_outside(wide, outlines) if outlines else nothing
        novelty = model.novelty(head) if unknown else nothing
        single = torch.stack([outside, novelty, head.deciding.argmax(1).to(wide.dtype)], dim=1)
        return torch.cat([single, model.scores(head.outputs), head.embedded][: 2 + features], dim=1)

    batches = split_of(data.modality, data.contents, about, workers).in_order()
    home = model.first_layer.weight.device
    model.to(default_device())
    found = apply_to_all(model, outputs_of, batches, "Predicting" * progress_bar).numpy()
    model.to(home)
    ends = [1, 2, 3, 3 + len(model.classes)]
    outside, novelty, decided, scores, embedded = np.split(found[data.rows], ends, axis=1)
    extras = embedded.astype(np.float32) if features else None, novelty[:, 0] if unknown else None
    outputs = Outputs(data.ids, model.task, model.classes, scores, *extras)
    if threshold := about.get("threshold"):
        outputs = outputs._replace(threshold=threshold, decided=decided[:, 0].astype(int))
    cells = np.stack([data.contents[row] for row in rows]) if "columns" in about else None
    return outputs, CheckedSample(rows, torch.cat(sampled), cells), float(outside.mean())


def write_predictions(
    path: Path,
    outputs: Outputs,
    *,
    probabilities: bool = False,
    min_confidence: float | None = None,
) -> None:
    """Write a row for each sample. With `probabilities`, each class has a column too.

    With `min_confidence`, the column `check` says whether a sample falls short and needs a person.
    """
    ids, found, confidence = zip(*outputs.predictions(), strict=True)
    columns: dict[str, Iterable[Any]] = {
        "id": ids,
        "prediction": (_as_cell(x, outputs.scores.dtype) for x in found),
        "confidence": ("" if sure is None else f"{sure:.4f}" for sure in confidence),
    }
    if min_confidence is not None:
        columns["check"] = ("yes" if x is None or x < min_confidence else "no" for x in confidence)
    if outputs.novelty is not None:
        columns["novelty"] = map("{:.4f}".format, outputs.novelty)
    for name, scores in (
        zip(outputs.classes, outputs.scores.T, strict=True) if probabilities else ()
    ):
        columns[f"p_{name}"] = map("{:.6f}".format, scores)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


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


def _as_cell(prediction: Any, precision: np.dtype) -> str:
    if isinstance(prediction, float):
        return np.format_float_positional(precision.type(prediction), trim="0")
    return ";".join(prediction) if isinstance(prediction, list) else prediction


def _as_text(cell: str | int) -> str:
    """A quote keeps a spreadsheet from taking a name for a formula. A plain number is none."""
    text = str(cell)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" * (formula and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)) + text

"""Turns a user's labels into arrays, for each kind of task.

Classes are whole numbers (rows,), with UNKNOWN where there is none.
A regression's numbers are floats (rows,), and several labels a sample are 0 or 1 (rows, labels).
In both, NaN stands for a label that is not known.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.samples import (
    MAX_CLASSES,
    UNKNOWN,
    Sample,
    class_key,
    class_numbers,
    classes_of,
    without_quote,
)
from wilds_icon.errors import UserError, listed

Names = Sequence[tuple[str, ...]]
# Labels that often mean "none", though each can also be a real class.
MISSING_MARKS = frozenset({
    "-1", "-99", "-999", "-9999", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-",
    "--", "unknown", "unlabelled", "unlabeled", "missing", "tbd",
})  # fmt: skip
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
YES, NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
# Numbers are taken for classes up to so many, or while each has a few samples on average.
FEW_CLASSES, FEW_SAMPLES = 20, 3
SEPARATORS = ";|,"
RANGES, COMBINATIONS = 5, 20
logger = logging.getLogger(__name__)


def has_label(labels: np.ndarray) -> np.ndarray:
    """Say for each row whether any label of it is known."""
    if labels.dtype.kind != "f":
        return labels != UNKNOWN
    return ~np.isnan(labels) if labels.ndim == 1 else ~np.isnan(labels).all(1)


def without_labels(labels: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """Return a copy in which these rows have no label."""
    labels = labels.copy()
    labels[rows] = np.nan if labels.dtype.kind == "f" else UNKNOWN
    return labels


def decisions(scores: Any, task: str) -> Any:
    """Turn a model's probabilities or numbers, (rows, outputs), into labels of the task's form."""
    if task == "regression":
        return scores[:, 0]
    return scores > 0.5 if task == "multilabel" else scores.argmax(1)


def strata(labels: np.ndarray, task: str, like: np.ndarray | None = None) -> np.ndarray:
    """Sort labels into groups that stand in for classes. Classes are their own groups.

    Numbers fall into a few ranges of equal size, and sets of labels into the commonest sets and the
    rest. The groups are those of `like`, or else of these labels.
    """
    like = labels if like is None else like
    if task == "classification":
        return labels
    if task == "regression":
        return np.digitize(labels.ravel(), range_edges(like), right=True)
    places = {row.tobytes(): place for place, row in enumerate(common_sets(like))}
    return np.array([places.get(row.tobytes(), len(places)) for row in labels == 1], int)


def range_edges(numbers: np.ndarray) -> np.ndarray:
    """Return the upper ends of the ranges that `strata` uses, but for the last."""
    edges = np.unique(np.quantile(numbers, np.arange(1, RANGES) / RANGES, method="lower"))
    return edges[edges < numbers.max()]


def common_sets(labels: np.ndarray) -> np.ndarray:
    """Return the commonest sets of labels, as rows of booleans."""
    sets, counts = np.unique(labels == 1, axis=0, return_counts=True)
    return sets[np.argsort(-counts, kind="stable")[:COMBINATIONS]]


@dataclass(frozen=True)
class LabelEncoder:
    """What the labels of a run mean. `classes` name the model's outputs.

    Any of the `separators` stands between the labels of one cell, where a sample has several. With
    `vectors`, the cell has a 0 or a 1 for each label instead.
    """

    task: str
    classes: list[str]
    reading: ReadOptions
    separators: str = SEPARATORS
    vectors: bool = False

    def encode(self, names: Names, where: str) -> np.ndarray:
        """Turn the labels of a `Listing` into an array. Any that is no class is not known."""
        names = _unmarked(self.unquoted(names), self.reading)
        if self.task == "regression":
            from wilds_icon.data.readers.numbers import numbers_of

            cells = [row[-1] if row else "" for row in names]
            return numbers_of(cells, self.reading.decimal, where)
        if self.task == "classification":
            samples = [Sample(0, None, row) for row in names]
            return np.array(class_numbers(samples, self.classes, self.reading.exact_labels), int)
        if self.vectors:
            names = [tuple(items_of(row[-1], self.separators)) if row else () for row in names]
            if {len(row) for row in names} - {0, len(self.classes)}:
                raise UserError(f"In {where}, each label must list {len(self.classes)} of 0 and 1.")
        if self.reading.label_columns or self.vectors:
            return self._from_columns(names, where)
        return self._from_lists(names)

    def unquoted(self, names: Names) -> Names:
        """Read `'-ve`, as our CSV files write it, as `-ve`, unless the classes have such quotes."""
        if any(name != without_quote(name) for name in self.classes):
            return names
        quoted = any("'" in cell for row in names for cell in row)
        return [tuple(map(without_quote, row)) for row in names] if quoted else names

    def _from_columns(self, names: Names, where: str) -> np.ndarray:
        values = {cell: _yes_or_no(cell, where) for cell in {x for row in names for x in row}}
        unknown = [np.nan] * len(self.classes)
        return np.array([[values[x] for x in row] or unknown for row in names], np.float32)

    def _from_lists(self, names: Names) -> np.ndarray:
        """An empty cell is a sample with none of the labels, unless every cell is empty."""
        labels = np.full((len(names), len(self.classes)), 0 if any(names) else np.nan, np.float32)
        key = str.strip if self.reading.exact_labels else class_key
        places = {key(name): place for place, name in enumerate(self.classes)}
        for row, cells in enumerate(names):
            if cells == ("",):
                labels[row] = np.nan
            for item in items_of(cells[-1], self.separators) if cells else ():
                if key(item) in places:
                    labels[row, places[key(item)]] = 1
        return labels


def items_of(cell: str, separators: str) -> list[str]:
    """Split a cell into its labels. It may also be a list as Python or JSON writes one."""
    cell = cell.strip()
    if cell.startswith("[") and cell.endswith("]"):
        items = [item.strip().strip("'\"") for item in cell[1:-1].split(",")]
    else:
        items = [item.strip() for item in re.split(f"[{re.escape(separators)}]", cell)]
    return [item for item in items if item]


def _yes_or_no(cell: str, where: str) -> float:
    key = class_key(cell)
    if key in YES | NO:
        return float(key in YES)
    if key and (key not in MISSING_MARKS or NUMBER.fullmatch(key)):
        raise UserError(
            f"In {where}, a cell of --label_columns holds {cell}. Each must be 1, 0 or empty. If "
            f"it means that the label is not known, add --missing_label {cell}"
        )
    return np.nan


def _unmarked(names: Names, reading: ReadOptions) -> Names:
    """Empty each cell that `--missing_label` names."""
    marks = {class_key(mark) for mark in reading.missing_label}
    if not marks:
        return names
    return [tuple("" if class_key(cell) in marks else cell for cell in row) for row in names]


def find_encoder(names: Names, reading: ReadOptions, where: str) -> LabelEncoder:
    """Find the task's outputs from the labelled data, or refuse labels that do not suit it."""
    if reading.task == "regression":
        return LabelEncoder("regression", [reading.label_column], reading)
    if reading.label_columns:
        return LabelEncoder("multilabel", list(reading.label_columns), reading)
    empty = [row for row, cells in enumerate(names) if not cells]
    cells = [row[0] for row in _unmarked(names, reading) if row and row[0]]
    if reading.task == "multilabel":
        return _multilabel_coding(cells, reading, where)
    if empty and not reading.missing_label:
        raise UserError(
            f"In {where}, these data rows (from 0) have no label: {listed(empty)}. Label them, or "
            f'leave them out with --missing_label ""'
        )
    if reading.task == "auto":
        _refuse_amounts(cells, where)
    classes = _classes(cells, reading, where)
    if suspects := [name for name in classes if class_key(name) in MISSING_MARKS]:
        logger.warning(
            "Warning: in %s, these labels are learnt as classes: %s. If they mark rows that have "
            "no label, add --missing_label %s",
            where, listed(suspects), " ".join(suspects),
        )  # fmt: skip
    return LabelEncoder("classification", classes, reading)


def _multilabel_coding(cells: list[str], reading: ReadOptions, where: str) -> LabelEncoder:
    separator = next((mark for mark in SEPARATORS if any(mark in cell for cell in cells)), ";")
    lists = [items_of(cell, separator) for cell in cells]
    items, lengths = [item for row in lists for item in row], {len(row) for row in lists}
    keys = {class_key(item) for item in set(items)}
    if len(lengths) == 1 and lengths != {1} and keys <= YES | NO | {"nan"}:
        return LabelEncoder("multilabel", [*map(str, range(*lengths))], reading, vectors=True)
    # Another file may use another mark, unless that is part of a label.
    free = "".join(mark for mark in SEPARATORS if not any(mark in item for item in set(items)))
    return LabelEncoder("multilabel", _classes(items, reading, where), reading, free or separator)


def _classes(cells: list[str], reading: ReadOptions, where: str) -> list[str]:
    """List the classes, and point out spellings that are taken for one."""
    samples = [Sample(0, None, (cell,)) for cell in cells]
    classes = classes_of(samples, where, reading.exact_labels)
    spellings: dict[str, set[str]] = {}
    for cell in set() if reading.exact_labels else set(cells):
        spellings.setdefault(class_key(cell), set()).add(cell.strip())
    if merged := [" = ".join(sorted(same)) for same in spellings.values() if len(same) > 1]:
        logger.info(
            "Note: in %s these spellings are one class each: %s. --exact_labels keeps them apart.",
            where, listed(sorted(merged)),
        )  # fmt: skip
    return classes


def _refuse_amounts(cells: list[str], where: str) -> None:
    counts = Counter(map(class_key, cells))
    numbers = [key for key in counts if key not in MISSING_MARKS]
    if len(numbers) <= FEW_CLASSES or not all(map(NUMBER.fullmatch, numbers)):
        return
    has_fractions = not all(key.lstrip("+-").isdigit() for key in numbers)
    if has_fractions or len(cells) < FEW_SAMPLES * len(counts) or len(counts) > MAX_CLASSES:
        raise UserError(
            f"The labels in {where} are {len(counts):,} different numbers, such as "
            f"{listed(numbers[:3])}, which look like amounts. To predict a number, add --task "
            f"regression. If each is a class, add --task classification."
        )


ROUNDING, BLURRED = 1e-12, 1e-4  # spreads, as shares of the mean


def needs_float64(numbers: np.ndarray) -> bool:
    """Say whether numbers vary so little for their size that float32 would blur them."""
    known = numbers[~np.isnan(numbers)].astype(float)
    return len(known) > 0 and ROUNDING * (size := abs(known.mean())) < known.std() < BLURRED * size

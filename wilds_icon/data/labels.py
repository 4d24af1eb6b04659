"""Encodes a user's labels as arrays, for each kind of task.

Classes are whole numbers (rows,), with UNKNOWN where there is none. A regression's amounts are
floats (rows,). Several labels a sample are 0 or 1 (rows, labels). In both of these, NaN stands
for a label that is not known.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.cells import MISSING, is_number, parse_numbers
from wilds_icon.data.samples import (
    MAX_CLASSES,
    UNKNOWN,
    class_key,
    class_numbers,
    classes_of,
    without_quote,
)
from wilds_icon.errors import UserError, listed

Names = Sequence[tuple[str, ...]]
# Labels that often mean that a row has none, though each can also be a real class.
MAYBE_MISSING = {
    *MISSING,
    "-1",
    "-99",
    "-999",
    "-9999",
    "unknown",
    "unlabelled",
    "unlabeled",
    "tbd",
}
YES, NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
# Numbers are taken for classes up to so many, or while each has a few samples on average.
FEW_CLASSES, FEW_SAMPLES = 20, 3
SEPARATORS = ";|,"
RANGES, COMBINATIONS = 5, 20  # the groups that `strata` makes of amounts, and of sets of labels
# Spreads, as shares of the mean: below the first is rounding error, below the second float32 blurs.
ROUNDING, BLURRED = 1e-12, 1e-4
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
    """Sort labels into groups for stratified sampling. Classes are their own groups.

    Amounts fall into a few ranges of equal size, and sets of labels into the commonest sets and the
    rest. The ranges and sets are found from `like`, or else from these labels.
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
    """Encodes labels that are text as a task's array. `classes` name the model's outputs.

    Where a sample has several labels, any of the `separators` stands between them in its cell. With
    `vectors`, the cell has a 0 or a 1 for each label instead.
    """

    task: str
    classes: list[str]
    options: ReadOptions
    separators: str = SEPARATORS
    vectors: bool = False

    def encode(self, names: Names, where: str) -> np.ndarray:
        """Turn the `names` of a `Listing` into an array. A name that is no class is unknown."""
        names = _blank_missing(self.unquoted(names), self.options)
        if self.task == "regression":
            cells = [row[-1] if row else "" for row in names]
            return parse_numbers(cells, self.options.decimal, where)
        if self.task == "classification":
            return np.array(class_numbers(names, self.classes, self.options.exact_labels), int)
        if self.vectors:
            names = [tuple(split_labels(row[-1], self.separators)) if row else () for row in names]
            if {len(row) for row in names} - {0, len(self.classes)}:
                raise UserError(f"In {where}, each label must list {len(self.classes)} of 0 and 1.")
        if self.options.label_columns or self.vectors:
            return self._from_columns(names, where)
        return self._from_lists(names)

    def unquoted(self, names: Names) -> Names:
        """Read `'-ve`, as our CSV files write it, as `-ve`, unless the classes have such quotes."""
        if any(name != without_quote(name) for name in self.classes):
            return names
        quoted = any("'" in cell for row in names for cell in row)
        return [tuple(map(without_quote, row)) for row in names] if quoted else names

    def _from_columns(self, names: Names, where: str) -> np.ndarray:
        """Encode a yes, a no or a gap for each label."""
        values = {cell: _yes_or_no(cell, where) for cell in {x for row in names for x in row}}
        unknown = [np.nan] * len(self.classes)
        return np.array([[values[x] for x in row] or unknown for row in names], np.float32)

    def _from_lists(self, names: Names) -> np.ndarray:
        """Encode cells that list labels. An empty one means none, unless all are empty."""
        labels = np.full((len(names), len(self.classes)), 0 if any(names) else np.nan, np.float32)
        key = str.strip if self.options.exact_labels else class_key
        places = {key(name): place for place, name in enumerate(self.classes)}
        for row, cells in enumerate(names):
            if cells == ("",):
                labels[row] = np.nan
            for item in split_labels(cells[-1], self.separators) if cells else ():
                if key(item) in places:
                    labels[row, places[key(item)]] = 1
        return labels


def split_labels(cell: str, separators: str) -> list[str]:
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
    if key and (key not in MAYBE_MISSING or is_number(key)):
        raise UserError(
            f"In {where}, a cell of --label_columns holds {cell}. Each must be 1, 0 or empty. If "
            f"it means that the label is not known, add --missing_label {cell}"
        )
    return np.nan


def _blank_missing(names: Names, options: ReadOptions) -> Names:
    """Empty each cell that `--missing_label` names."""
    marks = {class_key(mark) for mark in options.missing_label}
    if not marks:
        return names
    return [tuple("" if class_key(cell) in marks else cell for cell in row) for row in names]


def find_encoder(names: Names, options: ReadOptions, where: str) -> LabelEncoder:
    """Find the task and the classes from the labelled data, or refuse labels that don't suit."""
    if options.task == "regression":
        return LabelEncoder("regression", [options.label_column], options)
    if options.label_columns:
        return LabelEncoder("multilabel", list(options.label_columns), options)
    empty = [row for row, cells in enumerate(names) if not cells]
    cells = [row[0] for row in _blank_missing(names, options) if row and row[0]]
    if options.task == "multilabel":
        return _multilabel_encoder(cells, options, where)
    if empty and not options.missing_label:
        raise UserError(
            f"In {where}, these data rows (from 0) have no label: {listed(empty)}. Label them, or "
            f'leave them out with --missing_label ""'
        )
    if options.task == "auto":
        _refuse_amounts(cells, where)
    classes = _classes(cells, options, where)
    if suspects := [name for name in classes if class_key(name) in MAYBE_MISSING]:
        logger.warning(
            "Warning: in %s, these labels are learnt as classes: %s. If they mark rows that have "
            "no label, add --missing_label %s",
            where, listed(suspects), " ".join(suspects),
        )  # fmt: skip
    return LabelEncoder("classification", classes, options)


def _multilabel_encoder(cells: list[str], options: ReadOptions, where: str) -> LabelEncoder:
    separator = next((mark for mark in SEPARATORS if any(mark in cell for cell in cells)), ";")
    lists = [split_labels(cell, separator) for cell in cells]
    items, lengths = [item for row in lists for item in row], {len(row) for row in lists}
    keys = {class_key(item) for item in set(items)}
    if len(lengths) == 1 and lengths != {1} and keys <= YES | NO | {"nan"}:
        return LabelEncoder("multilabel", [*map(str, range(*lengths))], options, vectors=True)
    # Another file may use another mark, unless that is part of a label.
    free = "".join(mark for mark in SEPARATORS if not any(mark in item for item in set(items)))
    return LabelEncoder("multilabel", _classes(items, options, where), options, free or separator)


def _classes(cells: list[str], options: ReadOptions, where: str) -> list[str]:
    """List the classes, and point out spellings that are taken for one."""
    classes = classes_of(cells, where, options.exact_labels)
    spellings: dict[str, set[str]] = {}
    for cell in set() if options.exact_labels else set(cells):
        spellings.setdefault(class_key(cell), set()).add(cell.strip())
    if merged := [" = ".join(sorted(same)) for same in spellings.values() if len(same) > 1]:
        logger.info(
            "Note: in %s these spellings are one class each: %s. --exact_labels keeps them apart.",
            where, listed(sorted(merged)),
        )  # fmt: skip
    return classes


def _refuse_amounts(cells: list[str], where: str) -> None:
    """Refuse labels that look like amounts, where the user has not named the task."""
    counts = Counter(map(class_key, cells))
    numbers = [key for key in counts if key not in MAYBE_MISSING]
    written = (cell for cell in set(cells) if class_key(cell) not in MAYBE_MISSING)
    if len(numbers) <= FEW_CLASSES or not all(map(is_number, written)):
        return
    has_fractions = not all(key.lstrip("+-").isdigit() for key in numbers)
    if has_fractions or len(cells) < FEW_SAMPLES * len(counts) or len(counts) > MAX_CLASSES:
        raise UserError(
            f"The labels in {where} are {len(counts):,} different numbers, such as "
            f"{listed(numbers[:3])}, which look like amounts. To predict a number, add --task "
            f"regression. If each is a class, add --task classification."
        )


def needs_float64(numbers: np.ndarray) -> bool:
    """Say whether numbers vary so little for their size that float32 would blur them."""
    known = numbers[~np.isnan(numbers)].astype(float)
    return len(known) > 0 and ROUNDING * (size := abs(known.mean())) < known.std() < BLURRED * size

"""Finds the columns of a table that would leak the labels: copies of them, and row numbers.

Row numbers leak because tables are often sorted by their label.
"""

import re

import numpy as np
import pandas as pd

from wilds_icon.data.labels import LabelEncoder, has_label
from wilds_icon.data.readers.cells import is_numeric, texts_of
from wilds_icon.data.samples import class_key

LEAST_ROWS = 20  # in fewer, a real feature may run from 1 to n by chance
MOST_PARTS = 10  # of a table that was joined from several, each with its own numbers
COUNTER = re.compile(
    r"(\w+ )*id|(row ?)?(index|idx)|level \d+|unnamed \d+|row ?(n|no|nr|num|number|name)?"
)
QUANTITY = re.compile(
    r"\b(age|count|cycle|day|depth|distance|dose|epoch|hour|length|minute|month|period|rank|"
    r"second|size|step|t|temperature|time|week|year)s?\b"
)


def label_copies(features: pd.DataFrame, labels: np.ndarray, encoder: LabelEncoder) -> list[str]:
    """Name the columns that only repeat these labels."""

    def repeats(column: pd.Series, rows: np.ndarray) -> bool:
        cells = texts_of(column.iloc[rows])
        if encoder.task == "classification":
            pairs = zip(cells, labels[rows], strict=True)
            return all(class_key(cell) == class_key(encoder.classes[x]) for cell, x in pairs)
        try:
            numbers = np.array(cells, labels.dtype)
        except ValueError:
            return False
        return bool((numbers[:, None] == labels[rows].reshape(len(rows), -1)).all(0).any())

    rows = np.flatnonzero(has_label(labels))
    return [name for name, x in features.items() if repeats(x, rows[:5]) and repeats(x, rows)]


def row_number_columns(labelled: pd.DataFrame, new_data: pd.DataFrame) -> list[str]:
    """Name the labelled data's columns that number its rows, unless no other would be left."""
    found = [name for name, cells in labelled.items() if _counts_rows(cells, new_data.get(name))]
    return found if len(found) < labelled.shape[1] else []


def _counts_rows(column: pd.Series, in_new_data: pd.Series | None) -> bool:
    """Say whether a column numbers the rows. Only one named as an index or id may skip some."""
    numbers = _whole_numbers(column)
    if numbers is None or len(numbers) < LEAST_ROWS:
        return False
    words = _words(str(column.name))
    if COUNTER.fullmatch(words):
        is_id = words.endswith("id")  # one that repeats is a patient's or a product's
        return _are_distinct(numbers, 1 if is_id else 0.9) or (not is_id and _restarts(numbers))
    if QUANTITY.search(words) or not _are_distinct(numbers):
        return False
    if in_new_data is None:
        return _is_count(numbers)
    new = _whole_numbers(in_new_data)
    if new is None or not _are_distinct(new):
        return False
    goes_on = np.ptp(new) == len(new) - 1 or (np.diff(new) > 0).all() or new.min() > numbers.max()
    return bool(_is_count(numbers) and goes_on) or _is_count(np.concatenate([numbers, new]))


def _words(name: str) -> str:
    """Spell `PassengerId` and `passenger_id` as `passenger id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _whole_numbers(column: pd.Series) -> np.ndarray | None:
    """Return the cells as numbers, if each is a whole one from 0 on."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return None
    for cells in (column.head(LEAST_ROWS), column):  # the first few rule out most columns
        parsed = cells if is_numeric(cells) else pd.to_numeric(cells.astype(str), errors="coerce")
        numbers = parsed.to_numpy(np.float64, na_value=np.nan)
        if not (np.isfinite(numbers) & (numbers >= 0) & (numbers == numbers.round())).all():
            return None
    return numbers


def _are_distinct(numbers: np.ndarray, share: float = 1) -> bool:
    return len(np.unique(numbers)) >= share * len(numbers)


def _is_count(numbers: np.ndarray) -> bool:
    """Say whether these are 0, 1, 2 and so on, or 1, 2, 3, in any order."""
    return bool(numbers.min() <= 1 and (np.diff(np.sort(numbers)) == 1).all())


def _restarts(numbers: np.ndarray) -> bool:
    """Say whether these are the row numbers of a few joined tables, in order or shuffled."""
    values, repeats = np.unique(numbers, return_counts=True)
    if len(values) < LEAST_ROWS:
        return False
    is_rising = (np.diff(numbers) > 0).mean() > 0.9
    is_shuffled = _is_count(values) and (np.diff(repeats) <= 0).all() and repeats[0] <= MOST_PARTS
    return bool(is_rising or is_shuffled)

"""Finds the columns of a table that only number its rows. A model would learn their order."""

import re

import numpy as np
import pandas as pd

from wilds_icon.data.readers.numbers import is_numeric

LEAST_ROWS = 20  # in fewer, a real feature may run from 1 to n by chance
MOST_PARTS = 10  # of a table that was joined from several, each with its own numbers
COUNTER = re.compile(
    r"(\w+ )*id|(row ?)?(index|idx)|level \d+|unnamed \d+|row ?(n|no|nr|num|number|name)?"
)
QUANTITY = re.compile(
    r"\b(age|count|cycle|day|depth|distance|dose|epoch|hour|length|minute|month|period|rank|"
    r"second|size|step|t|temperature|time|week|year)s?\b"
)


def row_counters(source: pd.DataFrame, target: pd.DataFrame) -> list[str]:
    """Name the labelled data's columns that number its rows, unless no other would be left."""
    found = [name for name, cells in source.items() if _counts_rows(cells, target.get(name))]
    return found if len(found) < source.shape[1] else []


def _counts_rows(column: pd.Series, in_target: pd.Series | None) -> bool:
    """A column that is named as an index or an id may have gaps. Any other must have none."""
    numbers = _whole_numbers(column)
    if numbers is None or len(numbers) < LEAST_ROWS:
        return False
    words = _words(str(column.name))
    if COUNTER.fullmatch(words):
        is_id = words.endswith("id")  # one that repeats is a patient's or a product's
        return _are_distinct(numbers, 1 if is_id else 0.9) or (not is_id and _restarts(numbers))
    if QUANTITY.search(words) or not _are_distinct(numbers):
        return False
    if in_target is None:
        return _is_count(numbers)
    new = _whole_numbers(in_target)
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
    """Say whether these are a few counts, one after another or shuffled together."""
    values, repeats = np.unique(numbers, return_counts=True)
    if len(values) < LEAST_ROWS:
        return False
    is_rising = (np.diff(numbers) > 0).mean() > 0.9
    is_shuffled = _is_count(values) and (np.diff(repeats) <= 0).all() and repeats[0] <= MOST_PARTS
    return bool(is_rising or is_shuffled)

"""Finds the header among the first rows of a CSV file or a sheet, and tidies the rows below."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from wilds_icon.data.readers.cells import as_text, texts_of
from wilds_icon.data.readers.numbers import MISSING, is_number
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

TITLE_ROWS = 10
FIRST_ROWS = 40
TOTALS = ("total", "totals", "grand total", "sum")
Rows = Sequence[Sequence[str]]
logger = logging.getLogger(__name__)


def find_header(splits: Mapping[str, Rows], expected: Sequence[str], path: Path) -> tuple[int, str]:
    """Return the number of rows above the header, and the separator that splits it.

    `splits` has the first rows as each separator splits them, the likeliest first. The header
    has the most of the `expected` names, or else is the first row shaped like the rows below it.
    """
    first = next(iter(splits))
    top = next((i for i, row in enumerate(splits[first]) if _filled(row)), None)
    if top is None:
        raise UserError(f"Cannot read {path}: it is empty.")
    keys = {class_key(name) for name in expected}
    named = {
        (above, separator): len(keys.intersection(map(class_key, rows[above])))
        for above in range(top, top + TITLE_ROWS + 1)
        for separator, rows in splits.items()
        if above < len(rows)
    }
    shaped = [(_header_by_shape(rows, top), separator) for separator, rows in splits.items()]
    by_shape = min(
        ((above, separator) for above, separator in shaped if above is not None),
        key=lambda found: found[0],
        default=None,
    )
    above, separator = max(named, key=named.__getitem__)
    if named[above, separator]:
        # A category may be called "text" too. Its row has numbers, and a header above it.
        has_numbers = any(map(is_number, splits[separator][above]))
        if not (by_shape and by_shape[0] < above and has_numbers and named[above, separator] == 1):
            return above, separator
    above, separator = by_shape or (top, max(splits, key=lambda mark: _width(splits[mark], top)))
    if _is_data(header := splits[separator][above]):
        raise UserError(
            f"{path} has no header: its first row is numbers ({listed(header[:5])[:60]}). Put a "
            f"row of names above it. If these are the names, add a column named id."
        )
    return above, separator


def tidy_rows(table: pd.DataFrame, above: int, path: Path) -> pd.DataFrame:
    """Drop blank rows, a closing code fence, and the header where joined files repeat it."""
    if above:
        logger.info("Note: the header of %s is its row %d.", path, above + 1)
    names = [_bare(name) for name in table.columns]
    if len(names) > 1 and not all(is_number(name) or not name for name in names):
        repeats = _rows_where(table, lambda place, text: _bare(text) == names[place])
        if len(repeats):
            logger.info("Note: %s repeats its header. Rows left out: %d.", path, len(repeats))
            table = table.drop(index=table.index[repeats])
    table = without_blank_rows(table)
    is_fenced = above and len(table) and "".join(map(as_text, table.iloc[-1])).strip() == "```"
    return table[:-1] if is_fenced else table


def check_edge_rows(table: pd.DataFrame, where: str) -> None:
    """Refuse a last row of totals, and point out a first row of units, in a table of features."""
    if len(table) < 3:
        return
    first, second, last = ([as_text(cell) for cell in table.iloc[row]] for row in (0, 1, -1))
    word = next(filter(str.strip, last), "")
    if (
        _bare(word).rstrip(":") in TOTALS
        and texts_of(table.iloc[:, last.index(word)]).count(word) == 1
    ):
        raise UserError(f'The last row of {where} opens with "{word}". Remove this row of totals.')
    if not any(map(is_number, first)) and sum(map(is_number, second)) > 1:
        logger.info(
            "Note: the first row of %s has no numbers. If it holds units, remove it.", where
        )


def without_blank_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows in which every cell is empty, and number the rest from 0."""
    blank = _rows_where(table, lambda _, text: not text.strip())
    return (table.drop(index=table.index[blank]) if len(blank) else table).reset_index(drop=True)


def _rows_where(table: pd.DataFrame, fits: Callable[[int, str], bool]) -> np.ndarray:
    """Find the rows whose every cell fits. Few are left to look at after the first column."""
    rows = np.arange(len(table))
    for place in range(table.shape[1]):
        if not len(rows):
            break
        rows = rows[[fits(place, text) for text in texts_of(table.iloc[:, place].iloc[rows])]]
    return rows


def _bare(name: str) -> str:
    return name.strip('\ufeff" \t').casefold()


def _filled(row: Sequence[str]) -> set[int]:
    return {place for place, cell in enumerate(row) if cell.strip()}


def _width(rows: Rows, place: int) -> int:
    return len(rows[place]) if place < len(rows) else 0


def _is_data(row: Sequence[str]) -> bool:
    """Say whether a row is all numbers, other than the 0, 1, 2 that pandas writes as names."""
    words = [word for cell in row for word in cell.lower().split()]
    if words == [str(place) for place in range(len(words))]:
        return False
    return any(map(is_number, words)) and all(is_number(word) or word in MISSING for word in words)


def _header_by_shape(rows: Rows, top: int) -> int | None:
    """Find the first row that is as wide as those below it, and names most of their columns."""
    filled = [_filled(row) for row in rows]
    title = None  # a row that will do, unless a row of words below it fits better
    for above in range(top, min(top + TITLE_ROWS + 1, len(rows))):
        row, below = rows[above], [i for i in range(above + 1, len(rows)) if filled[i]]
        if len(row) < 2 or not filled[above]:
            continue
        used = set().union(*(filled[i] for i in below))
        unnamed = used - filled[above] - {0}  # an index has no name
        alike = sum(len(rows[i]) >= len(row) > max(filled[i]) for i in below)
        if 2 * alike < len(below) or 2 * len(unnamed) >= max(len(used), 1):
            continue
        doubtful = bool(unnamed) or (bool(below) and below[0] > above + 1)
        if title is not None:
            return title if doubtful or any(map(is_number, row)) else above
        if above > top and _is_data(row):
            return None
        if not doubtful:
            return above
        title = above
    return title

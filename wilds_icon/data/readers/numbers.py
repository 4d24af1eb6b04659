"""Reads numbers as people write them: with a decimal point or comma, and marks for gaps."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

from wilds_icon.data.readers.cells import as_text
from wilds_icon.errors import UserError

MISSING = (
    "", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "na", "n/a", "n.a.", "n.a",
    "<na>", "#n/a", "#na", "nan", "-nan", "null", "(null)", "none", "nil", "missing", r"\n",
    "#div/0!", "#value!", "#num!", "#null!",
)  # fmt: skip
BOOLEANS = ("false", "true")
SPACES = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
MARKS = {"point": (".", ","), "comma": (",", ".")}  # before decimals, and between thousands
FIRST_CELLS = 32
logger = logging.getLogger(__name__)


def _pattern(mark: str, between: str) -> str:
    thousands = rf"[1-9]\d{{0,2}}(?:[{between}{SPACES}]\d{{3}})+"
    lakhs = rf"[1-9]\d?(?:[{between}]\d\d)+[{between}]\d{{3}}"
    digits = rf"(?:\d+|{thousands}|{lakhs})(?:[{mark}]\d+)?|\d+[{mark}]|[{mark}]\d+"
    scientific = rf"(?:\d+[{mark}]?\d*|[{mark}]\d+)[eE][+-]?\d+"
    return rf"^[+-]?(?:{digits}|{scientific}|inf|infinity)$"


PATTERNS = {name: _pattern(*marks) for name, marks in MARKS.items()}
NUMBER = re.compile("|".join(PATTERNS.values()), re.ASCII)


def numbers_of(cells: pd.Series | Sequence[str], decimal: str, where: str) -> np.ndarray:
    """Read one column as float64, with NaN where a cell is missing.

    `decimal` is "point", "comma" or "auto". A cell that is no finite number is refused.
    """
    column = cells if isinstance(cells, pd.Series) else pd.Series(list(cells), dtype=object)
    (numbers,) = numbers_in([column], decimal, where)
    return numbers


def marks_shown(columns: Iterable[pd.Series]) -> set[str]:
    """Find the decimal marks that columns of numbers leave no doubt of."""
    written = (_written(column)[0] for column in columns if not is_numeric(column))
    return {mark for texts in written if (mark := _mark_shown(texts))}


def numbers_in(
    columns: Sequence[pd.Series], decimal: str, where: str, *, unless_shown: bool = False
) -> Iterator[np.ndarray]:
    """Read a table's columns as `numbers_of` does. One may tell what another's 1,234 means.

    With `unless_shown`, `decimal` only settles what the table itself leaves open.
    """
    shown_by_table = cache(lambda: marks_shown(columns))
    for column in columns:
        if is_numeric(column):
            numbers = column.to_numpy(np.float64, na_value=np.nan)
        else:
            texts, held = _written(column)
            mark = _mark_shown(texts) if decimal == "auto" or unless_shown else decimal
            if mark is None and _any(pc.match_substring_regex(texts, r"\d[.,]\d")):
                if len(shown := shown_by_table()) == 1:
                    (mark,) = shown
                else:
                    mark = _mark_assumed(column, texts, where) if decimal == "auto" else decimal
            numbers = _parse(column, texts, mark or "point", where)
            numbers = numbers if held is None else np.where(np.isnan(held), numbers, held)
        if (infinite := np.isinf(numbers)).any():
            refuse_cell(column, infinite, where, "is not a finite number. Correct it, or empty it.")
        yield numbers


def is_numeric(column: pd.Series) -> bool:
    """Say whether a column is stored as numbers or booleans, rather than as text."""
    return column.dtype.kind in "biuf"


def is_number(text: str) -> bool:
    """Say whether a text is a number, with either decimal mark."""
    return bool(NUMBER.match(text.strip().replace("\N{MINUS SIGN}", "-")))


def sort_cells(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Mark the cells that are numbers, and those that are neither numbers nor missing.

    True and false count as numbers only where the column has no other words.
    """
    texts, held = _written(column)
    number = np.zeros(len(column), bool) if held is None else ~np.isnan(held)
    for mark in MARKS:
        if (plain := _plain(texts, mark)) is not None:
            return number | ~np.isnan(plain), np.zeros_like(number)
    texts = _tidy(texts)
    number |= _mask(pc.match_substring_regex(texts, NUMBER.pattern))
    other = ~number & _mask(pc.is_valid(texts))
    boolean = _mask(pc.is_in(texts, pa.array(BOOLEANS)))
    return (number, other) if (other & ~boolean).any() else (number | boolean, other & ~boolean)


def refuse_cell(column: pd.Series, wrong: np.ndarray, where: str, cause: str) -> NoReturn:
    """Refuse the first of the cells that `wrong` marks, by its column, row and value."""
    row = int(wrong.argmax())
    named = "" if column.name is None else f"column {column.name}, "
    value = str(column.iloc[row]).strip()[:60]
    raise UserError(f'In {where}, {named}data row {row} (from 0): "{value}" {cause}')


def _written(column: pd.Series) -> tuple[pa.Array, np.ndarray | None]:
    """Split a column into its text, and the numbers that a sheet or JSON holds among the text."""
    if isinstance(column.dtype, pd.StringDtype):
        return pa.array(column.array), None
    cells = column.tolist()
    held = [cell if isinstance(cell, Real | Decimal) else np.nan for cell in cells]
    texts = [None if isinstance(cell, Real | Decimal) else as_text(cell) for cell in cells]
    return pa.array(texts, pa.large_string()), np.array(held, np.float64)


def _plain(texts: pa.Array, mark: str) -> np.ndarray | None:
    """Read numbers as programs write them, which is quick. Return None for any other column."""
    if mark == "comma":
        if _any(pc.match_substring(texts, ".")):
            return None
        texts = pc.replace_substring(texts, ",", ".")
    with suppress(pa.ArrowInvalid):
        pc.cast(texts[:FIRST_CELLS], pa.float64())  # each cell that fails is slow
        return np.asarray(pc.cast(texts, pa.float64()))
    return None


def _tidy(texts: pa.Array) -> pa.Array:
    """Trim and lower the texts, and make the missing ones null."""
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    texts = pc.if_else(pc.is_in(texts, pa.array(MISSING)), None, texts)
    return pc.replace_substring(texts, "\N{MINUS SIGN}", "-")


def _mask(found: pa.Array) -> np.ndarray:
    return np.asarray(pc.fill_null(found, False))


def _any(found: pa.Array) -> bool:
    return bool(pc.any(found).as_py())


def _mark_shown(texts: pa.Array) -> str | None:
    """Find the decimal mark from cells that only one mark can explain, such as 0,5."""
    first = [text for text in texts[:FIRST_CELLS].to_pylist() if text]
    for mark, (sign, _) in MARKS.items():
        if any(re.fullmatch(rf"-?\d+[{sign}](\d\d?|\d{{4,}})", text) for text in first):
            return mark
    if not _any(pc.match_substring_regex(texts, "[.,]")):
        return None
    texts = _tidy(texts)
    point, comma = (_mask(pc.match_substring_regex(texts, PATTERNS[mark])) for mark in MARKS)
    lead = int(point.sum()) - int(comma.sum())
    return None if (point == comma).all() else "point" if lead >= 0 else "comma"


def _mark_assumed(column: pd.Series, texts: pa.Array, where: str) -> str:
    """Choose the point where nothing tells, unless the column gives reason for doubt.

    A comma always does. So does 1.234 beside 987.
    """
    texts = _tidy(texts)
    mark = "," if _any(pc.match_substring(texts, ",")) else "."
    unclear = _mask(pc.match_substring_regex(texts, rf"^[+-]?\d+[{mark}]\d{{3}}$"))
    if unclear.any() and (mark == "," or _any(pc.match_substring_regex(texts, r"^[+-]?\d{3}$"))):
        cause = f'may have decimals or thousands after its "{mark}", and nothing else tells which.'
        refuse_cell(column, unclear, where, f"{cause} Give --decimal point or --decimal comma.")
    if unclear.any():
        logger.info(
            "Note: in %s, %s is read as having decimals. If the point marks thousands, give "
            "--decimal comma.",
            where,
            texts[int(unclear.argmax())],
        )
    return "point"


def _parse(column: pd.Series, texts: pa.Array, mark: str, where: str) -> np.ndarray:
    if (plain := _plain(texts, mark)) is not None:
        return plain
    texts = _tidy(texts)
    for value, word in enumerate(BOOLEANS):
        texts = pc.if_else(pc.equal(texts, word), str(value), texts)
    wrong = _mask(pc.invert(pc.match_substring_regex(texts, PATTERNS[mark])))
    if wrong.any():
        cause = "is not a number. Correct it, or empty it."
        if is_number(texts[int(wrong.argmax())].as_py()):
            cause = f"is not a number with a decimal {mark}. Correct it, or see --decimal."
        refuse_cell(column, wrong, where, cause)
    before_decimals, between = MARKS[mark]
    texts = pc.replace_substring_regex(texts, f"[{between}{SPACES}]", "")
    return np.asarray(pc.cast(pc.replace_substring(texts, before_decimals, "."), pa.float64()))

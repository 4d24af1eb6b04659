"""Reads a table's cells as text or as numbers, and finds its columns by name.

Numbers are read as people write them: with a decimal point or comma, with separators between the
thousands, and with marks such as NA where a value is missing.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.compute as pc  # type: ignore[import-untyped]

from wilds_icon.data.readers.folders import IMAGE_SUFFIXES
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

LIST_TYPES = (list, tuple, np.ndarray)


# What people and programs write for a missing value, in lower case.
MISSING = (
    "", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "na", "n/a", "n.a.", "n.a",
    "<na>", "#n/a", "#na", "nan", "-nan", "null", "(null)", "none", "nil", "missing", r"\n",
    "#div/0!", "#value!", "#num!", "#null!",
)  # fmt: skip
BOOLEANS = ("false", "true")
THOUSANDS_SPACES = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
DECIMAL_MARKS = {"point": (".", ","), "comma": (",", ".")}  # before decimals, and between thousands
FIRST_CELLS = 32  # enough to rule out most columns cheaply
logger = logging.getLogger(__name__)


def _number_pattern(mark: str, between: str) -> str:
    """Build the pattern of a number with this decimal mark, and `between` its thousands."""
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    thousands = rf"[1-9]\d{{0,2}}(?:[{between}{THOUSANDS_SPACES}]\d{{3}})+"
    lakhs = rf"[1-9]\d?(?:[{between}]\d\d)+[{between}]\d{{3}}"
    return rf"^[+-]?(?:({plain})|(?:{thousands}|{lakhs})(?:[{mark}]\d+)?|inf|infinity)$"


PATTERNS = {name: _number_pattern(*marks) for name, marks in DECIMAL_MARKS.items()}
NUMBER = re.compile("|".join(PATTERNS.values()), re.ASCII)


def texts_of(column: pd.Series) -> list[str]:
    """Return each cell as text, and "" for a missing one."""
    if isinstance(column.dtype, pd.StringDtype):
        return column.fillna("").tolist()
    return [as_text(cell) for cell in column.tolist()]


def as_text(cell: Any) -> str:
    """Turn a cell into text. JSON and Parquet make floats of whole numbers beside a gap."""
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def column_positions(headers: Sequence[str], name: str) -> list[int]:
    """Find the columns with exactly this name, or else those that differ in case or spaces."""
    key = class_key(name)
    return [i for i, header in enumerate(headers) if header == name] or [
        i for i, header in enumerate(headers) if class_key(header) == key
    ]


def find_column(table: pd.DataFrame, name: str, where: object, flag: str) -> pd.Series:
    """Return the one column with this name, or refuse the table and point the user to `flag`."""
    places = column_positions(table.columns.tolist(), name)
    if len(places) != 1:
        raise UserError(
            f"{where} has {len(places) or 'no'} columns named {name}. Its header is: "
            f"{listed(header[:40] for header in table.columns)}. Name one with {flag}."
        )
    return table.iloc[:, places[0]]


def are_image_paths(texts: Iterable[str]) -> bool:
    """Say whether nearly all the texts that are not blank end in an image's suffix."""
    suffixes = tuple(IMAGE_SUFFIXES)
    fitting = [text.strip().lower().endswith(suffixes) for text in texts if text.strip()]
    return sum(fitting) > 0.8 * len(fitting)


def is_index(header: str) -> bool:
    """Say whether a column has no name, or one that pandas gives to a saved index."""
    return bool(re.fullmatch(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__", header.strip()))


def parse_numbers(cells: pd.Series | Sequence[str], decimal: str, where: str) -> np.ndarray:
    """Read one column as float64, with NaN where a cell is missing.

    `decimal` is "point", "comma" or "auto". A cell that is no finite number is refused.
    """
    column = cells if isinstance(cells, pd.Series) else pd.Series(list(cells), dtype=object)
    (numbers,) = parse_columns([column], decimal, where)
    return numbers


def decimal_marks_in(columns: Iterable[pd.Series]) -> set[str]:
    """Find the decimal marks that these columns unambiguously use."""
    written = (_texts_and_numbers(column)[0] for column in columns if not is_numeric(column))
    return {mark for texts in written if (mark := _evident_mark(texts))}


def parse_columns(
    columns: Sequence[pd.Series], decimal: str, where: str, *, as_default: bool = False
) -> Iterator[np.ndarray]:
    """Read each of a table's columns as `parse_numbers` does.

    One column's decimal mark may settle what 1,234 means in another. With `as_default`, `decimal`
    applies only where the table itself shows no mark.
    """
    marks_of_table = cache(lambda: decimal_marks_in(columns))
    for column in columns:
        if is_numeric(column):
            numbers = column.to_numpy(np.float64, na_value=np.nan)
        else:
            texts, stored = _texts_and_numbers(column)
            mark = _evident_mark(texts) if decimal == "auto" or as_default else decimal
            if mark is None and _any(pc.match_substring_regex(texts, r"\d[.,]\d")):
                if len(shown := marks_of_table()) == 1:
                    (mark,) = shown
                else:
                    mark = _assume_mark(column, texts, where) if decimal == "auto" else decimal
            numbers = _parse(column, texts, mark or "point", where)
            numbers = numbers if stored is None else np.where(np.isnan(stored), numbers, stored)
        if (infinite := np.isinf(numbers)).any():
            refuse_cell(column, infinite, where, "is not a finite number. Correct it, or empty it.")
        yield numbers


def is_numeric(column: pd.Series) -> bool:
    """Say whether a column is stored as numbers or booleans, rather than as text."""
    return column.dtype.kind in "biuf"


def is_number(text: str) -> bool:
    """Say whether a text is a number, with either decimal mark."""
    return bool(NUMBER.match(text.strip().replace("\N{MINUS SIGN}", "-")))


def is_plain_number(text: str) -> bool:
    """Say whether a text is a finite number with nothing between its thousands."""
    matches = (re.match(pattern, text) for pattern in PATTERNS.values())
    return any(match and match[1] for match in matches)


def classify_cells(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks: the cells that are numbers, and those that are neither these nor missing.

    True and false count as numbers only where the column has no other words.
    """
    texts, stored = _texts_and_numbers(column)
    number = np.zeros(len(column), bool) if stored is None else ~np.isnan(stored)
    for mark in DECIMAL_MARKS:
        if (plain := _parse_quickly(texts, mark)) is not None:
            return number | ~np.isnan(plain), np.zeros_like(number)
    texts = _tidy(texts)
    number |= _mask(pc.match_substring_regex(texts, NUMBER.pattern))
    other = ~number & _mask(pc.is_valid(texts))
    boolean = _mask(pc.is_in(texts, pa.array(BOOLEANS)))
    return (number, other) if (other & ~boolean).any() else (number | boolean, other & ~boolean)


def refuse_cell(column: pd.Series, wrong: np.ndarray, where: str, cause: str) -> NoReturn:
    """Refuse the first cell that `wrong` marks, naming its column, row and value."""
    row = int(wrong.argmax())
    named = "" if column.name is None else f"column {column.name}, "
    value = str(column.iloc[row]).strip()[:60]
    raise UserError(f'In {where}, {named}data row {row} (from 0): "{value}" {cause}')


def _texts_and_numbers(column: pd.Series) -> tuple[pa.Array, np.ndarray | None]:
    """Split a column into its text, and the numbers that a sheet or JSON holds among the text."""
    if isinstance(column.dtype, pd.StringDtype):
        return pa.array(column.array), None
    cells = column.tolist()
    stored = [cell if isinstance(cell, Real | Decimal) else np.nan for cell in cells]
    texts = [None if isinstance(cell, Real | Decimal) else as_text(cell) for cell in cells]
    return pa.array(texts, pa.large_string()), np.array(stored, np.float64)


def _parse_quickly(texts: pa.Array, mark: str) -> np.ndarray | None:
    """Let Arrow parse numbers as programs write them. Return None if any cell is otherwise."""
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


def _evident_mark(texts: pa.Array) -> str | None:
    """Find the decimal mark from cells that only one mark can explain, such as 0,5."""
    first = [text for text in texts[:FIRST_CELLS].to_pylist() if text]
    for mark, (sign, _) in DECIMAL_MARKS.items():
        if any(re.fullmatch(rf"-?\d+[{sign}](\d\d?|\d{{4,}})", text) for text in first):
            return mark
    if not _any(pc.match_substring_regex(texts, "[.,]")):
        return None
    texts = _tidy(texts)
    point, comma = (
        _mask(pc.match_substring_regex(texts, PATTERNS[mark])) for mark in DECIMAL_MARKS
    )
    lead = int(point.sum()) - int(comma.sum())
    return None if (point == comma).all() else "point" if lead >= 0 else "comma"


def _assume_mark(column: pd.Series, texts: pa.Array, where: str) -> str:
    """Assume a decimal point where nothing shows the mark, or refuse a doubtful column.

    1,234 is always doubtful. 1.234 is doubtful beside a number such as 987.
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
    """Parse texts with this decimal mark, or refuse the first that is no number."""
    if (plain := _parse_quickly(texts, mark)) is not None:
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
    before_decimals, between = DECIMAL_MARKS[mark]
    texts = pc.replace_substring_regex(texts, f"[{between}{THOUSANDS_SPACES}]", "")
    return np.asarray(pc.cast(pc.replace_substring(texts, before_decimals, "."), pa.float64()))

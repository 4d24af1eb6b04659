"""Reads CSV and TSV files, with every cell as text.

pandas parses the rows. This file opens the text, finds the separator and the header, and refuses
rows that pandas would misread. Excel's sheets share the search for the header.
"""

import codecs
import csv
import gzip
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import pandas as pd

from wilds_icon.data.readers.cells import MISSING, as_text, is_number, texts_of
from wilds_icon.data.readers.limits import check_size, long_cells, max_rows
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

DAMAGE = (OSError, EOFError, zlib.error, csv.Error)  # what a damaged text file raises
# A comma is last, as it also occurs within cells. With one column, it is part of the text.
SEPARATORS = ("\t", ";", "|", ",")
TITLE_ROWS = 10  # the most that may stand above the header
FIRST_ROWS = 40  # those that are read to find the header and the kind of data
Rows = Sequence[Sequence[str]]
logger = logging.getLogger(__name__)


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Open a text file, which may be gzipped. The default encoding is UTF-8."""
    try:
        codec = codecs.lookup(encoding or "utf-8").name
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from error
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig" if codec == "utf-8" else codec) as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding, "
            f"as in --encoding cp1252 or --encoding utf-16."
        ) from error


def encoding_of(path: Path, usual: str | None) -> str | None:
    """Return the `usual` encoding, or None for a file that is evidently UTF-8.

    Text in another encoding is hardly ever valid UTF-8, unless it is all ASCII or is UTF-16, which
    has zero bytes.
    """
    if usual is None or not path.is_file():
        return usual
    is_ascii = True
    try:
        with open_text(path, None) as file:
            for block in iter(lambda: file.read(2**20), ""):
                if "\0" in block:
                    return usual
                is_ascii &= block.isascii()
        with path.open("rb") as raw:
            is_ascii &= raw.read(3) != codecs.BOM_UTF8
    except (UserError, *DAMAGE):  # the reader reports any damage
        return usual
    # Some encodings, such as ISO-2022-JP, spell their letters in ASCII.
    return usual if is_ascii and b"a,".decode(usual, "replace") == "a," else None


class Layout(NamedTuple):
    """How a file is read: its separator, its header, and the number of rows `above` that."""

    path: Path
    encoding: str | None
    separator: str
    above: int
    header: list[str]


@long_cells
def peek_csv(path: Path, expected: Sequence[str], encoding: str | None) -> pd.DataFrame:
    """Read the header and the first few rows."""
    layout, rows = _find_layout(path, expected, encoding)
    width = len(layout.header)
    return pd.DataFrame([(row + [""] * width)[:width] for row in rows], columns=layout.header)


@long_cells
def read_csv(path: Path, expected: Sequence[str], encoding: str | None) -> pd.DataFrame:
    """Read the rows below the header, once their number and their quotes have been checked."""
    layout, _ = _find_layout(path, expected, encoding)
    quoted = _check_rows(layout, quoted=True)
    if not quoted:
        _check_rows(layout, quoted=False)
    places = range(len(layout.header))
    with open_text(path, encoding) as file:
        _skip_rows(file, layout, layout.above)
        table = pd.read_csv(
            file,
            sep=layout.separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            header=None,
            usecols=places,
            dtype="string[pyarrow]",
            na_filter=False,
            skip_blank_lines=False,
            engine="python" if _has_nul(layout) else "c",  # the C parser ends a cell at a NUL
        )
    return drop_filler_rows(table[1:].set_axis(layout.header, axis=1), layout.above, path)


def _find_layout(
    path: Path, expected: Sequence[str], encoding: str | None
) -> tuple[Layout, list[list[str]]]:
    """Return the layout, and the first rows below the header."""
    splits = {}
    for separator in SEPARATORS:
        with open_text(path, encoding) as file:
            lines = islice(file, 50 * FIRST_ROWS)  # in case a quote is never closed
            splits[separator] = list(islice(csv.reader(lines, delimiter=separator), FIRST_ROWS))
    above, separator = find_header(splits, expected, path)
    header, *rows = splits[separator][above:]
    check_size(0, len(header), path)
    return Layout(path, encoding, separator, above, header), rows


def _skip_rows(file: IO[str], layout: Layout, count: int) -> int:
    """Move past some rows, and return the number of their lines."""
    reader = csv.reader(file, delimiter=layout.separator)
    list(islice(reader, count))
    return reader.line_num


def _has_nul(layout: Layout) -> bool:
    with open_text(layout.path, layout.encoding) as file:
        return any("\0" in block for block in iter(lambda: file.read(2**20), ""))


def _check_rows(layout: Layout, *, quoted: bool) -> bool:
    """Refuse too many rows, or a row with too many cells, without holding the file in memory.

    Return False for a TSV whose quotes are part of its texts, as TSV is often written.
    """
    path, separator, width = layout.path, layout.separator, len(layout.header)
    rows, limit, first_short = 0, max_rows(width), 0
    multiline: list[bool] = []  # for each row of several lines: could each line be a row?
    with open_text(path, layout.encoding) as file:
        above = _skip_rows(file, layout, layout.above + 1)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        reader = csv.reader(file, delimiter=separator, quoting=quoting, strict=True)
        line = above + 1  # on which the next row starts
        try:
            for cells in reader:
                if "".join(cells[width:]).strip():
                    raise csv.Error(f"{len(cells)} cells, where the header has {width}")
                text = separator.join(cells)
                if above + reader.line_num > line:
                    lines = text.split("\n")
                    multiline.append(lines[0].count("\t") == lines[-1].count("\t") == width - 1)
                if text.strip():
                    rows += 1
                    if rows > limit:
                        check_size(rows, width, path)
                    if not first_short and "".join(layout.header[len(cells) :]):
                        first_short = line
                line = above + reader.line_num + 1
        except csv.Error as error:
            if quoted and separator == "\t":
                return False
            raise UserError(
                f"Cannot read {path}: line {line}: {error}. A cell with a {separator!r}, a quote "
                f"or a line break must stand in quotes."
            ) from error
    if separator == "\t" and multiline and all(multiline):
        if width > 1:
            logger.info("Note: each line of %s is read as a row, and its quotes as text.", path)
            return False
        logger.info(
            "Note: in %s, quotes join several lines into one row (%d such rows). If each line is "
            "a row, save the table with a second column.",
            path, len(multiline),
        )  # fmt: skip
    if first_short:
        logger.info(
            "Note: some rows of %s have fewer cells than its header, first on line %d. Their last "
            "cells count as empty.",
            path, first_short,
        )  # fmt: skip
    return True


def find_header(splits: Mapping[str, Rows], expected: Sequence[str], path: Path) -> tuple[int, str]:
    """Return the number of rows above the header, and the separator that splits it.

    `splits` has the first rows as each separator splits them, the likeliest first. The header
    has the most of the `expected` names, or else is the first row shaped like the rows below it.
    """
    first = next(iter(splits))
    top = next((i for i, row in enumerate(splits[first]) if _filled_cells(row)), None)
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


def drop_filler_rows(table: pd.DataFrame, above: int, path: Path) -> pd.DataFrame:
    """Drop blank rows, a closing code fence, and the header where joined files repeat it."""
    if above:
        logger.info("Note: the header of %s is its row %d.", path, above + 1)
    names = [bare_name(name) for name in table.columns]
    if len(names) > 1 and not all(is_number(name) or not name for name in names):
        repeats = _rows_where(table, lambda place, text: bare_name(text) == names[place])
        if len(repeats):
            logger.info("Note: %s repeats its header. Rows left out: %d.", path, len(repeats))
            table = table.drop(index=table.index[repeats])
    table = without_blank_rows(table)
    is_fenced = above and len(table) and "".join(map(as_text, table.iloc[-1])).strip() == "```"
    return table[:-1] if is_fenced else table


def without_blank_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows in which every cell is empty, and number the rest from 0."""
    blank = _rows_where(table, lambda _, text: not text.strip())
    return (table.drop(index=table.index[blank]) if len(blank) else table).reset_index(drop=True)


def _rows_where(table: pd.DataFrame, fits: Callable[[int, str], bool]) -> np.ndarray:
    """Find the rows in which every cell `fits`, which takes its position and its text."""
    rows = np.arange(len(table))
    for place in range(table.shape[1]):
        if not len(rows):
            break
        rows = rows[[fits(place, text) for text in texts_of(table.iloc[:, place].iloc[rows])]]
    return rows


def bare_name(name: str) -> str:
    """Strip a name of case, quotes, spaces and a byte-order mark."""
    return name.strip('\ufeff" \t').casefold()


def _filled_cells(row: Sequence[str]) -> set[int]:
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
    filled = [_filled_cells(row) for row in rows]
    title = None  # a doubtful header, which is a title if a row of words below it fits better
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

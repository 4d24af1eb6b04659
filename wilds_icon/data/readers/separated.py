"""Reads CSV and TSV files. Every cell is text."""

import csv
import logging
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import pandas as pd

from wilds_icon.data.readers.headers import FIRST_ROWS, find_header, tidy_rows
from wilds_icon.data.readers.opening import open_text
from wilds_icon.data.readers.raised_limits import long_cells
from wilds_icon.data.readers.table_limits import check_size, most_rows
from wilds_icon.errors import UserError

# A comma is last, as it also occurs within cells. With one column, it is part of the text.
SEPARATORS = ("\t", ";", "|", ",")
logger = logging.getLogger(__name__)


class Layout(NamedTuple):
    """A file's separator and header, and the rows above that."""

    path: Path
    encoding: str | None
    separator: str
    above: int
    header: list[str]


@long_cells
def peek_separated(path: Path, expected: Sequence[str], encoding: str | None) -> pd.DataFrame:
    """Read the header and the first few rows."""
    layout, rows = _find_layout(path, expected, encoding)
    width = len(layout.header)
    return pd.DataFrame([(row + [""] * width)[:width] for row in rows], columns=layout.header)


@long_cells
def read_separated(path: Path, expected: Sequence[str], encoding: str | None) -> pd.DataFrame:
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
            engine="python" if _has_nul(layout) else "c",  # C would end a text there
        )
    return tidy_rows(table[1:].set_axis(layout.header, axis=1), layout.above, path)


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
    """Refuse too many rows, or a row with too many cells, without keeping any.

    Return False for a TSV whose quotes are part of its texts, as TSV is often written.
    """
    path, separator, width = layout.path, layout.separator, len(layout.header)
    rows, limit, short = 0, most_rows(width), 0
    spanning: list[bool] = []  # for each row of several lines: could each line be a row?
    with open_text(path, layout.encoding) as file:
        number = _skip_rows(file, layout, layout.above + 1)
        for line in file:
            lines = [line]
            try:
                count = _count_cells(lines, file, layout, quoted=quoted)
            except csv.Error as error:
                if quoted and separator == "\t":
                    return False
                raise UserError(
                    f"Cannot read {path}: line {number + 1}: {error}. A cell with a {separator!r}, "
                    f"a quote or a line break must stand in quotes."
                ) from error
            if len(lines) > 1:
                spanning.append(line.count("\t") == lines[-1].count("\t") == width - 1)
            if not line.isspace():
                rows += 1
                if rows > limit:
                    check_size(rows, width, path)
                if count < width and not short and "".join(layout.header[count:]):
                    short = number + 1
            number += len(lines)
    if separator == "\t" and spanning and all(spanning):
        if width > 1:
            logger.info("Note: each line of %s is read as a row, and its quotes as text.", path)
            return False
        logger.info(
            "Note: in %s, quotes join several lines into one row (%d such rows). If each line is "
            "a row, save the table with a second column.",
            path,
            len(spanning),
        )
    if short:
        logger.info(
            "Note: some rows of %s have fewer cells than its header, first on line %d. Their last "
            "cells count as empty.",
            path,
            short,
        )
    return True


def _count_cells(lines: list[str], file: IO[str], layout: Layout, *, quoted: bool) -> int:
    """Count the cells of the row that opens with `lines[0]`, and add its other lines to `lines`."""
    line, separator, width = lines[0], layout.separator, len(layout.header)
    if quoted and '"' in line:
        both = chain([line], _kept_in(lines, file))
        cells = next(csv.reader(both, delimiter=separator, strict=True))
    elif (count := line.count(separator) + 1) <= width:
        return count
    else:
        cells = line.split(separator)
    if "".join(cells[width:]).strip():
        raise csv.Error(f"{len(cells)} cells, where the header has {width}")
    return len(cells)


def _kept_in(lines: list[str], file: IO[str]) -> Iterator[str]:
    """Yield the file's next lines, and add those that are taken to `lines`."""
    for line in file:
        lines.append(line)
        yield line

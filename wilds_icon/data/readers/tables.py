"""Reads a table in any of its formats: CSV, TSV, Excel, JSON, Parquet or NumPy's."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.arrays import read_arrays
from wilds_icon.data.readers.cells import as_text
from wilds_icon.data.readers.csv_files import (
    DAMAGE,
    FIRST_ROWS,
    TITLE_ROWS,
    drop_filler_rows,
    find_header,
    open_text,
    peek_csv,
    read_csv,
)
from wilds_icon.data.readers.folders import suffix_of
from wilds_icon.data.readers.limits import check_size
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, as_user_error

SEPARATED = (".csv", ".tsv", ".tab", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
RECORDS = (*JSON, ".parquet")
ARRAYS = (".npy", ".npz")
SUFFIXES = (*SEPARATED, ".xlsx", *RECORDS, *ARRAYS)


BLOCK = 2**22  # characters of JSON that are read at once
AS_WRITTEN = {"dtype": False, "convert_axes": False, "precise_float": True}
BETWEEN_RECORDS = re.compile(r"[\s,]*")
RAW_CELLS = {"header": None, "dtype": object, "na_filter": False}
logger = logging.getLogger(__name__)


def read_table(
    path: Path, expected: Sequence[str], encoding: str | None = None, *, peek: bool = False
) -> pd.DataFrame:
    """Read a table, with text for its columns' names and its rows numbered from 0.

    The `expected` names help to find the header; none of them need be there. The cells of a CSV
    are text, and other formats keep their types. With `peek`, the first few rows are enough.
    """
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        raise UserError(
            f"{path} is not a folder of images, nor a table that we read ({', '.join(SUFFIXES)}; "
            f"text also as .gz). Save it as CSV."
        )
    form = "as an array of records, or as one JSON object on each line" * (suffix in JSON)
    with reporting_damage(path, form):
        if suffix in SEPARATED:
            table = (peek_csv if peek else read_csv)(path, expected, encoding)
        elif suffix in JSON:
            table = _read_json(path, encoding, peek=peek)
        elif suffix in ARRAYS:
            table = read_arrays(path, ReadOptions())
        elif suffix == ".xlsx":
            table = _read_sheet(path, expected, peek=peek)
        else:
            table = _read_parquet(path, peek=peek)
    return plain_frame(table, expected, path)


def plain_frame(table: pd.DataFrame, expected: Sequence[str], where: object) -> pd.DataFrame:
    """Return a shallow copy whose columns' names are text, and whose rows are numbered from 0.

    An index becomes a column only if its name is `id` or one of `expected`.
    """
    check_size(len(table), table.shape[1], where)
    keys = {class_key(name) for name in (*expected, "id")}
    levels = [
        name
        for name in table.index.names
        if name is not None and class_key(str(name)) in keys and name not in table.columns
    ]
    table = table.reset_index(levels) if levels else table.copy(deep=False)
    table.index = pd.RangeIndex(len(table))
    table.columns = [str(name) for name in table.columns.tolist()]
    return table


def reporting_damage(path: Path, form: str = "") -> AbstractContextManager[None]:
    """Turn a library's failure to read the file into a `UserError` that names it."""
    in_workbooks = (BadZipFile, KeyError, SyntaxError)  # no archive, a lost part, or broken XML
    return as_user_error(f"Cannot read {path} {form}".rstrip(), *DAMAGE, *in_workbooks)


def _read_parquet(path: Path, *, peek: bool = False) -> pd.DataFrame:
    """Read a Parquet file; with `peek`, only its first rows."""
    with pq.ParquetFile(path) as file:
        about = file.metadata
        check_size(about.num_rows, about.num_columns, path)
        groups = map(about.row_group, range(about.num_row_groups))
        cells = sum(
            group.column(i).num_values for group in groups for i in range(group.num_columns)
        )
        check_size(about.num_rows, cells // max(about.num_rows, 1), path)  # with those of lists
        if peek and about.num_rows:
            return next(file.iter_batches(FIRST_ROWS)).to_pandas()
    return pd.read_parquet(path)


def _read_json(path: Path, encoding: str | None, *, peek: bool = False) -> pd.DataFrame:
    """Read an array of records, or a record on each line; with `peek`, only the first ones."""
    with open_text(path, encoding) as file:
        start = file.read(BLOCK).lstrip()
        lines = not start.startswith("[")
        first = _first_records(start if lines else start[1:])
        if peek and len(first) > 1:
            return pd.DataFrame(first)
        if first and first[0]:
            _check_record_count(first[0], chain([start], iter(lambda: file.read(BLOCK), "")), path)
        file.seek(0)
        table = pd.read_json(file, lines=lines, **AS_WRITTEN)
    if lines and len(table) == 1 and suffix_of(path) == ".json":
        _refuse_nested(table.iloc[0], path)
    return table


def _check_record_count(first: dict, blocks: Iterable[str], path: Path) -> None:
    """Refuse too many records without parsing them, by counting the first one's first key."""
    key = re.compile(re.escape(json.dumps(next(iter(first)), ensure_ascii=False)) + r"\s*:")
    in_each = len(key.findall(json.dumps(first, ensure_ascii=False)))
    width = sum(len(cell) if _is_vector(cell) else 1 for cell in first.values())
    found = 0
    for block in blocks:
        found += len(key.findall(block))
        check_size(found // in_each, width, path)


def _is_vector(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(item, float) for item in cell)


def _first_records(text: str) -> list[dict]:
    """Decode the whole records with which a text opens. The full read reports any fault."""
    records: list[dict] = []
    decoder, end = json.JSONDecoder(), 0
    with suppress(ValueError):
        while len(records) < FIRST_ROWS and (gap := BETWEEN_RECORDS.match(text, end)):
            record, end = decoder.raw_decode(text, gap.end())
            if not isinstance(record, dict):
                break
            records.append(record)
    return records


def _refuse_nested(record: pd.Series, path: Path) -> None:
    """Refuse one object that holds the whole table, which would pass for a single row."""
    if any(isinstance(cell, dict | list) and not _is_vector(cell) for cell in record):
        raise UserError(
            f"{path} is one JSON object. Save an array with an object for each row, as pandas "
            f'does with to_json(orient="records").'
        )


def _read_sheet(path: Path, expected: Sequence[str], *, peek: bool = False) -> pd.DataFrame:
    """Read the first sheet that has data, below its header; with `peek`, only its first rows."""
    with pd.ExcelFile(path, engine="openpyxl") as workbook:
        sheets = [sheet for sheet in workbook.book.worksheets if sheet.sheet_state == "visible"]
        sizes = {sheet.title: (sheet.max_row or 0, sheet.max_column or 0) for sheet in sheets}
        title, cells = _first_sheet_with_data(workbook, list(sizes), expected, path)
        check_size(sizes[title][0] - TITLE_ROWS - 1, sizes[title][1], path)
        above, _ = find_header({"": _as_rows(cells)}, expected, path)
        if not peek:
            cells = pd.read_excel(workbook, title, **RAW_CELLS)
    table = cells[above + 1 :].set_axis([as_text(cell) for cell in cells.iloc[above]], axis=1)
    if peek:
        return table
    if len(sheets) > 1:
        logger.info("Note: only the sheet %s of %s is read.", title, path)
    return drop_filler_rows(table, above, path)


def _as_rows(cells: pd.DataFrame) -> list[list[str]]:
    return [[as_text(cell) for cell in row] for row in cells.to_numpy()]


def _first_sheet_with_data(
    workbook: pd.ExcelFile, titles: list[str], expected: Sequence[str], path: Path
) -> tuple[str, pd.DataFrame]:
    """Return a sheet's title and first rows. A sheet with one column of notes comes last."""
    keys, notes = set(map(class_key, expected)), []
    for title in titles:
        cells = pd.read_excel(workbook, title, nrows=FIRST_ROWS, **RAW_CELLS)
        rows = [filled for row in _as_rows(cells) if (filled := list(filter(str.strip, row)))]
        if len(rows) > 1:
            if any(len(row) > 1 or class_key(row[0]) in keys for row in rows):
                return title, cells
            notes.append((title, cells))
    if not notes:
        raise UserError(f"{path} has no sheet with a header and rows below it.")
    return notes[0]

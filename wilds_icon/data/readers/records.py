"""Reads JSON, JSON Lines and Parquet, whose cells keep their types."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from wilds_icon.data.readers.headers import FIRST_ROWS
from wilds_icon.data.readers.opening import open_text, suffix_of
from wilds_icon.data.readers.table_limits import check_size
from wilds_icon.errors import UserError

BLOCK = 2**22
AS_WRITTEN = {"dtype": False, "convert_axes": False, "precise_float": True}
BETWEEN_RECORDS = re.compile(r"[\s,]*")


def read_parquet(path: Path, *, peek: bool = False) -> pd.DataFrame:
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


def read_json(path: Path, encoding: str | None, *, peek: bool = False) -> pd.DataFrame:
    """Read an array of records, or a record on each line; with `peek`, only the first ones."""
    with open_text(path, encoding) as file:
        start = file.read(BLOCK).lstrip()
        lines = not start.startswith("[")
        first = _first_records(start if lines else start[1:])
        if peek and len(first) > 1:
            return pd.DataFrame(first)
        if first and first[0]:
            _check_records(first[0], chain([start], iter(lambda: file.read(BLOCK), "")), path)
        file.seek(0)
        table = pd.read_json(file, lines=lines, **AS_WRITTEN)
    if lines and len(table) == 1 and suffix_of(path) == ".json":
        _refuse_nested(table.iloc[0], path)
    return table


def _check_records(first: dict, blocks: Iterable[str], path: Path) -> None:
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

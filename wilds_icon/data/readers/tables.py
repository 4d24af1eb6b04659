"""Reads a table in any of its formats: CSV, TSV, Excel, JSON, Parquet or NumPy's."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.arrays import read_arrays
from wilds_icon.data.readers.opening import refusing_damage, suffix_of
from wilds_icon.data.readers.records import read_json, read_parquet
from wilds_icon.data.readers.separated import peek_separated, read_separated
from wilds_icon.data.readers.sheets import read_sheet
from wilds_icon.data.readers.table_limits import check_size
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError

SEPARATED = (".csv", ".tsv", ".tab", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
RECORDS = (*JSON, ".parquet")
ARRAYS = (".npy", ".npz")
SUFFIXES = (*SEPARATED, ".xlsx", *RECORDS, *ARRAYS)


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
    with refusing_damage(path, form):
        if suffix in SEPARATED:
            table = (peek_separated if peek else read_separated)(path, expected, encoding)
        elif suffix in JSON:
            table = read_json(path, encoding, peek=peek)
        elif suffix in ARRAYS:
            table = read_arrays(path, ReadOptions())
        elif suffix == ".xlsx":
            table = read_sheet(path, expected, peek=peek)
        else:
            table = read_parquet(path, peek=peek)
    return plain_frame(table, expected, path)


def plain_frame(table: pd.DataFrame, expected: Sequence[str], where: object) -> pd.DataFrame:
    """Return a frame with text for names and rows numbered from 0. `table` stays as it is.

    An index becomes a column only if it is named `id`, or as one of `expected`.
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

"""Reads labels as text, from a table's own columns or from a file beside it."""

import csv
from pathlib import Path

import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.arrays import column_of, load_array
from wilds_icon.data.readers.cells import LISTS, as_text, find_column, is_index, places_of, texts_of
from wilds_icon.data.readers.numbers import is_number
from wilds_icon.data.readers.opening import open_text, refusing_damage, suffix_of
from wilds_icon.data.readers.raised_limits import long_cells
from wilds_icon.data.readers.tables import SEPARATED, SUFFIXES, read_table
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

Names = list[tuple[str, ...]]


def labels_in(table: pd.DataFrame, reading: ReadOptions, where: object, *, required: bool) -> Names:
    """Return each row's label, or nothing; with `label_columns`, its cell in each of those."""
    flag = "--label_columns" if reading.label_columns else "--label_column"
    headers = table.columns.tolist()
    columns = [
        find_column(table, name, where, flag)
        if required or (name and places_of(headers, name))
        else None
        for name in reading.label_columns or [reading.label_column]
    ]
    if all(column is None for column in columns):
        return [()] * len(table)
    if not reading.label_columns:
        return _names_of(columns[0])
    cells = ([""] * len(table) if column is None else texts_of(column) for column in columns)
    return list(zip(*cells, strict=True))


def labels_beside(
    path: Path, rows: int, reading: ReadOptions, where: object, ids: list[str] | None = None
) -> Names:
    """Read the file of `--source_labels`, which has a label for each of the rows of `where`.

    They are in the same order, unless both files have `ids`.
    """
    suffix = suffix_of(path)
    names = None
    with refusing_damage(path):
        if suffix == ".npy":
            names = _names_of(column_of(load_array(path), str(path)))
        elif (suffix in SEPARATED or suffix not in SUFFIXES) and not reading.label_columns:
            names = _listed_labels(path, rows, reading)
    if names is None:
        table = read_table(path, reading.label_columns or [reading.label_column], reading.encoding)
        named = [place for place, header in enumerate(table.columns) if not is_index(header)]
        if len(named) == 1 and not reading.label_columns:
            names = _names_of(table.iloc[:, named[0]])
        else:
            names = labels_in(table, reading, path, required=True)
            if ids and (places := places_of(table.columns.tolist(), reading.id_column or "id")):
                own = [text.strip() for text in texts_of(table.iloc[:, places[0]])]
                names = names if own == ids else _by_id(names, own, ids, path)
    if len(names) != rows:
        raise UserError(
            f"{path} has {len(names):,} labels, but {where} has {rows:,} rows. Give one label for "
            f"each row, in the same order. A header above them should be {reading.label_column}."
        )
    return names


def _by_id(names: Names, own: list[str], wanted: list[str], path: Path) -> Names:
    labels = dict(zip(own, names, strict=True))
    if len(labels) < len(own):
        raise UserError(f"{path} has some ids more than once. Keep one row for each.")
    if missing := [name for name in wanted if name not in labels]:
        raise UserError(f"{path} has no label for these ids: {listed(missing)}.")
    return [labels[name] for name in wanted]


def _names_of(column: pd.Series) -> Names:
    if column.dtype == object:
        texts = [
            ";".join(map(as_text, cell)) if isinstance(cell, LISTS) else as_text(cell)
            for cell in column
        ]
    else:
        texts = texts_of(column)
    return [(text,) if text.strip() else () for text in texts]


@long_cells
def _listed_labels(path: Path, rows: int, reading: ReadOptions) -> Names | None:
    """Read a label from each line, below a header or not. Return None for several columns."""
    with open_text(path, reading.encoding) as file:
        lines = [line.rstrip("\n") for line in file]
    filled = [line for line in lines if line.strip()]
    if not filled:
        return []
    first, *rest = filled
    headed = class_key(first.strip('"')) == class_key(reading.label_column) or (
        not is_number(first)
        and first not in rest
        and (len(rest) == rows or all(map(is_number, rest)))
    )
    is_csv = suffix_of(path) == ".csv"
    for separator in ",;|\t" if headed else ",\t" if is_csv else "\t":
        if len(next(csv.reader([first], delimiter=separator))) > 1:
            return None
    if headed:
        lines, filled = lines[lines.index(first) + 1 :], rest
    lines = lines if len(lines) == rows else filled  # a blank line may be a row without a label
    if is_csv:
        lines = ["\t".join(next(csv.reader([line], delimiter="\t"))) for line in lines]
    return _names_of(pd.Series(lines, dtype=object))

"""Reads labels as text, from a table's own columns or from a file beside it."""

import csv
from pathlib import Path

import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.arrays import column_of, load_array
from wilds_icon.data.readers.cells import (
    LIST_TYPES,
    as_text,
    column_positions,
    find_column,
    is_index,
    is_number,
    texts_of,
)
from wilds_icon.data.readers.csv_files import open_text
from wilds_icon.data.readers.folders import suffix_of
from wilds_icon.data.readers.limits import long_cells
from wilds_icon.data.readers.tables import SEPARATED, SUFFIXES, read_table, reporting_damage
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

Names = list[tuple[str, ...]]


def labels_from_columns(
    table: pd.DataFrame, options: ReadOptions, where: object, *, required: bool
) -> Names:
    """Return each row's label, or nothing; with `label_columns`, its cell in each of those."""
    flag = "--label_columns" if options.label_columns else "--label_column"
    headers = table.columns.tolist()
    columns = [
        find_column(table, name, where, flag)
        if required or (name and column_positions(headers, name))
        else None
        for name in options.label_columns or [options.label_column]
    ]
    if all(column is None for column in columns):
        return [()] * len(table)
    if not options.label_columns:
        return _as_labels(columns[0])
    cells = ([""] * len(table) if column is None else texts_of(column) for column in columns)
    return list(zip(*cells, strict=True))


def labels_from_file(
    path: Path, rows: int, options: ReadOptions, where: object, ids: list[str] | None = None
) -> Names:
    """Read the file of `--source_labels`, which has a label for each of the rows of `where`.

    They are in the same order, unless both files have `ids`.
    """
    suffix = suffix_of(path)
    names = None
    with reporting_damage(path):
        if suffix == ".npy":
            names = _as_labels(column_of(load_array(path), str(path)))
        elif (suffix in SEPARATED or suffix not in SUFFIXES) and not options.label_columns:
            names = _labels_by_line(path, rows, options)
    if names is None:
        table = read_table(path, options.label_columns or [options.label_column], options.encoding)
        named = [place for place, header in enumerate(table.columns) if not is_index(header)]
        if len(named) == 1 and not options.label_columns:
            names = _as_labels(table.iloc[:, named[0]])
        else:
            names = labels_from_columns(table, options, path, required=True)
            if ids and (
                places := column_positions(table.columns.tolist(), options.id_column or "id")
            ):
                own = [text.strip() for text in texts_of(table.iloc[:, places[0]])]
                names = names if own == ids else _match_by_id(names, own, ids, path)
    if len(names) != rows:
        raise UserError(
            f"{path} has {len(names):,} labels, but {where} has {rows:,} rows. Give one label for "
            f"each row, in the same order. A header above them should be {options.label_column}."
        )
    return names


def _match_by_id(names: Names, own: list[str], wanted: list[str], path: Path) -> Names:
    """Put labels that have the ids `own` in the order of the ids `wanted`."""
    labels = dict(zip(own, names, strict=True))
    if len(labels) < len(own):
        raise UserError(f"{path} has some ids more than once. Keep one row for each.")
    if missing := [name for name in wanted if name not in labels]:
        raise UserError(f"{path} has no label for these ids: {listed(missing)}.")
    return [labels[name] for name in wanted]


def _as_labels(column: pd.Series) -> Names:
    """Turn a column into labels. A list is joined with ";", and a blank cell is no label."""
    if column.dtype == object:
        texts = [
            ";".join(map(as_text, cell)) if isinstance(cell, LIST_TYPES) else as_text(cell)
            for cell in column
        ]
    else:
        texts = texts_of(column)
    return [(text,) if text.strip() else () for text in texts]


@long_cells
def _labels_by_line(path: Path, rows: int, options: ReadOptions) -> Names | None:
    """Read a label from each line, below a header or not. Return None for several columns."""
    with open_text(path, options.encoding) as file:
        lines = [line.rstrip("\n") for line in file]
    filled = [line for line in lines if line.strip()]
    if not filled:
        return []
    first, *rest = filled
    has_header = class_key(first.strip('"')) == class_key(options.label_column) or (
        not is_number(first)
        and first not in rest
        and (len(rest) == rows or all(map(is_number, rest)))
    )
    is_csv = suffix_of(path) == ".csv"
    for separator in ",;|\t" if has_header else ",\t" if is_csv else "\t":
        if len(next(csv.reader([first], delimiter=separator))) > 1:
            return None
    if has_header:
        lines, filled = lines[lines.index(first) + 1 :], rest
    lines = lines if len(lines) == rows else filled  # a blank line may be a row without a label
    if is_csv:
        lines = ["\t".join(next(csv.reader([line], delimiter="\t"))) for line in lines]
    return _as_labels(pd.Series(lines, dtype=object))

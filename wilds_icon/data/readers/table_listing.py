"""Lists a table's samples: its texts, images or features, with their ids, labels and groups."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.arrays import read_arrays, shapes_of
from wilds_icon.data.readers.cells import (
    LISTS,
    are_image_paths,
    find_column,
    is_index,
    places_of,
    texts_of,
)
from wilds_icon.data.readers.headers import FIRST_ROWS, check_edge_rows, without_blank_rows
from wilds_icon.data.readers.opening import refusing_damage, suffix_of
from wilds_icon.data.readers.table_labels import labels_beside, labels_in
from wilds_icon.data.readers.table_limits import check_size
from wilds_icon.data.readers.tables import ARRAYS, RECORDS, plain_frame, read_table
from wilds_icon.data.samples import Listing
from wilds_icon.errors import UserError, listed

MAX_CHARACTERS = 1_000_000
FRAME = "the DataFrame"
logger = logging.getLogger(__name__)


class Table(NamedTuple):
    """A table that has been read. `path` is None for a DataFrame, which messages call `where`."""

    frame: pd.DataFrame
    reading: ReadOptions
    where: str
    path: Path | None
    labelled: bool


class TableContents(NamedTuple):
    """A table's samples, and any ids of their own. With `finds_id`, a column `id` beats those."""

    contents: Any
    ids: list[str] | None = None
    finds_id: bool = True


def first_rows(table: Path | pd.DataFrame, reading: ReadOptions) -> pd.DataFrame | None:
    """Read the start of a table. A file of arrays has no columns to look at."""
    if isinstance(table, pd.DataFrame):
        return plain_frame(table.head(FIRST_ROWS), _expected(reading), FRAME)
    if suffix_of(table) in ARRAYS:
        with refusing_damage(table):
            shapes_of(table)
        return None
    return read_table(table, _expected(reading), reading.encoding, peek=True)


def has_text_column(first: pd.DataFrame, reading: ReadOptions) -> bool:
    """Say whether a table has the column of texts, or the user has named one."""
    is_named = reading.text_column != ReadOptions().text_column
    return is_named or bool(places_of(first.columns.tolist(), reading.text_column))


def lists_only_images(first: pd.DataFrame, reading: ReadOptions) -> bool:
    """Say whether a table's column of texts, or else its only feature, holds images' paths."""
    if has_text_column(first, reading):
        places = places_of(first.columns.tolist(), reading.text_column)[:1]
    else:
        places = _other_places(first, reading)
    return len(places) == 1 and _lists_images(first, places[0])


def text_contents(table: Table) -> TableContents:
    """Pick each row's text."""
    return TableContents(_texts(*table[:3]), finds_id=table.reading.find_ids)


def image_contents(table: Table) -> TableContents:
    """Pick each row's image, whose path is relative to the table and serves as its id."""
    written, folder = _image_paths(*table[:3]), table.path.parent if table.path else Path()
    return TableContents([folder / path.replace("\\", "/") for path in written], written)


def feature_contents(table: Table) -> TableContents:
    """Pick the columns of features."""
    frame, reading, where, path, labelled = table
    if path is not None and suffix_of(path) not in (*ARRAYS, *RECORDS):
        check_edge_rows(frame, where)
    contents = _features(frame, reading, where)
    saved = [name for name in frame if name.strip() and is_index(name) and name not in contents]
    if saved and labelled:
        logger.info("Note: a saved index is no feature, so %s is left out.", listed(saved))
    return TableContents(contents)


def list_table(
    table: Path | pd.DataFrame,
    pick: Callable[[Table], TableContents],
    reading: ReadOptions,
    *,
    labelled: bool,
    name: str | None = None,
) -> Listing:
    """List a table's rows in their order. `name` is what messages call a DataFrame.

    If `labelled`, the columns of labels and groups must be there; if not, the `id_column` must,
    unless it is inherited. A row whose label is empty is listed without one.
    """
    if isinstance(table, pd.DataFrame):
        where, path = name or FRAME, None
        frame = plain_frame(table, _expected(reading), where)
    else:
        where, path = str(table), table
        frame = _read(table, reading, labelled=labelled)
        if suffix_of(table) in ARRAYS and "group" in frame and not reading.group_column:
            reading = replace(reading, group_column="group")
    if not len(frame):
        raise UserError(f"{where} has no rows.")
    contents, own_ids, finds_id = pick(Table(frame, reading, where, path, labelled))
    ids: list[str | int] = list(own_ids or range(len(frame)))
    needs_ids = not labelled and "id_column" not in reading.inherited
    found = _cells(frame, reading.id_column, where, "--id_column", required=needs_ids)
    if found is None and finds_id:
        found = _cells(frame, "id", where, "--id_column", required=False)
    if labelled and reading.source_labels:
        names = labels_beside(Path(reading.source_labels), len(frame), reading, where, found)
    else:
        names = labels_in(frame, reading, where, required=labelled)
    groups = _cells(frame, reading.group_column, where, "--group_column", required=labelled)
    return Listing(ids if found is None else list(found), contents, names, groups)


def _roles(reading: ReadOptions) -> list[str]:
    """Name the columns that say something about a sample, and are no part of it."""
    names = [reading.label_column, *reading.label_columns, reading.id_column, reading.group_column]
    return [name for name in names if name]


def _expected(reading: ReadOptions) -> list[str]:
    contents = reading.feature_columns or [reading.image_column or reading.text_column]
    return [*contents, *_roles(reading)]


def _read(path: Path, reading: ReadOptions, *, labelled: bool) -> pd.DataFrame:
    own_labels = labelled and not reading.source_labels
    if suffix_of(path) not in ARRAYS:
        table = read_table(path, _expected(reading), reading.encoding)
        # An empty record of the new data keeps its number.
        return without_blank_rows(table) if own_labels and suffix_of(path) in RECORDS else table
    with refusing_damage(path):
        table = read_arrays(path, reading)
    if own_labels and not set(reading.label_columns or [reading.label_column]) <= set(table):
        raise UserError(
            f"{path} has no labels. Give them with --source_labels FILE, or save both in an .npz, "
            f"as in np.savez(X=X, y=y)."
        )
    return table


def _cells(
    table: pd.DataFrame, name: str | None, where: str, flag: str, *, required: bool
) -> list[str] | None:
    if not name or not (required or places_of(table.columns.tolist(), name)):
        return None
    return [text.strip() for text in texts_of(find_column(table, name, where, flag))]


def _other_places(table: pd.DataFrame, reading: ReadOptions) -> list[int]:
    """Find the columns that are not labels, ids, groups or an index."""
    headers = table.columns.tolist()
    names = [*_roles(reading), "id"]
    taken = {place for name in names for place in places_of(headers, name)}
    return [i for i, header in enumerate(headers) if i not in taken and not is_index(header)]


def _lists_images(table: pd.DataFrame, place: int) -> bool:
    return are_image_paths(texts_of(table.iloc[:FIRST_ROWS, place]))


def _texts(table: pd.DataFrame, reading: ReadOptions, where: str) -> list[str]:
    texts = texts_of(find_column(table, reading.text_column, where, "--text_column"))
    if not any(map(str.strip, texts)):
        raise UserError(f"{where} has no rows with a text in the column {reading.text_column}.")
    if rows := [row for row, text in enumerate(texts) if len(text) > MAX_CHARACTERS]:
        raise UserError(
            f"The limit for a text is {MAX_CHARACTERS:,} characters. In {where}, these data rows "
            f"(from 0) are longer: {listed(rows)}."
        )
    return ["\n".join(text.strip().splitlines()) for text in texts]


def _image_paths(table: pd.DataFrame, reading: ReadOptions, where: str) -> list[str]:
    """Return the paths as they are written. With no flag, their column is found by its cells."""
    name = reading.image_column
    if not name:
        places = places_of(table.columns.tolist(), reading.text_column)
        places = [i for i in places if _lists_images(table, i)] or [
            i for i in range(table.shape[1]) if _lists_images(table, i)
        ]
        places = [i for i in _other_places(table, reading) if i in places] or places
        if len(places) != 1:
            raise UserError(
                f"{where} has {len(places) or 'no'} columns of images' paths. Its header is: "
                f"{listed(table.columns)}. Name one with --image_column."
            )
        name = table.columns[places[0]]
    column = find_column(table, name, where, "--image_column")
    if any(isinstance(cell, dict | np.ndarray) for cell in column.head(FIRST_ROWS)):
        raise UserError(
            f"The column {name} of {where} holds no paths. Save the images as files, and list "
            f"their paths."
        )
    paths = [text.strip() for text in texts_of(column)]
    if rows := [row for row, path in enumerate(paths) if not path]:
        raise UserError(
            f"In {where}, these data rows (from 0) have no path in the column {name}: "
            f"{listed(rows)}. Fill them in, or remove them."
        )
    return paths


def _features(table: pd.DataFrame, reading: ReadOptions, where: str) -> pd.DataFrame:
    """Pick the feature columns, and give each entry of an embedding a column of its own."""
    if reading.feature_columns:
        places = _chosen_places(table, reading, where)
    else:
        places = _other_places(table, reading)
        for place, header in enumerate(table.columns[1:], 1):
            if not header.strip() and any(map(str.strip, texts_of(table.iloc[:, place]))):
                logger.info(
                    "Note: column %d of %s has no name, so it is not read.", place + 1, where
                )
    if not places:
        raise UserError(
            f"{where} has no columns of features. Its header is: {listed(table.columns)}."
        )
    run = places == list(range(places[0], places[-1] + 1))  # a slice copies nothing
    features = table.iloc[:, slice(places[0], places[-1] + 1) if run else places]
    features.columns = [header.strip() for header in features.columns]
    if repeated := [name for name, count in Counter(features.columns).items() if count > 1]:
        raise UserError(f"{where} has several columns named {listed(repeated)}. Rename them.")
    for name in features.columns[[pd.api.types.is_object_dtype(kind) for kind in features.dtypes]]:
        if any(isinstance(cell, LISTS) for cell in features[name].dropna().head(1)):
            place = features.columns.get_loc(name)
            parts = features.iloc[:, :place], features.iloc[:, place + 1 :]
            features = pd.concat([parts[0], _expanded(features[name], where), parts[1]], axis=1)
            check_size(len(features), features.shape[1], where)
    return features


def _chosen_places(table: pd.DataFrame, reading: ReadOptions, where: str) -> list[int]:
    headers = table.columns.tolist()
    labels = reading.label_columns or [reading.label_column]
    forbidden = {place for name in labels for place in places_of(headers, name)}
    places = {}
    for name in reading.feature_columns:
        find_column(table, name, where, "--feature_columns")
        (place,) = places_of(headers, name)
        if place in forbidden:
            raise UserError(f"{name} is the label in {where}. Take it out of --feature_columns.")
        places[place] = name
    return list(places)


def _expanded(column: pd.Series, where: str) -> pd.DataFrame:
    """Turn a column of lists into NAME_0, NAME_1 and so on. A missing list is missing in each."""
    lists = column.dropna()
    width = len(lists.iloc[0])
    check_size(len(column), width, where)
    uneven = [
        row for row, cell in lists.items() if not isinstance(cell, LISTS) or len(cell) != width
    ]
    if uneven or any(isinstance(item, LISTS) for item in lists.iloc[0]):
        raise UserError(
            f"In {where}, the column {column.name} is not made of flat lists of one length: see "
            f"data row {(uneven or lists.index)[0]} (from 0). Correct it, or choose the other "
            f"columns with --feature_columns."
        )
    names = [f"{column.name}_{place}" for place in range(width)]
    rows = lists.tolist()
    entries = np.stack(rows) if isinstance(rows[0], np.ndarray) else rows
    return pd.DataFrame(entries, index=lists.index, columns=names).reindex(column.index)

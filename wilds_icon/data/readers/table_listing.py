"""Turns a table's path or a DataFrame into a `Listing`: its samples, ids, labels and groups.

`list_table` does it. A modality hands it the function that picks the samples from the table:
`feature_contents`, `text_contents` or `image_contents`.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.arrays import array_shapes, read_arrays
from wilds_icon.data.readers.cells import (
    LIST_TYPES,
    are_image_paths,
    as_text,
    column_positions,
    find_column,
    is_index,
    is_number,
    texts_of,
)
from wilds_icon.data.readers.csv_files import FIRST_ROWS, bare_name, without_blank_rows
from wilds_icon.data.readers.folders import suffix_of
from wilds_icon.data.readers.limits import MAX_CHARACTERS, check_size
from wilds_icon.data.readers.table_labels import labels_from_columns, labels_from_file
from wilds_icon.data.readers.tables import (
    ARRAYS,
    RECORDS,
    plain_frame,
    read_table,
    reporting_damage,
)
from wilds_icon.data.samples import Listing
from wilds_icon.errors import UserError, listed

TOTALS = ("total", "totals", "grand total", "sum")
FRAME = "the DataFrame"
logger = logging.getLogger(__name__)


class Table(NamedTuple):
    """A table that has been read. Messages call it `where`. `path` is None for a DataFrame."""

    frame: pd.DataFrame
    options: ReadOptions
    where: str
    path: Path | None
    labelled: bool


class TableContents(NamedTuple):
    """A table's samples, and any ids that they bring, as images do with their paths.

    With `finds_id`, a column named `id` is used for the ids instead.
    """

    contents: Any
    ids: list[str] | None = None
    finds_id: bool = True


def list_table(
    table: Path | pd.DataFrame,
    pick: Callable[[Table], TableContents],
    options: ReadOptions,
    *,
    labelled: bool,
    name: str | None = None,
) -> Listing:
    """List a table's rows in their order. `pick` takes the samples from its columns.

    Labelled data must have the columns of labels and groups. New data must have the `id_column`,
    unless that option came from a saved model. A row whose label is empty is listed without one.
    `name` is what messages call a DataFrame.
    """
    if isinstance(table, pd.DataFrame):
        where, path = name or FRAME, None
        frame = plain_frame(table, _expected_columns(options), where)
    else:
        where, path = str(table), table
        frame = _read_file(table, options, labelled=labelled)
        if suffix_of(table) in ARRAYS and "group" in frame and not options.group_column:
            options = replace(options, group_column="group")
    if not len(frame):
        raise UserError(f"{where} has no rows.")
    contents, own_ids, finds_id = pick(Table(frame, options, where, path, labelled))
    ids: list[str | int] = list(own_ids or range(len(frame)))
    needs_ids = not labelled and "id_column" not in options.inherited
    found = _column_texts(frame, options.id_column, where, "--id_column", required=needs_ids)
    if found is None and finds_id:
        found = _column_texts(frame, "id", where, "--id_column", required=False)
    if labelled and options.source_labels:
        names = labels_from_file(Path(options.source_labels), len(frame), options, where, found)
    else:
        names = labels_from_columns(frame, options, where, required=labelled)
    groups = _column_texts(frame, options.group_column, where, "--group_column", required=labelled)
    return Listing(ids if found is None else list(found), contents, names, groups)


def first_rows(table: Path | pd.DataFrame, options: ReadOptions) -> pd.DataFrame | None:
    """Read the start of a table. Return None for a file of arrays, which has no named columns."""
    if isinstance(table, pd.DataFrame):
        return plain_frame(table.head(FIRST_ROWS), _expected_columns(options), FRAME)
    if suffix_of(table) in ARRAYS:
        with reporting_damage(table):
            array_shapes(table)
        return None
    return read_table(table, _expected_columns(options), options.encoding, peek=True)


def has_text_column(first: pd.DataFrame, options: ReadOptions) -> bool:
    """Say whether a table has the column of texts, or the user has named one."""
    is_named = options.text_column != ReadOptions().text_column
    return is_named or bool(column_positions(first.columns.tolist(), options.text_column))


def lists_only_images(first: pd.DataFrame, options: ReadOptions) -> bool:
    """Say whether a table's column of texts, or else its only feature, holds images' paths."""
    if has_text_column(first, options):
        places = column_positions(first.columns.tolist(), options.text_column)[:1]
    else:
        places = _unclaimed_positions(first, options)
    return len(places) == 1 and _lists_images(first, places[0])


def text_contents(table: Table) -> TableContents:
    """Pick each row's text."""
    return TableContents(_texts(*table[:3]), finds_id=table.options.find_ids)


def image_contents(table: Table) -> TableContents:
    """Pick each row's image, whose path is relative to the table and serves as its id."""
    written, folder = _image_paths(*table[:3]), table.path.parent if table.path else Path()
    return TableContents([folder / path.replace("\\", "/") for path in written], written)


def feature_contents(table: Table) -> TableContents:
    """Pick the columns of features."""
    frame, options, where, path, labelled = table
    if path is not None and suffix_of(path) not in (*ARRAYS, *RECORDS):
        _check_edge_rows(frame, where)
    contents = _features(frame, options, where)
    saved = [name for name in frame if name.strip() and is_index(name) and name not in contents]
    if saved and labelled:
        logger.info("Note: a saved index is no feature, so %s is left out.", listed(saved))
    return TableContents(contents)


def _role_columns(options: ReadOptions) -> list[str]:
    """Name the columns of labels, ids and groups, which are not part of a sample."""
    names = [options.label_column, *options.label_columns, options.id_column, options.group_column]
    return [name for name in names if name]


def _expected_columns(options: ReadOptions) -> list[str]:
    """Name the columns that the options lead us to expect, which help to find the header."""
    contents = options.feature_columns or [options.image_column or options.text_column]
    return [*contents, *_role_columns(options)]


def _read_file(path: Path, options: ReadOptions, *, labelled: bool) -> pd.DataFrame:
    own_labels = labelled and not options.source_labels
    if suffix_of(path) not in ARRAYS:
        table = read_table(path, _expected_columns(options), options.encoding)
        # An empty record of the new data keeps its number.
        return without_blank_rows(table) if own_labels and suffix_of(path) in RECORDS else table
    with reporting_damage(path):
        table = read_arrays(path, options)
    if own_labels and not set(options.label_columns or [options.label_column]) <= set(table):
        raise UserError(
            f"{path} has no labels. Give them with --source_labels FILE, or save both in an .npz, "
            f"as in np.savez(X=X, y=y)."
        )
    return table


def _column_texts(
    table: pd.DataFrame, name: str | None, where: str, flag: str, *, required: bool
) -> list[str] | None:
    """Return a column's stripped texts, or None if it is neither there nor `required`."""
    if not name or not (required or column_positions(table.columns.tolist(), name)):
        return None
    return [text.strip() for text in texts_of(find_column(table, name, where, flag))]


def _unclaimed_positions(table: pd.DataFrame, options: ReadOptions) -> list[int]:
    """Find the columns that are not labels, ids, groups or an index."""
    headers = table.columns.tolist()
    names = [*_role_columns(options), "id"]
    taken = {place for name in names for place in column_positions(headers, name)}
    return [i for i, header in enumerate(headers) if i not in taken and not is_index(header)]


def _lists_images(table: pd.DataFrame, place: int) -> bool:
    return are_image_paths(texts_of(table.iloc[:FIRST_ROWS, place]))


def _texts(table: pd.DataFrame, options: ReadOptions, where: str) -> list[str]:
    texts = texts_of(find_column(table, options.text_column, where, "--text_column"))
    if not any(map(str.strip, texts)):
        raise UserError(f"{where} has no rows with a text in the column {options.text_column}.")
    if rows := [row for row, text in enumerate(texts) if len(text) > MAX_CHARACTERS]:
        raise UserError(
            f"The limit for a text is {MAX_CHARACTERS:,} characters. In {where}, these data rows "
            f"(from 0) are longer: {listed(rows)}."
        )
    return ["\n".join(text.strip().splitlines()) for text in texts]


def _image_paths(table: pd.DataFrame, options: ReadOptions, where: str) -> list[str]:
    """Return the paths as they are written. With no flag, their column is found by its cells."""
    name = options.image_column
    if not name:
        places = column_positions(table.columns.tolist(), options.text_column)
        places = [i for i in places if _lists_images(table, i)] or [
            i for i in range(table.shape[1]) if _lists_images(table, i)
        ]
        places = [i for i in _unclaimed_positions(table, options) if i in places] or places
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


def _features(table: pd.DataFrame, options: ReadOptions, where: str) -> pd.DataFrame:
    """Pick the feature columns, and give each entry of an embedding a column of its own."""
    if options.feature_columns:
        places = _chosen_positions(table, options, where)
    else:
        places = _unclaimed_positions(table, options)
        for place, header in enumerate(table.columns[1:], 1):
            if not header.strip() and any(map(str.strip, texts_of(table.iloc[:, place]))):
                logger.info(
                    "Note: column %d of %s has no name, so it is not read.", place + 1, where
                )
    if not places:
        raise UserError(
            f"{where} has no columns of features. Its header is: {listed(table.columns)}."
        )
    adjacent = places == list(range(places[0], places[-1] + 1))  # a slice copies nothing
    features = table.iloc[:, slice(places[0], places[-1] + 1) if adjacent else places]
    features.columns = [header.strip() for header in features.columns]
    if repeated := [name for name, count in Counter(features.columns).items() if count > 1]:
        raise UserError(f"{where} has several columns named {listed(repeated)}. Rename them.")
    for name in features.columns[[pd.api.types.is_object_dtype(kind) for kind in features.dtypes]]:
        if any(isinstance(cell, LIST_TYPES) for cell in features[name].dropna().head(1)):
            place = features.columns.get_loc(name)
            parts = features.iloc[:, :place], features.iloc[:, place + 1 :]
            features = pd.concat([parts[0], _expand_lists(features[name], where), parts[1]], axis=1)
            check_size(len(features), features.shape[1], where)
    return features


def _chosen_positions(table: pd.DataFrame, options: ReadOptions, where: str) -> list[int]:
    """Find the columns of --feature_columns, and refuse the label among them."""
    headers = table.columns.tolist()
    labels = options.label_columns or [options.label_column]
    forbidden = {place for name in labels for place in column_positions(headers, name)}
    places = {}
    for name in options.feature_columns:
        find_column(table, name, where, "--feature_columns")
        (place,) = column_positions(headers, name)
        if place in forbidden:
            raise UserError(f"{name} is the label in {where}. Take it out of --feature_columns.")
        places[place] = name
    return list(places)


def _expand_lists(column: pd.Series, where: str) -> pd.DataFrame:
    """Turn a column of lists into NAME_0, NAME_1 and so on. A missing list is missing in each."""
    lists = column.dropna()
    width = len(lists.iloc[0])
    check_size(len(column), width, where)
    uneven = [
        row for row, cell in lists.items() if not isinstance(cell, LIST_TYPES) or len(cell) != width
    ]
    if uneven or any(isinstance(item, LIST_TYPES) for item in lists.iloc[0]):
        raise UserError(
            f"In {where}, the column {column.name} is not made of flat lists of one length: see "
            f"data row {(uneven or lists.index)[0]} (from 0). Correct it, or choose the other "
            f"columns with --feature_columns."
        )
    names = [f"{column.name}_{place}" for place in range(width)]
    rows = lists.tolist()
    entries = np.stack(rows) if isinstance(rows[0], np.ndarray) else rows
    return pd.DataFrame(entries, index=lists.index, columns=names).reindex(column.index)


def _check_edge_rows(table: pd.DataFrame, where: str) -> None:
    """Refuse a last row of totals, and point out a first row of units, in a table of features."""
    if len(table) < 3:
        return
    first, second, last = ([as_text(cell) for cell in table.iloc[row]] for row in (0, 1, -1))
    word = next(filter(str.strip, last), "")
    if (
        bare_name(word).rstrip(":") in TOTALS
        and texts_of(table.iloc[:, last.index(word)]).count(word) == 1
    ):
        raise UserError(f'The last row of {where} opens with "{word}". Remove this row of totals.')
    if not any(map(is_number, first)) and sum(map(is_number, second)) > 1:
        logger.info(
            "Note: the first row of %s has no numbers. If it holds units, remove it.", where
        )

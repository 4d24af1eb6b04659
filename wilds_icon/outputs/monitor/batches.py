"""Reads what is given to `monitor`: a batch, a table with dates, or a file of labels alone."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.labels import has_label
from wilds_icon.data.readers.cells import column_positions, find_column, is_index, texts_of
from wilds_icon.data.readers.csv_files import encoding_of
from wilds_icon.data.readers.folders import is_path
from wilds_icon.data.readers.periods import Period, split_by_time
from wilds_icon.data.readers.table_labels import labels_from_columns
from wilds_icon.data.readers.tables import plain_frame, read_table
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing, class_key, without_quote
from wilds_icon.errors import DataWarning, UserError, listed
from wilds_icon.modalities import modality_named
from wilds_icon.models.model import Model
from wilds_icon.outputs.predict import labels_in, read_for

ROW_KEY = "row_key"  # names a row of the history, in the files of rows to label
# What may stand beside an id and a label in a file that holds no samples.
BESIDE_LABELS = ("id", "label", "prediction", "confidence", "check", "novelty")


class Timing(NamedTuple):
    """How a table is split into batches. Each field is the flag with the same name."""

    time_column: str | None = None
    every: str | None = None
    time_format: str | None = None


@dataclass(frozen=True)
class Batch:
    """Samples that are ready for a model, and their encoded `labels` in the user's order."""

    data: Dataset
    labels: np.ndarray
    period: Period | None = None

    @cached_property
    def keys(self) -> np.ndarray:
        """A number for each sample's content, by which it is known when it is given again."""
        starts = b"".join(each[:8].ljust(8) for each in self.data.hashes)
        return np.frombuffer(starts, "<u8")[self.data.rows]

    @cached_property
    def id_keys(self) -> np.ndarray:
        """A number for each sample's id. There are none where the ids only count the rows."""
        return keys_of_ids(self.data.ids if isinstance(self.data.ids[0], str) else [])

    @property
    def has_labels(self) -> bool:
        return bool(has_label(self.labels).any())

    def only(self, rows: np.ndarray) -> "Batch":
        """Return these of the samples."""
        data = self.data
        samples = [data.ids[row] for row in rows], [data.contents[x] for x in data.rows[rows]]
        about = data.modality, data.task, data.classes, data.description
        return Batch(Dataset.arranged(*about, *samples), self.labels[rows], self.period)


class LateLabels(NamedTuple):
    """Labels without their samples. `names` has each one's id, or with `by_key` its row key."""

    names: list[str]
    labels: np.ndarray
    by_key: bool


def keys_of_ids(ids: list[Any]) -> np.ndarray:
    return pd.util.hash_array(np.array([x.encode(errors="replace") for x in ids], object))


def read_batches(
    model: Model, given: Any, where: str, reading: ReadOptions, timing: Timing
) -> Iterator[Batch]:
    """Read a path or an object as one batch or, with a time column, as one for each period."""
    about, column = model.description, timing.time_column
    names = [each["name"] for each in about.get("columns", ())]
    is_feature = bool(column and column_positions(names, column))
    if column and not is_feature:  # the reader returns the groups' column apart from the samples
        about = about | {"left_out": [*about.get("left_out", ()), reading.group_column]}
        reading = replace(reading, group_column=column)
    listing = read_for(model, given, reading, where)
    periods: list[Period | None] = [None]
    if column:
        times, listing = listing.groups, listing._replace(groups=None)
        if is_feature:
            times = texts_of(find_column(listing.contents, column, where, "--time_column"))
        if times is None:
            raise UserError(f"{where} has no column {column}. Name its dates with --time_column.")
        periods = [*split_by_time(times, *timing[1:], f"the column {column} of {where}")]
        del times
    modality, ids = modality_named(about["input"]), listing.ids
    labels = _labels(model, listing, reading)
    contents = modality.convert_either(listing.contents, about, reading, where)
    del listing  # a large table's cells take more memory than all that follows
    modality.check(contents)
    for period in periods:
        rows = np.arange(len(ids)) if period is None else period.rows
        samples = [[each[row] for row in rows.tolist()] for each in (ids, contents)]
        data = Dataset.arranged(
            modality, model.task, model.classes, model.description, samples[0], samples[1]
        )
        yield Batch(data, labels[rows], period)


def read_late_labels(
    model: Model, given: Any, where: str, reading: ReadOptions, timing: Timing
) -> LateLabels | None:
    """Read a table that has ids and labels but no samples. Return None for any other data."""
    if is_path(given) and "encoding" in reading.inherited:
        reading = replace(reading, encoding=encoding_of(Path(given), reading.encoding))
    data = UserData(given, reading, where)
    if not (is_path(given) or isinstance(given, pd.DataFrame)) or not data.is_table:
        return None
    headers = [] if data.first_rows is None else [*map(without_quote, data.first_rows.columns)]
    keys = {class_key(name) for name in headers if not is_index(name) and name[:2] != "p_"}
    own = reading.id_column, reading.label_column, timing.time_column, *reading.label_columns
    has_samples = keys - {class_key(name) for name in (*BESIDE_LABELS, *own) if name}
    ids = [x for x in (ROW_KEY, reading.id_column, "id") if x and class_key(x) in keys]
    if not ids or (has_samples and ids[0] != ROW_KEY):
        return None
    table = (
        read_table(data.path, headers, reading.encoding)
        if data.path
        else plain_frame(given, headers, where)
    ).rename(columns=without_quote)
    if not column_positions(headers, reading.label_column):
        reading = replace(reading, label_column="label")
    cells = labels_from_columns(table, reading, where, required=True)
    rows = [row for row, each in enumerate(cells) if "".join(each).strip()]
    names = [
        without_quote(x).strip() for x in texts_of(find_column(table, ids[0], where, "a header"))
    ]
    filled = Listing([*rows], None, [cells[row] for row in rows], where=where)
    labels = _labels(model, filled, reading)
    return LateLabels([names[row] for row in rows], labels, ids[0] == ROW_KEY)


def _labels(model: Model, listing: Listing, reading: ReadOptions) -> np.ndarray:
    """Encode the labels that lie in some data, and point out those that are no class."""
    labels = labels_in(model, listing, reading)
    is_known, marks = has_label(labels), set(map(class_key, reading.missing_label))
    are_folders = model.description["input"] == "image" and not is_known.any()
    if model.task == "classification" and not are_folders:
        others = {"/".join(listing.names[row]) for row in np.flatnonzero(~is_known)} - {""}
        if others := {name for name in others if class_key(name) not in marks}:
            warnings.warn(
                f"These labels in {listing.where} are no class of the model, and are not scored: "
                f"{listed(sorted(others))}. Its classes are: {listed(model.classes)}.",
                DataWarning,
                stacklevel=2,
            )
    return labels

"""Reads `--target_labels`: labels for some samples of the new data, which training may use."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.labels import LabelEncoder, has_label, split_labels, without_labels
from wilds_icon.data.readers.cells import find_column, texts_of
from wilds_icon.data.readers.folders import is_path
from wilds_icon.data.readers.tables import read_table
from wilds_icon.data.samples import Listing, class_key, without_quote
from wilds_icon.errors import UserError, listed, require_path

FLAG = "--target_labels"
NO_LABELS = "none"  # where a sample may have several labels, this says that it has none


def list_given(labels: Any, options: ReadOptions) -> Listing:
    """List the labels that a user hands over: a table's path, or a mapping from ids to labels."""
    if not is_path(labels):
        return _in_mapping(labels, options)
    require_path(labels)
    return _in_file(Path(labels), options)


def _in_file(path: Path, options: ReadOptions) -> Listing:
    """Read the filled rows of a table with an id and a label, such as `suggest` writes."""
    table = read_table(path, ["id", options.id_column or "id"], options.encoding)
    table = table.rename(columns=lambda x: x if x in options.label_columns else without_quote(x))
    headers = set(map(class_key, table.columns))

    def cells(name: str, otherwise: str | None = None) -> list[str]:
        name = name if class_key(name) in headers else otherwise or name
        return texts_of(find_column(table, name, str(path), f"a header in {FLAG}"))

    columns = [cells(name) for name in options.label_columns]
    columns = columns or [cells("label", options.label_column)]
    texts = cells("text") if "text" in headers else None
    return _filled(cells("id", options.id_column), list(zip(*columns, strict=True)), texts)


def _in_mapping(labels: Any, options: ReadOptions) -> Listing:
    """List labels by id, from a mapping or a Series. A list is one sample's several labels."""
    if isinstance(labels, pd.DataFrame) or not hasattr(labels, "items"):
        raise UserError(
            "target_labels must be a path, or map each id to its label, as a dict does."
        )

    def cells(label: Any) -> tuple[str, ...]:
        if not isinstance(label, list | tuple | set):
            if pd.isna(label) or label == "":
                return ("",)
            if not options.label_columns:
                return (str(label),)
            label = [label]
        names = [str(name) for name in label]
        if not options.label_columns:
            return (";".join(names) or NO_LABELS,)
        if unknown := sorted(set(names) - set(options.label_columns)):
            raise UserError(f"{FLAG} has labels that label_columns lacks: {listed(unknown)}.")
        return tuple(str(int(name in names)) for name in options.label_columns)

    pairs = list(labels.items())
    return _filled([str(name) for name, _ in pairs], [cells(label) for _, label in pairs])


def _filled(
    ids: list[str], names: list[tuple[str, ...]], texts: list[str] | None = None
) -> Listing:
    """List the rows whose label is filled in."""
    rows = [row for row, cells in enumerate(names) if "".join(cells).strip()]
    if not rows:
        raise UserError(f"{FLAG} has no label filled in. Fill in some, or leave the flag out.")
    contents = texts and [texts[row] for row in rows]
    return Listing([ids[row].strip() for row in rows], contents, [names[row] for row in rows])


def encode_given(given: Listing, target: Listing, encoder: LabelEncoder) -> np.ndarray:
    """Return a label for each sample of the new data. Only the given ones are known."""
    given = given._replace(names=list(encoder.unquoted(given.names)))
    rows, labels = _rows_of(given.ids, target.ids), encoder.encode(given.names, FLAG)
    _refuse_other_texts(given, rows, target)
    _refuse_new_classes(given, labels, encoder)
    whole = without_labels(
        np.zeros((len(target.ids), *labels.shape[1:]), labels.dtype), slice(None)
    )
    whole[rows] = labels
    same = np.isclose(whole[rows], labels, equal_nan=True).reshape(len(rows), -1).all(1)
    if twice := [name for name, agrees in zip(given.ids, same, strict=True) if not agrees]:
        raise UserError(f"{FLAG} gives these ids different labels: {listed(twice)}. Keep one each.")
    if not has_label(whole).any():
        raise UserError(f"{FLAG} has only marks for a missing label. Fill in some labels.")
    return whole


def _rows_of(wanted: list[Any], ids: list[str | int]) -> np.ndarray:
    """Find each id's row in the new data. Our CSV files put a ' before an id such as =1."""
    names = [str(name).strip() for name in ids]
    rows, counts = {name: row for row, name in enumerate(names)}, Counter(names)
    wanted = [
        name if name in rows else name.removeprefix("'").replace("\\", "/") for name in wanted
    ]
    if unknown := [name for name in wanted if name not in rows]:
        raise UserError(
            f"These ids in {FLAG} are not in the new data: {listed(unknown)}. Its ids are those of "
            f"predictions.csv, such as {names[0]}."
        )
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise UserError(
            f"Several samples of the new data have the id {listed(repeated)}, so {FLAG} cannot "
            f"name one. Give an --id_column in which each row differs."
        )
    return np.array([rows[name] for name in wanted])


def _refuse_other_texts(given: Listing, rows: np.ndarray, target: Listing) -> None:
    """Refuse an id that stands beside another sample's text, as if the ids had shifted."""
    if given.contents is None or not isinstance(target.contents, list):
        return
    texts = {text for text in target.contents if isinstance(text, str) and text}
    for name, text, row in zip(given.ids, given.contents, rows, strict=True):
        if target.contents[row] not in (text, without_quote(text)) and without_quote(text) in texts:
            raise UserError(
                f"In {FLAG}, the id {name} stands beside the text of another sample. If its ids "
                f"are row numbers from 0, add --find_ids False. Otherwise correct them."
            )


def _refuse_new_classes(given: Listing, labels: np.ndarray, encoder: LabelEncoder) -> None:
    if encoder.task == "regression" or encoder.options.label_columns or encoder.vectors:
        return
    allowed = set(map(class_key, encoder.options.missing_label))
    if encoder.task == "classification":
        found = [
            row[0] for row, fits in zip(given.names, has_label(labels), strict=True) if not fits
        ]
    else:
        allowed |= {NO_LABELS, *map(class_key, encoder.classes)}
        found = [item for row in given.names for item in split_labels(row[0], encoder.separators)]
    if new := sorted({name for name in found if class_key(name) not in allowed}):
        raise UserError(
            f"{FLAG} has labels that the labelled data lacks: {listed(new)}. Its classes are: "
            f"{listed(encoder.classes)}. Correct those rows, or empty them."
        )

"""Finds a table's columns by name, and turns their cells into text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from wilds_icon.data.readers.folders import IMAGE_SUFFIXES
from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

LISTS = (list, tuple, np.ndarray)


def texts_of(column: pd.Series) -> list[str]:
    """Return each cell as text, and "" for a missing one."""
    if isinstance(column.dtype, pd.StringDtype):
        return column.fillna("").tolist()
    return [as_text(cell) for cell in column.tolist()]


def as_text(cell: Any) -> str:
    """Turn a cell into text. JSON and Parquet make floats of whole numbers beside a gap."""
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def places_of(headers: Sequence[str], name: str) -> list[int]:
    """Find the columns of that very name, or else those that differ only in case or spaces."""
    key = class_key(name)
    return [i for i, header in enumerate(headers) if header == name] or [
        i for i, header in enumerate(headers) if class_key(header) == key
    ]


def find_column(table: pd.DataFrame, name: str, where: object, flag: str) -> pd.Series:
    """Return the one column that `name` stands for. A refusal advises `flag`."""
    places = places_of(table.columns.tolist(), name)
    if len(places) != 1:
        raise UserError(
            f"{where} has {len(places) or 'no'} columns named {name}. Its header is: "
            f"{listed(header[:40] for header in table.columns)}. Name one with {flag}."
        )
    return table.iloc[:, places[0]]


def are_image_paths(texts: Iterable[str]) -> bool:
    """Say whether nearly all texts that are not blank end as an image's name does."""
    suffixes = tuple(IMAGE_SUFFIXES)
    fitting = [text.strip().lower().endswith(suffixes) for text in texts if text.strip()]
    return sum(fitting) > 0.8 * len(fitting)


def is_index(header: str) -> bool:
    """Say whether a column has no name, or one that pandas gives to a saved index."""
    return bool(re.fullmatch(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__", header.strip()))

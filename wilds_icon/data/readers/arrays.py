"""Reads NumPy's .npy and .npz files as tables. Nothing is ever unpickled."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import pandas as pd

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.cells import column_positions
from wilds_icon.data.readers.folders import suffix_of
from wilds_icon.data.readers.limits import check_size
from wilds_icon.errors import UserError, listed

FEATURES = ("X", "features", "embeddings")
LABELS, IDS, GROUPS = ("y", "labels"), ("id", "ids"), ("group", "groups")
SPARSE_KEYS = {"format", "shape", "data"}  # as `scipy.sparse.save_npz` writes them
# An array of (samples, a, b) holds series if a side is shorter, or the other so many times longer.
LEAST_SIDE, MOST_ASPECT = 8, 4
Shapes = dict[str, tuple[int, ...]]


def read_arrays(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Read the features as columns "0", "1" and so on, without copying them.

    The labels, ids and groups of an .npz follow, under the names that `options` gives them.
    """
    shapes = array_shapes(path)
    if shapes.keys() >= SPARSE_KEYS:
        from scipy.sparse import load_npz

        rows, *widths = load_array(path, "shape").tolist()
        check_size(rows, math.prod(widths), path)
        return table_of(load_npz(path), path)
    wanted = {name: [name] for name in options.label_columns} | {
        options.label_column: [options.label_column, *LABELS],
        options.id_column or "id": [options.id_column or "id", *IDS],
        options.group_column or "group": [options.group_column or "group", *GROUPS],
    }
    keys = {name: key for name, names in wanted.items() if (key := _first_key(names, shapes))}
    features = _features_key({key: shapes[key] for key in shapes if key not in keys.values()}, path)
    table = table_of(load_array(path, features, series=True), path)
    for name, key in keys.items():
        if shapes[key][:1] != (len(table),):
            raise UserError(
                f"In {path}, {features} has {len(table):,} rows, but {key} has the shape "
                f"{shapes[key]}. Save one entry for each row."
            )
        table[name] = column_of(load_array(path, key), f"{key} in {path}")
    return table


def table_of(array: Any, where: object) -> pd.DataFrame:
    """Make a table of an array, a sparse matrix, or series of (samples, steps, channels).

    The columns of series have the shape in their names, so data of another shape is refused later.
    """
    rows, *shape = array.shape
    check_size(rows, math.prod(shape), where)
    array = array.toarray() if hasattr(array, "toarray") else array
    if len(shape) == 1:
        names = [str(place) for place in range(shape[0])]
    else:
        names = [f"{shape[0]}x{shape[1]}[{i}][{j}]" for i, j in np.ndindex(*shape)]
    return pd.DataFrame(array.reshape(rows, len(names)), columns=names, copy=False)


def is_series(shape: Sequence[int]) -> bool:
    """Say whether a sample of this shape is (steps, channels), being too narrow for an image."""
    return len(shape) == 2 and (min(shape) < LEAST_SIDE or max(shape) > MOST_ASPECT * min(shape))


def array_shapes(path: Path) -> Shapes:
    """Return each array's shape by its name, from the headers alone. An .npy's name is ""."""
    keys = [""]
    if suffix_of(path) == ".npz":
        with ZipFile(path) as archive:
            keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    return {key: _header(path, key)[0] for key in keys}


def load_array(path: Path, key: str = "", *, series: bool = False) -> np.ndarray:
    """Load one array of numbers or text, unless it is too large. `series` allows three axes."""
    shape, dtype = _header(path, key)
    where = f"{key} in {path}" if key else path
    if dtype.kind not in "biufSU":
        held = "Python objects, which are never unpickled" if dtype.hasobject else dtype
        raise UserError(f"{where} holds {held}. Save it with .astype(float) or .astype(str).")
    if len(shape) not in (1, 2) and not (series and is_series(shape[1:])):
        raise UserError(
            f"{where} has {len(shape)} dimensions, {shape}. Save a row for each sample, as with "
            f".reshape(len(X), -1); or, for images, a folder of image files."
        )
    check_size(shape[0], math.prod(shape[1:]), where)
    with _opened(path, key) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)


def column_of(array: np.ndarray, where: str) -> pd.Series:
    """Make one column of an array. A row of 0 and 1 becomes the positions of its ones: "0;2"."""
    if array.ndim == 1 or array.shape[1] == 1:
        return pd.Series(array.ravel())
    if not np.isin(array, (0, 1)).all():
        raise UserError(
            f"{where} has the shape {array.shape}. Save one value for each row, or, for several "
            f"labels, only 0 and 1."
        )
    return pd.Series([";".join(map(str, np.flatnonzero(row))) for row in array])


@contextmanager
def _opened(path: Path, key: str) -> Iterator[IO[bytes]]:
    if key:
        with ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            yield file
    else:
        with path.open("rb") as file:
            yield file


def _header(path: Path, key: str) -> tuple[tuple[int, ...], np.dtype]:
    """Read an array's shape and type without loading it."""
    with _opened(path, key) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape, dtype


def _first_key(names: Sequence[str], shapes: Shapes) -> str | None:
    keys = list(shapes)
    return next((keys[place] for name in names for place in column_positions(keys, name)), None)


def _features_key(shapes: Shapes, path: Path) -> str:
    """Choose the array that is named as features are, or else the only one that could be them."""
    fitting = [key for key, shape in shapes.items() if len(shape) == 2] or list(shapes)
    key = _first_key(FEATURES, shapes) or (fitting[0] if len(fitting) == 1 else None)
    if key is None:
        found = listed(f"{key} {shape}" for key, shape in shapes.items()) or "no features"
        raise UserError(f"{path} holds {found}. Name the features X, as in np.savez(X=X, y=y).")
    if len(shapes[key]) == 1:
        raise UserError(
            f"The features in {path} have one dimension, {shapes[key]}. Save a row for each "
            f"sample and a column for each feature."
        )
    return key

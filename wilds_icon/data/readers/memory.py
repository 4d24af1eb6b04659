"""Reads samples and labels that are in memory: arrays, DataFrames, lists, and data sets.

Torch's and Hugging Face's data sets are recognised by their attributes, so neither library is
imported. narwhals converts any other library's data frame to pandas.
"""

import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from PIL import Image

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.labels import FEW_CLASSES
from wilds_icon.data.readers.arrays import is_series, table_of
from wilds_icon.data.readers.cells import column_positions, texts_of
from wilds_icon.data.readers.folders import is_path, names_an_image
from wilds_icon.data.readers.tables import plain_frame
from wilds_icon.errors import DataWarning, UserError, as_user_error

ACCEPTED = (
    "an array, a DataFrame, a list of texts, of images or of their paths, or a torch or Hugging "
    "Face data set"
)
LEAST_IMAGE_SIDE = 16  # a sample with an image's values and sides of this length is an image


MASKS = (-1, "-1")
MASK_ADVICE = (
    "If those rows are the new data, give sample_domain=np.where(y == -1, -1, 0), or move them to "
    "X_target. If -1 is a label, give sample_domain=0."
)


def as_pandas(data: Any) -> Any:
    """Turn a frame or a series of polars, Arrow or the like into pandas'. Leave all else alone."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return data
    found = nw.from_native(data, pass_through=True, allow_series=True)
    found = found.collect() if isinstance(found, nw.LazyFrame) else found
    return found.to_pandas() if isinstance(found, nw.DataFrame | nw.Series) else data


def is_picture(item: Any) -> bool:
    """Say whether an item of a list is an image, or the path of one."""
    return isinstance(item, Image.Image) or names_an_image(item)


def holds_texts_or_images(data: Any) -> bool:
    """Say whether data in memory is a data set, or has a text or an image for each sample."""
    if isinstance(data, pd.DataFrame) or hasattr(data, "toarray"):
        return False
    if hasattr(data, "shape") and not hasattr(data, "column_names"):
        first = next(iter(data), None) if len(data.shape) == 1 else None
        return len(data.shape) > 2 or is_path(first) or isinstance(first, Image.Image)
    if not isinstance(data, Sequence):
        return hasattr(data, "__getitem__") and hasattr(data, "__len__")
    first = next(iter(data), None)
    return is_path(first) or isinstance(first, Image.Image) or getattr(first, "ndim", 0) > 1


def named_label_columns(source: Any) -> list[str]:
    """Return the names of y's columns, where the source is a pair (X, y) with a DataFrame."""
    labels = split_pair(source)[1]
    return [str(name) for name in labels.columns] if isinstance(labels, pd.DataFrame) else []


def split_pair(data: Any) -> tuple[Any, Any]:
    """Return the X and the y of a pair, or else the data and None."""
    is_pair = isinstance(data, tuple) and len(data) == 2
    if is_pair and not any(is_path(x) or isinstance(x, Image.Image) for x in data):
        return as_pandas(data[0]), as_pandas(data[1])
    return as_pandas(data), None


def labels_as_text(labels: Any, options: ReadOptions) -> list[tuple[str, ...]]:
    """Turn labels into text, as a table would hold them."""
    labels = labels.toarray() if hasattr(labels, "toarray") else labels
    if isinstance(labels, pd.DataFrame) or getattr(labels, "ndim", 1) == 2:
        table = labels if isinstance(labels, pd.DataFrame) else pd.DataFrame(np.asarray(labels))
        rows = list(zip(*(texts_of(column) for _, column in table.items()), strict=True))
        if options.label_columns or table.shape[1] == 1:
            return rows
        if options.task != "multilabel":
            raise UserError(f'The labels have {table.shape[1]} columns. Give task="multilabel".')
        return [(";".join(cell or "nan" for cell in row),) for row in rows]
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    cells = [";".join(map(str, x)) if isinstance(x, list | tuple | set) else x for x in labels]
    return [(cell,) if cell.strip() else () for cell in texts_of(pd.Series(cells, dtype=object))]


class Unpacked(NamedTuple):
    """Data in memory, taken apart. `inputs` is a DataFrame, or a list of texts or pictures."""

    inputs: Any
    labels: Any = None
    ids: list[str] | None = None
    groups: list[str] | None = None


def unpack(
    data: Any, options: ReadOptions, name: str, series: bool | None, *, peek: bool = False
) -> Unpacked:
    """Split data in memory into its inputs and any labels, ids and groups.

    `series` says whether samples of two axes are series or images, if that is known.
    """
    if isinstance(data, pd.DataFrame):
        return _from_frame(data, options)
    if hasattr(data, "column_names") and hasattr(data, "features"):
        return _from_hugging_face(data.select(range(1)) if peek else data, options)
    if hasattr(data, "samples") and hasattr(data, "classes"):  # torchvision's ImageFolder
        paths, numbers = zip(*data.samples, strict=True)
        return Unpacked(list(paths), [data.classes[number] for number in numbers])
    if hasattr(data, "shape") or isinstance(data, Sequence):
        return Unpacked(_inputs(data, name, series))
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")) or isinstance(data, Mapping):
        raise UserError(f"Cannot read {name}, a {type(data).__name__}. Give {ACCEPTED}.")
    return _from_torch(data, name, series, 1 if peek else len(data))


def _from_frame(table: pd.DataFrame, options: ReadOptions) -> Unpacked:
    """Leave a DataFrame as it is, unless a column holds PIL images."""
    first = table.iloc[0].items() if len(table) else ()
    pictured = [name for name, cell in first if isinstance(cell, Image.Image)]
    if not pictured:
        return Unpacked(table)
    names = list(options.label_columns or [options.label_column])
    labels = table[names] if set(names) <= set(table.columns) else None
    wanted = {"ids": options.id_column or "id" * options.find_ids, "groups": options.group_column}
    plain = plain_frame(table, [name for name in wanted.values() if name], "the DataFrame")
    columns = {
        key: texts_of(plain.iloc[:, places[0]])
        for key, name in wanted.items()
        if name and (places := column_positions(plain.columns.tolist(), name))
    }
    labels = labels if labels is None or options.label_columns else labels.iloc[:, 0]
    return Unpacked(table[options.image_column or pictured[0]].tolist(), labels, **columns)


def _from_hugging_face(data: Any, options: ReadOptions) -> Unpacked:
    """Read a Hugging Face data set, with classes by name. Its class -1 means no label."""
    columns = data.with_format(None)[:]
    for name, feature in data.features.items():
        if classes := getattr(getattr(feature, "feature", feature), "names", None):
            columns[name] = [_class_name(cell, classes) for cell in columns[name]]
    return _from_frame(pd.DataFrame({k: pd.Series(x) for k, x in columns.items()}), options)


def _class_name(cell: Any, classes: Sequence[str]) -> Any:
    if isinstance(cell, list):
        return [classes[number] for number in cell]
    return None if cell is None or cell < 0 else classes[cell]


def _from_torch(data: Any, name: str, series: bool | None, count: int) -> Unpacked:
    """Read a data set whose items are inputs, or tuples that begin with an input and a label."""
    items = [data[row] for row in range(count)]
    if not items or not isinstance(items[0], tuple):
        return Unpacked(_inputs(items, name, series))
    inputs = _inputs([item[0] for item in items], name, series)
    if len(items[0]) < 2:
        return Unpacked(inputs)
    labels = np.array([np.asarray(item[1]) for item in items])
    if labels.ndim == 1 and labels.dtype.kind == "i" and hasattr(data, "classes"):
        return Unpacked(inputs, [_class_name(number, data.classes) for number in labels])
    return Unpacked(inputs, labels)


def _inputs(data: Any, name: str, series: bool | None) -> Any:
    """Turn an array or a list into a DataFrame of features, or a list of texts or pictures."""
    if hasattr(data, "toarray"):
        return table_of(data, name)
    data = data.to_numpy() if isinstance(data, pd.Series) else data
    if not len(data):
        raise UserError(f"There are no samples in {name}.")
    if is_path(data[0]) or isinstance(data[0], Image.Image):
        wanted = (Image.Image, str, PathLike) if is_picture(data[0]) else str
        if odd := [row for row, item in enumerate(data) if not isinstance(item, wanted)]:
            raise UserError(
                f"In {name}, the sample {odd[0]} is {data[odd[0]]!r}, unlike the first."
            )
        return [str(item) if isinstance(item, str) else item for item in data]
    if isinstance(data, list | tuple) and len({getattr(x, "ndim", 0) for x in data}) > 1:
        raise UserError(f"The samples of {name} differ in form. A pair (X, y) must be a tuple.")
    if isinstance(data[0], pd.DataFrame):
        raise UserError(f"{name.capitalize()} is several DataFrames. Join them with pd.concat.")
    dimensions = len(getattr(data[0], "shape", [0] * isinstance(data[0], Sequence)))
    if dimensions == 2 and (_is_series(np.asarray(data[0]), name) if series is None else series):
        with as_user_error(f"The series in {name} need one length", RuntimeError):
            return table_of(np.stack([np.asarray(item) for item in data]), name)
    if dimensions > 1:
        return [_picture(np.asarray(item), name) for item in data]
    if not dimensions:
        raise UserError(f"{name.capitalize()} needs a row for each sample. Use .reshape(-1, 1).")
    with as_user_error(f"Cannot read {name} as a table", RuntimeError):
        rows = np.asarray(data) if hasattr(data, "shape") else [np.asarray(x, object) for x in data]
        return pd.DataFrame(rows).infer_objects().rename(columns=str)


def _is_series(sample: np.ndarray, name: str) -> bool:
    """Say whether a sample of two axes is a series of (steps, channels), or a grey image."""
    if is_series(sample.shape):
        return True
    has_pixels = sample.dtype.kind == "u" or 0 <= sample.min() <= sample.max() <= 1
    is_square = sample.shape[0] == sample.shape[1]
    if (
        is_square
        or sample.dtype == np.uint8
        or (has_pixels and min(sample.shape) >= LEAST_IMAGE_SIDE)
    ):
        return False
    raise UserError(
        f"The samples of {name} have the shape {sample.shape}, and may be series or grey images. "
        f'For series give model="mlp". For images name an image model, or give X[..., None].'
    )


def _picture(pixels: np.ndarray, name: str) -> Image.Image:
    """Make an image of an array, with its channels first or last."""
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim > 3 or pixels.shape[2:] not in ((), (1,), (3,)):
        raise UserError(f"A sample of {name} has the shape {pixels.shape}: neither grey nor RGB.")
    if pixels.dtype == np.uint8 or pixels.ndim == 2 or pixels.shape[2] == 1:
        grey_or_rgb = pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels
        return Image.fromarray(grey_or_rgb if pixels.dtype == np.uint8 else grey_or_rgb.astype("f"))
    white = 1 if pixels.dtype.kind == "f" else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise UserError(
            f"An image of {name} has values from {pixels.min():g} to {pixels.max():g}. Give colour "
            f"images as uint8, or as floats from 0 to 1, with no normalisation."
        )
    return Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))


def label_array(y: Any) -> np.ndarray:
    """Return labels as an array. Nullable booleans and integers do not become floats."""
    y = y.to_list() if hasattr(y, "to_list") and not isinstance(y, pd.Series) else as_pandas(y)
    if isinstance(y, pd.Series | pd.DataFrame):
        is_plain = all(isinstance(kind, np.dtype) for kind in pd.DataFrame(y).dtypes)
        y = y.to_numpy() if is_plain else y.astype(object).where(y.notna(), None).to_numpy()
    return narrowed(np.asarray(y))


def narrowed(y: np.ndarray) -> np.ndarray:
    """Convert an array of Python objects to numbers or booleans, unless it holds text."""
    if y.dtype == object and not any(isinstance(label, str) for label in y.flat):
        return np.array(y.tolist())
    return y


def is_minus_one(y: np.ndarray) -> np.ndarray:
    """Mark the labels that are -1, as a number or as text."""
    return pd.Series(y.ravel(), dtype=object).isin(MASKS).to_numpy()


def masked_rows(y: np.ndarray, task: str, *, has_target: bool) -> np.ndarray:
    """Mark the rows of an estimator's `y` in which -1 stands for new data, not for a label.

    -1 is a label beside a single other class, or beside other negative numbers. Where it could be
    either, raise ValueError.
    """
    marked = is_minus_one(y)
    none = np.zeros(len(y), bool)
    if y.size != len(y) or not marked.any():
        return none
    others = pd.Series(y.ravel()[~marked], dtype=object).dropna().drop_duplicates()
    numbers = pd.to_numeric(others, errors="coerce")
    if len(others) < 2 or (numbers < 0).any():
        return none
    if task == "regression":
        if len(others) > FEW_CLASSES and marked.mean() > 0.1:
            raise ValueError(
                f"y is -1 in {marked.sum():,} rows, and never else below 0. {MASK_ADVICE}"
            )
        return none
    if set(numbers) == {0, 1}:
        if has_target:
            return none
        raise ValueError(
            f"y holds -1, 0 and 1: either three classes, or two classes and a mask. {MASK_ADVICE}"
        )
    if has_target:
        raise ValueError(f"y holds -1, which may mask new data, beside an X_target. {MASK_ADVICE}")
    warnings.warn(
        f"The {marked.sum():,} rows whose y is -1 are taken as the new data. If -1 is a class, "
        f"give sample_domain=0.",
        DataWarning,
        stacklevel=3,
    )
    return marked

"""Lists samples that are in memory: arrays, DataFrames, lists, and data sets.

Torch's and Hugging Face's data sets are told by what they offer, so neither library is imported.
Any other library's data frame becomes pandas' first.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from PIL import Image

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.arrays import is_series, table_of
from wilds_icon.data.readers.cells import places_of, texts_of
from wilds_icon.data.readers.folders import is_path, names_an_image
from wilds_icon.data.readers.tables import plain_frame
from wilds_icon.errors import UserError, as_user_error

ACCEPTED = (
    "an array, a DataFrame, a list of texts, of images or of their paths, or a torch or Hugging "
    "Face data set"
)
SURE_SIDE = 16  # pixels, from which a sample that has an image's values is taken for one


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


def labels_as_text(labels: Any, reading: ReadOptions) -> list[tuple[str, ...]]:
    """Turn labels into text, as a table would hold them."""
    labels = labels.toarray() if hasattr(labels, "toarray") else labels
    if isinstance(labels, pd.DataFrame) or getattr(labels, "ndim", 1) == 2:
        table = labels if isinstance(labels, pd.DataFrame) else pd.DataFrame(np.asarray(labels))
        rows = list(zip(*(texts_of(column) for _, column in table.items()), strict=True))
        if reading.label_columns or table.shape[1] == 1:
            return rows
        if reading.task != "multilabel":
            raise UserError(f'The labels have {table.shape[1]} columns. Give task="multilabel".')
        return [(";".join(cell or "nan" for cell in row),) for row in rows]
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    cells = [";".join(map(str, x)) if isinstance(x, list | tuple | set) else x for x in labels]
    return [(cell,) if cell.strip() else () for cell in texts_of(pd.Series(cells, dtype=object))]


class Unpacked(NamedTuple):
    """A DataFrame or a list of texts or pictures, any labels, and any `ids` and `groups`."""

    inputs: Any
    labels: Any
    columns: dict[str, Any]


def unpack(
    data: Any, reading: ReadOptions, name: str, series: bool | None, *, peek: bool = False
) -> Unpacked:
    """Take apart data in memory. `series` says what samples of two axes are, if that is known."""
    return Unpacked(*_parts(data, reading, name, series, peek=peek))


def _parts(
    data: Any, reading: ReadOptions, name: str, series: bool | None, *, peek: bool
) -> tuple[Any, Any, dict[str, Any]]:
    if isinstance(data, pd.DataFrame):
        return _from_frame(data, reading)
    if hasattr(data, "column_names") and hasattr(data, "features"):
        return _from_hugging_face(data.select(range(1)) if peek else data, reading)
    if hasattr(data, "samples") and hasattr(data, "classes"):  # torchvision's ImageFolder
        paths, numbers = zip(*data.samples, strict=True)
        return list(paths), [data.classes[number] for number in numbers], {}
    if hasattr(data, "shape") or isinstance(data, Sequence):
        return _inputs(data, name, series), None, {}
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")) or isinstance(data, Mapping):
        raise UserError(f"Cannot read {name}, a {type(data).__name__}. Give {ACCEPTED}.")
    return _from_torch(data, name, series, 1 if peek else len(data))


def _from_frame(table: pd.DataFrame, reading: ReadOptions) -> tuple[Any, Any, dict[str, Any]]:
    """Leave a DataFrame as it is, unless a column holds PIL images."""
    first = table.iloc[0].items() if len(table) else ()
    pictured = [name for name, cell in first if isinstance(cell, Image.Image)]
    if not pictured:
        return table, None, {}
    names = list(reading.label_columns or [reading.label_column])
    labels = table[names] if set(names) <= set(table.columns) else None
    wanted = {"ids": reading.id_column or "id" * reading.find_ids, "groups": reading.group_column}
    plain = plain_frame(table, [name for name in wanted.values() if name], "the DataFrame")
    columns = {
        key: texts_of(plain.iloc[:, places[0]])
        for key, name in wanted.items()
        if name and (places := places_of(plain.columns.tolist(), name))
    }
    labels = labels if labels is None or reading.label_columns else labels.iloc[:, 0]
    return table[reading.image_column or pictured[0]].tolist(), labels, columns


def _from_hugging_face(data: Any, reading: ReadOptions) -> tuple[Any, Any, dict[str, Any]]:
    """Read the columns, with class numbers as their names. There, -1 means that there is none."""
    columns = data.with_format(None)[:]
    for name, feature in data.features.items():
        if classes := getattr(getattr(feature, "feature", feature), "names", None):
            columns[name] = [_class_name(cell, classes) for cell in columns[name]]
    return _from_frame(pd.DataFrame({k: pd.Series(x) for k, x in columns.items()}), reading)


def _class_name(cell: Any, classes: Sequence[str]) -> Any:
    if isinstance(cell, list):
        return [classes[number] for number in cell]
    return None if cell is None or cell < 0 else classes[cell]


def _from_torch(
    data: Any, name: str, series: bool | None, count: int
) -> tuple[Any, Any, dict[str, Any]]:
    """Read a data set whose items are inputs, or tuples that begin with an input and a label."""
    items = [data[row] for row in range(count)]
    if not items or not isinstance(items[0], tuple):
        return _inputs(items, name, series), None, {}
    inputs = _inputs([item[0] for item in items], name, series)
    if len(items[0]) < 2:
        return inputs, None, {}
    labels = np.array([np.asarray(item[1]) for item in items])
    if labels.ndim == 1 and labels.dtype.kind == "i" and hasattr(data, "classes"):
        return inputs, [_class_name(number, data.classes) for number in labels], {}
    return inputs, labels, {}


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
    if is_square or sample.dtype == np.uint8 or (has_pixels and min(sample.shape) >= SURE_SIDE):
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

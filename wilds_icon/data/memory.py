"""Lists samples that are in memory: arrays, DataFrames, lists, and data sets.

Torch's and Hugging Face's data sets are told by what they offer, so neither library is imported.
Any other library's data frame becomes pandas' first.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from PIL import Image

from wilds_icon.data.files.arrays import is_series, table_of
from wilds_icon.data.files.cells import places_of
from wilds_icon.data.files.folders import IMAGE_SUFFIXES
from wilds_icon.data.files.samples import Listing
from wilds_icon.data.files.table_listing import kind_of_table, list_table
from wilds_icon.data.files.tables import plain_frame, texts_of
from wilds_icon.data.listings import mismatch
from wilds_icon.data.modalities import MODALITIES
from wilds_icon.data.modalities.base import Modality
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.settings.reading import Reading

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


def is_place(data: Any) -> bool:
    return isinstance(data, str | PathLike)


def are_places(data: Any) -> bool:
    """Say whether this is a list of folders or tables, and not one of samples."""
    return (
        isinstance(data, list | tuple)
        and len(data) > 0
        and all(is_place(each) and _is_folder_or_table(each) for each in data)
    )


def _is_folder_or_table(place: Any) -> bool:
    return not _names_image(place) and (isinstance(place, PathLike) or _exists(place))


def _exists(text: str) -> bool:
    try:
        return bool(text.strip(". ")) and Path(text).exists()
    except (OSError, ValueError):  # too long for a path, so a text
        return False


def _names_image(item: Any) -> bool:
    return is_place(item) and Path(item).suffix.lower() in IMAGE_SUFFIXES


def holds_texts_or_images(data: Any) -> bool:
    """Say whether data in memory is a data set, or has a text or an image for each sample."""
    if isinstance(data, pd.DataFrame) or hasattr(data, "toarray"):
        return False
    if hasattr(data, "shape") and not hasattr(data, "column_names"):
        first = next(iter(data), None) if len(data.shape) == 1 else None
        return len(data.shape) > 2 or is_place(first) or isinstance(first, Image.Image)
    if not isinstance(data, Sequence):
        return hasattr(data, "__getitem__") and hasattr(data, "__len__")
    first = next(iter(data), None)
    return is_place(first) or isinstance(first, Image.Image) or getattr(first, "ndim", 0) > 1


def modality_in(data: Any, reading: Reading, takes: str | None = None) -> Modality:
    """Find the modality of data in memory, or of the X in a pair (X, y).

    `takes` names the model's modality, if that is known. It settles what samples of two axes are.
    """
    inputs = _unpacked(_split_pair(data)[0], reading, "the labelled data", takes, peek=True)[0]
    return MODALITIES[_kind(inputs, reading)]


def named_label_columns(source: Any) -> list[str]:
    """Return the names of y's columns, where the source is a pair (X, y) with a DataFrame."""
    labels = _split_pair(source)[1]
    return [str(name) for name in labels.columns] if isinstance(labels, pd.DataFrame) else []


def list_object(
    modality: Modality, data: Any, reading: Reading, name: str, *, labelled: bool
) -> Listing:
    """List data in memory, or a pair (X, y), which must be of this modality."""
    data, labels = _split_pair(data)
    inputs, own_labels, columns = _unpacked(data, reading, name, modality.name)
    labels = own_labels if labels is None else labels
    is_frame = isinstance(inputs, pd.DataFrame)
    kind: Any = modality.name if is_frame and modality.name != "image" else _kind(inputs, reading)
    if kind != modality.name:
        raise mismatch(modality, MODALITIES[kind], name)
    if is_frame:
        listing = list_table(inputs, kind, reading, labelled=labelled and labels is None, name=name)
    else:
        contents = [Path(x) if kind == "image" and is_place(x) else x for x in inputs]
        ids: list[str | int] = [str(x) if _names_image(x) else i for i, x in enumerate(inputs)]
        listing = Listing(columns.get("ids", ids), contents, [()] * len(ids), columns.get("groups"))
        if labelled and labels is None:
            raise UserError(f"There are no labels in {name}. Give it as a pair, (X, y).")
    if labels is None:
        return listing
    names = _names(labels, reading)
    if len(names) != len(listing.ids):
        raise UserError(f"There are {len(listing.ids)} samples in {name}, and {len(names)} labels.")
    return listing._replace(names=names)


def _split_pair(data: Any) -> tuple[Any, Any]:
    is_pair = isinstance(data, tuple) and len(data) == 2
    if is_pair and not any(is_place(x) or isinstance(x, Image.Image) for x in data):
        return as_pandas(data[0]), as_pandas(data[1])
    return as_pandas(data), None


def _names(labels: Any, reading: Reading) -> list[tuple[str, ...]]:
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


def _kind(inputs: Any, reading: Reading) -> str:
    if isinstance(inputs, pd.DataFrame):
        return kind_of_table(inputs, reading)
    return "image" if isinstance(inputs[0], Image.Image) or _names_image(inputs[0]) else "text"


def _unpacked(
    data: Any, reading: Reading, name: str, takes: str | None, *, peek: bool = False
) -> tuple[Any, Any, dict[str, Any]]:
    """Return a DataFrame or a list of texts or pictures, any labels, and any ids and groups."""
    if isinstance(data, pd.DataFrame):
        return _from_frame(data, reading)
    if hasattr(data, "column_names") and hasattr(data, "features"):
        return _from_hugging_face(data.select(range(1)) if peek else data, reading)
    if hasattr(data, "samples") and hasattr(data, "classes"):  # torchvision's ImageFolder
        paths, numbers = zip(*data.samples, strict=True)
        return list(paths), [data.classes[number] for number in numbers], {}
    if hasattr(data, "shape") or isinstance(data, Sequence):
        return _inputs(data, name, takes), None, {}
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")) or isinstance(data, Mapping):
        raise UserError(f"Cannot read {name}, a {type(data).__name__}. Give {ACCEPTED}.")
    return _from_torch(data, name, takes, 1 if peek else len(data))


def _from_frame(table: pd.DataFrame, reading: Reading) -> tuple[Any, Any, dict[str, Any]]:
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


def _from_hugging_face(data: Any, reading: Reading) -> tuple[Any, Any, dict[str, Any]]:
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
    data: Any, name: str, takes: str | None, count: int
) -> tuple[Any, Any, dict[str, Any]]:
    """Read a data set whose items are inputs, or tuples that begin with an input and a label."""
    items = [data[row] for row in range(count)]
    if not items or not isinstance(items[0], tuple):
        return _inputs(items, name, takes), None, {}
    inputs = _inputs([item[0] for item in items], name, takes)
    if len(items[0]) < 2:
        return inputs, None, {}
    labels = np.array([np.asarray(item[1]) for item in items])
    if labels.ndim == 1 and labels.dtype.kind == "i" and hasattr(data, "classes"):
        return inputs, [_class_name(number, data.classes) for number in labels], {}
    return inputs, labels, {}


def _inputs(data: Any, name: str, takes: str | None) -> Any:
    """Turn an array or a list into a DataFrame of features, or a list of texts or pictures."""
    if hasattr(data, "toarray"):
        return table_of(data, name)
    data = data.to_numpy() if isinstance(data, pd.Series) else data
    if not len(data):
        raise UserError(f"There are no samples in {name}.")
    if is_place(data[0]) or isinstance(data[0], Image.Image):
        wanted = (Image.Image, str, PathLike) if _kind(data, Reading()) == "image" else str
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
    if dimensions == 2 and (takes or _kind_of_grid(np.asarray(data[0]), name)) == "table":
        with as_user_error(f"The series in {name} need one length", RuntimeError):
            return table_of(np.stack([np.asarray(item) for item in data]), name)
    if dimensions > 1:
        return [_picture(np.asarray(item), name) for item in data]
    if not dimensions:
        raise UserError(f"{name.capitalize()} needs a row for each sample. Use .reshape(-1, 1).")
    with as_user_error(f"Cannot read {name} as a table", RuntimeError):
        rows = np.asarray(data) if hasattr(data, "shape") else [np.asarray(x, object) for x in data]
        return pd.DataFrame(rows).infer_objects().rename(columns=str)


def _kind_of_grid(sample: np.ndarray, name: str) -> str:
    """Say whether a sample of two axes is a grey image, or a series of (steps, channels)."""
    if is_series(sample.shape):
        return "table"
    has_pixels = sample.dtype.kind == "u" or 0 <= sample.min() <= sample.max() <= 1
    is_square = sample.shape[0] == sample.shape[1]
    if is_square or sample.dtype == np.uint8 or (has_pixels and min(sample.shape) >= SURE_SIDE):
        return "image"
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

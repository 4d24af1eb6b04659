"""Opens images of any mode as upright RGB, and checks them all before a run starts."""

import hashlib
import logging
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageFile

from wilds_icon.data.readers.decoding import Deep, Source, decode
from wilds_icon.data.readers.misreadings import file_of, require_nothing_lost, require_one_picture
from wilds_icon.data.readers.raised_limits import MAX_PIXELS, large_images
from wilds_icon.data.readers.tiffs import tiff_header
from wilds_icon.errors import UserError, listed

THREADS, CHUNK = 4, 1024
Item = TypeVar("Item")
Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class Stretched(NamedTuple):
    """An image of more than 8 bits, with the values that become black and white.

    Where white is zero, `low` is the larger.
    """

    source: Path | Image.Image
    low: float
    high: float


Picture = Path | Image.Image | Stretched


def source_of(picture: Picture) -> Source:
    """Return a picture's path or image, without any range."""
    return picture.source if isinstance(picture, Stretched) else picture


def open_image(picture: Picture, least_side: int | None = None) -> Image.Image:
    """Open a picture as 8-bit RGB, turned as its EXIF says, on white where it is transparent.

    With `least_side`, a large JPEG file is decoded at a fraction of its size, which is faster.
    A deep image that is not Stretched has its white at 65535, or for floats at 1 or 255.
    """
    low_bytes = isinstance(picture, Stretched)
    return _as_rgb(decode(source_of(picture), least_side, low_bytes=low_bytes), picture)


def _as_rgb(decoded: Image.Image | Deep, picture: Picture) -> Image.Image:
    image = _as_eight_bits(decoded, picture) if isinstance(decoded, Deep) else decoded
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def top_of_type(values: np.ndarray) -> int:
    """Return the top of a deep image's range, where none was found or given."""
    return 65535 if values.dtype.kind != "f" else 1 if values.max() <= 1 else 255


def _as_eight_bits(deep: Deep, picture: Picture) -> Image.Image:
    if np.isnan(deep.values).any():
        raise ValueError("some of its values are NaN; replace them, as numpy.nan_to_num does")
    if isinstance(picture, Stretched):
        low, high = float(picture.low), float(picture.high)
        values = deep.values.astype(np.result_type(deep.values, np.float32))
    else:
        values = deep.values.astype(np.float32)
        low, high = 0, top_of_type(deep.values)
        if not low <= values.min() <= values.max() <= high:
            span = f"{values.min():g} to {values.max():g}"
            raise ValueError(f"its values run from {span}; give black and white in --pixel_range")
    values.clip(min(low, high), max(low, high), out=values)
    values -= low
    values *= 255 / (high - low)
    pixels = values.round(out=values).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if deep.alpha is not None:
        image.putalpha(Image.fromarray(deep.alpha))
    return image


def picture_digest(picture: Picture) -> bytes:
    """Hash a file's bytes or an in-memory image's pixels, together with any range."""
    if isinstance(picture, Stretched):
        pixel_range = struct.pack("<2d", picture.low, picture.high)
        return hashlib.sha256(picture_digest(picture.source) + pixel_range).digest()
    if isinstance(picture, Image.Image):
        decoded = decode(picture)
        pixels = decoded.values if isinstance(decoded, Deep) else np.asarray(open_image(picture))
        return hashlib.sha256(f"{pixels.dtype}{pixels.shape}".encode() + pixels.tobytes()).digest()
    with picture.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_images(pictures: Sequence[Picture]) -> list[str]:
    """Say what is wrong with each bad picture. Sizes come first, since they need no decoding."""
    named = distinct(pictures)
    sizes = zip(named, in_threads(size_fault, list(named.values())), strict=True)
    if too_large := [f"{name} ({fault})" for name, fault in sizes if fault]:
        raise UserError(f"The limit is {MAX_PIXELS:,} pixels. Shrink: {'; '.join(too_large)}.")
    if animated := [name for name, picture in named.items() if _is_animated(source_of(picture))]:
        logger.info("Note: only the first frame of an animation is read: %s.", listed(animated))
    # Opening globalwheat, or importing WILDS' loop, makes Pillow lenient for the whole process.
    with patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
        faults = zip(named, in_threads(_decoding_fault, list(named.values())), strict=True)
        return [f"{name} ({fault})" for name, fault in faults if fault]


def distinct(pictures: Sequence[Picture]) -> dict[str, Picture]:
    """Name each picture once: a file by its path, an image in memory by its first index."""
    names: dict[int, str] = {}
    named: dict[str, Picture] = {}
    for index, picture in enumerate(pictures):
        source = source_of(picture)
        if isinstance(source, Image.Image):
            origin = f", from {path}" if (path := file_of(source)) else ""
            name = names.setdefault(id(source), f"the image at index {index}{origin}")
        else:
            name = str(source)
        named.setdefault(name, picture)
    return named


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map a function over items in a few threads, in order, with few results waiting."""
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), CHUNK):
            yield from pool.map(function, items[start : start + CHUNK])


@large_images
def size_fault(picture: Picture) -> str | None:
    """Describe a picture's size if that is past the limit. Only the header is read."""
    source = source_of(picture)
    try:
        if isinstance(source, Image.Image):
            width, height = source.size
        elif header := tiff_header(source):
            width, height = header.size
        else:
            with Image.open(source) as image:
                width, height = image.size
    except Image.DecompressionBombError:
        return "over twice the limit"
    except Exception:  # decoding will name it
        return None
    return f"{width} x {height}" if width * height > MAX_PIXELS else None


@large_images
def _is_animated(source: Source) -> bool:
    """Whether a file is an animation. Its first frame, unlike a stack's, stands for the whole."""
    if isinstance(source, Image.Image) or source.suffix.lower() not in (".gif", ".webp", ".png"):
        return False
    try:
        with Image.open(source) as image:
            return getattr(image, "is_animated", False)
    except Exception:  # decoding will name it
        return False


def _decoding_fault(picture: Picture) -> str | None:
    source = source_of(picture)
    try:
        require_one_picture(source)
        decoded = decode(source)
        require_nothing_lost(source, decoded)
        if 0 in _as_rgb(decoded, picture).size:
            return "it has no pixels"
    except Image.UnidentifiedImageError:
        return "not an image that Pillow knows"
    except Exception as error:  # a decoder raises whatever the bytes lead it to
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
    return None

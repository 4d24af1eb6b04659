"""Opens images of any mode as upright RGB, and checks them all before a run starts.

The check also refuses images that decode without an error, but not into what their owner means:
stacks, extra bands, and data that would pass for transparency.
"""

import hashlib
import logging
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from wilds_icon.data.readers.decoding import (
    DeepImage,
    Source,
    as_opacity,
    count_pages,
    decode,
    is_deep,
    read_bands,
    tiff_header,
)
from wilds_icon.data.readers.limits import MAX_PIXELS, complete_images_only, large_images
from wilds_icon.errors import UserError, listed

THREADS, CHUNK = 4, 1024
DARK = 64  # 16-bit values whose high bytes all lie below this may use only 14 bits or fewer
SAVE_BANDS = "save the one or three bands that matter as a grey or an RGB image"
NO_ALPHA = f"does not look like transparency; {SAVE_BANDS}"
Item = TypeVar("Item")
Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class Stretched(NamedTuple):
    """An image of more than 8 bits, with the values that become black (`low`) and white.

    In a TIFF that is marked white-is-zero, `low` is the larger.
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


def _as_rgb(decoded: Image.Image | DeepImage, picture: Picture) -> Image.Image:
    image = _as_eight_bits(decoded, picture) if isinstance(decoded, DeepImage) else decoded
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def default_white(values: np.ndarray) -> int:
    """Return the value that is white in a deep image, if no range was found or given."""
    return 65535 if values.dtype.kind != "f" else 1 if values.max() <= 1 else 255


def _as_eight_bits(deep: DeepImage, picture: Picture) -> Image.Image:
    if np.isnan(deep.values).any():
        raise ValueError("some of its values are NaN; replace them, as numpy.nan_to_num does")
    if isinstance(picture, Stretched):
        low, high = float(picture.low), float(picture.high)
        values = deep.values.astype(np.result_type(deep.values, np.float32))
    else:
        values = deep.values.astype(np.float32)
        low, high = 0, default_white(deep.values)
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
        pixels = (
            decoded.values if isinstance(decoded, DeepImage) else np.asarray(open_image(picture))
        )
        return hashlib.sha256(f"{pixels.dtype}{pixels.shape}".encode() + pixels.tobytes()).digest()
    with picture.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_images(pictures: Sequence[Picture]) -> list[str]:
    """Say what is wrong with each bad picture. Sizes come first, since they need no decoding."""
    named = dict(zip(names_of(pictures), pictures, strict=True))
    sizes = zip(named, in_threads(oversize, list(named.values())), strict=True)
    if too_large := [f"{name} ({fault})" for name, fault in sizes if fault]:
        raise UserError(f"The limit is {MAX_PIXELS:,} pixels. Shrink: {'; '.join(too_large)}.")
    if animated := [name for name, picture in named.items() if _is_animated(source_of(picture))]:
        logger.info("Note: only the first frame of an animation is read: %s.", listed(animated))
    with complete_images_only:
        faults = zip(named, in_threads(_decoding_fault, list(named.values())), strict=True)
        return [f"{name} ({fault})" for name, fault in faults if fault]


def names_of(pictures: Sequence[Picture]) -> list[str]:
    """Name each picture for messages: a file by its path, one in memory by its first index."""
    in_memory: dict[int, str] = {}
    names = []
    for index, source in enumerate(map(source_of, pictures)):
        if isinstance(source, Image.Image):
            origin = f", from {path}" if (path := file_of(source)) else ""
            names.append(in_memory.setdefault(id(source), f"the image at index {index}{origin}"))
        else:
            names.append(str(source))
    return names


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Map a function over items in a few threads, in order, with few results waiting."""
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(items), CHUNK):
            yield from pool.map(function, items[start : start + CHUNK])


@large_images
def oversize(picture: Picture) -> str | None:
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
    """Say whether a file is an animation, whose first frame can stand for the whole."""
    if isinstance(source, Image.Image) or source.suffix.lower() not in (".gif", ".webp", ".png"):
        return False
    try:
        with Image.open(source) as image:
            return getattr(image, "is_animated", False)
    except Exception:  # decoding will name it
        return False


def _decoding_fault(picture: Picture) -> str | None:
    """Decode a picture, and say what is wrong with it, if anything."""
    source = source_of(picture)
    try:
        require_single_image(source)
        decoded = decode(source, least_side=1)  # a JPEG is still read to its end, but faster
        _require_nothing_lost(source, decoded)
        if 0 in _as_rgb(decoded, picture).size:
            return "it has no pixels"
    except Image.UnidentifiedImageError:
        return "not an image that Pillow knows"
    except Exception as error:  # a decoder raises whatever the bytes lead it to
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
    return None


def file_of(source: Source) -> Path | None:
    """Return an image's file. One in memory has a file only as `Image.open` returned it."""
    if not isinstance(source, Image.Image):
        return source
    name = getattr(source, "filename", "")
    return Path(name) if name and isinstance(name, str) and Path(name).is_file() else None


def require_single_image(source: Source) -> None:
    """Raise ValueError for a TIFF with several pages or with bands that would be dropped."""
    path = file_of(source)
    if path is None or not (header := tiff_header(path)):
        return
    if (pages := count_pages(path)) > 1:
        raise ValueError(
            f"it is a stack of {pages} pages; save one page, a projection, or three pages as the "
            f"channels of an RGB image"
        )
    extra = header.bands - header.colours
    if extra > 1 or (extra == 1 and not header.has_alpha and not _last_band_is_spare(path)):
        raise ValueError(f"it has {header.bands} bands; {SAVE_BANDS}")


def _require_nothing_lost(source: Source, decoded: Image.Image | DeepImage) -> None:
    """Raise ValueError if data was taken for transparency, or the low bits were dropped."""
    path, alpha = file_of(source), _alpha_of(decoded)
    if alpha is not None and not _is_transparency(alpha):
        if path and (header := tiff_header(path)):
            raise ValueError(f"it has {header.bands} bands, and the last {NO_ALPHA}")
        if alpha.max() < 128:  # other formats rarely hold bands, and often soft transparency
            raise ValueError(f"its alpha band {NO_ALPHA}")
    is_cut = path and isinstance(decoded, Image.Image) and is_deep(path)
    if is_cut and np.atleast_3d(np.asarray(decoded))[..., :3].max() < DARK:
        raise ValueError("Pillow cut its 16-bit colour to nearly black; give its path instead")


def _alpha_of(decoded: Image.Image | DeepImage) -> np.ndarray | None:
    if isinstance(decoded, DeepImage):
        return decoded.alpha
    has_alpha = decoded.mode in ("RGBA", "LA", "PA")
    return np.asarray(decoded.getchannel("A")) if has_alpha else None


def _last_band_is_spare(path: Path) -> bool:
    """Say whether a band that would be dropped is only padding or a mask."""
    try:
        return _is_transparency(as_opacity(read_bands(path)[..., -1]))
    except Exception:  # the caller refuses the file
        return False


def _is_transparency(band: np.ndarray) -> bool:
    """Say whether a band looks like transparency: constant, or mostly clear or opaque."""
    if band.min() == band.max():
        return True
    shown, opaque = np.count_nonzero(band), np.count_nonzero(band == 255)
    return bool(shown - opaque < band.size / 2 and opaque >= shown / 20)

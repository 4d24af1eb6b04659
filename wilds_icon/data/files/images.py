"""Opens images of any mode as upright RGB, and checks them all before a run starts."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageFile, ImageOps

from wilds_icon.errors import UserError

MAX_PIXELS = 250_000_000
THREADS, CHUNK = 4, 1024
# Pillow's own limit is below what phones produce.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def open_image(path: Path, least_side: int | None = None) -> Image.Image:
    """Open an image as 8-bit RGB, turned as its EXIF says, on white where it is transparent.

    With `least_side`, a large JPEG is decoded at a fraction of its size, which is faster.
    """
    with Image.open(path) as file:
        if least_side is not None:
            file.draft(None, (least_side, least_side))
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I") or image.mode == "F":
        pixels = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else 1 if pixels.max() <= 1 else 255
        if not 0 <= pixels.min() <= pixels.max() <= white:
            span = f"{pixels.min():g} to {pixels.max():g}"
            raise ValueError(f"its values run from {span}; save it with 8 or 16 bits")
        image = Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def check_images(paths: Sequence[Path]) -> list[str]:
    """Say what is wrong with each bad image. Sizes come first, since they need no decoding."""
    if too_large := _faults(_size_fault, paths):
        raise UserError(f"The limit is {MAX_PIXELS:,} pixels. Shrink: {'; '.join(too_large)}.")
    # Opening globalwheat, or importing WILDS' loop, makes Pillow lenient for the whole process.
    with patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
        return _faults(_decoding_fault, paths)


def _faults(fault_of: Callable[[Path], str | None], paths: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(THREADS) as pool:
        chunks = (paths[start : start + CHUNK] for start in range(0, len(paths), CHUNK))
        return [fault for chunk in chunks for fault in pool.map(fault_of, chunk) if fault]


def _size_fault(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            width, height = image.size
    except Image.DecompressionBombError:
        return str(path)
    except Exception:  # decoding will name it
        return None
    return f"{path} ({width} x {height})" if width * height > MAX_PIXELS else None


def _decoding_fault(path: Path) -> str | None:
    try:
        open_image(path)
    except Image.UnidentifiedImageError:
        return f"{path} (not an image that Pillow knows)"
    except Exception as error:  # a decoder raises whatever the bytes lead it to
        return f"{path} ({getattr(error, 'strerror', None) or error})"
    return None

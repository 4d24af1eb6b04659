"""Refuses images that decode without an error, but not into what their owner means."""

from pathlib import Path

import numpy as np
from PIL import Image

from wilds_icon.data.readers.decoding import DARK, Deep, Source, as_opacity, is_deep
from wilds_icon.data.readers.tiffs import count_pages, read_bands, tiff_header

SAVE_BANDS = "save the one or three bands that matter as a grey or an RGB image"
NO_ALPHA = f"does not look like transparency; {SAVE_BANDS}"


def file_of(source: Source) -> Path | None:
    """Return an image's file. One in memory has a file if it is as `Image.open` gave it."""
    if not isinstance(source, Image.Image):
        return source
    name = getattr(source, "filename", "")
    return Path(name) if name and isinstance(name, str) and Path(name).is_file() else None


def require_one_picture(source: Source) -> None:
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


def require_nothing_lost(source: Source, decoded: Image.Image | Deep) -> None:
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


def _alpha_of(decoded: Image.Image | Deep) -> np.ndarray | None:
    if isinstance(decoded, Deep):
        return decoded.alpha
    has_alpha = decoded.mode in ("RGBA", "LA", "PA")
    return np.asarray(decoded.getchannel("A")) if has_alpha else None


def _last_band_is_spare(path: Path) -> bool:
    """Whether a band that would be dropped is only padding or a mask."""
    try:
        return _is_transparency(as_opacity(read_bands(path)[..., -1]))
    except Exception:  # such as a compression that tifffile lacks
        return False


def _is_transparency(band: np.ndarray) -> bool:
    """Whether a band is even, or mostly clear or opaque with some of what shows being opaque."""
    if band.min() == band.max():
        return True
    shown, opaque = np.count_nonzero(band), np.count_nonzero(band == 255)
    return bool(shown - opaque < band.size / 2 and opaque >= shown / 20)

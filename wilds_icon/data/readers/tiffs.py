"""Reads what Pillow hides or cannot decode in a TIFF: its pages, bands and deep values."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
COLOUR_BANDS: dict[int, int] = {
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}


class TiffHeader(NamedTuple):
    """The first page of a TIFF. `colours` counts the bands that show; any others follow them."""

    size: tuple[int, int]
    bands: int
    colours: int
    has_alpha: bool
    premultiplied: bool
    deep: bool
    pillow_reads: bool  # rightly, though of 16-bit colour only the high bytes
    white_is_zero: bool


def tiff_header(path: Path) -> TiffHeader | None:
    """Read a TIFF's header. Any other file, or a broken one, gives None."""
    with path.open("rb") as file:
        if file.read(4) not in SIGNATURES:
            return None
    try:
        with TiffFile(path) as tiff:
            return _header_of(tiff.pages.first)
    except Exception:  # Pillow may yet read it, and else says why not
        return None


def _header_of(page: TiffPage) -> TiffHeader:
    bands, is_rgb = page.samplesperpixel, page.photometric == PHOTOMETRIC.RGB
    # GDAL calls three bands of more than 8 bits grey, with two extra.
    grey_triple = page.photometric in GREY and bands == 3
    colours = 3 if grey_triple else COLOUR_BANDS.get(page.photometric, 1)
    extra = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
    has_alpha = bands > colours and extra != EXTRASAMPLE.UNSPECIFIED
    deep = (is_rgb or page.photometric in GREY) and np.dtype(page.dtype).itemsize > 1
    raw_planes = page.planarconfig == PLANARCONFIG.SEPARATE and page.compression == COMPRESSION.NONE
    plain_colour = is_rgb and page.dtype == np.uint16 and not raw_planes
    return TiffHeader(
        size=(page.imagewidth, page.imagelength),
        bands=bands,
        colours=colours,
        has_alpha=has_alpha,
        premultiplied=has_alpha and extra == EXTRASAMPLE.ASSOCALPHA,
        deep=deep,
        pillow_reads=plain_colour if deep else not grey_triple,
        white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE,
    )


def count_pages(path: Path) -> int:
    """Count a TIFF's pictures, without its thumbnails, pyramid levels and masks."""
    with TiffFile(path) as tiff:
        first = tiff.pages.first
        area = first.imagewidth * first.imagelength
        further = sum(
            not (page.is_reduced or page.is_mask) and 2 * page.imagewidth * page.imagelength > area
            for page in (page.aspage() for page in islice(tiff.pages, 1, None))
        )
        # ImageJ writes a large stack behind the header of a single page.
        return max(first.imagedepth + further, (tiff.imagej_metadata or {}).get("images", 1))


def read_bands(path: Path) -> np.ndarray:
    """Decode a TIFF's first page, upright, as (height, width, bands)."""
    with TiffFile(path) as tiff:
        page = tiff.pages.first
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        orientation = page.tags.valueof("Orientation", 1)
    bands = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    if orientation in (5, 6, 7, 8):
        bands = bands.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return bands[::down, ::across]

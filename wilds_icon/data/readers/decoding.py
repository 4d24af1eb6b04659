"""Decodes an image without losing its depth. A deep image has more than 8 bits a channel.

Pillow decodes ordinary images. It cuts 16-bit colour to 8 bits and hides a TIFF's pages and bands,
so tifffile reads such TIFFs, and imagecodecs such PNGs.
"""

import logging
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from wilds_icon.data.readers.limits import large_images

Source = Path | Image.Image
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
COLOUR_BANDS: dict[int, int] = {
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
# The headers of files with 16-bit colour. In a PNG's, the depth is followed by the colour type.
DEEP_PNG = re.compile(rb"\x89PNG.{8}IHDR.{8}\x10([\x02\x04\x06])", re.DOTALL)
PPM_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"  # spaces and comments
DEEP_PPM = re.compile(PPM_GAP.join([b"P6", rb"\d+", rb"\d+", rb"65535\s"]))
PNG_BANDS = {b"\x02": 3, b"\x04": 2, b"\x06": 4}  # by the colour type
HEADER_BYTES = 4096
# libpng warns of harmless things, such as interlacing, each time that it decodes a file.
logging.getLogger("imagecodecs").addFilter(lambda x: not x.getMessage().startswith("PNG warning"))


class DeepImage(NamedTuple):
    """A deep image: its values, (height, width, 1 or 3), and any opacity, from 0 to 255."""

    values: np.ndarray
    alpha: np.ndarray | None = None


class TiffHeader(NamedTuple):
    """The first page of a TIFF. `colours` counts the bands that show; any others follow them."""

    size: tuple[int, int]
    bands: int
    colours: int
    has_alpha: bool
    premultiplied: bool
    deep: bool
    pillow_reads: bool  # whether Pillow decodes it rightly, apart from the low bytes of colour
    white_is_zero: bool


@large_images
def is_deep(source: Source) -> bool:
    """Tell from the header whether an image is deep. An unreadable one is not."""
    if isinstance(source, Image.Image):
        return _has_deep_mode(source)
    try:
        if header := tiff_header(source):
            return header.deep
        with Image.open(source) as file:
            return _has_deep_mode(file) or bool(_deep_colour_header(source))
    except Exception:  # check_images names it
        return False


@large_images
def decode(
    source: Source, least_side: int | None = None, *, low_bytes: bool = True
) -> Image.Image | DeepImage:
    """Decode an image, upright, into a copy. Without `low_bytes`, 16-bit colour may have 8 bits."""
    if isinstance(source, Image.Image):
        return _upright(source)
    header = tiff_header(source)
    if header and (not header.pillow_reads or (header.deep and low_bytes)):
        return _decode_tiff(source, header)
    with Image.open(source) as file:
        if low_bytes and (start := _deep_colour_header(source)):
            return _decode_deep_colour(source, start, file)
        if least_side is not None:
            file.draft(None, (least_side, least_side))
        return _upright(file)


def as_opacity(band: np.ndarray) -> np.ndarray:
    """Scale a band to 0 to 255. A deep one is opaque at the top of the bits that it uses."""
    if band.dtype == np.uint8:
        return band
    opaque = 2 ** max(int(np.ceil(band.max())).bit_length(), 1) - 1
    return (band.clip(0) * np.float32(255 / opaque)).round().astype(np.uint8)


def _has_deep_mode(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _upright(image: Image.Image) -> Image.Image | DeepImage:
    image = ImageOps.exif_transpose(image)
    return DeepImage(np.atleast_3d(np.asarray(image))) if _has_deep_mode(image) else image


def _decode_tiff(path: Path, header: TiffHeader) -> Image.Image | DeepImage:
    bands = read_bands(path)
    if not header.deep:
        return Image.fromarray(bands)
    bands = bands[..., : header.colours + header.has_alpha]
    return _split_alpha(bands, premultiplied=header.premultiplied)


def _split_alpha(bands: np.ndarray, *, premultiplied: bool) -> DeepImage:
    """Take any last band of two or four as the opacity, and undo its premultiplication."""
    if bands.shape[2] in (1, 3):
        return DeepImage(bands)
    values, alpha = bands[..., :-1], as_opacity(bands[..., -1])
    if premultiplied:
        straight = values * (np.float32(255) / alpha.clip(1)[..., None])
        if values.dtype.kind != "f":
            straight = straight.round().clip(max=np.iinfo(values.dtype).max)
        values = straight.astype(values.dtype)
    return DeepImage(values, alpha)


def _deep_colour_header(path: Path) -> re.Match[bytes] | None:
    """Match the start of a PNG or PPM file whose 16-bit colour Pillow would cut to 8 bits."""
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
    return DEEP_PNG.match(start) or DEEP_PPM.match(start)


def _decode_deep_colour(path: Path, header: re.Match[bytes], file: Image.Image) -> DeepImage:
    if header.re is DEEP_PPM:
        values = np.fromfile(path, ">u2", file.height * file.width * 3, offset=header.end())
        return DeepImage(values.reshape(file.height, file.width, 3).astype(np.uint16))
    from imagecodecs import png_decode

    # The decoder adds a band for a colour that is marked as transparent, which we ignore.
    bands = png_decode(path.read_bytes())[..., : PNG_BANDS[header[1]]]
    orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
    return _split_alpha(_turned_upright(bands, orientation), premultiplied=False)


def tiff_header(path: Path) -> TiffHeader | None:
    """Read a TIFF's header. Any other file, or a broken one, gives None."""
    with path.open("rb") as file:
        if file.read(4) not in TIFF_SIGNATURES:
            return None
    try:
        with TiffFile(path) as tiff:
            return _describe_page(tiff.pages.first)
    except Exception:  # Pillow may yet read it, and else says why not
        return None


def _describe_page(page: TiffPage) -> TiffHeader:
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
    return _turned_upright(bands, orientation)


def _turned_upright(bands: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and flip an array as an EXIF orientation, from 1 to 8, says."""
    if orientation in (5, 6, 7, 8):
        bands = bands.swapaxes(0, 1)
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return bands[::down, ::across]

"""Decodes an image without losing its depth. A deep image has more than 8 bits a channel."""

import sys
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from wilds_icon.data.readers.limits import large_images

Source = Path | Image.Image
# High bytes that all lie below this may be those of 14 bits or fewer.
DARK = 64
# libtiff hands over the machine's byte order, whatever the file's.
NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
COLOUR_BANDS: dict[int, int] = {
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}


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
    pillow_reads: bool  # rightly, though of 16-bit colour only the high bytes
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
            return _has_deep_mode(file) or _has_deep_colour(file)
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
        try:
            return _decode_tiff(source, header)
        except Exception:  # tifffile alone lacks some compressions, such as LZW
            if not _pillow_has_colours(source, header.colours):
                raise
    with Image.open(source) as file:
        if low_bytes and _has_deep_colour(file):
            return _decode_deep_colour(source, file)
        if least_side is not None:
            file.draft(None, (least_side, least_side))
        if file.tile and file.tile[0][0] == "libtiff" and _raw_mode(file) in NATIVE_ORDER:
            _set_raw_mode(file, NATIVE_ORDER[_raw_mode(file)])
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
    if bands.shape[2] in (1, 3):
        return DeepImage(bands)
    values, alpha = bands[..., :-1], as_opacity(bands[..., -1])
    if premultiplied:
        straight = values * (np.float32(255) / alpha.clip(1)[..., None])
        if values.dtype.kind != "f":
            straight = straight.round().clip(max=np.iinfo(values.dtype).max)
        values = straight.astype(values.dtype)
    return DeepImage(values, alpha)


def _pillow_has_colours(path: Path, colours: int) -> bool:
    try:
        with Image.open(path) as file:
            return len(file.getbands()) >= colours
    except Image.UnidentifiedImageError:
        return False


def _has_deep_colour(file: ImageFile.ImageFile) -> bool:
    """Whether a file that is not yet loaded has 16-bit channels that Pillow would cut to 8."""
    if file.mode not in ("RGB", "RGBA"):
        return False
    if file.format == "PPM":
        return file.tile[0][0] == "ppm" and file.tile[0][3] == ("RGB", 65535)
    return file.format in ("PNG", "TIFF") and ";16" in _raw_mode(file)


def _decode_deep_colour(path: Path, file: ImageFile.ImageFile) -> DeepImage:
    """Decode 16-bit colour. Pillow keeps one byte of two, so it is asked for each in turn."""
    if file.format == "PPM":
        shape = (file.height, file.width, 3)
        values = np.fromfile(path, ">u2", int(np.prod(shape)), offset=file.tile[0][2])
        return DeepImage(values.reshape(shape).astype(np.uint16))
    layout, depth = _raw_mode(file).split(";")
    if layout == "LA":  # its four bytes can be had at once
        return _split_alpha(_bytes_as(path, "RGBA").view(">u2"), premultiplied=False)
    order = sys.byteorder[0].upper() if depth == "16N" else depth[-1]
    straight = layout.replace("a", "A")
    high = _bytes_as(path, f"{straight};16{order}")
    # Where each colour has its own plane, this gives the high bytes again.
    low = _bytes_as(path, f"{straight};16{'L' if order == 'B' else 'B'}")
    in_planes = getattr(file, "tag_v2", {}).get(284) == 2
    if in_planes and high[..., :3].max() < DARK:
        raise ValueError("its compression hides its low bits; run `pip install imagecodecs`")
    return _split_alpha(high.astype(np.uint16) << 8 | low, premultiplied=layout != straight)


def _bytes_as(path: Path, raw_mode: str) -> np.ndarray:
    with Image.open(path) as file:
        _set_raw_mode(file, raw_mode)
        return np.array(ImageOps.exif_transpose(file))


def _raw_mode(file: ImageFile.ImageFile) -> str:
    arguments: Any = file.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]


def _set_raw_mode(file: ImageFile.ImageFile, raw_mode: str) -> None:
    file.tile = [
        ImageFile._Tile(
            codec, box, offset, (raw_mode, *old[1:]) if type(old) is tuple else raw_mode
        )
        for codec, box, offset, old in file.tile
    ]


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

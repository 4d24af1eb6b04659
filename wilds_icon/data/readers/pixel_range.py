"""Finds the values that are black and white in a data set's images of more than 8 bits."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wilds_icon.data.readers.decoding import DeepImage, decode, is_deep, tiff_header
from wilds_icon.data.readers.images import (
    Picture,
    Stretched,
    default_white,
    file_of,
    in_threads,
    names_of,
    oversize,
    require_single_image,
    source_of,
)
from wilds_icon.errors import UserError

PIXELS_READ = 250_000  # of each image, on an even grid
STRAY_SHARE = 0.0005  # of an image's values, at each end
OVERSHOOT = 0.05
LEAST_USED = 1 / 8  # data that spans less of a natural range gets its own
CAMERA_WHITES = (255, 1023, 4095, 16383, 65535)
IMAGES_SAMPLED, NOTICEABLE_SHARE = 64, 0.01
logger = logging.getLogger(__name__)


class Extent(NamedTuple):
    """The range and the kind of a deep image's values, without a few stray ones at each end."""

    name: str
    low: float
    high: float
    floats: bool
    whole: bool
    widened: bool  # from 8 bits to 16, so that all are multiples of 257


def measure(pictures: Sequence[Picture]) -> list[Extent | None]:
    """Read each deep picture once, and return its extent. Other or unreadable ones have None."""
    names = names_of(pictures)
    named = dict(zip(names, pictures, strict=True))
    found = in_threads(lambda name: _extent_of(name, named[name]), list(named))
    extents = dict(zip(named, found, strict=True))
    return [extents[name] for name in names]


def find_range(measured: Sequence[Extent | None]) -> tuple[float, float] | None:
    """Choose one black and one white for a data set's images, or None if none of them is deep."""
    extents = list(dict.fromkeys(filter(None, measured)))
    # A blank frame says nothing of the range.
    extents = [each for each in extents if each.low < each.high] or extents
    if not extents:
        return None
    _require_one_kind(extents)
    low, high = _natural_range(extents) or _own_range(extents)
    dark = [each.name for each in extents if each.high < low + (high - low) / 16]
    if len(dark) > len(extents) / 10:
        logger.info(
            "Note: with white at %g, %d of %d images are nearly black, such as %s. If they have "
            "fewer bits than the others, save them all alike; or give --pixel_range.",
            high, len(dark), len(extents), dark[0],
        )  # fmt: skip
    return float(low), float(high)


def with_range(pictures: Sequence[Picture], pixel_range: Sequence[float] | None) -> list[Picture]:
    """Give each deep picture the range, and leave the others as they are.

    A note says so if the range clips a noticeable share of the pixels.
    """
    if not pixel_range:
        return list(pictures)
    low, high = map(float, pixel_range)
    sources = [source_of(picture) for picture in pictures]
    result: list[Picture] = [
        Stretched(source, low, high) if deep else source
        for source, deep in zip(sources, in_threads(is_deep, sources), strict=True)
    ]
    wrapped = [picture for picture in result if isinstance(picture, Stretched)]
    sample = wrapped[:: max(math.ceil(len(wrapped) / IMAGES_SAMPLED), 1)]
    slack = (high - low) / 255
    shares = [
        np.mean((values < low - slack) | (values > high + slack))
        for values in map(_some_values, sample)
        if values.size
    ]
    if shares and np.mean(shares) > NOTICEABLE_SHARE:
        logger.info(
            "Note: about %.0f%% of the pixels in images such as %s lie outside %g to %g, and "
            "become black or white. --pixel_range sets another range.",
            100 * np.mean(shares), names_of(sample)[0], low, high,
        )  # fmt: skip
    return result


def invert_white_is_zero(pictures: Sequence[Picture]) -> list[Picture]:
    """Swap black and white in each deep TIFF that is marked white-is-zero.

    Pillow does that itself only up to 8 bits.
    """
    return list(in_threads(_invert_if_marked, pictures))


def _invert_if_marked(picture: Picture) -> Picture:
    source = source_of(picture)
    try:
        header = (path := file_of(source)) and tiff_header(path)
    except OSError:  # check_images names it
        return picture
    if not (header and header.deep and header.white_is_zero and is_deep(source)):
        return picture
    if isinstance(picture, Stretched):
        return Stretched(source, picture.high, picture.low)
    values = _some_values(source)
    fits = values.size and 0 <= values.min() <= values.max() <= default_white(values)
    return Stretched(source, default_white(values), 0) if fits else picture


def needs_labelled_range(
    extent: Extent | None, labelled: Sequence[float], new: Sequence[float] | None
) -> bool:
    """Say whether an image fits the labelled data's range, and would be spoilt by the new data's.

    It would be if it lies outside that range, or comes out nearly black in it.
    """
    if extent is None or not _lies_within(extent, labelled):
        return False
    if new is None or not _lies_within(extent, new):
        return True
    width = new[1] - new[0]
    return labelled[1] - labelled[0] < width and extent.high - new[0] < LEAST_USED * width


def _lies_within(extent: Extent, pixel_range: Sequence[float]) -> bool:
    low, high = pixel_range
    slack = OVERSHOOT * (high - low)
    return low - slack <= extent.low and extent.high <= high + slack


def _some_values(picture: Picture) -> np.ndarray:
    """Read an even sample of a deep image's finite values. Any other image has none."""
    source = source_of(picture)
    if not is_deep(source) or oversize(source):
        return np.empty(0)
    try:
        require_single_image(source)
        deep = decode(source)
    except Exception:  # check_images names it
        return np.empty(0)
    if not isinstance(deep, DeepImage):
        return np.empty(0)
    step = max(math.ceil(math.sqrt(math.prod(deep.values.shape[:2]) / PIXELS_READ)), 1)
    values = deep.values[::step, ::step]
    if deep.alpha is not None:
        values = values[deep.alpha[::step, ::step] > 0]
    return values[np.isfinite(values)]


def _extent_of(name: str, picture: Picture) -> Extent | None:
    values = _some_values(picture)
    if not values.size:
        return None
    floats = values.dtype.kind == "f"
    values = _without_fill(np.sort(values).astype(np.float64))
    stray = min(math.ceil(values.size * STRAY_SHARE) + 1, (values.size - 1) // 4)
    values = values[stray : values.size - stray]
    whole = bool((values == values.round()).all())
    return Extent(name, values[0], values[-1], floats, whole, whole and not (values % 257).any())


def _without_fill(ordered: np.ndarray) -> np.ndarray:
    """Drop a mark for missing data, such as -9999: one negative value, far below all the rest."""
    rest = ordered[ordered > ordered[0]]
    is_fill = ordered[0] < 0 and rest.size and 0 < 2 * (rest[-1] - rest[0]) < rest[0] - ordered[0]
    return rest if is_fill else ordered


def _require_one_kind(extents: list[Extent]) -> None:
    """Refuse floats from 0 to 1 beside integers, or beside floats that are all far larger."""
    top = 1 + OVERSHOOT
    larger = [each for each in extents if each.high > top]
    fractions = [
        each for each in extents if -top <= each.low <= each.high <= top and not each.whole
    ]
    integers = [each for each in larger if not each.floats]
    far_apart = larger and min(each.high for each in larger) > 16
    if fractions and (integers or far_apart):
        other = (integers or larger)[0]
        raise UserError(
            f"No one range fits these images: {fractions[0].name} holds floats up to 1, but "
            f"{other.name} holds values up to {other.high:g}. Save them all alike, or, if they do "
            f"share a scale, give its black and white in --pixel_range."
        )


def _natural_range(extents: list[Extent]) -> tuple[float, float] | None:
    """Choose the range that the images were made for, such as 0 to 1 or that of 12 bits."""
    low, high = min(each.low for each in extents), max(each.high for each in extents)
    if low >= 0 and 0 < high <= 65535 and all(each.widened for each in extents):
        return 0, 65535
    whole = all(each.whole for each in extents)
    whites = [1] if all(each.floats for each in extents) else []
    whites += CAMERA_WHITES if whole else [255]
    white = next((white for white in whites if high <= white * (1 + OVERSHOOT)), None)
    bits = int(high).bit_length()
    # Other depths are rare, so a dim 12-bit image is likelier than 11 bits, unless it fills them.
    if whole and bits > 8 and high >= 2**bits * 255 / 256:
        white = 2**bits - 1
    if white is None:
        return None
    black = -1 if white == 1 and low < -0.5 and high > 0.5 else 0
    holds_low = low >= black - OVERSHOOT * abs(high)
    is_used = high == low or high - low >= LEAST_USED * white or (whole and white == 255)
    return (black, white) if holds_low and is_used else None


def _own_range(extents: list[Extent]) -> tuple[float, float]:
    """Span the values of all but the most extreme hundredth of the images."""
    low = np.quantile([each.low for each in extents], 0.01, method="lower")
    high = np.quantile([each.high for each in extents], 0.99, method="higher")
    return float(low), float(high if high > low else low + max(abs(low), 1))

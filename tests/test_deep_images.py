"""Images of more than 8 bits, stacks, extra bands, and images in memory."""

import hashlib
import pickle
import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers import decoding, pixel_range
from wilds_icon.data.readers.images import Stretched, check_images, open_image, picture_digest
from wilds_icon.data.readers.pixel_range import find_range, measure, with_range
from wilds_icon.errors import UserError
from wilds_icon.modalities import MODALITIES

COLOUR = np.random.default_rng(0).integers(0, 256, (40, 50, 3))
GREY = COLOUR[..., 0]
CUT_OUT = np.pad(np.pad(np.full((18, 28), 255), 1, constant_values=90), 10)


@pytest.fixture(autouse=True)
def notes(caplog):
    caplog.set_level("INFO", "wilds_icon")


def image(values, dtype):
    return Image.fromarray(np.asarray(values).astype(dtype))


def tiff(path, values, dtype="u2", **options):
    values = np.asarray(values).astype(dtype)
    if options.get("planarconfig") == "separate":
        values = np.moveaxis(values, 2, 0)
    photometric = "rgb" if values.ndim == 3 else "minisblack"
    tifffile.imwrite(path, values, **{"photometric": photometric, **options})


def png(path, values, *more_chunks):
    """Write a 16-bit PNG of two to four channels, which Pillow cannot."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, *more_chunks, b"IDAT" + rows, b"IEND")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def range_of(pictures):
    return find_range(measure(pictures))


def read(pictures):
    ready = with_range(pictures, range_of(pictures))
    assert check_images(ready) == []
    return [np.asarray(open_image(picture), int) for picture in ready]


def distance(pixels, expected):
    return np.abs(np.asarray(pixels, int) - np.atleast_3d(expected)).max()


SCALES = [
    *[(scale, "u2", white) for scale, white in [(1, 255), (4, 1023), (16, 4095), (64, 16383)]],
    (257, "u2", 65535),
    (16, "i4", 4095),
    (16, "f4", 4095),
    (1, "f4", 255),
    (1 / 255, "f4", 1),
]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(SCALES), st.integers(0, 999), st.integers(80, 255), st.booleans())
def test_any_usual_depth_gives_the_clean_pixels_even_if_dim(depth, seed, brightest, hot):
    scale, dtype, white = depth
    clean = np.random.default_rng(seed).integers(0, brightest + 1, (3, 20, 30))
    values = clean * scale
    if hot:
        values[:, 0, 0], clean[:, 0, 0] = 65535, 255
    pictures = [image(each, dtype) for each in values]
    assert range_of(pictures) == range_of(pictures[::-1]) == (0, white)
    assert max(map(distance, read(pictures), clean)) <= 1


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (GREY / 255 * 1.03 - 0.01, "f4", (0, 1)),
        (GREY / 127.5 - 1, "f4", (-1, 1)),
        (GREY * 32, "u2", (0, 8191)),
        (GREY // 8 * 257, "u2", (0, 65535)),
        (GREY // 16, "u2", (0, 255)),
        (GREY * 0, "u2", (0, 255)),
        (np.where(CUT_OUT, GREY / 255, -9999), "f4", (0, 1)),
        (GREY * 16 - 1000, "i4", (-1000, 3080)),
        (GREY + 29_000, "u2", (29_000, 29_255)),
        (GREY * 1e-6, "f4", (0, 255e-6)),
        (GREY * 1e9, "f4", (0, 255e9)),
    ],
)
def test_the_range_is_a_natural_one_or_else_the_datas_own(values, dtype, expected):
    assert range_of([image(values, dtype)]) == pytest.approx(expected)


def test_a_dark_image_stays_dark_and_a_blank_frame_sets_nothing(caplog):
    pictures = [image(values, "u2") for values in (GREY * 16, GREY, GREY * 0 + 65535)]
    assert distance(read(pictures)[1], GREY / 16) <= 1
    assert "1 of 2 images are nearly black, such as the image at index 1" in caplog.text


OPAQUE = np.full_like(GREY, 65535)
COLOUR_AS = {
    "a.png": png,
    "alpha.png": lambda path, values: png(path, np.dstack([values, OPAQUE])),
    "a.ppm": lambda path, v: path.write_bytes(b"P6 50 40 65535\n" + v.astype(">u2").tobytes()),
    "gimp.ppm": lambda path, values: path.write_bytes(
        b"P6\n# by GIMP 2\n50 40\n65535\n" + values.astype(">u2").tobytes()
    ),
    "keyed.png": lambda path, values: png(
        path, values, b"tRNS" + struct.pack(">3H", *values[0, 0])
    ),
    "a.tif": tiff,
    "big_endian.tif": lambda path, values: tiff(path, values, byteorder=">"),
    "deflated.tif": lambda path, values: tiff(path, values, compression="zlib"),
    "planes.tif": lambda path, values: tiff(path, values, planarconfig="separate"),
    "gdal.tif": lambda path, v: tiff(path, v, photometric="minisblack", planarconfig="contig"),
    "signed.tif": lambda path, values: tiff(path, values, "i2"),
    "doubles.tif": lambda path, values: tiff(path, values / 4080, "f8"),
}


@pytest.mark.parametrize("name", COLOUR_AS)
def test_twelve_bit_colour_keeps_its_low_bits(tmp_path, name):
    COLOUR_AS[name](tmp_path / name, COLOUR * 16)
    assert distance(read([tmp_path / name])[0], COLOUR) <= 1


@pytest.mark.parametrize("byteorder", "<>")
def test_a_deep_tiff_is_read_through_lzw(tmp_path, byteorder):
    path, options = tmp_path / "a.tif", {"byteorder": byteorder, "compression": "lzw"}
    for clean, dtype in [(COLOUR, "u2"), (GREY, "u2"), (GREY, "i2"), (GREY, "f4")]:
        tiff(path, clean * 16, dtype, **options)
        assert distance(read([path])[0], clean) <= 1
    for photometric in ("rgb", "minisblack"):
        tiff(path, COLOUR * 16, planarconfig="separate", photometric=photometric, **options)
        assert distance(read([path])[0], COLOUR) <= 1


def test_deep_transparency_is_white(tmp_path):
    png(tmp_path / "grey.png", np.dstack([GREY * 16, CUT_OUT * 257]))
    colour = COLOUR * 16 * (CUT_OUT[..., None] / 255)
    tiff(tmp_path / "a.tif", np.dstack([colour, CUT_OUT * 257]), extrasamples=["assocalpha"])
    shown = CUT_OUT[..., None] / 255
    for name, clean in [("grey.png", GREY[..., None]), ("a.tif", COLOUR)]:
        assert distance(read([tmp_path / name])[0], clean * shown + 255 * (1 - shown)) < 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_image_is_turned_as_an_ordinary_one_is(tmp_path, orientation):
    tags = {"extratags": [(274, "H", 1, orientation)], "compression": "zlib"}
    tiff(tmp_path / "8.tif", COLOUR, "u1", **tags)
    tiff(tmp_path / "16.tif", COLOUR * 257, **tags)
    exif = Image.Exif()
    exif[274] = orientation
    png(tmp_path / "16.png", COLOUR * 257, b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0"))
    for name in ("16.tif", "16.png"):
        assert np.array_equal(*read([tmp_path / "8.tif", tmp_path / name]))


def test_without_a_range_white_is_the_top_of_the_type(tmp_path):
    values = COLOUR * 16
    image(values[..., 0], "u2").save(tmp_path / "grey.tif")
    assert distance(open_image(tmp_path / "grey.tif"), (values[..., 0] / 257).round()) == 0
    for name in ("a.png", "a.tif"):
        COLOUR_AS[name](tmp_path / name, values)
        assert distance(open_image(tmp_path / name), values >> 8) == 0
    assert distance(open_image(image(GREY, "f4")), GREY) == 0


def test_a_range_clips_and_survives_pickling():
    picture = Stretched(image([[-2000, -160, 0, 240, 3000]], "i4"), -160, 240)
    pixels = np.asarray(open_image(pickle.loads(pickle.dumps(picture))))
    assert pixels[0, :, 0].tolist() == [0, 0, 102, 255, 255]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_only_deep_pictures_get_a_range_and_clipping_is_noted(tmp_path, caplog):
    plain, broken, deep = image(GREY, "u1"), tmp_path / "broken.tif", image(GREY * 16, "u2")
    broken.write_bytes(b"II*\0 and no more")
    others = [plain, broken, tmp_path / "gone.png"]
    assert range_of(others) is None
    assert range_of([*others, deep]) == (0, 4095)
    assert with_range([*others, deep], (0, 4095)) == [*others, Stretched(deep, 0, 4095)]
    assert "Note" not in caplog.text
    with_range([deep, deep], (0, 1023))
    assert caplog.text.count(f"about {np.mean(GREY > 64):.0%} of the pixels") == 1


@pytest.mark.parametrize("other", [image(GREY * 257, "u2"), image(GREY, "f4")])
def test_a_data_set_of_two_kinds_is_refused(other):
    with pytest.raises(UserError, match=r"index 1 holds floats.*index 0 holds.*--pixel_range"):
        range_of([other, image(GREY / 255, "f4")])


def test_nan_is_named_but_leaves_the_range_alone():
    pictures = [image(GREY / 255, "f4"), image(np.where(CUT_OUT, GREY / 255, np.nan), "f4")]
    assert range_of(pictures) == (0, 1)
    (fault,) = check_images(with_range(pictures, (0, 1)))
    assert fault.startswith("the image at index 1 (some of its values are NaN")


def test_a_stack_is_named_but_a_pyramid_a_phones_jpeg_and_an_animation_are_read(tmp_path, caplog):
    first, second = image(GREY, "u1"), image(255 - GREY, "u1")
    for name, kind in [("stack.tif", "TIFF"), ("phone.jpg", "MPO"), ("a.gif", "GIF")]:
        first.save(tmp_path / name, kind, save_all=True, append_images=[second])
    first.save(tmp_path / "pyramid.tif", save_all=True, append_images=[first.reduce(2)])
    tifffile.imwrite(tmp_path / "z.tif", np.zeros((5, 8, 8), "u2"), imagej=True, truncate=True)
    stack, imagej = check_images(sorted(tmp_path.iterdir()) * 2)
    assert "stack.tif (it is a stack of 2 pages; save" in stack
    assert "z.tif (it is a stack of 5 pages" in imagej
    assert caplog.messages == [
        f"Note: only the first frame of an animation is read: {tmp_path / 'a.gif'}."
    ]
    with Image.open(tmp_path / "stack.tif") as opened:
        assert "stack of 2 pages" in check_images([opened])[0]
        assert check_images([opened.copy()]) == []


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(
    ("bands", "photometric"),
    [(2, "minisblack"), (4, "rgb"), (4, "minisblack"), (5, "rgb"), (13, "minisblack")],
)
def test_extra_bands_are_named(tmp_path, dtype, planes, bands, photometric):
    extra = [0] * (bands - (3 if photometric == "rgb" else 1))
    options = {"photometric": photometric, "planarconfig": planes, "extrasamples": extra}
    tiff(tmp_path / "a.tif", np.dstack([GREY] * bands), dtype, **options)
    (fault,) = check_images([tmp_path / "a.tif"])
    assert f"a.tif (it has {bands} bands" in fault


@pytest.mark.parametrize(
    ("band", "refused"),
    [
        (GREY // 32, ["a.png", "a.tif"]),
        (GREY // 200, ["a.png", "a.tif"]),
        (GREY, ["a.tif"]),
        (CUT_OUT, []),
        (GREY * 0 + 200, []),
    ],
)
def test_a_fourth_band_is_told_from_transparency(tmp_path, band, refused):
    for name in ("a.png", "a.tif"):
        image(np.dstack([COLOUR, band]), "u1").save(tmp_path / name)
        assert bool(check_images([tmp_path / name])) == (name in refused)


def test_padding_is_no_band(tmp_path):
    image(COLOUR, "u1").convert("RGBX").save(tmp_path / "a.tif")
    assert distance(read([tmp_path / "a.tif"])[0], COLOUR) == 0


def test_an_image_in_memory_is_read_as_its_file_and_left_as_it_is(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    image(COLOUR, "u1").save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as opened:
        result = open_image(opened, least_side=5)
        assert result.size == (40, 50)
        assert np.array_equal(result, open_image(tmp_path / "a.jpg"))
        assert (opened.size, opened.getexif()[274]) == ((50, 40), 6)
    plain = image(COLOUR, "u1")
    open_image(plain).thumbnail((4, 4))
    assert np.array_equal(plain, COLOUR)


def test_bad_images_in_memory_are_named_once(tmp_path):
    png(tmp_path / "a.png", COLOUR * 16)
    with Image.open(tmp_path / "a.png") as cut:
        dark, empty = check_images([image(GREY, "u1"), cut, cut, Image.new("L", (0, 0))])
    assert f"index 1, from {tmp_path / 'a.png'} (Pillow cut" in dark
    assert empty == "the image at index 3 (it has no pixels)"


def test_a_digest_covers_the_pixels_and_the_range(tmp_path):
    path, deep, palette = tmp_path / "a.png", image(GREY, "u2"), image(GREY, "u1").convert("P")
    deep.save(path)
    palette.putpalette(bytes(range(256)) * 3)
    assert picture_digest(path) == hashlib.sha256(path.read_bytes()).digest()
    assert picture_digest(deep) == picture_digest(deep.copy())
    pictures = [path, deep, palette, image(GREY, "u1"), image(GREY ^ 1, "u2")]
    pictures += [image(GREY.reshape(50, 40), "u2")]
    pictures += [Stretched(source, 0, high) for source in (path, deep) for high in (255, 4095)]
    assert len(set(map(picture_digest, pictures))) == len(pictures)


def test_the_survey_reads_a_deep_image_once_and_predict_finds_its_range(monkeypatch):
    decoded = []
    monkeypatch.setattr(pixel_range, "decode", lambda x: decoded.append(x) or decoding.decode(x))
    labelled, new = image(GREY * 16, "u2"), image(GREY * 257, "u2")
    images, options = MODALITIES["image"], ReadOptions()
    about = images.survey([labelled] * 2, [new], options, "labelled", {})
    assert decoded == [labelled, new]
    found = images.convert_either([new, labelled], about, options, "both")
    assert found == [Stretched(new, 0, 65535), Stretched(labelled, 0, 4095)]

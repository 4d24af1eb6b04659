"""Folders of images as people really have them."""

import struct
import unicodedata
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_files import CLASSES, image_datasets, write_domain
from PIL import Image, ImageFile

from wilds_icon.data import samples as sample_module
from wilds_icon.data.readers.folders import find_images, find_labelled_images
from wilds_icon.data.readers.images import check_images, open_image
from wilds_icon.data.samples import class_key, class_numbers, classes_of
from wilds_icon.errors import UserError

GREY = np.random.default_rng(0).integers(0, 256, (6, 9), dtype=np.uint8)


def classes_in(folder):
    return classes_of([sample.names[0] for sample in find_labelled_images(folder)], folder)


def turned(path):
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


SAVED_AS = {
    "grey.PNG": lambda path: Image.fromarray(GREY).save(path),
    "palette.png": lambda path: Image.fromarray(GREY).convert("P").save(path),
    "rgba.png": lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
    "grey_alpha.png": lambda path: Image.fromarray(GREY).convert("LA").save(path),
    "cmyk.tif": lambda path: Image.fromarray(GREY).convert("RGB").convert("CMYK").save(path),
    "16_bit.png": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "16_bit.tiff": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "float.tif": lambda path: Image.fromarray(GREY.astype(np.float32) / 255).save(path),
    "lossless.webp": lambda path: Image.fromarray(GREY).save(path, lossless=True),
    "misnamed.JPG": lambda path: Image.fromarray(GREY).save(path, "PNG"),
    "turned.png": turned,
    "图片 é.bmp": lambda path: Image.fromarray(GREY).save(path),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_mode_and_format_gives_the_same_pixels(tmp_path, name):
    SAVED_AS[name](tmp_path / name)
    (sample,) = find_images(tmp_path)
    assert sample.id == name
    assert np.array_equal(open_image(sample.content), np.dstack([GREY] * 3))


def test_a_phones_jpeg_is_upright_and_transparency_is_white(tmp_path):
    turned(tmp_path / "a.jpeg")
    assert open_image(tmp_path / "a.jpeg").size == (9, 6)
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "b.png")
    assert open_image(tmp_path / "b.png").getpixel((0, 0)) == (255, 255, 255)


def test_clutter_is_passed_over_and_links_are_followed_but_not_in_circles(tmp_path):
    folder = write_domain(tmp_path / "labelled", 0, 2)
    clean = find_labelled_images(folder)
    clutter = (
        ".DS_Store Thumbs.db Bike/._1.png __MACOSX/Bike/1.png .ipynb_checkpoints/1.png notes.txt"
    )
    for name in clutter.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("no image")
    (folder / "Empty").mkdir()
    (folder / "Bike").rename(tmp_path / "elsewhere")
    (folder / "Bike").symlink_to(tmp_path / "elsewhere")
    (folder / "Desk_Lamp" / "again").symlink_to(folder)
    assert find_labelled_images(folder) == clean


def test_class_folders_may_lie_in_a_wrapper_and_have_subfolders(tmp_path):
    write_domain(tmp_path / "labelled" / "images", 0, 1)
    (tmp_path / "labelled/images/Bike/2019").mkdir()
    (tmp_path / "labelled/images/Bike/01000.png").rename(
        tmp_path / "labelled/images/Bike/2019/1.png"
    )
    assert classes_in(tmp_path / "labelled") == list(CLASSES)


def test_new_data_is_matched_by_name_at_any_depth_and_may_lack_or_add_classes(tmp_path):
    source, target = (
        write_domain(tmp_path / "labelled", 0, 2),
        write_domain(tmp_path / "new" / "cam", 1, 1),
    )
    (target / "Alarm_Clock").rename(target / "zebra")
    (target / "Desk_Lamp").rename(target / "desk lamp")
    _, new, hidden = image_datasets(find_labelled_images(source), find_images(tmp_path / "new"))
    found = dict(zip(new.ids, hidden[new.rows], strict=True))
    assert found == {
        "cam/Bike/11000.png": 1,
        "cam/desk lamp/12000.png": 2,
        "cam/zebra/10000.png": -1,
    }
    assert [new.contents[row] for row in new.rows] == [tmp_path / "new" / it for it in new.ids]


@given(st.text("abÉßz9 _", min_size=1).filter(lambda name: name.strip(" _")))
def test_a_class_is_found_in_any_case_spacing_and_unicode_form(name):
    respelt = unicodedata.normalize("NFD", f" {name.upper().replace('_', ' ')} ")
    assert class_numbers([(respelt,)], ["other class", name]) == [1]


def test_numbers_stay_apart_unless_they_differ_by_a_zero_fraction():
    assert class_key("1.0") == class_key("1") != class_key("01")
    assert class_key("1.10") != class_key("1.1")


def test_every_unreadable_image_of_both_data_sets_is_named(tmp_path):
    source, target = write_domain(tmp_path / "labelled", 0, 2), write_domain(tmp_path / "new", 1, 2)
    cut = source / "Bike" / "01000.png"
    cut.write_bytes(cut.read_bytes()[:400])
    (target / "empty.jpg").touch()
    (target / "phone.HEIC").write_bytes(b"ftypheic")
    (target / "gone.png").symlink_to("nowhere")
    with pytest.raises(UserError) as error:
        image_datasets(find_labelled_images(source), find_images(target))
    assert all(name in str(error.value) for name in (cut.name, "empty", "phone", "gone"))


@pytest.mark.parametrize("pixel", [np.float32(3000), np.float32("inf"), np.int32(-1000)])
def test_an_image_whose_white_is_unknown_is_named(tmp_path, pixel):
    Image.fromarray(np.full((4, 4), pixel)).save(tmp_path / "scan.tif")
    (fault,) = check_images([tmp_path / "scan.tif"])
    assert "scan.tif (its values run from" in fault


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_is_named(tmp_path, progressive):
    pixels = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "photo.jpg", progressive=progressive)
    assert not check_images([path])
    path.write_bytes(path.read_bytes()[:-50])
    assert "truncated" in check_images([path])[0]


def test_a_jpeg_that_is_cut_short_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)  # as after a run on wheat
    source, cut = (
        write_domain(tmp_path / "labelled", 0, 1),
        tmp_path / "labelled" / "Bike" / "cut.jpg",
    )
    Image.fromarray(np.tile(GREY, (20, 20))).save(cut)
    cut.write_bytes(cut.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"cut\.jpg"):
        image_datasets(find_labelled_images(source), find_images(source))
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_an_image_past_the_limit_is_refused_by_its_header(tmp_path, side):
    source = write_domain(tmp_path / "labelled", 0, 1)
    png = bytearray((source / "Bike" / "01000.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (source / "Bike" / "huge.png").write_bytes(png)
    with pytest.raises(UserError, match=r"250,000,000 pixels.*huge\.png"):
        image_datasets(find_labelled_images(source), find_images(source))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["a.png", "b.png"], "a folder for each class"),
        (["cat/a.png", "dog/b.png", "c.png"], r"in none: c\.png"),
        (["cat/a.png", "Cat/b.png"], "only the class"),
        (["train/cat/a.png", "train/dog/b.png", "Val/cat/c.png"], "the splits Val, train"),
        (["cat/a.png"], "only the class cat"),
        (["cat/a.pdf"], r"no images .* only 1 \.pdf"),
        ([f"{n}/a.png" for n in range(4)], "4 classes, and the limit is 3"),
    ],
)
def test_a_folder_that_cannot_be_labelled_data_is_explained(tmp_path, monkeypatch, files, words):
    monkeypatch.setattr(sample_module, "MAX_CLASSES", 3)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=words):
        classes_in(tmp_path)

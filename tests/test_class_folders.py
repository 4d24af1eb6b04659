"""Which folders are the classes, and what is left out of them."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wilds_icon.data.readers.folders import find_images, find_labelled_images
from wilds_icon.errors import UserError


def lay_out(root, *levels):
    """Put an image in every folder that takes one name from each level."""
    for names in product(*(level.split(",") for level in levels)):
        root.joinpath(*names).mkdir(parents=True, exist_ok=True)
        root.joinpath(*names, "1.png").touch()
    return root


def classes(folder, **options):
    return ",".join(sorted({each.names[0] for each in find_labelled_images(folder, **options)}))


@pytest.mark.parametrize(
    "splits",
    [
        "test-set,training_set",
        "Test Data,Train Data",
        "seg_pred,seg_test,seg_train",
        "train2017,val2017",
        "train_images,val_images",
        "hold-out,train",
        "TestSet,trainset",
        "1_train,2_test",
    ],
)
def test_splits_are_refused_with_the_folders_to_name(tmp_path, splits):
    lay_out(tmp_path, splits, "cat,dog")
    with pytest.raises(UserError, match=r"holds the splits.*all, give --class_level 2") as error:
        classes(tmp_path)
    assert all(str(tmp_path / name) in str(error.value) for name in splits.split(","))
    assert classes(tmp_path, level=2) == "cat,dog"
    assert classes(tmp_path, level=1) == splits


def test_the_advice_fits_the_splits_that_there_are(tmp_path):
    lay_out(lay_out(tmp_path / "a", "train", "cat,dog"), "test,samples")
    with pytest.raises(UserError, match=r"of: --source \S+train\. If they really"):
        classes(tmp_path / "a")
    lay_out(tmp_path / "b", "data", "train/train,test/test", "cat,dog")
    with pytest.raises(UserError, match="all, give --class_level 4"):
        classes(tmp_path / "b")
    assert classes(tmp_path / "b", level=4) == "cat,dog"


@pytest.mark.parametrize(
    "names",
    [
        "bus,car,train",
        "testudo,trainer",
        "test_tube,train_station",
        "bullet_train,freight_train",
        "invalid,valid",
        "control,test",
        "dev1,dev2",
    ],
)
def test_classes_that_sound_like_splits_stay_classes(tmp_path, names):
    assert classes(lay_out(tmp_path, names)) == names


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(2, 4), st.integers(2, 4), st.sampled_from([".", "images"]), st.booleans())
def test_sites_are_never_taken_for_classes(tmp_path_factory, n_sites, n_classes, wrapper, more):
    sites, names = ",".join("ABCD"[:n_sites]), ",".join("wxyz"[:n_classes])
    root = lay_out(tmp_path_factory.mktemp("sites"), sites, wrapper, names)
    if more:
        names = "only_here," + names
        lay_out(root, "A", wrapper, "only_here")
    level = 2 if wrapper == "." else 3
    with pytest.raises(UserError) as error:
        classes(root)
    assert f"{sites.replace(',', ', ')}, give --class_level 1" in str(error.value)
    assert f"{names.replace(',', ', ')}, give --class_level {level}" in str(error.value)
    assert (classes(root, level=1), classes(root, level=level)) == (sites, names)


def test_subfolders_that_are_splits_or_differ_leave_the_classes_alone(tmp_path):
    assert classes(lay_out(tmp_path / "a", "cat,dog", "train_set,test_set")) == "cat,dog"
    assert classes(lay_out(tmp_path / "b", "cat,dog", "images")) == "cat,dog"
    lay_out(lay_out(tmp_path / "c", "ill", "p1,p2,p3,p4,p5"), "well", "p4,p5,p6,p7,p8")
    assert classes(tmp_path / "c") == "ill,well"


def test_the_new_datas_folders_settle_the_level_only_if_they_are_clear(tmp_path):
    lay_out(tmp_path, "big_cat,dog", "day,night")
    assert classes(tmp_path, known=["Big Cat", "DOG", "dusk"]) == "big_cat,dog"
    for known in (["day", "night"], ["dog"], ["big_cat", "dog", "day", "night"]):
        with pytest.raises(UserError, match="two ways"):
            classes(tmp_path, known=known)


def test_images_above_the_given_level_are_named(tmp_path):
    lay_out(lay_out(tmp_path, "A", "cat,dog"), "B")
    with pytest.raises(UserError, match=r"--class_level 2.*in none: B/1\.png\.$"):
        classes(tmp_path, level=2)


@pytest.mark.parametrize("way", ["inside", "named by a link", "reached by a link", "relative"])
def test_new_data_inside_the_labelled_data_is_left_out(tmp_path, monkeypatch, caplog, way):
    caplog.set_level("INFO", "wilds_icon")
    source = lay_out(tmp_path / "source", "cat,dog")
    target = lay_out(tmp_path / "new" if way == "reached by a link" else source / "new", "a,b,c")
    if way == "reached by a link":
        (source / "new").symlink_to(target)
    elif way == "named by a link":
        target = tmp_path / "link"
        target.symlink_to(source / "new")
    elif way == "relative":
        monkeypatch.chdir(source / "cat")
        target = Path("../new")
    assert classes(source) == "cat,dog,new"
    assert classes(source, without=[target, source / "run"]) == "cat,dog"
    assert f"without {source / 'new'} (images: 3)" in caplog.text


def test_only_what_lies_strictly_inside_is_left_out(tmp_path):
    source, pool = lay_out(tmp_path / "source", "cat,dog"), lay_out(tmp_path, "pool") / "pool"
    (source / "cat/2.png").symlink_to(pool / "1.png")
    kept = find_images(source, [source, tmp_path, pool, source / "dog/1.png"])
    assert [sample.id for sample in kept] == ["cat/1.png", "cat/2.png"]
    with pytest.raises(UserError, match="All the images"):
        find_images(source, [source / "cat", source / "dog"])


def test_listing_folders_imports_nothing_heavy():
    code = "import sys, wilds_icon.data.readers.folders; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"PIL", "numpy", "torch"} & set(modules)

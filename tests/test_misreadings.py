"""Ordinary inputs that are easy to misread, through the whole of `adapt`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from own_files import CLASSES, FROZEN, measurements, read_csv, write_table
from PIL import Image
from small import summary

from wilds_icon import api
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.labels import find_encoder
from wilds_icon.saved_models import open_model

QUICK = "--n_epochs 1 --steps_per_epoch 5 --verdict False"


def redraw(folder, change, suffix=".png"):
    for path in sorted(Path(folder).glob("*/*")):
        pixels = np.asarray(Image.open(path).convert("L"))
        path.unlink()
        Image.fromarray(change(pixels)).save(path.with_suffix(suffix))


def scores(run, data, **options):
    return api.outputs(run, data, **options).scores


def test_a_domains_range_is_found_said_and_kept_for_predict(cli, folders):
    for folder in ("S", "T"):
        redraw(folder, lambda pixels: pixels)
    shutil.copytree("T", "deep")
    redraw("deep", lambda pixels: (pixels / 255 * 4095).round().astype(np.uint16), ".tif")
    assert "white 4095" in cli(folders, FROZEN, "--target deep").ok().err
    np.testing.assert_array_equal(scores("run", "deep"), scores("run", "T"))
    # A dark image alone would pass for one of fewer bits.
    Image.fromarray(np.full((32, 32), 16 * 15, np.uint16)).save("dark.tif")
    Image.fromarray(np.full((32, 32), 15, np.uint8)).save("dark.png")
    np.testing.assert_array_equal(scores("run", "dark.tif"), scores("run", "dark.png"))
    assert (scores("run", "dark.tif", pixel_range=(0, 255)) != scores("run", "dark.png")).any()


def test_a_released_model_reads_images_as_it_was_trained(cli, folders):
    cli(folders, FROZEN, "--find_pixel_range False --crop_share 0.875").ok()
    description = open_model(Path("run")).description
    assert ("pixel_range" in description, description["resize"]) == (False, 37)
    Image.fromarray(np.full((32, 32), 257 * 9, np.uint16)).save("dark.tif")
    Image.fromarray(np.full((32, 32), 9, np.uint8)).save("dark.png")
    np.testing.assert_array_equal(scores("run", "dark.tif"), scores("run", "dark.png"))


@pytest.mark.parametrize(("flags", "is_seen"), [("", True), ("--crop_share 0.8", False)])
def test_a_subject_at_the_edge_is_seen_unless_a_crop_is_asked_for(cli, folders, flags, is_seen):
    cli(folders, FROZEN, QUICK, flags).ok()
    empty, marked = np.full((2, 32, 400), 128, np.uint8)
    marked[:, :15] = 255
    first, second = api.outputs("run", [empty, marked], features=True).features
    assert (np.abs(first - second).max() > 1e-4) == is_seen


def test_new_data_inside_the_labelled_folder_is_no_class(cli, folders):
    shutil.move("T", "S/new_site")
    cli(folders, FROZEN, "--target S/new_site").ok()
    assert summary("run")["classes"] == list(CLASSES)


def test_paths_in_the_text_column_are_read_as_images(cli, folders):
    for folder in ("S", "T"):
        write_table(f"{folder}.csv", [(x, x.parent.name) for x in sorted(Path(folder).glob("*/*"))])
    cli("adapt --source S.csv --target T.csv --log_dir run", FROZEN).ok()
    assert open_model(Path("run")).description["input"] == "image"


def test_marks_for_a_missing_label_are_named_and_can_be_left_out(cli, numbers):
    cli(numbers, QUICK, "--log_dir clean").ok()
    marked = measurements(12, seed=5).assign(label=["-1", "NA", ""] * 4)
    pd.concat([measurements(), marked[marked.label != ""]]).to_csv("S.csv", index=False)
    assert "add --missing_label -1 NA" in cli(numbers, QUICK).ok().err
    assert summary("run")["classes"] == ["-1", "ash", "elm", "NA", "oak"]
    pd.concat([measurements(), marked]).to_csv("S.csv", index=False)
    cli(numbers, "--overwrite").refused("have no label: 152", "--missing_label")
    assert "12 samples" in cli(numbers, QUICK, "--overwrite --missing_label -1 NA").ok().err
    assert summary("run")["classes"] == ["ash", "elm", "oak"]


@pytest.mark.parametrize(
    ("labels", "count"),
    [
        (["-1", "1"] * 9, 2),
        ([f"{n / 2}" for n in range(10)], 10),
        ([str(n % 100) for n in range(500)], 100),
    ],
)
def test_numbers_that_are_classes_stay_classes(labels, count):
    assert len(find_encoder([(x,) for x in labels], ReadOptions(), "S").classes) == count


def test_a_label_of_zeros_and_ones_is_one_for_each_place():
    coding = find_encoder([("0;1;1",), ("1;0;0",)], ReadOptions(task="multilabel"), "S")
    assert coding.encode([("[0, 0, 1]",)], "T").tolist() == [[0, 0, 1]]


def test_classes_that_differ_in_case_are_merged_aloud_or_kept_apart(cli, numbers):
    measurements().replace({"label": {"elm": "Ash"}}).to_csv("S.csv", index=False)
    assert "Ash = ash" in cli(numbers, QUICK).ok().err
    cli(numbers, QUICK, "--exact_labels --overwrite").ok()
    assert summary("run")["classes"] == ["Ash", "ash", "oak"]


def test_other_names_and_shared_samples_are_pointed_out(cli, numbers):
    table = pd.concat([measurements()[:7], measurements(seed=1)])
    table.assign(label=table.label.str[0]).to_csv("T.csv", index=False)
    notes = cli(numbers, QUICK).ok().err
    assert "(a, e, o) is a class of the labelled data (ash, elm, oak)" in notes
    assert "7 of the 157 new samples" in notes


def test_no_command_replaces_a_file_that_it_reads(cli, numbers):
    cli(numbers, QUICK).ok()
    Path("link.csv").symlink_to("T.csv")
    Path("hard.csv").hardlink_to("T.csv")
    Path("mine").mkdir()
    shutil.copy("T.csv", "mine/predictions.csv")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for command in (
        "predict run T.csv --out T.csv",
        "predict run link.csv --out mine/../T.csv",
        "predict run hard.csv --out T.csv",
        "predict run T.csv --out run/model.safetensors",
        "suggest run --out T.csv",
        "export run --out run/model.safetensors",
        "export run/model.safetensors --out run",
        "export run --out run",
        "adapt --source S.csv --target mine/predictions.csv --log_dir mine",
        f"{numbers} --target_labels run/predictions.csv",
        f"{numbers} --model run",
        f"{numbers} --model run/model.safetensors",
    ):
        cli(command, "--overwrite").refused("would replace it")
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    assert len(read_csv("run/predictions.csv")) == 150


def test_a_copy_of_the_labels_is_no_feature_and_a_file_of_them_goes_by_id(cli, numbers):
    old, new = (pd.read_csv(name).rename(columns={"label": "tree"}) for name in ("S.csv", "T.csv"))
    cli(numbers, QUICK).ok()
    old.assign(id=range(150)).to_csv("S.csv", index=False)
    new.to_csv("T.csv", index=False)
    pd.DataFrame({"id": range(150), "label": old.tree})[::-1].to_csv("trees.csv", index=False)
    notes = cli(numbers, QUICK, "--source_labels trees.csv --log_dir apart").ok().err
    assert "tree repeats the labels" in notes
    assert read_csv("apart/predictions.csv") == read_csv("run/predictions.csv")


def test_several_labels_are_the_same_with_any_mark_and_a_matrix_keeps_its_gaps(cli):
    coding = find_encoder([("a,b",), ("b",)], ReadOptions(task="multilabel"), "S")
    assert coding.encode([("b;a",), ("a|b",)], "T").tolist() == [[1, 1], [1, 1]]
    rows, labels = measurements().iloc[:, :4], np.eye(3, 12)[np.arange(150) % 3]
    labels[::2, 2] = np.nan
    flags = {"task": "multilabel", "n_epochs": 3, "verdict": False}
    assert api.adapt((rows, labels), rows, "run", **flags)["classes"] == [*map(str, range(12))]
    np.testing.assert_array_equal(scores("run", rows) > 0.5, np.eye(3, 12)[np.arange(150) % 3])


def test_predict_falls_back_on_the_runs_encoding(cli, numbers):
    for name in ("S.csv", "T.csv"):
        pd.read_csv(name).replace("north", "süd").to_csv(name, index=False, encoding="cp1252")
    cli(numbers).refused("--encoding")
    cli(numbers, QUICK, "--encoding cp1252").ok()
    pd.read_csv("T.csv", encoding="cp1252").to_csv("utf8.csv", index=False)
    np.testing.assert_array_equal(scores("run", "T.csv"), scores("run", "utf8.csv"))

"""Files that could be misread without any error."""

import csv
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from own_files import measurements, read_csv
from PIL import Image

from wilds_icon import ICONClassifier, api
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.column_leaks import row_number_columns
from wilds_icon.data.given_labels import encode_given, list_given
from wilds_icon.data.labels import LabelEncoder, find_encoder
from wilds_icon.data.readers.csv_files import encoding_of
from wilds_icon.data.readers.images import check_images, open_image
from wilds_icon.data.readers.tables import read_table
from wilds_icon.data.samples import Listing
from wilds_icon.errors import DataWarning, UserError
from wilds_icon.modalities import MODALITIES
from wilds_icon.outputs.predict import reading_for, write_csv

TABLES, IMAGES = MODALITIES["table"], MODALITIES["image"]
QUICK = "--n_epochs 2 --steps_per_epoch 15 --verdict False"
RNG = np.random.default_rng(0)
COUNT, SHUFFLED = np.arange(100), RNG.permutation(200)


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("index", COUNT, COUNT, True),
        ("index", 3 * SHUFFLED[:100], SHUFFLED[100:], True),  # filtered and shuffled
        ("level_0", RNG.permutation(np.r_[:60, :40]), COUNT, True),  # joined and shuffled
        ("index", np.r_[:120:2, :80:2], COUNT, True),  # filtered and joined
        ("PassengerId", 9000 + 7 * COUNT, COUNT, True),
        ("Nr.", COUNT + 1, COUNT + 101, True),
        ("sample", SHUFFLED[:100], SHUFFLED[100:], True),  # one table, split at random
        ("index", RNG.integers(12, size=100), COUNT, False),  # as of ultraviolet light
        ("index", COUNT + 0.5, COUNT, False),
        ("shop_id", COUNT // 2, COUNT, False),
        ("built", COUNT + 1900, COUNT + 1900, False),
        ("dose_mg", COUNT, COUNT, False),
        ("x", 5 * COUNT, 5 * COUNT, False),
        ("x", COUNT, RNG.integers(100, size=100), False),
    ],
)
def test_row_numbers_are_told_from_features(name, old, new, counts):
    for kind in (object, str):
        source, target = (pd.DataFrame({name: x, "a": 0.5}).astype(kind) for x in (old, new))
        assert row_number_columns(source, target) == [name] * counts


def test_row_numbers_are_not_learnt_unless_they_are_chosen():
    old = measurements().sort_values("label", ignore_index=True).reset_index()
    new = measurements(seed=1)
    with pytest.warns(DataWarning, match="left out: index"):
        model = ICONClassifier(n_epochs=1).fit(old, old.label)
    assert_array_equal(model.predict_proba(new.reset_index()), model.predict_proba(new))
    for flags in ({"feature_columns": ("index", "a")}, {"find_ids": False}):
        found = TABLES.survey(old[["index", "a"]], new, ReadOptions(**flags), "labelled", {})
        assert [column["name"] for column in found["columns"]] == ["index", "a"]


def test_an_array_keeps_its_width_when_its_last_column_counts_rows():
    table = pd.DataFrame({"0": RNG.normal(size=100), "1": COUNT})
    with pytest.warns(DataWarning):
        found = TABLES.survey(table, table, ReadOptions(), "labelled", {})
    assert np.shape(TABLES.convert(table, found, ReadOptions(), "target", "new")) == (100, 1)
    with pytest.raises(UserError, match="has 3 features, but the labelled data has 2"):
        TABLES.convert(table.assign(**{"2": 0}), found, ReadOptions(), "target", "new")


def test_lost_columns_are_named_by_the_commands_the_api_and_the_estimators(cli, numbers):
    lost = measurements(seed=1).assign(b=np.nan).replace({"north": "N", "south": "S"})
    lost.to_csv("T.csv", index=False)
    words = "b (100% empty), site (100% empty or of new categories, such as N, S)"
    for command in (f"{numbers} {QUICK}", "predict run T.csv --out again.csv"):
        (line,) = [line for line in cli(command).ok().err.splitlines() if words in line]
        assert line.startswith("Warning: In T.csv")
    old = measurements()
    model = ICONClassifier(n_epochs=1, settings={"steps_per_epoch": 1, "verdict": False})
    with pytest.warns(DataWarning) as caught:  # noqa: PT031
        api.predict("run", lost)
        model.fit(old, old.label, lost).predict(lost)
    assert sum(words in str(warning.message) for warning in caught) == 3


def test_gaps_that_the_labelled_data_had_too_are_no_loss():
    old = pd.DataFrame({"a": np.where(COUNT % 2, COUNT, np.nan), "same": 1.5})
    found = TABLES.survey(old, old, ReadOptions(), "labelled", {})
    with warnings.catch_warnings(action="error"):
        for new in (old, old[:1], old.assign(same=np.nan)):
            TABLES.convert(new, found, ReadOptions(), "target", "new")
    with pytest.warns(DataWarning, match=r"a \(100% empty"):
        TABLES.convert(old.assign(a=np.nan), found, ReadOptions(), "target", "new")


def test_a_run_and_its_export_keep_their_reading_options(cli):
    amounts = RNG.integers(1000, 9000, 120)
    labels = np.where(amounts > 5000, "high", "low")
    table = pd.DataFrame({"größe": amounts, "label": labels, "name": [f"n{x}" for x in range(120)]})
    german = table.assign(größe=[f"{x:_}".replace("_", ".") for x in amounts])
    german.to_csv("S.csv", sep=";", index=False, encoding="cp1252")
    flags = "--decimal comma --encoding cp1252 --id_column name"
    cli("adapt --source S.csv --target S.csv --log_dir run", flags, QUICK).ok()
    cli("export run --out model.safetensors").ok()
    table.drop(columns="name").astype({"größe": float}).to_csv("plain.csv", index=False)
    expected = [row["prediction"] for row in read_csv("run/predictions.csv")]
    assert (expected == labels).mean() > 0.85
    for model in ("run", "model.safetensors"):
        for file, first in (("S.csv", "n0"), ("plain.csv", 0)):
            found = api.predict(model, file)
            assert ([x.prediction for x in found], found[0].id) == (expected, first)
    with pytest.raises(UserError, match="decimal comma"):
        api.predict("run", "plain.csv", decimal="comma")


def test_a_decimal_comma_that_was_found_settles_a_later_doubt():
    old = pd.DataFrame({"a": ["1.234", "2,5"]})
    about = TABLES.survey(old, old, ReadOptions(), "labelled", {}) | {
        "reading": ReadOptions().recorded_flags()
    }
    assert TABLES.convert(old[:1], about, reading_for(about, {}), "target", "new")[0] == [1234]


def test_an_older_model_reads_as_it_did_and_takes_its_runs_decimal_mark():
    older = reading_for({"reading": {}}, {}, {"decimal": "comma"})
    assert (older.find_ids, older.white_is_zero, older.decimal) == (False, False, "comma")
    newer = reading_for(json.loads(json.dumps({"reading": ReadOptions().recorded_flags()})), {})
    assert (newer.find_ids, newer.white_is_zero) == (True, True)


@pytest.mark.parametrize("usual", ["cp1252", "utf-16", "utf-16-le", "iso2022_jp"])
@pytest.mark.parametrize("text", ["a,b\n", "a,§\n"])
def test_a_file_is_in_the_runs_encoding_or_in_utf_8(tmp_path, usual, text):
    path = tmp_path / "new.csv"
    for encoding in (usual, "utf-8"):
        path.write_text(text, encoding)
        assert path.read_text(encoding_of(path, usual) or "utf-8") == text


@pytest.mark.parametrize(
    ("task", "flags", "header", "cells", "expected"),
    [
        ("classification", {"exact_labels": True}, ["label"], ["-ve"], 1),
        ("multilabel", {}, ["label"], ["-ve;+ve"], [1, 1]),
        ("multilabel", {"label_columns": ("+ve", "-ve")}, ["+ve", "-ve"], [0, 1], [0, 1]),
    ],
)
def test_our_own_quotes_are_read_back(tmp_path, task, flags, header, cells, expected):
    path, options = tmp_path / "few.csv", ReadOptions(task=task, **flags)
    write_csv(path, ["id", *header], [["=1", *cells]])
    assert "'-ve" in path.read_text()
    path.write_text(path.read_text().replace(",", ", "))
    target, encoder = Listing(["=1"], None, [()]), LabelEncoder(task, ["+ve", "-ve"], options)
    assert encode_given(list_given(path, options), target, encoder).tolist() == [expected]


def test_spellings_of_a_word_are_one_category_and_codes_are_not():
    table = pd.DataFrame(
        {"city": ["Oslo", "OSLO", "Oslo.", "Bonn"], "gene": ["AA", "Aa", "aa", "AA"]}
    )
    for merge, cities in ((True, [1, 1, 1, 0]), (False, [2, 1, 3, 0])):
        options = ReadOptions(merge_categories=merge)
        about = TABLES.survey(table, table, options, "labelled", {})
        rows = np.array(TABLES.convert(table, about, options, "source", "labelled"))
        assert rows.T.tolist() == [cities, [0, 1, 2, 0]]


def test_a_code_fence_is_no_row(tmp_path):
    (tmp_path / "new.csv").write_text("```csv\nid,text\n1,good\n```\n")
    assert read_table(tmp_path / "new.csv", ["text"]).id.tolist() == ["1"]


def test_an_id_beside_another_samples_text_is_refused(tmp_path):
    path, encoder = (
        tmp_path / "few.csv",
        LabelEncoder("classification", ["no", "yes"], ReadOptions()),
    )
    write_csv(path, ["id", "label", "text"], [[1, "yes", "=good"]])
    given, texts = list_given(path, ReadOptions()), ["bad", "=good"]
    assert encode_given(given, Listing([0, 1], texts, []), encoder).tolist() == [-1, 1]
    with pytest.raises(UserError, match="--find_ids False"):
        encode_given(given, Listing(["1", "2"], texts, []), encoder)


@pytest.mark.parametrize(
    ("top", "dtype", "find"),
    [
        (65535, "u2", True),
        (4095, "u2", True),
        (1, "f4", True),
        (65535, "u2", False),
        (255, "u1", True),
    ],
)
@pytest.mark.parametrize("opened", [False, True])
def test_a_tiff_marked_white_is_zero_is_inverted(tmp_path, top, dtype, find, opened):
    ramp, path = np.tile(np.arange(256), (8, 1)), tmp_path / "a.tif"
    tifffile.imwrite(path, (ramp * top / 255).astype(dtype), photometric="miniswhite")

    def shown(**flags):
        options = ReadOptions(find_pixel_range=find, **flags)
        pictures = [Image.open(path) if opened else path]
        about = IMAGES.survey(pictures, pictures, options, "labelled", {})
        (picture,) = IMAGES.convert(pictures, about, options, "source", "labelled")
        return np.asarray(open_image(picture))[..., 0]

    assert_allclose(shown(), 255 - ramp, atol=1)
    assert_allclose(shown(white_is_zero=False), 255 - ramp if top == 255 else ramp, atol=1)


def test_the_limits_of_csv_and_pillow_are_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    paths = [tmp_path / f"{number}.png" for number in range(20)]
    for path in paths:
        Image.new("L", (8, 8)).save(path)
    with warnings.catch_warnings(action="error"):
        assert check_images(paths) == []
        assert open_image(paths[0]).size == (8, 8)
    Path(tmp_path / "new.csv").write_text("text\n" + "a" * 200_000)
    assert len(read_table(tmp_path / "new.csv", ["text"]).text[0]) == 200_000
    assert (Image.MAX_IMAGE_PIXELS, csv.field_size_limit()) == (10, 131_072)


def test_importing_leaves_pillows_limit():
    code = (
        "from PIL import Image as I; n = I.MAX_IMAGE_PIXELS; import wilds_icon.data.readers.images"
    )
    subprocess.run([sys.executable, "-c", f"{code}; assert I.MAX_IMAGE_PIXELS == n"], check=True)


@pytest.mark.parametrize("form", ["{:.2f}", "{:,.2f}", "{:,.0f}"])
@pytest.mark.parametrize("gap", ["NA", "#DIV/0!", "."])
def test_amounts_are_not_learnt_as_classes_however_they_are_written(form, gap):
    names = [(form.format(1000.5 + 77777 * number),) for number in range(30)] + [(gap,)]
    with pytest.raises(UserError, match="--task regression"):
        find_encoder(names, ReadOptions(), "labelled")


def test_codes_made_of_digits_are_classes():
    codes = [f"1_{number:03}" for number in range(30)]
    assert find_encoder([(code,) for code in codes], ReadOptions(), "labelled").classes == codes

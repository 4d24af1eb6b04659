"""Data as people hold it in Python: other libraries' frames, masks, series and sparse matrices."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from own_files import measurements
from PIL import Image
from scipy import sparse

from wilds_icon import ICONClassifier, ICONRegressor
from wilds_icon.adapting.settings import modality_of
from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.readers.memory import label_array, masked_rows
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.errors import DataWarning, UserError
from wilds_icon.modalities import MODALITIES, list_samples

OLD, NEW = measurements(), measurements(drift=5, seed=1)
X, Y = OLD.drop(columns="label"), OLD.label
BOTH, DOMAINS = pd.concat([OLD, NEW]).iloc[:, :4].to_numpy(), np.repeat([1, -2], 150)
CLASSES = np.arange(300) % 3
QUICK = {"n_epochs": 2, "settings": {"steps_per_epoch": 15, "verdict": False}}


def listed(data, kind="table", *, labelled=False):
    return list_samples(MODALITIES[kind], UserData(data, ReadOptions(), "X"), labelled=labelled)


@pytest.mark.parametrize("frame", [pl.from_pandas, lambda x: pl.from_pandas(x).lazy(), pa.table])
def test_any_librarys_frame_is_read_by_name(frame):
    model = ICONClassifier(**QUICK).fit(frame(X), pl.Series(Y))
    assert model.feature_names_in_.tolist() == list(X)
    assert model.score(frame(X.iloc[:, ::-1]), pl.Series(Y)) > 0.95
    found = listed(frame(OLD.assign(id=Y + "!")), labelled=True)
    assert (list(found.contents), found.names[1], found.ids[0]) == (list(X), ("elm",), "ash!")
    assert listed((pl.Series(["good", "bad"]), pl.Series([1, 0])), "text").names == [("1",), ("0",)]


def test_minus_one_masks_the_new_rows_in_fit_and_in_score():
    y = np.where(DOMAINS < 0, -1, CLASSES)
    with pytest.warns(DataWarning, match="150 rows"):
        model = ICONClassifier(**QUICK).fit(BOTH, y)
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.score(BOTH[150:], CLASSES[150:]) > 0.95
    for masked in (y, np.where(y < 0, np.nan, y), np.where(y < 0, None, y)):
        assert model.score(BOTH, masked, np.ones(300), sample_domain=DOMAINS) > 0.95
    with pytest.raises(ValueError, match="nothing to score"):
        model.score(BOTH[150:], y[150:])


@pytest.mark.parametrize(
    ("labels", "has_target", "expected"),
    [
        ([-1, 1], False, "label"),
        ([-1, -2, 0, 1, 2], False, "label"),
        ([-1, 0, 1], True, "label"),
        ([-1, 0, 1], False, "refused"),
        (["-1", "0", "1"], False, "refused"),
        ([-1, 0, 1, 2], True, "refused"),
        ([-1, 1, 2], False, "mask"),
        ([-1, "ash", "elm"], False, "mask"),
        (np.array([-1, "ash", "elm"], object), False, "mask"),
    ],
)
def test_the_other_labels_tell_what_minus_one_is(labels, has_target, expected):
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = masked_rows(label_array(labels), "classification", has_target=has_target)
        found = {(): "label", (0,): "mask"}[tuple(np.flatnonzero(rows))]
    except ValueError:
        found = "refused"
    assert found == expected


def test_minus_one_stays_a_class_where_the_user_says_so():
    model = ICONClassifier(**QUICK).fit(X, CLASSES[:150] - 1, sample_domain=0)
    assert model.classes_.tolist() == [-1, 0, 1]
    wrong = np.where(CLASSES[:150] == 1, -1, CLASSES[:150] - 1)
    assert model.score(X, wrong) == pytest.approx(2 / 3, abs=0.03)
    with pytest.raises(ValueError, match="use NaN"):
        model.score(pd.concat([X, X]), np.r_[wrong, [-1] * 150], sample_domain=DOMAINS)


def test_masked_amounts_are_neither_learnt_nor_scored():
    y = np.where(DOMAINS < 0, -1, BOTH[:, 1])
    with pytest.raises(ValueError, match="-1 in 150 rows"):
        ICONRegressor().fit(BOTH, y)
    model = ICONRegressor(**QUICK).fit(BOTH, y, sample_domain=DOMAINS)
    expected = pytest.approx(model.score(BOTH[:150], y[:150], sample_domain=0), abs=1e-4)
    for masked in (y, np.where(y < 0, np.nan, y)):
        assert model.score(BOTH, masked, sample_domain=DOMAINS) == expected


@pytest.mark.parametrize(("dtype", "kind"), [("boolean", "b"), ("Int64", "i")])
def test_nullable_labels_come_back_as_they_were_given(dtype, kind):
    y = pd.Series(CLASSES == 1).astype(dtype).where(DOMAINS > 0)
    model = ICONClassifier(**QUICK).fit(BOTH, y, sample_domain=DOMAINS)
    assert model.predict(BOTH).dtype.kind == kind
    assert model.score(BOTH, y, sample_domain=DOMAINS) > 0.95


def test_series_are_flattened_and_keep_their_shape(tmp_path):
    series = np.random.default_rng(0).normal(size=(150, 20, 3)) + CLASSES[:150, None, None]
    model = ICONClassifier(**QUICK).fit(series, Y)
    assert model.score(list(series), Y) > 0.95
    with pytest.raises(ValueError, match=r"lacks.*20x3.*3x20"):
        model.predict(series.transpose(0, 2, 1))
    np.save(tmp_path / "X.npy", series)
    found = listed(tmp_path / "X.npy", "table")
    assert_array_equal(found.contents, series.reshape(150, 60))


@pytest.mark.parametrize(
    ("shape", "dtype", "flags", "kind"),
    [
        ((128, 9), float, {}, "table"),
        ((28, 28), float, {}, "image"),
        ((48, 64), np.uint16, {}, "image"),
        ((24, 10), float, {"model": "mlp"}, "table"),
        ((128, 9), float, {"model": "resnet18"}, "image"),
    ],
)
def test_the_shape_or_the_model_tells_series_from_grey_images(shape, dtype, flags, kind):
    assert modality_of(np.full((2, *shape), 7, dtype), flags).name == kind


def test_what_may_be_series_or_images_is_refused():
    with pytest.raises(UserError, match=r"\(24, 10\).*mlp"):
        modality_of(np.full((2, 24, 10), 7.0), {})


def test_a_sparse_matrix_is_read_as_the_dense_one(tmp_path):
    matrix = sparse.coo_matrix(BOTH)
    model = ICONClassifier(**QUICK).fit(matrix, CLASSES, sample_domain=DOMAINS)
    assert_array_equal(model.predict_proba(matrix), model.predict_proba(BOTH))
    assert_array_equal(listed(sparse.csr_array(BOTH)).contents, BOTH)
    sparse.save_npz(tmp_path / "X.npz", matrix)
    found = listed(tmp_path / "X.npz", "table")
    assert_array_equal(found.contents, BOTH)
    with pytest.raises(ValueError, match="20,000 columns"):
        ICONClassifier().fit(sparse.csr_matrix((150, 10**9)), Y)


def test_an_index_named_id_names_texts_and_images(tmp_path):
    index = pd.Index([7, 3], name="id")
    pd.DataFrame({"text": ["good", "bad"]}, index).to_parquet(tmp_path / "new.parquet")
    assert listed(tmp_path / "new.parquet", "text").ids == ["7", "3"]
    pictures = pd.DataFrame({"image": [Image.new("L", (2, 2))] * 2}, index)
    assert listed(pictures, "image").ids == ["7", "3"]

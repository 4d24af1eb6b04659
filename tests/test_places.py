"""One model is right in the old place and in the new, and says when data is from neither."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import sklearn
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from own_files import TINY, parts, read_csv, write_domain
from PIL import Image
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from small import summary

from wilds_icon import ICONClassifier, ICONRegressor, api
from wilds_icon.config.reading import ReadOptions
from wilds_icon.judging.places import is_outside, outline, rows_from_elsewhere
from wilds_icon.modalities import modality_named

(X, Y), (OLD, Y_OLD), (NEW, Y_NEW) = parts(600, 0), parts(400, 1), parts(400, 2)
NEW += 5
BOTH, Y_BOTH = pd.concat([OLD, NEW]), np.r_[Y_OLD, Y_NEW]
QUICK = {"n_epochs": 1, "settings": {"verdict": False}}
SEEDS = st.integers(0, 10_000)


@pytest.fixture(scope="module")
def model():
    return ICONClassifier().fit(X, Y, X_target=NEW)


def test_each_row_gets_its_own_places_model_whatever_its_batch(model):
    together = model.predict_proba(BOTH)
    told = model.predict_proba(BOTH, sample_domain=np.repeat([1, -1], 400))
    assert np.abs(together - told).mean() < 0.003
    assert model.score(BOTH, Y_BOTH) > 0.83
    assert model.score(OLD, Y_OLD, sample_domain=-1) < 0.6
    for row in (0, 799):
        np.testing.assert_allclose(
            model.predict_proba(BOTH.iloc[[row]]), together[[row]], atol=1e-5
        )


def test_a_search_cross_validates_the_old_places_model():
    search = GridSearchCV(
        ICONClassifier(**QUICK), {"algorithm": ["ICON", "ERM"]}, cv=2, refit=False
    )
    adapted, plain = search.fit(X, Y, X_target=NEW).cv_results_["mean_test_score"]
    assert 0.8 < adapted == pytest.approx(plain, abs=0.02)


def test_new_data_from_both_machines_is_aligned_only_in_part():
    model = ICONClassifier().fit(X, Y, X_target=BOTH)
    accuracy = model.score(BOTH, Y_BOTH)
    assert accuracy > 0.83
    assert model.estimate_.low < accuracy < model.estimate_.high


def test_a_new_class_is_still_unfamiliar_where_it_passes_for_another_machine(cli):
    new = OLD.assign(**{name: OLD[name] + 8 * (OLD.index < 100) for name in ("x5", "x6", "x7")})
    api.adapt((X, Y), new, "run", unknown=True, n_epochs=1, verdict=False)
    marked = np.array([row.prediction == "unknown" for row in api.predict("run", new)])
    assert marked[100:].mean() < 0.1 < 0.9 < marked[:100].mean()


def test_places_that_overlap_are_pointed_out():
    shifted = OLD.assign(x0=OLD.x0 + 4)
    with pytest.warns(UserWarning, match="two places overlap"):
        ICONClassifier(n_epochs=1, settings={"align": "x0"}).fit(X, X.x0 > 0, X_target=shifted)


def test_a_regression_serves_both_places():
    model = ICONRegressor().fit(X, 3 * X.x0, X_target=NEW)
    truth = 3 * np.r_[OLD.x0, NEW.x0 - 5]
    assert model.score(BOTH, truth, sample_domain=-1) < 0 < 0.9 < model.score(BOTH, truth)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_a_pipeline_that_would_not_transform_the_new_data_is_refused(form):
    pipeline = make_pipeline(StandardScaler(), ICONClassifier(**QUICK))
    with pytest.raises(ValueError, match="iconclassifier__sample_domain="):
        pipeline.fit(form(X), Y, iconclassifier__X_target=form(NEW))


def test_the_calls_that_the_refusal_shows_adapt():
    steps = [("scale", StandardScaler()), ("icon", ICONClassifier(**QUICK))]
    new = np.full(len(NEW), -1)
    domains = np.r_[np.ones(len(X)), new]
    joined = Pipeline(steps).fit(pd.concat([X, NEW]), np.r_[Y, new], icon__sample_domain=domains)
    assert joined.score(NEW, Y_NEW) > 0.8
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(ValueError, match="transform_input"):
            Pipeline(steps).fit(X, Y, X_target=NEW)
        routed = Pipeline(steps, transform_input=["X_target"]).fit(X, Y, X_target=NEW)
    assert routed.score(NEW, Y_NEW) > 0.8


def test_data_from_a_third_place_is_pointed_out(model):
    with pytest.warns(UserWarning, match="like no place that this model has seen"):
        model.predict(OLD - 5)
    for familiar in (OLD, NEW, BOTH):
        with np.testing.assert_no_warnings():
            model.predict(familiar)


def test_one_onnx_file_serves_both_places(cli, model):
    model.model_.save(Path("model.safetensors"))
    cli("export model.safetensors --out both.onnx").ok()
    (logits,) = onnxruntime.InferenceSession("both.onnx").run(None, {"rows": BOTH.to_numpy("f")})
    assert (logits.argmax(1) == Y_BOTH).mean() > 0.83
    expected = model.predict_proba(BOTH)
    np.testing.assert_allclose(torch.from_numpy(logits).softmax(1), expected, atol=1e-3)
    (OLD - 5).to_csv("third.csv", index=False)
    assert "like no place" in cli("predict model.safetensors third.csv --out out.csv").ok().err


@pytest.mark.parametrize(
    "tuning", ["--freeze_backbone", pytest.param("--freeze_backbone False", marks=pytest.mark.slow)]
)
def test_one_model_serves_two_cameras(cli, tuning):
    write_domain("S", 0, per_class=12)
    for path in write_domain("T", 1, per_class=12).glob("*/*"):
        Image.eval(Image.open(path), lambda value: value // 3).save(path)
    flags = (
        "--n_epochs 1 --steps_per_epoch 10 --batch_size 12 --head_first_steps 20 --verdict False"
    )
    cli("adapt --source S --target T --log_dir run", TINY, tuning, flags).ok()
    assert summary("run")["saved_model"]["source_val"] == summary("run")["metrics"]["source_val"]
    for folder, domain, other in (("S", "source", "target"), ("T", "target", "source")):
        found, told, wrong = (
            api.outputs("run", folder, domain=x).scores for x in ("auto", domain, other)
        )
        assert np.abs(found - told).mean() < 0.01 < np.abs(found - wrong).mean()
    cli("predict run T --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("run/predictions.csv")


def test_each_image_gets_the_range_of_its_own_camera():
    def images(*whites):
        ramp = np.linspace(0, 1, 64).reshape(8, 8)
        return [Image.fromarray((ramp * white).astype("u2")) for white in whites]

    kind, reading = modality_named("image"), ReadOptions(find_pixel_range=True)
    for new, expected in ((images(60_000), 4095), (images(60_000, 3500), 65535)):
        about = kind.survey(images(4000), new, reading, "", {})
        found = kind.convert_either(images(4000, 60_000), about, reading, "")
        assert [image.high for image in found] == [expected, 65535]


def two_classes(seed, count, width, share=0.5):
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(count, generator=generator) < share).long()
    return torch.randn(count, width, generator=generator) + 6 * labels[:, None] / width, labels


@settings(max_examples=15)
@given(SEEDS, st.floats(0, 6), st.floats(0.5, 3), st.sampled_from([1, 10, 100]))
def test_one_new_place_is_never_split(seed, shift, scale, width):
    (old, labels), (new, _) = two_classes(seed, 300, width), two_classes(seed + 1, 300, width)
    assert rows_from_elsewhere(old, labels, scale * new + shift).all()


@settings(max_examples=15)
@given(SEEDS)
def test_a_rare_class_that_becomes_common_is_no_other_place(seed):
    (old, labels), (new, _) = two_classes(seed, 1000, 1, 0.01), two_classes(seed + 1, 300, 1)
    assert rows_from_elsewhere(old, labels, new).all()


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([(0.04, 1), (0.04, 10), (0, 1)]))
def test_a_subgroup_that_becomes_common_is_no_other_place(seed, subgroup):
    (old, labels), (new, _) = two_classes(seed, 1000, 10), two_classes(seed + 1, 500, 10)
    share, n_features = subgroup
    old[: int(1000 * share), :n_features] += 10
    new[:100, :n_features] += 10
    assert rows_from_elsewhere(old, labels, new).all()


@settings(max_examples=15)
@given(SEEDS, st.integers(40, 260), st.sampled_from([10, 100]))
def test_two_places_in_the_new_data_are_told_apart(seed, count, width):
    (old, labels), (new, _) = two_classes(seed, 300, width), two_classes(seed + 1, 300, width)
    is_far = torch.arange(300) < count
    found = rows_from_elsewhere(old, labels, new - 4 * is_far[:, None])
    assert (found != is_far).sum() <= 3


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([10, 300]), st.sampled_from([3, 500]))
def test_fresh_rows_of_a_place_are_inside_its_outline(seed, count, width):
    seen, fresh = two_classes(seed, count, width)[0], two_classes(seed + 1, 200, width)[0]
    assert is_outside(fresh, [outline(seen)]).float().mean() < 0.5
    assert is_outside(fresh + 20, [outline(seen)]).float().mean() > 0.5

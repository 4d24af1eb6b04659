"""The scikit-learn estimators."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from own_files import CLASSES, measurements, reviews, write_domain
from PIL import Image
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from wilds_icon import ICONClassifier, ICONRegressor

OLD, NEW = measurements(), measurements(drift=5, seed=1)
X, Y, X_NEW, Y_NEW = OLD.drop(columns="label"), OLD.label, NEW.drop(columns="label"), NEW.label
BOTH, DOMAINS = pd.concat([X, X_NEW]).iloc[:, :4].to_numpy(), np.repeat([1, -2], 150)
QUICK = {"n_epochs": 2}
BRIEF = {"n_epochs": 1, "settings": {"steps_per_epoch": 5}}


@pytest.fixture(scope="module")
def adapted():
    return ICONClassifier().fit(X, Y, X_target=X_NEW)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ICONClassifier, ICONRegressor])
def test_scikit_learns_own_checks_pass_with_the_defaults(kind):
    check_estimator(kind(), on_skip=None)


def test_adapting_mends_a_drift_that_plain_training_does_not(adapted):
    assert adapted.score(X_NEW, Y_NEW) > 0.97
    assert adapted.verdict_.changed > 0.3
    assert adapted.estimate_.low < adapted.score(X_NEW, Y_NEW) <= adapted.estimate_.high
    assert adapted.classes_.tolist() == ["ash", "elm", "oak"]
    assert ICONClassifier(**QUICK).fit(X, Y).score(X_NEW, Y_NEW) < 0.7


def test_one_fit_serves_the_old_place_too(adapted):
    assert adapted.score(X, Y) > 0.97
    assert adapted.score(X, Y, sample_domain=-1) < 0.8
    assert adapted.score(X, Y, sample_domain=0) > 0.97
    mixed = pd.concat([X, X_NEW])
    assert adapted.score(mixed, pd.concat([Y, Y_NEW]), sample_domain=DOMAINS) > 0.97


def test_columns_go_by_name_and_an_array_by_place(adapted):
    expected = adapted.predict_proba(X_NEW)
    np.testing.assert_allclose(expected.sum(1), 1, rtol=1e-5)
    for same in (X_NEW.iloc[:, ::-1], X_NEW.to_numpy(), X_NEW.to_numpy().tolist(), NEW):
        np.testing.assert_array_equal(adapted.predict_proba(same), expected)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(adapted)).predict_proba(X_NEW), expected
    )
    with pytest.raises(ValueError, match="site"):
        adapted.predict(X_NEW.drop(columns="site"))


def test_skadas_convention_gives_the_same_model_and_never_reads_the_new_labels():
    labels = np.arange(300) % 3
    expected = ICONClassifier(**BRIEF).fit(BOTH[:150], labels[:150], X_target=BOTH[150:])
    for hidden in (-1, 2):
        y = np.where(DOMAINS < 0, hidden, labels)
        found = ICONClassifier(**BRIEF).fit(BOTH, y, sample_domain=DOMAINS)
        assert found.classes_.tolist() == [0, 1, 2]
        np.testing.assert_array_equal(found.predict_proba(BOTH), expected.predict_proba(BOTH))


@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_transforms_both_domains(routing):
    y = np.where(DOMAINS < 0, -1, np.arange(300) % 3)
    name = "sample_domain" if routing else "iconclassifier__sample_domain"
    with sklearn.config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), ICONClassifier(**QUICK))
        pipeline.fit(BOTH, y, **{name: DOMAINS})
        assert pipeline.score(BOTH[150:], np.arange(150) % 3) > 0.95


def test_fitting_writes_nothing_prints_nothing_and_draws_nothing(tmp_path, monkeypatch, capfd):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    monkeypatch.chdir(tmp_path)
    before, untouched = state(), X.copy()
    ICONClassifier(n_epochs=1, random_state=None).fit(X, Y, X_target=X_NEW).predict(X_NEW)
    assert state() == before
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []
    pd.testing.assert_frame_equal(X, untouched)


def test_a_regression_keeps_its_units_and_follows_a_drift():
    def amounts(table):
        return 1e6 + 1000 * table.b

    drifted = measurements(seed=1)
    new = drifted.drop(columns="label").assign(b=2 * drifted.b)
    model = ICONRegressor().fit(X, amounts(X), X_target=new)
    assert (
        model.score(new, amounts(drifted), sample_domain=1)
        < 0
        < 0.6
        < model.score(new, amounts(drifted))
    )
    assert model.score(X, amounts(X), sample_domain=1) > 0.95


@pytest.mark.slow
def test_a_few_labels_teach_what_nothing_else_could():
    """In the new place, two of the classes have swapped places."""
    swapped = Y_NEW.replace({"ash": "elm", "elm": "ash"})
    new = measurements(seed=1).drop(columns="label").assign(d=lambda table: table.d + 0.8)
    few = swapped.where(np.arange(150) < 30)
    without, taught = (
        ICONClassifier().fit(X, Y, X_target=new, y_target=given) for given in (None, few)
    )
    assert without.score(new[30:], swapped[30:]) < 0.4 < 0.55 < taught.score(new[30:], swapped[30:])


def test_texts_are_learnt(text_model):
    (texts, labels), (new, answers) = (zip(*reviews(x), strict=True) for x in ("book", "oven"))
    model = ICONClassifier(text_model, **QUICK).fit(list(texts), labels, X_target=pd.Series(new))
    assert model.score(np.array(new), answers) > 0.9


def test_images_are_the_same_as_paths_or_opened_or_arrays(tmp_path):
    old, new = (sorted(write_domain(tmp_path / str(n), n).glob("*/*")) for n in (0, 3))
    labels, opened = np.repeat(CLASSES, 8), [Image.open(path).convert("RGB") for path in new]
    settings = {"pretrained": False, "image_size": 32}
    model = ICONClassifier("test_resnet", settings=settings, **QUICK).fit(old, labels, opened)
    assert model.score(old, labels) > 0.75
    for same in (new, [str(path) for path in new], np.stack(opened)):
        np.testing.assert_allclose(
            model.predict_proba(same), model.predict_proba(opened), atol=1e-5
        )


@pytest.mark.parametrize(
    ("estimator", "arguments", "words"),
    [
        (ICONClassifier(settings={"log_dir": "x"}), {}, "no setting log_dir"),
        (ICONClassifier(settings={"n_epoch": 1}), {}, "Did you mean n_epochs"),
        (ICONClassifier(settings={"group_column": "ward"}), {}, "no column ward"),
        (ICONClassifier(model=3), {}, "nn.Module"),
        (ICONClassifier(), {"X_target": X_NEW.iloc[:, :2].to_numpy()}, "has 2 features"),
        (ICONClassifier(), {"X_target": ["a text"]}, "of one kind"),
        (ICONClassifier(), {"sample_domain": np.full(150, -1)}, "both the labelled"),
        (ICONClassifier(), {"y_target": Y}, "Give X_target"),
        (ICONClassifier(), {"X_target": X_NEW, "y_target": ["fir"] * 150}, "y lacks: fir"),
    ],
)
def test_a_mistake_is_a_value_error_that_names_it(estimator, arguments, words):
    with pytest.raises(ValueError, match=words):
        estimator.fit(X, Y, **arguments)


def test_minus_one_is_never_taken_for_a_mask_or_a_class_in_silence():
    signs = np.where(Y == "ash", -1, 1)
    with pytest.raises(ValueError, match="None or NaN"):
        ICONClassifier().fit(X, signs, X_NEW, y_target=np.r_[1, np.full(149, -1)])
    with pytest.raises(ValueError, match=r"-1, 0 and 1.*sample_domain=0"):
        ICONClassifier().fit(BOTH, np.where(DOMAINS < 0, -1, np.arange(300) % 2))


def test_a_modules_outputs_are_numbers_in_their_order_even_without_gradients():
    module = torch.nn.Linear(4, 3)
    module.load_state_dict({"weight": torch.eye(3, 4), "bias": torch.zeros(3)})
    labels = np.array([5, 10, 20])[np.arange(150) % 3]
    with torch.no_grad():
        model = ICONClassifier(module, n_epochs=1).fit(BOTH[:150], labels)
    assert model.score(BOTH[:150], labels) == 1

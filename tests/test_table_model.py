"""The model of a table is as good as a logistic regression or boosting, and no surer than right."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from own_files import parts
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from small import summary

from wilds_icon import ICONClassifier, ICONRegressor, api
from wilds_icon.data.labels import needs_float64
from wilds_icon.models.stack import DEPTH, Stack
from wilds_icon.training.stacking import tree_tensors


def stripes(count, seed):
    """Classes that alternate along one column, which only trees find easily."""
    table = pd.DataFrame(np.random.default_rng(seed).random((count, 3)), columns=list("abc"))
    return table, ((table.a * 12).astype(int) + (np.arange(count) % 10 == 0)).to_numpy() % 2


def assert_as_good(ours, peer, X, y):
    ours, peer = ours.predict_proba(X)[:, 1], peer.predict_proba(X)[:, 1]
    assert roc_auc_score(y, ours) > roc_auc_score(y, peer) - 0.015
    assert log_loss(y, ours) < 1.07 * log_loss(y, peer)


def test_a_rare_class_is_found_as_a_logistic_regression_finds_it():
    (X, y), (new, truth) = parts(2000, 0, 0.03), parts(2000, 10, 0.03)
    ours, peer = ICONClassifier().fit(X, y, X_target=new), LogisticRegression().fit(X, y)
    assert_as_good(ours, peer, new, truth)
    found, usual = (model.predict(new)[truth == 1].sum() for model in (ours, peer))
    assert found >= 0.7 * usual > 0


def test_sharp_edges_are_found_as_boosting_finds_them_and_exported(cli):
    (X, y), (new, truth) = stripes(1500, 0), stripes(1000, 1)
    ours = ICONClassifier().fit(X, y, X_target=new)
    assert_as_good(ours, HistGradientBoostingClassifier().fit(X, y), new, truth)
    ours.model_.save(path := Path("model.safetensors"))
    cli("export", path, "--out model.onnx").ok()
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"rows": new.to_numpy("f")})
    expected = ours.predict_proba(new)
    np.testing.assert_allclose(api.outputs(path, new).scores, expected, atol=1e-6)
    assert (np.abs(torch.from_numpy(logits).softmax(1).numpy() - expected) < 1e-4).mean() > 0.99


@pytest.mark.usefixtures("cli")
def test_an_earlier_run_keeps_its_trees_as_the_baseline():
    (X, y), (new, truth) = stripes(1000, 0), stripes(500, 1)
    first = api.adapt((X, y), new.assign(label=truth), "first", algorithm="ERM", n_epochs=1)
    second = api.adapt((X, y), new.assign(label=truth), "second", model="first", n_epochs=1)
    assert second["source_only"]["metrics"]["target"] == first["metrics"]["target"]
    assert summary("second")["metrics"]["target"]["acc_avg"] > 0.85


@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_trees_as_tensors_give_scikit_learns_logits(n_classes):
    rng = np.random.default_rng(n_classes)
    x, y = rng.normal(size=(600, 5)).astype(np.float32), rng.integers(n_classes, size=600)
    trees = HistGradientBoostingClassifier(max_iter=10, max_depth=DEPTH).fit(x[:400], y[:400])
    tensors = {name: torch.zeros(0) for name in Stack.NAMES} | tree_tensors(trees, n_classes)
    found = Stack(tensors).trees(torch.from_numpy(x[400:])).softmax(1)
    np.testing.assert_allclose(found, trees.predict_proba(x[400:]), atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("fault", "adapts_to_them"), [("empty", True), ("renamed", False)])
def test_the_confidence_falls_where_the_columns_that_matter_are_lost(fault, adapts_to_them):
    (X, y), (whole, truth) = parts(1000, 0), parts(600, 1)
    new = whole.assign(x0=np.nan, x1=np.nan, x2=np.nan, x3=np.nan)
    if fault == "renamed":
        X, whole = (it.assign(x0=np.where(it.x0 > 0, "air", "rail")) for it in (X, whole))
        y, truth = (it.x0 == "air" for it in (X, whole))
        new = whole.assign(x0=np.where(truth, "T1", "T2"))
    model = ICONClassifier().fit(X, y, X_target=new if adapts_to_them else whole)
    accuracy = model.score(new, truth)
    assert accuracy < 0.75
    assert model.predict_proba(new).max(1).mean() < accuracy + 0.08
    assert not adapts_to_them or model.estimate_.accuracy < accuracy + 0.08


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@pytest.mark.parametrize("is_empty", [True, False])
def test_given_labels_overrule_what_the_old_data_taught(is_empty):
    X, new = parts(600, 0)[0], parts(600, 1)[0]
    truth, new = (new.x7 > 0).to_numpy(int), new.assign(x6=np.nan) if is_empty else new
    given = np.where(np.arange(600) < 200, truth, -1)
    models = (ICONClassifier(settings={"stack": x, "verdict": False}) for x in (True, False))
    stacked, alone = (
        model.fit(X, 1 * (X.x6 > 0), X_target=new, y_target=given).score(new[200:], truth[200:])
        for model in models
    )
    assert stacked > max(alone - 0.03, 0.6)


@pytest.mark.parametrize("value", [0.0, 0.1, 36.6, 1.7e9])
def test_a_constant_column_needs_no_float64(value):
    assert not needs_float64(np.full(1000, value))


def test_a_small_batch_of_one_class_is_not_harmed():
    X, y = load_iris(return_X_y=True)
    new = X[1::2][y[1::2] == 1]
    assert (ICONClassifier().fit(X[::2], y[::2], X_target=new).predict(new) == 1).mean() > 0.9


@pytest.mark.usefixtures("adapting_hurts")
@pytest.mark.parametrize("stack", [True, False])
def test_a_fall_back_is_the_model_that_never_saw_the_new_data(stack):
    (X, y), new = parts(300, 0), parts(200, 1)[0] + 3
    settings = {"n_epochs": 2, "settings": {"stack": stack, "steps_per_epoch": 10}}
    fallen_back = ICONClassifier(**settings).fit(X, y, X_target=new).predict_proba(X)
    expected = ICONClassifier(**settings).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(fallen_back, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_large_amounts_and_features_keep_their_digits(cli):
    (X, _), (new, _) = parts(500, 0), parts(200, 1)
    y, truth = (1.7e9 + 50 * it.x0 for it in (X, new))
    X, new = (it.assign(x0=1.6e9 + 30 * it.x0) for it in (X, new))
    assert ICONRegressor().fit(X, y, X_target=new).score(new, truth) > 0.95
    X.assign(label=y).to_csv("S.csv", index=False)
    new.assign(label=truth).to_csv("T.csv", index=False)
    cli("adapt --source S.csv --target T.csv --log_dir run --task regression --verdict False").ok()
    cli("predict run T.csv --out again.csv").ok()
    cli("export run --out model.onnx").ok()
    cli("report run").ok()
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"rows": new.to_numpy()})
    written = [pd.read_csv(x).prediction for x in ("run/predictions.csv", "again.csv")]
    assert summary("run")["metrics"]["target"]["r2"] > 0.95
    assert min(r2_score(truth, found) for found in (*written, exported)) > 0.95


@pytest.mark.parametrize("leaves", [2, 32, 40])
def test_many_rows_at_once_reach_the_same_leaves_as_a_few(leaves):
    rows = np.random.default_rng(0).normal(size=(600, 4)).round(1).astype(np.float32)
    labels = np.digitize(rows[:, 0] * rows[:, 1] + rows[:, 2], [-0.5, 0.5])
    how = {"max_leaf_nodes": leaves, "max_depth": DEPTH, "min_samples_leaf": 2, "max_iter": 4}
    tensors = tree_tensors(HistGradientBoostingClassifier(**how).fit(rows, labels), 3)
    stack = Stack(dict.fromkeys(Stack.NAMES, torch.zeros(1)) | tensors)
    features = torch.cat([torch.from_numpy(rows), stack.threshold[:, None].expand(-1, 4)])
    by_few = torch.cat([stack.trees(part) for part in features.split(100)])
    torch.testing.assert_close(stack.trees(features), by_few)

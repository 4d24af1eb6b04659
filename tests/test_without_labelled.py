"""Adapting a finished model, or a foreign classifier, without labelled data."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from own_files import TUNED, contents, measurements, parts, read_csv, write_domain, write_table
from own_models import NAMES, TEXTS, save_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from small import summary
from torch import nn

from wilds_icon import ICONClassifier, ICONRegressor, api
from wilds_icon.errors import UserError

QUICK = "--n_epochs 2"
AGAIN = "adapt --model run --target T.csv --log_dir next"


def month(drift, seed, count=150):
    table = measurements(count, drift, seed)
    return table.drop(columns="label"), table["label"]


@pytest.fixture(scope="module")
def fitted():
    return ICONClassifier(n_epochs=2).fit(*month(0, 0))


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.fixture
def run(cli_once, numbers):
    """A run on the labelled data alone, which is then gone. T.csv has drifted."""
    cli_once(numbers, QUICK, "--algorithm ERM")
    Path("S.csv").unlink()


def accuracy(folder, data, **options):
    return api.outputs(folder, data, **options).measured["accuracy"]


def test_a_run_is_adapted_and_then_serves_every_command(cli, run, no_pictures):
    out = cli(AGAIN).ok().out
    found = summary("next")
    assert found["source_only"]["metrics"]["target"]["acc_avg"] < 0.7
    assert found["metrics"]["target"]["acc_avg"] > 0.97
    assert found["estimate"]["low"] <= found["metrics"]["target"]["acc_avg"]
    assert "source_val" not in json.dumps([found["metrics"], found["scores"]]) + out
    assert accuracy("next", measurements(seed=5)) > 0.97

    cli("export next --out next.safetensors").ok()
    cli("predict next.safetensors T.csv --out again.csv").ok()
    assert read_csv("again.csv") == read_csv("next/predictions.csv")
    cli("monitor next T.csv --out watched --fail_on_alarm").ok()
    cli("suggest next --n 5 --out few.csv").ok()
    cli("report next").ok()
    assert "made up from the model's summary" in Path("next/report.html").read_text()


def test_a_stopped_run_resumes_to_the_same_end_and_refuses_other_data(cli, run):
    cli(AGAIN).ok()
    before = load_file("next/model.safetensors")
    cli(AGAIN).refused("already holds")
    for name in ("summary.json", "model.safetensors"):
        Path("next", name).unlink()
    cli(AGAIN, "--resume").ok()
    torch.testing.assert_close(load_file("next/model.safetensors"), before, rtol=0, atol=0)
    measurements(seed=7).to_csv("T.csv", index=False)
    cli(AGAIN, "--resume").refused("has changed")


def test_labels_in_the_new_data_change_nothing(cli, run):
    pd.read_csv("T.csv").assign(label="elm").to_csv("wrong.csv", index=False)
    cli(AGAIN).ok()
    api.adapt(None, pd.read_csv("wrong.csv"), "other", model="run")
    assert read_csv("other/predictions.csv") == read_csv("next/predictions.csv")


def test_mistakes_get_one_message_and_lose_nothing(cli, run):
    before = contents("run")
    cli("adapt --target T.csv --log_dir next").refused("--source", "--model")
    cli("adapt --model rum --target T.csv --log_dir next").refused("no folder or file")
    cli("adapt --model run --target T.csv --log_dir run --overwrite").refused("would replace it")
    for flag in ("--freeze_backbone False", "--min_recall ash=0.9", "--algorithm ERM"):
        cli(AGAIN, flag).refused(flag.split()[0], "needs the labelled data")
    pd.read_csv("T.csv").drop(columns="b").to_csv("T.csv", index=False)
    cli(AGAIN).refused("lacks these columns")
    assert contents("run") == before
    assert not Path("next", "config.json").exists()


def test_a_regression_is_refused(cli):
    X, _ = month(0, 0, 40)
    api.adapt((X, X["a"] + X["b"]), X, "run", task="regression", algorithm="ERM", n_epochs=1)
    with pytest.raises(UserError, match="one class for each sample"):
        api.adapt(None, X, "next", model="run")
    with pytest.raises(ValueError, match="without its labelled data"):
        ICONRegressor().adapt(X)


def measured_otherwise(gain, offset, seed):
    X, y = parts(400, seed)
    return X * gain + offset * np.resize([1, -1, 2], 10), y


def test_each_month_starts_again_and_every_place_stays_right():
    fitted, instruments = ICONClassifier(n_epochs=2).fit(*parts(600, 0)), [(1, 3), (2, -4), (3, 9)]
    model = copy.deepcopy(fitted)
    months = [measured_otherwise(*how, seed) for seed, how in enumerate(instruments, 1)]
    for X, y in months:
        assert fitted.score(X, y) < 0.7
        model.adapt(X)
    model = pickle.loads(pickle.dumps(model))
    for how in [(1, 0), *instruments]:
        assert model.score(*measured_otherwise(*how, 9)) > 0.8
    last, direct = months[-1][0], copy.deepcopy(fitted).adapt(months[-1][0])
    np.testing.assert_allclose(model.predict_proba(last, -1), direct.predict_proba(last, -1))
    np.testing.assert_allclose(model.predict_proba(last, 0), fitted.predict_proba(last), atol=1e-6)


@pytest.mark.parametrize("case", ["no shift", "other people", "one row", "seen before"])
def test_where_there_is_nothing_to_adapt_to_the_model_stays(model, case):
    X, _ = month(5 * (case == "seen before"), 1, 300)
    X = {"other people": X[X["d"] > 10.2], "one row": X[:1]}.get(case, X)
    if case == "seen before":
        model.adapt(month(5, 2)[0])
    before = model.predict_proba(X)
    np.testing.assert_array_equal(model.adapt(X).predict_proba(X), before)


@pytest.mark.parametrize("faulty", [0.05, 1.0])
def test_other_shares_are_no_harm_and_do_not_outlast_their_month(faulty):
    model, lopsided, even = (
        ICONClassifier(n_epochs=2).fit(*parts(600, 0)),
        parts(500, 1, faulty),
        parts(500, 2),
    )
    before = model.score(*lopsided), model.score(*even)
    assert model.adapt(lopsided[0]).score(*lopsided) > before[0] + 0.03
    assert model.adapt(even[0]).score(*even) > before[1] - 0.02


def test_labels_that_were_given_count_in_later_months():
    """One column reads too high. Only labels can show that it is not the parts that differ."""

    def offset(by, seed):
        X, y = parts(500, seed)
        return X[["x0", "x5", "x6"]].assign(x0=X["x0"] + 2 * y + by), pd.Series(y)

    first = ICONClassifier(n_epochs=2).fit(*offset(0, 0))
    (X, y), later = offset(3, 1), offset(4.5, 2)
    untaught = copy.deepcopy(first).adapt(X).adapt(later[0])
    taught = first.adapt(X, y.where(y.index < 24)).adapt(later[0])
    assert untaught.score(*later) < 0.7
    assert taught.score(*later) > 0.88


def test_a_threshold_is_carried_to_the_new_place(cli):
    (X, y), (new, truth) = parts(1500, 0, 0.3), parts(1500, 1, 0.3)
    api.adapt((X, y), X, "run", algorithm="ERM", n_epochs=2, min_recall="1=0.95")
    (new * 3 - 6).assign(label=truth).to_csv("T.csv", index=False)
    assert "keeps its threshold" in cli(AGAIN).ok().out
    found = summary("next")["scores"]["target"]["classes"]
    assert found["1"]["recall"] > 0.93
    assert found["0"]["recall"] > 0.4


def test_a_model_without_a_summary_stays_as_it_is_until_it_gets_labels(cli, run, no_pictures):
    with safe_open("run/model.safetensors", "pt") as file:
        about = {key: x for key, x in file.metadata().items() if key != "summaries"}
    save_file(load_file("run/model.safetensors"), "old.safetensors", about)
    again = "adapt --model old.safetensors --target T.csv --log_dir"
    assert "There is no estimate" in cli(again, "kept").ok().out
    assert read_csv("kept/predictions.csv") == read_csv("run/predictions.csv")
    cli("report kept").ok()
    pd.read_csv("T.csv")["label"][:30].to_csv("few.csv", index_label="id")
    cli(again, "taught --target_labels few.csv").ok()
    assert accuracy("taught", "T.csv") > accuracy("kept", "T.csv") + 0.2
    assert summary("taught")["scores"]["given"]["rows"] == 30


def embeddings(shares, shift, seed=0):
    """A linear classifier of three clusters in 300 numbers, and rows of which it is unsure."""
    torch.manual_seed(0)
    means, head = torch.randn(3, 300) / 4, nn.Linear(300, 3)
    weight = (means + torch.randn(3, 300) / 3) / 4
    head.load_state_dict({"weight": weight, "bias": -(weight * means).sum(1) / 2})
    torch.manual_seed(seed + 1)
    labels = torch.multinomial(torch.tensor(shares), 400, replacement=True)
    rows = means[labels] + torch.randn(400, 300) + shift * weight[0] / weight[0].norm()
    return head, rows.numpy(), labels.numpy()


@pytest.mark.parametrize(
    ("shares", "shift", "least_gain"),
    [
        ([1.0, 1, 1], 2, 0.05),
        ([1.0, 1, 1], 0, -0.01),
        ([10.0, 1, 1], 0, -0.01),
        ([0, 1.0, 0], 0, -0.01),
    ],
)
def test_a_module_gains_by_its_head_alone_and_comes_to_no_harm(shares, shift, least_gain):
    head, X, y = embeddings(shares, shift)
    before = (head(torch.from_numpy(X)).argmax(1).numpy() == y).mean()
    model = ICONClassifier(head).adapt(X)
    assert model.score(X, y) >= before + least_gain
    assert model.estimate_ is None


def test_a_module_predicts_and_is_adapted_month_by_month(cli):
    head, X, _ = embeddings([1.0, 1, 1], 2)
    own = head(torch.from_numpy(X)).softmax(1).detach()
    np.testing.assert_allclose(api.outputs(head, X).scores, own, atol=1e-5)
    api.adapt(None, X, "run", model=head)
    _, later, truth = embeddings([1.0, 1, 1], -2, seed=1)
    found = api.adapt(None, (later, truth), "next", model="run", module=head)
    assert found["metrics"]["target"]["acc_avg"] > 0.9
    np.testing.assert_allclose(
        api.outputs("next", X, model=head, domain="source").scores, own, atol=1e-5
    )


def test_a_foreign_model_goes_back_to_its_own_head_where_adapting_is_of_no_use():
    head, X, _ = embeddings([1.0, 1, 1], 2)
    _, usual, truth = embeddings([1.0, 0, 0], -1, seed=1)
    own = (head(torch.from_numpy(usual)).argmax(1).numpy() == truth).mean()
    model = ICONClassifier(head).adapt(X)
    assert model.score(usual, truth) < own - 0.03
    assert model.adapt(usual).score(usual, truth) >= own - 0.01


@pytest.mark.parametrize("kind", ["distilbert", "test_resnet"])
def test_a_librarys_classifier_predicts_and_is_the_baseline(cli, kind):
    save_model(Path("theirs"), kind)
    save_model(Path("bare"), kind, bare=True)
    is_text = kind == "distilbert"
    data = write_table("T.csv", [(x, "cat") for x in TEXTS]) if is_text else write_domain("T", 0, 2)
    cli("predict theirs", data, "--out theirs.csv").ok()
    assert {row["prediction"] for row in read_csv("theirs.csv")} <= {*NAMES}
    cli("adapt --model theirs --log_dir run --target", data).ok()
    assert read_csv("run/predictions.csv") == read_csv("theirs.csv")
    cli("predict bare", data, "--out bare.csv").refused("no classifier")


@pytest.mark.slow
def test_a_fine_tuned_model_is_adapted_again_and_exports(cli, aligned_folders, no_pictures):
    import onnxruntime
    import transformers

    cli(aligned_folders, TUNED, "--freeze_backbone False --fall_back False").ok()
    shutil.rmtree("S")
    write_domain("U", 6, 15)
    cli("adapt --model run --target U --log_dir next --fall_back False").ok()
    old, kept = (api.outputs(name, "T", domain="source").scores for name in ("run", "next"))
    np.testing.assert_allclose(kept, old, atol=1e-5)
    cli("report next").ok()
    found = api.outputs("next", "T")
    cli("export next --out folder").ok()
    pipe = transformers.pipeline("image-classification", "folder", trust_remote_code=True)
    best = [x[0]["score"] for x in pipe([str(Path("T", name)) for name in found.ids])]
    assert best == pytest.approx(found.scores.max(1), abs=1e-3)
    assert not np.allclose(
        found.scores, api.outputs("next", "T", domain="target").scores, atol=0.01
    )
    cli("export next --out next.onnx").ok()
    session = onnxruntime.InferenceSession("next.onnx")
    assert "summaries" not in session.get_modelmeta().custom_metadata_map
    logits = session.run(None, {"pixel_values": np.zeros((3, 3, 32, 32), np.float32)})[0]
    assert np.exp(logits).sum(1) == pytest.approx(1, abs=1e-4)
    cli(
        "adapt --source T --target U --model next --log_dir last --n_epochs 1 --freeze_backbone"
    ).ok()

"""`--min_recall`: the threshold reaches its recall, and every door gives the same classes."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from own_files import measurements, parts
from scipy import stats
from small import summary
from test_report import page_of, text_of

from wilds_icon import ICONClassifier, api
from wilds_icon.adapting.result import BackboneFeatures, Candidate, Result
from wilds_icon.adapting.threshold import with_thresholds
from wilds_icon.errors import DataWarning
from wilds_icon.judging.recall import least_raise, recall_range, rows_needed
from wilds_icon.method.alignment import Alignment
from wilds_icon.models.model import Model
from wilds_icon.outputs.predict import Outputs
from wilds_icon.outputs.score_lines import threshold_lines

ILL = "risk >= 2"
ADAPT = "adapt --source old.csv --target new.csv --n_epochs 2 --log_dir"


def patients(count, seed, drift=0):
    table, labels = parts(count, seed, 0.25)
    return (table + drift * np.resize([1, -1], 10)).assign(label=np.array(["well", ILL])[labels])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run whose new data was measured differently, so that it is aligned and has a gate."""
    folder = tmp_path_factory.mktemp("recall")
    patients(800, 0).to_csv(folder / "old.csv", index=False)
    patients(800, 1, drift=2).to_csv(folder / "new.csv", index=False)
    paths = (folder / name for name in ("old.csv", "new.csv", "run"))
    api.adapt(*paths, n_epochs=2, min_recall={ILL: 0.9})
    return folder


@pytest.fixture
def run(cli, finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    return summary("run")


@pytest.mark.parametrize(("count", "recall"), [(5, 0.9), (29, 0.9), (200, 0.9), (60, 0.7)])
def test_the_recall_is_reached_19_times_in_20_and_its_range_holds(count, recall):
    truth = stats.norm(3, 1) if count < rows_needed(recall) else stats.lognorm(1)
    samples = truth.rvs((400, count), random_state=0)
    limits = np.array([least_raise(sample, recall) for sample in samples])
    reached, right = truth.cdf(limits), int((samples[0] <= limits[0]).sum())
    assert 0.92 < (reached >= recall).mean() < 0.995
    low, high = recall_range(count, right, recall, is_raised=True)
    assert ((low <= reached) & (reached <= high)).mean() > 0.87
    assert (low >= recall) == (count >= rows_needed(recall))


def test_a_class_that_is_found_often_enough_loses_no_row():
    assert least_raise(np.linspace(-9, -1, 100), 0.5) == 0


@pytest.mark.parametrize("change", ["aligned", "sharper", "flatter", "rarer"])
def test_setting_a_model_for_the_new_place_does_not_move_the_threshold(change):
    torch.manual_seed(0)
    head, rows = torch.nn.Linear(4, 3), 3 * torch.randn(900, 4)
    plain = Model(torch.nn.Identity(), torch.nn.Identity(), head, {"classes": [*"abc"]}).eval()
    labels = plain(rows).softmax(1).multinomial(1)[:, 0].numpy()

    def found(model, new):
        samples = BackboneFeatures(new, rows, labels, rows)
        return with_thresholds(Result(Candidate.of(model, 0, [], samples)), ("b", 0.9)).chosen

    before, new = found(plain, rows), rows
    model = plain.sharpened({"sharper": 3, "flatter": 0.2}.get(change, 1))
    if change == "aligned":
        model.fold(Alignment(torch.full((1, 1, 4), 2.0), torch.ones(1, 1, 4)))
        new = (rows - 1) / 2
    elif change == "rarer":
        model = plain.for_shares(torch.tensor([0, -2.0, 0]))
    after = found(model, new)
    assert (before.predictions != before.scores.argmax(1)).sum() > 50
    assert (after.predictions != before.predictions).sum() <= 1
    assert (after.held_out_predictions == before.held_out_predictions).all()


def test_the_run_says_what_it_costs_and_keeps_no_estimate_of_other_decisions(run, no_pictures):
    found, truth = pd.read_csv("run/predictions.csv"), pd.read_csv("new.csv").label
    recall = (found.prediction[truth == ILL] == ILL).mean()
    assert recall == run["scores"]["target"]["classes"][ILL]["recall"] > 0.87
    assert (found.prediction == truth).mean() == run["metrics"]["target"]["acc_avg"] > 0.6
    assert (found.confidence < 0.5).mean() == pytest.approx(run["threshold"]["changed"], abs=0.002)
    assert run["threshold"]["low"] >= 0.9
    assert run["shift"]["aligned"]
    assert not {"estimate", "accept", "oracle"} & run.keys()
    assert summary("run/source_only")["threshold"]["class"] == ILL
    cost = run["threshold"]["without"]["classes"]["well"]["recall"]
    assert f"specificity from {cost:.0%} to" in text_of(page_of("run"))
    mistakes = json.loads(Path("run/evidence.json").read_text())["mistakes"]
    assert sum(count for *_, count in mistakes) == (found.prediction != truth).sum()

    del run["scores"]["target"]
    assert "Its recall and its cost there are unproven" in threshold_lines(run)[-1]


def test_predict_and_the_exported_file_give_the_runs_classes_and_true_probabilities(cli, run):
    cli("export run --out model.safetensors").ok()
    printed = cli("predict model.safetensors new.csv --out out.csv --probabilities").ok().out
    found = pd.read_csv("out.csv")
    assert found.prediction.equals(pd.read_csv("run/predictions.csv").prediction)
    assert f"threshold changed {(found.confidence < 0.5).sum()} of them to {ILL}" in printed
    assert "the estimated accuracy without the threshold is" in printed
    assert found[f"p_{ILL}"].mean() < 0.35 < (found.prediction == ILL).mean()
    for domain in ("auto", "source"):
        old = api.outputs("run", patients(2000, 2), domain=domain).measured
        assert old["classes"][ILL]["recall"] > 0.9


def test_monitor_says_that_its_accuracy_is_without_the_threshold(cli, run, no_pictures):
    assert "accuracy without the threshold is" in cli("monitor run new.csv --out history").ok().out
    assert "Its accuracy without the threshold" in Path("history/history.html").read_text()


@pytest.mark.slow
def test_onnx_gives_the_same_classes_and_the_true_probabilities(cli, run):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert "include the threshold" in cli("export run --out model.onnx").ok().out
    both = pd.concat([patients(200, 2), patients(200, 3, drift=2)], ignore_index=True)
    session, ours = onnxruntime.InferenceSession("model.onnx"), api.outputs("run", both)
    rows = {"rows": both.iloc[:, :-1].to_numpy(np.float32)}
    logits, probabilities = session.run(["logits", "probabilities"], rows)
    assert (logits.argmax(1) == ours.decisions()).all()
    assert (logits.argmax(1) != probabilities.argmax(1)).any()
    assert probabilities == pytest.approx(ours.scores, abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_only_with_its_recall_and_hands_it_on_to_the_next(cli, run):
    Path("run/summary.json").unlink()
    cli(ADAPT, "run --resume --min_recall well=0.9").refused("--min_recall was")
    api.adapt("old.csv", "new.csv", "run", n_epochs=2, min_recall=f"{ILL}=0.9", resume=True)
    assert summary("run")["threshold"] == run["threshold"]
    again = {"model": "run", "algorithm": "ERM", "n_epochs": 1, "stack": False}
    assert api.adapt("old.csv", "new.csv", "next", **again)["threshold"]["recall"] == 0.9
    assert "threshold" not in api.adapt("old.csv", "new.csv", "off", min_recall={ILL: 0}, **again)
    assert api.outputs("off", "old.csv").threshold is None


def test_the_estimator_keeps_its_threshold_after_a_fall_back_and_warns_of_few_rows():
    (X, y), (X_new, y_new) = parts(200, 0, 0.25), parts(1000, 1, 0.25)
    with pytest.warns(DataWarning, match="too few to vouch"):
        model = ICONClassifier(n_epochs=2, min_recall={1: 0.9}).fit(X, y, X_target=X_new)
    assert "nothing to adapt" in model.verdict_.reason
    assert model.estimate_ is None
    assert model.threshold_["low"] < 0.9
    model = pickle.loads(pickle.dumps(model))
    plain = ICONClassifier(n_epochs=2, settings={"source_val": 0.3}).fit(X, y, X_target=X_new)
    assert (model.predict_proba(X_new) == plain.predict_proba(X_new)).all()
    for domain in (None, -1, np.arange(1000) % 2 - 1):
        assert model.predict(X_new, domain)[y_new == 1].mean() > 0.9
    assert plain.predict(X_new)[y_new == 1].mean() < 0.85


def test_an_unfamiliar_sample_keeps_the_class_that_must_be_found():
    scores, novelty = np.array([[0.7, 0.3], [0.9, 0.1]]), np.full(2, 99.0)
    outputs = Outputs([0, 1], "classification", ["well", "ill"], scores, None, novelty)
    outputs = outputs._replace(threshold={"class": "ill"}, decided=np.array([1, 0]))
    assert outputs.predictions() == [(0, "ill", 0.3), (1, "unknown", None)]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("oak", "one class and a share below 1"),
        ("oak=90", "not oak=90"),
        ("oak=1", "below 1"),
        ("oak=0.9 --min_recall elm=0.9", "one class"),
        ("oaks=0.9", "Did you mean oak?"),
        ("OAK=0.9 --source_val 0.02", "holds out 1 of its 50"),
        ("oak=0.9 --source_val 0", "held out"),
        ("oak=0.9 --task regression", "needs one class for each sample"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, flags, words):
    for name in ("old.csv", "new.csv"):
        measurements().to_csv(name, index=False)
    cli(ADAPT, "run --min_recall", flags).refused(words)
    assert not list(Path().glob("run/*"))

"""The scores that people decide by: their values, and where they are shown."""

import json

import numpy as np
import pandas as pd
import pytest
from own_files import measurements, parts
from sklearn import metrics
from small import summary
from test_report import answers_in, page_of, tables_in

from wilds_icon import api
from wilds_icon.judging.scoring import class_scores
from wilds_icon.outputs.score_lines import score_lines


def drawn(seed, count, rows=80):
    """Probabilities with many ties, and labels that mostly follow them."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(rows) % (count + 1) % count)
    weights = rng.integers(1, 4, (rows, count)) + 2.0 * np.eye(count)[labels]
    return weights / weights.sum(1, keepdims=True), labels


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_scores_are_scikit_learns_on_the_rows_that_have_labels(count):
    probabilities, labels = drawn(count, count)
    masked = np.where(np.arange(80) < 60, labels, -1)
    found = class_scores(probabilities, masked, [*"abcdefg"[:count]])
    probabilities, labels = probabilities[:60], labels[:60]
    predicted = probabilities.argmax(1)
    precision, recall, _, rows = metrics.precision_recall_fscore_support(labels, predicted)
    for key, wanted in {"precision": precision, "recall": recall, "rows": rows}.items():
        assert [each[key] for each in found["classes"].values()] == pytest.approx(wanted)
    assert found["auc"] == pytest.approx(
        metrics.roc_auc_score(np.eye(count)[labels], probabilities)
    )
    balanced = metrics.balanced_accuracy_score(labels, predicted)
    assert found["balanced_accuracy"] == pytest.approx(balanced)
    assert found["commonest"] == {"class": "a", "accuracy": (labels == 0).mean()}


def test_what_the_labels_cannot_give_is_left_out_and_not_made_up():
    probabilities = np.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]])
    assert class_scores(probabilities, np.full(3, -1), ["well", "ill"]) == {}
    found = class_scores(probabilities, np.zeros(3, int), ["well", "ill"])
    json.dumps(found, allow_nan=False)
    assert found["auc"] is found["balanced_accuracy"] is found["classes"]["ill"]["recall"] is None
    first, second = score_lines("Here", found)
    assert "against 100.0% for always answering well. All are of that class" in first
    assert "ill as positive: sensitivity not known" in second
    assert "specificity 67% (2 of 3, probably 25 to 92)" in second


def test_a_yes_is_the_positive_class_even_where_it_is_the_commoner():
    probabilities, labels = drawn(0, 2)
    for classes, positive in ((["Yes", "no"], "Yes"), (["well", "ill"], "ill")):
        _, line = score_lines("Here", class_scores(probabilities, labels, classes))
        assert f"With {positive} as positive" in line


def test_of_many_classes_only_the_worst_are_printed():
    probabilities, labels = drawn(0, 200, 2000)
    predicted = np.where(labels == 150, 0, labels)
    names = [f"kind{number}" for number in range(200)]
    found = class_scores(probabilities, np.where(labels < 190, labels, -1), names, predicted)
    _, line = score_lines("Here", found)
    assert line.startswith("  Recall and precision: 0% (0 of 10) and none for kind150; ")
    assert line.endswith("No label is of 10 of the 200 classes.")
    assert len(line) < 250


def patients(count, seed, ill=0.25):
    table, labels = parts(count, seed, ill)
    return table.assign(label=np.array(["well", "ill"])[labels])


def test_forty_labels_give_a_sensitivity_in_the_run_the_report_and_predict(cli, no_pictures):
    new = patients(300, 1)
    patients(300, 0).to_csv("old.csv", index=False)
    new.assign(label=new.label[:40]).to_csv("new.csv", index=False)
    printed = cli("adapt --source old.csv --target new.csv --log_dir run --n_epochs 2").ok().out
    found, truth = pd.read_csv("run/predictions.csv").prediction[:40], new.label[:40]
    right, ill = ((found == truth) & (truth == "ill")).sum(), (truth == "ill").sum()
    sensitivity = f"With ill as positive: sensitivity {right / ill:.0%} ({right} of {ill}, "
    guess = f"against {1 - ill / 40:.1%} for always answering well"
    assert "On 30 held-out rows of your labelled data: accuracy" in printed
    assert summary("run")["scores"]["target"]["classes"]["ill"]["recall"] == right / ill

    page = page_of("run")
    (_, quality), *_ = answers_in(page)
    assert sensitivity in quality
    assert f"{1 - ill / 40:.0%}" in quality
    assert "gets 50%" not in quality
    table = next(x for x in tables_in(page) if x[0][:2] == ["Class", "Recall"])
    assert table[1][:2] == ["ill: sensitivity", f"{right / ill:.0%} of {ill}"]

    new.assign(label=[*truth, "dead", *[None] * 259]).to_csv("later.csv", index=False)
    scored = cli("predict run later.csv --out scored.csv").ok()
    assert all(words in text for words in (sensitivity, guess) for text in (printed, scored.out))
    assert "1 samples are not scored, as the model has no class: dead" in scored.out + scored.err
    new.drop(columns="label").to_csv("bare.csv", index=False)
    assert "with a label" not in cli("predict run bare.csv --out bare_out.csv").ok().out
    assert pd.read_csv("bare_out.csv").equals(pd.read_csv("scored.csv"))


def test_a_model_that_only_knows_the_commonest_class_is_said_to_guess(cli):
    for seed, name in enumerate(["old.csv", "new.csv"]):
        table = patients(600, seed, 0.2).iloc[:, 5:]  # the columns that tell nothing
        table.iloc[:, : None if name == "old.csv" else -1].to_csv(name, index=False)
    printed = cli("adapt --source old.csv --target new.csv --log_dir run --n_epochs 2").ok().out
    assert summary("run")["estimate"]["low"] > 0.6
    assert "little better than guessing the commonest class" in printed


def test_labels_that_were_learnt_score_only_through_runs_that_lacked_them(cli):
    new = measurements(90, seed=1)
    new.loc[:29, "label"] = np.random.default_rng(0).permutation(new.label[:30])
    new.to_csv("new.csv", index=False)
    found = api.adapt(measurements(), "new.csv", "run", target_labels=new.label[:30], n_epochs=1)
    assert [x["rows"] for x in found["scores"].values()] == [15, 30, 60]
    assert found["scores"]["given"]["accuracy"] < 0.6
    assert "On the 60 with a label" in cli("predict run new.csv --out new_out.csv").ok().out


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_predict_scores_other_tasks_as_their_run_did(cli, task):
    for seed, name in enumerate(["old.csv", "new.csv"]):
        table = measurements(60, seed=seed)
        labels = table.a + table.b if task == "regression" else table.label + ";" + table.site
        table.assign(label=labels).to_csv(name, index=False)
    found = api.adapt("old.csv", "new.csv", "run", task=task, n_epochs=1)["metrics"]["target"]
    score = found["r2" if task == "regression" else "F1-macro_all"]
    assert f" {score:.3f}" in cli("predict run new.csv --out new_out.csv").ok().out

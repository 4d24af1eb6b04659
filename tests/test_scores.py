"""The scores that people decide by: their values, and where they are shown."""

import json

import numpy as np
import pytest
from sklearn import metrics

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
    assert line.startswith("  Recall and precision: kind150 0% (0 of 10), never predicted; ")
    assert line.endswith("No label is of 10 of the 200 classes.")
    assert len(line) < 250

"""Puts a model's measured scores in a line or two, for a terminal."""

import math
from collections.abc import Mapping
from typing import Any

from wilds_icon.data.labels import NO, YES
from wilds_icon.data.samples import class_key
from wilds_icon.judging.scoring import share_range
from wilds_icon.outputs.predict import Outputs

NAMED_CLASSES = 4
COSTS = ("recall", "precision", "specificity", "accuracy")
Scores = Mapping[str, Any]


def positive_class(scores: Scores) -> str:
    """Choose the one of two classes whose recall is the sensitivity: a yes, or else the rarer."""
    classes = scores["classes"]

    def rank(name: str) -> tuple[bool, bool, int]:
        key = class_key(name)
        return key not in {*YES, "positive"}, key in {*NO, "negative"}, classes[name]["rows"]

    return min(reversed(classes), key=rank)


def run_positive(summary: Scores) -> str | None:
    """Choose one positive class for all of a run's scores: that of its threshold, if it has one."""
    if "threshold" in summary:
        return summary["threshold"]["class"]
    first = next(iter(summary.get("scores", {}).values()), None)
    return positive_class(first) if first and len(first["classes"]) == 2 else None


def score_lines(opening: str, scores: Scores, positive: str | None = None) -> list[str]:
    """Describe `class_scores`, or another task's `metrics`. `opening` says what was scored."""
    if "r2" in scores:
        fit = f"R squared {scores['r2']:.3f}, " * (scores["rows"] > 1)
        return [f"{opening}: {fit}root mean squared error {scores['rmse']:.3g}."]
    if "classes" not in scores:
        return [
            f"{opening}: {scores['acc_avg']:.1%} of the answers for single labels are right, and "
            f"the mean of the labels' F1 is {scores['F1-macro_all']:.3f}."
        ]
    commonest = scores["commonest"]
    rest = "All are of that class, so there is no balanced accuracy or AUC."
    if scores["auc"] is not None:
        rest = f"Balanced accuracy {scores['balanced_accuracy']:.1%}, AUC {scores['auc']:.3f}."
    return [
        f"{opening}: accuracy {scores['accuracy']:.1%}, against {commonest['accuracy']:.1%} for "
        f"always answering {commonest['class']}. {rest}",
        f"  {class_line(scores, positive)}",
    ]


def class_line(scores: Scores, positive: str | None = None) -> str:
    """Give the classes' recall and precision. Of many, it names `positive` and the worst."""
    classes = scores["classes"]
    if len(classes) == 2:
        positive = positive or positive_class(scores)
        (negative,) = classes.keys() - {positive}
        yes, no = classes[positive], classes[negative]
        return (
            f"With {positive} as positive: sensitivity {_recall(yes)}, specificity {_recall(no)}. "
            f"Precision: {_precision(yes)} for {positive}, {_precision(no)} for {negative}."
        )
    names = [name for name, each in classes.items() if each["rows"]]
    names.sort(key=lambda name: (name != positive, classes[name]["recall"]))
    shown = "; ".join(
        f"{each['recall']:.0%} ({each['right']:,} of {each['rows']:,}) and {_precision(each)} "
        f"for {name}"
        for name in names[:NAMED_CLASSES]
        for each in [classes[name]]
    )
    more, absent = max(len(names) - NAMED_CLASSES, 0), len(classes) - len(names)
    return (
        f"Recall and precision: {shown}."
        + f" No other class has a lower recall ({more:,} more)." * bool(more)
        + f" No label is of {absent:,} of the {len(classes):,} classes." * bool(absent)
    )


def prediction_lines(outputs: Outputs) -> list[str]:
    """Say what a threshold changed, and how the predictions score on any labels in their data."""
    lines, name = [], None
    if outputs.threshold:
        name = outputs.threshold["class"]
        changed = (outputs.decisions() != outputs.scores.argmax(1)).sum()
        lines.append(f"The model's threshold changed {changed:,} of them to {name}.")
    if scores := outputs.measured:
        before = ", before any is marked unknown" * (outputs.novelty is not None)
        lines += score_lines(f"On the {scores['rows']:,} with a label{before}", scores, name)
    return lines


def threshold_lines(summary: Scores) -> list[str]:
    """Say what a run's threshold is, what it costs, and how sure it is."""
    if (found := summary.get("threshold")) is None:
        return []
    name = found["class"]
    carried = (
        f"The model keeps its threshold for a recall of {100 * found['recall']:g}% of {name}, "
        f"which was set on its labelled data."
    )
    lines = _as_it_was_set(found, summary) if "without" in found else [carried]
    changes = f"In the new data the threshold changes {found['changed']:.1%} of the predictions."
    for split in ("target", "given"):
        there = summary["scores"].get(split, {}).get("classes", {}).get(name, {})
        if there.get("rows"):
            is_short = share_range(there["right"], there["rows"])[1] < found["recall"]
            warning = " Warning: that falls short of what you asked for." * is_short
            return [*lines, f"{changes} Its recall there is {_recall(there)}.{warning}"]
    return [*lines, f"{changes} Its recall and its cost there are unproven, until you have labels."]


def _as_it_was_set(found: Scores, summary: Scores) -> list[str]:
    name, before, after = found["class"], found["without"], summary["scores"]["source_val"]
    opening = f"For a recall of {100 * found['recall']:g}%"
    if not found["source"]:
        lines = [f"{opening} of {name}, the held-out rows need no lower threshold."]
    else:
        odds = math.exp(-found["source"])
        rule = f"where it is at least {odds:.2g} times as likely as any other class"
        if len(after["classes"]) == 2:
            rule = f"from a probability of {odds / (1 + odds):.2g}"
        costs = ", ".join(
            f"{key} from {old:.0%} to {new:.0%}"
            for key, old, new in zip(COSTS, _costs(before, name), _costs(after, name), strict=True)
            if old is not None
        )
        lines = [
            f"{opening}, the model answers {name} {rule} in the old place. On the held-out rows, "
            f"which set it, that moves {costs}."
        ]
    sure = (
        f"On more data like your labelled data, the recall is probably between "
        f"{math.floor(100 * found['low'])} and {math.ceil(100 * found['high'])}%."
    )
    if found["rows"] < found["rows_needed"]:
        sure = f"Warning: {too_few_rows(found)} {sure}"
    if summary.get("verdict", {}).get("baseline") == "own":
        sure += " That holds only if the model that you began with had not learnt those rows."
    return [*lines, sure]


def too_few_rows(threshold: Scores) -> str:
    return (
        f"{threshold['rows']} held-out rows of {threshold['class']} are too few to vouch for the "
        f"wanted recall, which takes {threshold['rows_needed']}. So the threshold leaves room "
        f"beyond the hardest of them, at more cost."
    )


def _costs(scores: Scores, name: str) -> list[float | None]:
    own = scores["classes"][name]
    others = scores["rows"] - own["rows"]
    specificity = 1 - (own["predicted"] - own["right"]) / others if others else None
    return [own["recall"], own["precision"], specificity, scores["accuracy"]]


def _recall(of_class: Scores) -> str:
    right, rows = of_class["right"], of_class["rows"]
    if not rows:
        return "not known (no such label)"
    low, high = share_range(right, rows)
    return (
        f"{right / rows:.0%} ({right:,} of {rows:,}, probably {100 * low:.0f} to {100 * high:.0f})"
    )


def _precision(of_class: Scores) -> str:
    return f"{of_class['precision']:.0%}" if of_class["predicted"] else "none"

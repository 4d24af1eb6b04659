"""Puts a model's measured scores in a line or two, for a terminal."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.data.labels import NO, YES
from wilds_icon.data.samples import class_key
from wilds_icon.judging.scoring import share_range

NAMED_CLASSES = 4
Scores = Mapping[str, Any]


def positive_class(scores: Scores) -> str:
    """Choose the one of two classes whose recall is the sensitivity: a yes, or else the rarer."""
    classes = scores["classes"]

    def rank(name: str) -> tuple[bool, bool, int]:
        key = class_key(name)
        return key not in {*YES, "positive"}, key in {*NO, "negative"}, classes[name]["rows"]

    return min(reversed(classes), key=rank)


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
            f"Precision: {positive} {_precision(yes)}, {negative} {_precision(no)}."
        )
    names = [name for name, each in classes.items() if each["rows"]]
    names.sort(key=lambda name: (name != positive, classes[name]["recall"]))
    shown = "; ".join(
        f"{name} {each['recall']:.0%} ({each['right']:,} of {each['rows']:,}), {_precision(each)}"
        for name in names[:NAMED_CLASSES]
        for each in [classes[name]]
    )
    more, absent = max(len(names) - NAMED_CLASSES, 0), len(classes) - len(names)
    return (
        f"Recall and precision: {shown}."
        + f" No other class has a lower recall ({more:,} more)." * bool(more)
        + f" No label is of {absent:,} of the {len(classes):,} classes." * bool(absent)
    )


def _recall(of_class: Scores) -> str:
    right, rows = of_class["right"], of_class["rows"]
    if not rows:
        return "not known (no such label)"
    low, high = share_range(right, rows)
    return (
        f"{right / rows:.0%} ({right:,} of {rows:,}, probably {100 * low:.0f} to {100 * high:.0f})"
    )


def _precision(of_class: Scores) -> str:
    return f"{of_class['precision']:.0%}" if of_class["predicted"] else "never predicted"

"""Puts the check of a batch in words, for `predict`, `monitor` and its page."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.data.column_shift import LOST_SHARE
from wilds_icon.errors import listed
from wilds_icon.judging.alarm import Check, Range

NAMED_COLUMNS, FAR = 3, 0.3
SCORE_NAMES = {"classification": "accuracy", "multilabel": "share of right labels"}
ADAPT = "adapt again, with this batch as --target"


def score_name(task: str, threshold: Any = None) -> str:
    """Name what a check estimates. That is of the likeliest classes, whatever a threshold says."""
    name = SCORE_NAMES.get(task, "root mean squared error")
    return f"{name} without the threshold" if threshold else name


def as_score(error: Range, task: str) -> Range:
    """Turn a share of wrong answers into one of right ones. A regression's error stays."""
    return error if task == "regression" else Range(1 - error.value, 1 - error.high, 1 - error.low)


def written(error: Range, task: str, *, with_range: bool = True) -> str:
    """Write the score that goes with an error, as in "84% (79 to 88)"."""
    value, low, high = as_score(error, task)
    if task == "regression":
        return _amount(value) + f" ({_amount(low)} to {_amount(high)})" * with_range
    return f"{value:.0%}" + f" ({100 * low:.0f} to {100 * high:.0f})" * with_range


def check_lines(check: Check, task: str, n_classes: int, threshold: Any) -> list[str]:
    """Say what the inputs show and, after an alarm, what to do."""
    found = finding(check, check.error(task, n_classes), task, threshold)
    if check.alarm:
        return [f"Alarm: {found}", f"  {advice(check, 'some random rows')}"]
    return [f"No alarm from the inputs: {found}", *[f"  {caution(check)}"] * bool(caution(check))]


def caution(check: Check) -> str:
    """Say what only labels can settle, for a batch that has no alarm."""
    if check.cause == "people":
        return "These may be other people, or another instrument. A few random labels would tell."
    if check.cause == "place" and check.drift > FAR:
        return "The data has moved far, which can hide a loss. A few random labels would show it."
    if check.expected is None:
        return "Nothing says how good the model is here. A few dozen random labels would."
    return ""


def finding(check: Check, error: Range | None, task: str, threshold: Any) -> str:
    """Give the estimate beside what was expected, or else the loss alone, and then the drift."""
    name, loss = score_name(task, threshold), check.loss.value
    if error and check.expected:
        usual = written(check.expected, task, with_range=False)
        found = f"the estimated {name} is {written(error, task)}, against {usual} expected"
    else:
        found = f"there is no ground for an estimate of the {name}"
        if check.alarm:
            more = _amount(loss) if task == "regression" else f"{100 * min(loss, 1):.0f} points"
            found += f", but it may be about {more} worse than it was"
    names = [column["name"] for column in check.columns]
    more = f" and {len(names) - NAMED_COLUMNS:,} more" * (len(names) > NAMED_COLUMNS)
    columns = f", most in {listed(names[:NAMED_COLUMNS])}{more}" * bool(names)
    return f"{found}. The drift is {check.drift:.2f}{columns}."


def advice(check: Check, to_label: str) -> str:
    """Say what to do about an alarm from the inputs. `to_label` names the rows to label."""
    if check.to_mend:
        faults = [column_change(x) for x in check.columns if x["name"] in check.to_mend]
        return (
            f"Mend the column{'s' * (len(check.to_mend) > 1)} {listed(faults or check.to_mend)}. "
            f"If the change is here to stay, {ADAPT}."
        )
    if check.cause == "place":
        return f"The data has moved: {ADAPT}. To measure the loss, label {to_label}."
    what = "These may be other people, or another instrument"
    if check.cause == "none":
        what = "The inputs have hardly moved, but the model is less sure of them"
    return f"{what}. Label {to_label}, to see whether the loss is real."


def column_change(column: Mapping[str, Any]) -> str:
    """Name a column, and say how it has changed."""
    name, medians = column["name"], column.get("medians")
    if column["lost"] > LOST_SHARE:
        what = "empty" if "medians" in column else "empty or of new categories"
        return f"{name} ({column['lost']:.0%} {what})"
    return f"{name} (median {_amount(medians[1])}, was {_amount(medians[0])})" if medians else name


def _amount(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:.3g}"

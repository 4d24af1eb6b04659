"""Judges each batch by all that is known of it, and writes history.csv and the page."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from wilds_icon.errors import listed
from wilds_icon.judging.alarm import NOTABLE, Check, Range, alarm_by_labels
from wilds_icon.judging.scoring import share_range
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.outputs import check_lines as words
from wilds_icon.outputs.monitor.history import PAGE, TABLE, History, Record
from wilds_icon.outputs.predict import write_csv
from wilds_icon.outputs.report import figures
from wilds_icon.outputs.report.figures import LABELLED_COLOUR, NEW_COLOUR, Line
from wilds_icon.outputs.report.page import template
from wilds_icon.runtime.files import replacing

LISTED_COLUMNS, CHARTED, PRINTED = 10, 6, 12
TEACH = f"{words.ADAPT}, and its labels as --target_labels"
RENAMED = {"acc_avg": "accuracy", "F1-macro_all": "f1"}


class Entry(NamedTuple):
    """A batch, any estimated and `measured` error, and the `advice` for its alarm.

    `by_labels` is what those say of an alarm, which goes before what the inputs say.
    """

    record: Record
    model: Record
    check: Check
    error: Range | None
    measured: Range | None
    by_labels: bool | None
    advice: str

    @property
    def alarm(self) -> bool:
        return bool(self.advice)

    @property
    def caution(self) -> str:
        return "" if self.alarm or self.measured else words.caution(self.check)


def entries_of(history: History) -> list[Entry]:
    """Judge the batches.

    Where a model expects nothing, it is held to its first batch there with labels, no alarm and
    little drift.
    """
    task, entries, firsts = history.state["task"], [], dict[tuple[str, str], Range]()
    for record in history.in_order():
        check, model = Check.read(record["check"]), history.state["models"][record["model"]]
        measured, place = (
            record["measured"] and Range(*record["measured"]),
            (record["model"], check.place),
        )
        expected = check.expected or firsts.get(place)
        check = check._replace(expected=expected)
        error = check.error(task, len(history.state["classes"]))
        by_labels = alarm_by_labels(measured, expected, task) if measured and expected else None
        to_label = "some more random rows"
        if record["to_label"] and not record["scores"]:
            to_label = f"the rows in {history.folder / record['to_label']['file']}"
        advice = ""
        if by_labels or (check.alarm and by_labels is None):
            advice = _confirmed(check) if by_labels else words.advice(check, to_label)
        advice = advice or _short_recall(record, model)
        if not (expected or advice) and measured and record["scores"]["rows"] >= LEAST_SAMPLES:
            advice = _no_better_than_guessing(record["scores"])
            firsts |= {} if advice or check.drift > words.FAR else {place: measured}
        entries.append(Entry(record, model, check, error, measured, by_labels, advice))
    return entries


def _confirmed(check: Check) -> str:
    """Say what to do about a loss that labels show."""
    if check.to_mend:
        return words.advice(check, "")
    if check.alarm or check.cause != "none":
        return f"The labels show a loss, and the data has moved: {TEACH}."
    return (
        f"The labels show a loss, though the inputs have hardly moved. What the labels mean, or "
        f"their shares, may have changed, and only labels can mend that: {TEACH}."
    )


def _no_better_than_guessing(scores: Record) -> str:
    """Say so if the labels show that a classifier is of no use."""
    commonest, balanced = scores.get("commonest"), scores.get("balanced_accuracy")
    if not commonest or balanced is None:
        return ""
    chance = 1 / sum(each["rows"] > 0 for each in scores["classes"].values())
    if max(scores["accuracy"] - commonest["accuracy"], balanced - chance) > NOTABLE:
        return ""
    return f"The model does no better than always answering {commonest['class']}: {TEACH}."


def _short_recall(record: Record, model: Record) -> str:
    """Say so if the labels show less recall than the model's threshold was set for."""
    threshold = model["threshold"]
    if not (threshold and record["scores"]):
        return ""
    name, wanted = threshold["class"], threshold["recall"]
    right, rows = (record["scores"]["classes"][name][key] for key in ("right", "rows"))
    if not rows or share_range(right, rows)[1] >= wanted:
        return ""
    return (
        f"The model found {right:,} of {rows:,} of the class {name}, and --min_recall asks for "
        f"{wanted:.0%}: {TEACH}."
    )


def table_row(entry: Entry, history: History) -> dict[str, Any]:
    """Return a batch's row of history.csv, with None for what is not known."""
    record, check, scores = entry.record, entry.check, entry.record["scores"]
    task, classes = history.state["task"], history.state["classes"]
    estimate, expected = (
        words.as_score(x, task) if x else [None] * 3 for x in (entry.error, check.expected)
    )
    row = {
        "batch": record["name"],
        "rows": record["rows"],
        "alarm": "yes" if entry.alarm else "no",
        **dict(zip(("estimate", "low", "high"), estimate, strict=True)),
        "expected": expected[0],
        "loss": check.loss.value,
        "drift": check.drift,
    }
    if history.state["columns"]:
        row["drifted_columns"] = "; ".join(x["name"] for x in check.columns[:LISTED_COLUMNS])
    else:
        row["moved_most"] = "; ".join(map(str, record["furthest"]))
    row |= {
        "advice": entry.advice or entry.caution,
        "model": entry.model["name"],
        "labels": scores.get("rows", 0),
    }
    if task == "regression":
        measured = {key: scores.get(key) for key in ("rmse", "mae", "r2")}
        return row | measured | {"mean_prediction": record["shares"][0]}
    if task == "multilabel":
        row |= {name: scores.get(key) for key, name in RENAMED.items()}
    else:
        row |= {key: scores.get(key) for key in ("accuracy", "balanced_accuracy", "auc")}
        row["commonest_accuracy"] = scores.get("commonest", {}).get("accuracy")
    row |= {f"share_{name}": x for name, x in zip(classes, record["shares"], strict=True)}
    for key in ("recall", "precision") if task == "classification" else ():
        row |= {f"{key}_{x}": scores["classes"][x][key] if scores else None for x in classes}
    return row


def write_views(history: History, entries: Sequence[Entry]) -> None:
    rows = [table_row(entry, history) for entry in entries]
    write_csv(history.folder / TABLE, list(rows[0]), ([*map(_cell, x.values())] for x in rows))
    page = template("monitor.html").render(
        history=history, entries=entries, rows=rows, words=words, **_charts(history, entries, rows)
    )
    with replacing(history.folder / PAGE) as aside:
        aside.write_text(page, encoding="utf-8", errors="backslashreplace")


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return np.format_float_positional(value, 4, fractional=abs(value) >= 0.1, trim="0")
    return "" if value is None else value


def _charts(history: History, entries: Sequence[Entry], rows: Sequence[Record]) -> dict[str, Any]:
    """Draw the page's charts. Those with several lines come with each line's name and colour."""
    task, classes = history.state["task"], history.state["classes"]
    models = [entry.record["model"] for entry in entries]
    new_models = [at for at in range(1, len(models)) if models[at] != models[at - 1]]
    alarms, are_shares = [entry.alarm for entry in entries], task != "regression"

    def column(name: str) -> list[Any]:
        return [row[name] for row in rows]

    def chart(lines: Sequence[Line], *, percent: bool) -> figures.Panel | None:
        if all(value is None for line in lines for value in line.values):
            return None
        return figures.over_time(lines, alarms, new_models, percent=percent)

    def several(series: dict[str, list[float]], *, percent: bool) -> dict[str, Any]:
        names = sorted(series, key=lambda x: min(series[x]) - max(series[x]))[:CHARTED]
        colours = {x: figures.colour(at, CHARTED) for at, x in enumerate(sorted(names))}
        picture = chart([Line(series[x], colours[x]) for x in colours], percent=percent)
        return {"picture": picture, "colours": colours, "more": len(series) - len(names)}

    gaps = [{x["name"]: x["gap"] for x in entry.check.columns} for entry in entries]
    moved = dict.fromkeys(name for each in gaps for name in each)
    shares = {x: [e.record["shares"][at] for e in entries] for at, x in enumerate(classes)}
    score = [
        Line(column("expected"), LABELLED_COLOUR, "--"),
        Line(column("estimate"), NEW_COLOUR, "-", column("low"), column("high")),
        Line(column("accuracy" if are_shares else "rmse"), "black", ""),
    ]
    return {
        "score_chart": chart(score, percent=are_shares),
        "loss_chart": None
        if all(entry.error for entry in entries)
        else chart([Line(column("loss"), NEW_COLOUR)], percent=are_shares),
        "drift_chart": chart(
            [Line(column("drift"), NEW_COLOUR), Line([0] * len(rows), "none")], percent=False
        ),
        "share_chart": several(shares, percent=are_shares),
        "column_chart": several({x: [y.get(x, 0.0) for y in gaps] for x in moved}, percent=True),
    }


def closing_lines(
    history: History, entries: Sequence[Entry], changed: Collection[int], last: int | None
) -> list[str]:
    """Describe the last few batches that have changed, and say where the history is."""
    task, lines = history.state["task"], []
    shown = [x for x in entries if x.record["number"] in (*changed, last)]
    if earlier := [x.record["name"] for x in shown[:-PRINTED] if x.alarm]:
        lines.append(f"There are alarms for {listed(earlier)}.")
    for entry in shown[-PRINTED:]:
        record, opening = entry.record, "ALARM" if entry.alarm else "no alarm"
        line = f"{record['name']}, {record['rows']:,} rows, {opening}: "
        line += words.finding(entry.check, entry.error, task, entry.model["threshold"])
        if entry.measured:
            count = record["scores"]["rows"]
            line += f" On {count:,} labels it is {words.written(entry.measured, task)}."
        lines += [line, *(f"  {x}" for x in (entry.advice, entry.caution) if x)]
    folder, count = history.folder, len(entries)
    return [
        *lines,
        f"{'Nothing has changed. ' * (not changed)}The history of {count:,} "
        f"batch{'es' * (count > 1)} is in {folder / TABLE} and {folder / PAGE}.",
    ]

"""Writes the report: one self-contained HTML page. It reads the runs' files, and trains nothing.

The templates beside this file decide what the page says. Here are the functions that they call to
write numbers and to lay out tables.
"""

import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import jinja2
import numpy as np

from wilds_icon.errors import UserError
from wilds_icon.judging.scoring import share_range
from wilds_icon.method.terms import HEALTH, terms_in
from wilds_icon.outputs.report import figures
from wilds_icon.outputs.report.runs import Run, Setting, read_settings
from wilds_icon.outputs.score_lines import class_line, run_positive, threshold_lines
from wilds_icon.runtime.files import replacing

MARK = '<meta name="generator" content="wilds-icon">'
FEW_CLASSES = 12  # that a confusion matrix, or a table that is not folded, can show
MOST_CLASS_ROWS = 300
HEADER_LETTERS = 30  # that fit across a phone
# These metrics are shares, and are written in percent.
SHARE_METRICS = {
    "acc_avg": "accuracy",
    "recall-macro_all": "mean accuracy of the classes",
    "F1-macro_all": "mean F1 of the labels",
    "acc_wg": "accuracy on the worst group",
    "acc_worst_region": "accuracy in the worst region",
    "10th_percentile_acc": "accuracy at the 10th percentile of users",
    "detection_acc_avg_dom": "detection accuracy, averaged over domains",
    "ap": "average precision",
}
METRIC_NAMES = SHARE_METRICS | {"r2": "R²", "r_wg": "correlation in the worst group"}


def write_report(paths: Sequence[Path], out: Path) -> None:
    """Write the page for these folders. It may replace an earlier report, but no other file."""
    if out.exists() and not (out.is_file() and MARK.encode() in out.read_bytes()):
        raise UserError(f"{out} exists, and is not a report. Choose another --out.")
    page = _render(read_settings(paths))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as aside:
        aside.write_text(page, encoding="utf-8", errors="backslashreplace")


@cache
def template(name: str) -> jinja2.Template:
    """Return one of the templates beside this file, with our filters and functions."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters.update(
        score=score,
        change=change,
        amount=amount,
        mean=fmean,
        percent=lambda share, digits=0: f"{share:.{digits}%}",
        thousands=lambda count: f"{count:,}",
        metric_name=lambda metric: METRIC_NAMES.get(metric, metric),
        quoted=lambda path: shlex.quote(str(path)),
    )
    environment.globals.update(
        figures=figures,
        Cell=Cell,
        grid=grid,
        class_rows=class_rows,
        class_line=class_line,
        run_positive=run_positive,
        threshold_lines=threshold_lines,
        recall_rows=recall_rows,
        confusion_matrix=confusion_matrix,
        doubtful_by_class=doubtful_by_class,
        FEW_CLASSES=FEW_CLASSES,
    )
    return environment.get_template(name)


def _render(settings: Sequence[Setting]) -> str:
    terms = dict.fromkeys(name for each in settings for name in terms_in(each.first.config))
    return template("report.html").render(
        settings=settings,
        epoch_logs=[[run.epochs for run in setting.runs] for setting in settings],
        step_logs=[[run.terms for run in setting.runs] for setting in settings],
        term_names=list(terms),
        health_names=HEALTH,
    )


# Numbers.


def score(values: Sequence[float], metric: str = "acc_avg") -> str:
    """Write a score or, for several seeds, their mean and standard deviation, if any."""
    return _mean(values, ".1f", 100, "%") if metric in SHARE_METRICS else _mean(values, ".3f")


def change(values: Sequence[float], metric: str = "acc_avg") -> str:
    """Write a difference of scores as `score` does, with its sign."""
    is_share = metric in SHARE_METRICS
    return _mean(values, "+.1f", 100, " points") if is_share else _mean(values, "+.3f")


def amount(number: float) -> str:
    """Write a number in the user's own units, to about four digits."""
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:.4g}"


def _mean(values: Sequence[float], form: str, factor: int = 1, unit: str = "") -> str:
    if not values:
        return ""
    spread = f" ± {factor * stdev(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    return f"{factor * fmean(values):{form}}{spread}{unit}"


# Tables.


class Cell(NamedTuple):
    """A table's cell. `fill`, from 0 to 1, is drawn behind the text as a bar or a shade."""

    text: str
    fill: float = 0.0


class Grid(NamedTuple):
    """A table. The first cell of each row names it."""

    header: list[str]
    rows: list[list[Cell]]


class ClassRow(NamedTuple):
    """A class's shares of both data sets, and how sure and how right the model is of it."""

    name: str
    labelled_share: float
    predicted_share: float
    confidence: float | None
    accuracy: float | None


def grid(header: Sequence[str], rows: Sequence[Sequence[str | Cell]]) -> Grid | None:
    """Build a table without its empty rows and columns, or return None if nothing is left."""
    cells = [[Cell(x) if isinstance(x, str) else x for x in row] for row in rows]
    cells = [row for row in cells if any(cell.text for cell in row[1:])]
    kept = [0, *(i for i in range(1, len(header)) if any(row[i].text for row in cells))]
    kept_rows = [[row[place] for place in kept] for row in cells]
    return Grid([header[place] for place in kept], kept_rows) if cells else None


def class_rows(run: Run) -> list[ClassRow]:
    """List the classes that occur. If they are many, those that fare worst come first."""
    evidence = run.evidence
    shares = np.array([evidence["source_counts"], evidence["target_counts"]], float)
    shares /= shares.sum(1, keepdims=True).clip(1)
    confidence = None if run.task == "regression" else evidence.get("class_confidence")
    rows = [
        ClassRow(
            name,
            labelled,
            predicted,
            confidence[number] if confidence and predicted else None,
            run.class_accuracy.get(name),
        )
        for number, (name, labelled, predicted) in enumerate(
            zip(evidence["classes"], *shares, strict=True)
        )
        if labelled or predicted
    ]
    if len(rows) > FEW_CLASSES:
        rows.sort(key=lambda row: -abs(row.labelled_share - row.predicted_share))
        rows.sort(key=lambda row: np.inf if row.accuracy is None else row.accuracy)
    return rows[:MOST_CLASS_ROWS]


def recall_rows(scores: dict[str, Any], positive: str | None) -> list[list[str | Cell]]:
    """List each class's recall, precision and AUC. If they are many, the worst come first."""
    classes = scores["classes"]
    names = [name for name, each in classes.items() if each["rows"] or each["predicted"]]
    if len(names) > FEW_CLASSES:
        names.sort(key=lambda name: classes[name]["recall"] if classes[name]["rows"] else np.inf)

    def row(name: str) -> list[str | Cell]:
        each = classes[name]
        if len(classes) == 2:
            name += ": sensitivity" if name == positive else ": specificity"
        recall, precision = (
            Cell(f"{each[key]:.0%} of {each[count]:,}", each[key]) if each[count] else ""
            for key, count in (("recall", "rows"), ("precision", "predicted"))
        )
        ends = share_range(each["right"], each["rows"]) if each["rows"] else ()
        auc = "" if each["auc"] is None or len(classes) == 2 else f"{each['auc']:.3f}"
        return [name, recall, " to ".join(f"{x:.0%}" for x in ends), precision, auc]

    return [row(name) for name in names[:MOST_CLASS_ROWS]]


def confusion_matrix(run: Run, corner: str) -> Grid | None:
    """Count labels by predictions, if the classes are few. Long names give way to numbers."""
    names, counts = run.evidence["classes"], run.evidence.get("label_counts")
    if not counts or len(names) > FEW_CLASSES:
        return None
    matrix = np.diag(counts)
    for label, prediction, count in run.evidence["mistakes"]:
        matrix[label, prediction] = count
        matrix[label, label] -= count
    kept = np.flatnonzero(matrix.any(0) | matrix.any(1))
    header = titles = [names[number] for number in kept]
    if sum(map(len, titles)) > HEADER_LETTERS:
        header = [str(place) for place in range(1, len(kept) + 1)]
        titles = [f"{place}. {name}" for place, name in zip(header, titles, strict=True)]
    rows = [
        [Cell(title), *(Cell(f"{count:,}", count / max(row.sum(), 1)) for count in row)]
        for title, row in zip(titles, matrix[np.ix_(kept, kept)], strict=True)
    ]
    return Grid([corner, *header], rows)


def doubtful_by_class(run: Run) -> dict[str, list[dict[str, Any]]]:
    """Group the least certain samples by their predicted class, with the largest group first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for sample in () if run.task == "regression" else run.evidence["doubtful"]:
        groups.setdefault(sample["prediction"], []).append(sample)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

"""The report's tables, as text. None has an empty column, and each is bounded in size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wilds_icon.outputs.report import words
from wilds_icon.outputs.report.runs import Run, Setting

MOST_CLASS_ROWS, MATRIX_CLASSES, LISTED_MISTAKES = 300, 12, 15
HEADER_LETTERS = 30  # that fit across a phone
SPLITS = {
    "target": "the new data",
    "test": "the test split",
    "val": "the validation split",
    "source_val": "held-out labelled data",
}


class Cell(NamedTuple):
    """`fill`, from 0 to 1, is drawn behind the text: as a bar, or as a shade in a matrix."""

    text: str
    fill: float = 0.0


class Grid(NamedTuple):
    """The first cell of each row names it."""

    header: list[str]
    rows: list[list[Cell]]


def grid(header: Sequence[str], rows: Sequence[Sequence[str | Cell]]) -> Grid | None:
    """Build a table without the rows and columns that say nothing, or None if nothing is left."""
    cells = [[Cell(x) if isinstance(x, str) else x for x in row] for row in rows]
    cells = [row for row in cells if any(cell.text for cell in row[1:])]
    kept = [0, *(i for i in range(1, len(header)) if any(row[i].text for row in cells))]
    kept_rows = [[row[place] for place in kept] for row in cells]
    return Grid([header[place] for place in kept], kept_rows) if cells else None


def comparison(settings: Sequence[Setting]) -> Grid | None:
    """A row for each setting."""

    def row(setting: Setting) -> list[str]:
        run, metric = setting.first, setting.first.metric
        measured, changes = _score(setting.measured, metric), setting.changes
        return [
            setting.name,
            f"{run.config['algorithm']}, {run.config['model']}",
            measured and f"{measured} ({words.metric_name(metric)})",
            _score(setting.values("estimate", "accuracy")),
            words.change(changes, metric) + " (validation)" * run.is_train if changes else "",
        ]

    header = "Run", "Method", "Measured on the new data", "Estimated accuracy", "Change by adapting"
    return grid(header, [*map(row, settings)])


def scores(setting: Setting) -> Grid | None:
    """Every score of every model that a setting has, as means where there are several seeds."""
    run, metric = setting.first, setting.first.metric

    def row(name: str, *model: str) -> list[str]:
        found = [_score(setting.scores(split, *model), metric) for split in SPLITS]
        return [name, *found, _score(setting.values(*model, "estimate", "accuracy"))]

    if setting.values("adapted"):
        baseline = words.baseline_name(run)
        rows = [row(baseline[0].upper() + baseline[1:], "source_only"), row("Adapted", "adapted")]
        oracle = ["adapted", "oracle"]
    else:
        rows, oracle = [row("This model")], ["oracle"]
    teacher = _score(setting.values("teacher", "val", metric), metric)
    rows.append(["Its teacher", *(teacher if split == "val" else "" for split in SPLITS), ""])
    rows.append(row("Oracle: the best epoch, picked with the new data's own labels", *oracle))
    return grid(["Model", *(f"On {name}" for name in SPLITS.values()), "Estimated accuracy"], rows)


def seeds(setting: Setting) -> Grid | None:
    """A row for each run of a setting."""

    def row(run: Run) -> list[str]:
        alone, (seed, fold) = Setting([run]), run.replicate
        return [
            str(run.path),
            f"{seed}, fold {fold}" if fold else str(seed),
            _score(alone.measured, run.metric),
            _score(alone.values("estimate", "accuracy")),
            words.change(alone.changes, run.metric) if alone.changes else "",
        ]

    header = "Run", "Seed", "Measured", "Estimated", "Change by adapting"
    return grid(header, [*map(row, setting.runs)]) if len(setting.runs) > 1 else None


def checks(setting: Setting) -> Grid | None:
    """The verdict's checks, for both models."""

    def row(check: str) -> list[str]:
        both = (setting.values("verdict", "checks", x, check) for x in ("source_only", "adapted"))
        return [words.CHECKS[check], *map(_score, both)]

    return grid(["Higher is better", "Without adapting", "Adapted"], [*map(row, words.CHECKS)])


def acceptance(run: Run) -> Grid | None:
    """For each wanted accuracy that any sample reaches, what can be accepted."""
    rows: list[list[str | Cell]] = [
        [
            f"{row['accuracy']:.0%}",
            f"{row['min_confidence']:g}",
            Cell(f"{row['share']:.0%}", row["share"]),
        ]
        for row in run.get("accept") or ()
        if row["share"]
    ]
    return grid(["Wanted accuracy", "Accept from a confidence of", "Share accepted"], rows)


def columns(run: Run) -> Grid | None:
    """The columns of a table that differ most between the domains."""

    def described(column: dict[str, Any], domain: int) -> str:
        parts, missing = [], column["missing"][domain]
        if "category" in column:
            parts.append(f"{column['shares'][domain]:.0%} are {column['category']}")
        elif quartiles := column["quartiles"][domain]:
            parts.append("{1} ({0} to {2})".format(*map(words.amount, quartiles)))
        return ", ".join(parts + [f"{missing:.0%} missing"] * (missing >= 0.01))

    rows = [
        [
            each["name"],
            Cell(f"{each['gap']:.2f}", each["gap"]),
            described(each, 0),
            described(each, 1),
        ]
        for each in run.evidence.get("columns", ())
    ]
    return grid(["Column", "Gap", "Your labelled data", "The new data"], rows)


def classes(run: Run) -> Grid | None:
    """A row for each class. Many classes are sorted, with those that fare worst first."""
    evidence = run.evidence
    names, accuracy = evidence["classes"], evidence.get("class_accuracy", {})
    shares = np.array([evidence["source_counts"], evidence["target_counts"]], float)
    shares /= shares.sum(1, keepdims=True)
    confidence = None if run.task == "regression" else evidence.get("class_confidence")
    measured, largest = accuracy.get(run.new_split, {}), shares.max()

    def row(number: int) -> list[str | Cell]:
        name, is_predicted = names[number], shares[1, number] > 0
        return [
            name,
            *(Cell(words.percent(share), share / largest) for share in shares[:, number]),
            f"{confidence[number]:.0%}" if confidence and is_predicted else "",
            Cell(f"{measured[name]:.0%}", measured[name]) if name in measured else "",
        ]

    order = np.flatnonzero(shares.any(0)).tolist()
    if len(order) > MATRIX_CLASSES:
        moved = np.abs(shares[0] - shares[1])
        order.sort(key=lambda number: (measured.get(names[number], 2), -moved[number]))
    header = [
        "Range" if run.task == "regression" else "Class",
        "Share of your labelled data",
        "Predicted share of the new data",
        "Average confidence",
        f"Accuracy on {SPLITS[run.new_split]}",
    ]
    return grid(header, [*map(row, order[:MOST_CLASS_ROWS])])


def confusion_matrix(run: Run) -> Grid | None:
    """Labels by predictions, if the classes are few. Columns are numbered if names do not fit."""
    names, counts = run.evidence["classes"], run.evidence.get("label_counts")
    if not counts or len(names) > MATRIX_CLASSES:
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
    return Grid(["Label", *header], rows)


def mistakes(run: Run) -> Grid | None:
    """The commonest mistakes, for more classes than a matrix can show."""
    names, counts = run.evidence["classes"], run.evidence.get("label_counts", [])
    rows = [
        [names[label], names[found], Cell(f"{count:,} of {counts[label]:,}", count / counts[label])]
        for label, found, count in run.evidence.get("mistakes", [])[:LISTED_MISTAKES]
    ]
    return grid(["Label", "Taken for", "Samples"], rows)


def doubtful_by_class(run: Run) -> dict[str, list[dict[str, Any]]]:
    """Group the least certain samples by their predicted class, with the largest group first."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for sample in () if run.task == "regression" else run.evidence["doubtful"]:
        groups.setdefault(sample["prediction"], []).append(sample)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _score(values: Sequence[float], metric: str = "acc_avg") -> str:
    return words.score(values, metric) if values else ""

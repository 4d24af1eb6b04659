"""One self-contained HTML page about finished runs. It reads their files, and trains nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from wilds_icon.errors import UserError, as_user_error
from wilds_icon.method.terms import HEALTH, terms_in
from wilds_icon.results import figures
from wilds_icon.results.summary import metrics_by_epoch
from wilds_icon.settings.adapt import main_metric
from wilds_icon.storage.files import read_json, replacing
from wilds_icon.storage.folder import TERMS_FILE

SCORES = ("source_val", "ami", "val", "test", "target")
CHECKS = {
    "reverse": "Reverse validation: the accuracy on S of a classifier that learns T's predictions",
    "shares": "The overlap of T's predicted class shares with an independent estimate",
    "neighbours": "How often near neighbours in T get the same class",
}
MARK = '<meta name="generator" content="wilds-icon">'


@dataclass(frozen=True)
class Run:
    """`evidence` has the samples, the `classes` and `class_accuracy`, if the run kept them."""

    path: Path
    summary: dict[str, Any]
    metric: str
    terms: figures.Table
    epochs: figures.Table
    evidence: dict[str, Any] | None


def runs_in(path: Path) -> list[Path]:
    """The run in this folder or, where it is a sweep's, each replicate that has finished."""
    if any((path / name).exists() for name in ("summary.json", "config.json")):
        return [path]
    found = sorted(summary.parent for summary in path.glob("*/summary.json"))
    # A run that stopped before its student began has only its teacher.
    return [run for run in found if run.name != "teacher"] or [path]


def read_run(path: Path) -> Run:
    if not (path / "summary.json").is_file():
        raise UserError(f"{path} is not a finished run: it has no summary.json.")
    with as_user_error(f"The files in {path} are damaged, or not ours", KeyError):
        summary = read_json(path / "summary.json")
        config, terms = summary["config"], _table(path / TERMS_FILE)
        if "classes" in summary:
            metric = main_metric(config.get("task", "auto"), per_class=config["per_class_eval"])
            by_class = {key: summary[key] for key in ("classes", "class_accuracy")}
            evidence = by_class | read_json(path / "evidence.json")
            return Run(path, summary, metric, terms, _table(path / "epochs.csv"), evidence)
        metric = config["val_metric"]
        scores = {
            split: {epoch: row[metric] for epoch, row in history.items()}
            for split in ("val", "test")
            if (history := metrics_by_epoch(path / f"{split}_eval.csv"))
        }
        epochs = pd.DataFrame(scores).reset_index(names="epoch").to_dict("list")
        kept = read_json(path / "evidence.json") if (path / "evidence.json").exists() else None
        return Run(path, summary, metric, terms, epochs, kept)


def _table(path: Path) -> figures.Table:
    return pd.read_csv(path).to_dict("list") if path.exists() else {}


def write_report(paths: Sequence[Path], out: Path) -> None:
    """An earlier report is replaced, and any other file is not."""
    if out.exists() and not (out.is_file() and MARK.encode() in out.read_bytes()):
        raise UserError(f"{out} exists, and is not a report. Choose another --out.")
    runs = [read_run(run) for path in paths for run in runs_in(path)]
    terms = [run.terms for run in runs]
    names = dict.fromkeys(name for run in runs for name in terms_in(run.summary["config"]))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.1f}%"
    page = environment.get_template("report.html").render(
        runs=runs,
        figures=figures,
        checks=CHECKS,
        scores=figures.curves([run.epochs for run in runs], "epoch", SCORES),
        terms=figures.curves(terms, "step", ["objective", *names]),
        health=figures.curves(terms, "step", HEALTH),
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as aside:
        aside.write_text(page, encoding="utf-8", errors="backslashreplace")

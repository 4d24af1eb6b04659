"""Reads the runs that a report is about, and groups those that repeat one setting."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from wilds_icon.config.adapt import main_metric
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.outputs.report.figures import Table
from wilds_icon.runs.folder import WEIGHTS, differences, metrics_by_epoch, read_summary
from wilds_icon.runtime.files import TERMS_FILE, read_json


@dataclass(frozen=True)
class Run:
    """`evidence` has the samples, the `classes` and `class_accuracy`, if the run kept them."""

    path: Path
    summary: dict[str, Any]
    metric: str
    terms: Table
    epochs: Table
    evidence: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        return self.summary["config"]

    @property
    def is_train(self) -> bool:
        """Whether this is a run of `train`, and not of `adapt` or `classic`."""
        return self.summary["command"] == "train"

    @property
    def task(self) -> str | None:
        """A run of `train` does not record its task, but keeps evidence only if it classifies."""
        if self.is_train:
            return "classification" if self.evidence else None
        return self.summary.get("task", "classification")

    @property
    def new_split(self) -> str:
        """The name under which the scores on the new data are stored."""
        return "test" if self.is_train else "target"

    @property
    def fell_back(self) -> bool:
        return self.get("verdict", "model") == "source_only"

    @property
    def was_refined(self) -> bool:
        """Whether the ensemble followed training. Any run that it can refine also has novelty."""
        return bool(self.config.get("ensemble")) and "unfamiliar" in self.summary

    @property
    def may_have_new_classes(self) -> bool:
        """Whether any sample of the new data lacks a label that is among the known classes."""
        labelled = (self.get("n_scored") or 0) + len(self.get("target_labels") or ())
        return labelled != self.get("n_target")

    @property
    def replicate(self) -> tuple[int, str | None]:
        return self.summary["seed"], self.config.get("dataset_kwargs", {}).get("fold")

    def get(self, *keys: str) -> Any:
        """Follow the keys into the summary. Return None where one is missing."""
        found: Any = self.summary
        for key in keys:
            found = (found or {}).get(key)
        return found


@dataclass(frozen=True)
class Setting:
    """Runs that differ only in their seed or fold. Most settings have one."""

    runs: list[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def name(self) -> str:
        more = len(self.runs) - 1
        return f"{self.first.path} and {more} more" if more else str(self.first.path)

    def values(self, *keys: str) -> list[Any]:
        """Return this entry of each run's summary, or nothing unless all have it."""
        found = [run.get(*keys) for run in self.runs]
        return [] if None in found else found

    def scores(self, split: str, *model: str) -> list[float]:
        """Return each run's score on a split, for the model that it gives or for a named one."""
        return self.values(*model, "metrics", split, self.first.metric)

    @property
    def measured(self) -> list[float]:
        return self.scores(self.first.new_split)

    @property
    def before_and_after(self) -> tuple[list[float], list[float]] | None:
        """The measured scores without and with adapting. `train` has a teacher's on `val`."""
        if self.first.is_train:
            found = self.values("teacher", "val", self.first.metric), self.scores("val")
        else:
            found = self.scores("target", "source_only"), self.scores("target", "adapted")
        return found if all(found) else None

    @property
    def changes(self) -> list[float]:
        return [after - before for before, after in zip(*self.before_and_after or (), strict=True)]


def read_settings(paths: Sequence[Path]) -> list[Setting]:
    """Read the runs in these folders, each once, and group them."""
    folders = {run.resolve(): run for path in paths for run in _runs_in(path)}
    settings: list[Setting] = []
    for run in map(_read_run, folders.values()):
        if same := next((setting for setting in settings if _repeats(run, setting)), None):
            same.runs.append(run)
        else:
            settings.append(Setting([run]))
    return settings


def _runs_in(path: Path) -> list[Path]:
    """The run in this folder or, where it is a sweep's, each replicate that has finished."""
    if any((path / name).exists() for name in ("summary.json", "config.json")):
        return [path]
    found = sorted(summary.parent for summary in path.glob("*/summary.json"))
    # A run that stopped before its student began has only its teacher.
    return [run for run in found if run.name != "teacher"] or [path]


def _read_run(path: Path) -> Run:
    if not (path / "summary.json").is_file():
        raise UserError(f"{path} is not a finished run: it has no summary.json.")
    with as_user_error(f"The files in {path} are damaged, or not ours", KeyError):
        summary = read_summary(path)
        config, terms = summary["config"], _table(path / TERMS_FILE)
        if summary["command"] != "train":
            metric = main_metric(config["task"], per_class=config["per_class_eval"])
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
        kept = read_json(path / "evidence.json") if (path / "evidence.json").exists() else {}
        return Run(path, summary, metric, terms, epochs, kept)


def _table(path: Path) -> Table:
    return pd.read_csv(path).to_dict("list") if path.exists() else {}


def _repeats(run: Run, setting: Setting) -> bool:
    """Say whether a run is another seed or fold of a setting."""
    first = setting.first
    is_new = all(run.replicate != other.replicate for other in setting.runs)
    same_data = all(run.get(key) == first.get(key) for key in ("dataset", "classes", "n_target"))
    return is_new and same_data and not differences(_shared_flags(first), _shared_flags(run))


def _shared_flags(run: Run) -> dict[str, Any]:
    """Leave out the seed and the fold, also where they number a file of weights."""
    flags = run.config | {"seed": None, "exp_name": None}
    flags["dataset_kwargs"] = run.config.get("dataset_kwargs", {}) | {"fold": None}
    return flags | {name: re.sub(r"\d+|fold.?[A-E]", "", flags.get(name) or "") for name in WEIGHTS}

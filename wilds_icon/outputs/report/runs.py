"""Reads a report's runs, groups those that repeat one setting, and works out their figures."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import pandas as pd

from wilds_icon.config.adapt import main_metric
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.judging.estimate import NEAR_CHANCE, NINE_IN_TEN
from wilds_icon.judging.scoring import share_range
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.outputs.report.figures import Table
from wilds_icon.runs.folder import WEIGHTS, differences, metrics_by_epoch, read_summary
from wilds_icon.runtime.files import TERMS_FILE, read_json

WANTED_ACCURACY = 0.95  # of the predictions that are accepted unchecked


@dataclass(frozen=True)
class Run:
    """One finished run. `evidence` has its samples and classes, if it kept them."""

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
        """The task, if known. `train` records none, but keeps evidence only if it classifies."""
        if self.is_train:
            return "classification" if self.evidence else None
        return self.summary.get("task", "classification")

    @property
    def new_split(self) -> str:
        """The name under which the scores on the new data are stored."""
        return "test" if self.is_train else "target"

    @property
    def fell_back(self) -> bool:
        """Whether the user gets the baseline, and not the adapted model."""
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
    def class_accuracy(self) -> dict[str, float]:
        """The measured accuracy of each class on the new data."""
        return self.evidence.get("class_accuracy", {}).get(self.new_split, {})

    @property
    def n_labels(self) -> int:
        """How many labels of the new data the model was scored on, or 0 if that is not known."""
        return self.get("n_scored") or sum(self.evidence.get("label_counts", ()))

    @property
    def new_data_path(self) -> str | None:
        """The path of the user's new data, if a command would find it from here."""
        is_found = self.summary["dataset"] == "custom" and Path(self.config["target"]).exists()
        return self.config["target"] if is_found else None

    @property
    def advised_acceptance(self) -> dict[str, float] | None:
        """The least confidence worth advising: one that accepts some samples, but not all."""
        rows = [row for row in self.get("accept") or () if 0 < row["share"] < 1]
        return min(rows, key=lambda row: abs(row["accuracy"] - WANTED_ACCURACY), default=None)

    @property
    def replicate(self) -> tuple[int, str | None]:
        """The seed and the fold."""
        return self.summary["seed"], self.config.get("dataset_kwargs", {}).get("fold")

    def get(self, *keys: str) -> Any:
        """Follow the keys into the summary. Return None where one is missing."""
        found: Any = self.summary
        for key in keys:
            found = (found or {}).get(key)
        return found


class Guess(NamedTuple):
    """A way to predict without looking at the input, and its score where that is known."""

    kind: Literal["commonest", "mean"]
    score: float | None = None


@dataclass(frozen=True)
class Setting:
    """Runs that differ only in their seed or fold. Most settings have one."""

    runs: list[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def each(self) -> list["Setting"]:
        """Each run as a setting of its own."""
        return [Setting([run]) for run in self.runs]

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

    # How good the model is on the new data.

    @property
    def measured(self) -> list[float]:
        """Each run's score on the new data's labels."""
        return self.scores(self.first.new_split)

    @property
    def measured_range(self) -> tuple[float, float] | None:
        """Wilson's 90% interval of a measured accuracy, if its number of labels is known."""
        run, count = self.first, self.first.n_labels
        is_accuracy = run.metric == "acc_avg" and run.task == "classification"
        if not (count and self.measured and is_accuracy):
            return None
        if len(self.runs) == 1 and (found := run.get("measured")):
            return found["low"], found["high"]
        return share_range(round(count * fmean(self.measured)), count)

    @property
    def estimate(self) -> dict[str, float] | None:
        """The runs' mean estimated `accuracy`, with its range from `low` to `high`."""
        if not self.values("estimate"):
            return None
        return {key: fmean(self.values("estimate", key)) for key in ("accuracy", "low", "high")}

    @property
    def estimate_is_refuted(self) -> bool:
        """Whether the measured accuracy lies outside the estimate's range."""
        measured, estimate = self.values("metrics", "target", "acc_avg"), self.estimate
        if not (measured and estimate):
            return False
        return not estimate["low"] <= fmean(measured) <= estimate["high"]

    @property
    def can_compare_with_guessing(self) -> bool:
        """Whether the model has a score, measured or estimated, whose chance level is known."""
        if not self.measured:
            return self.estimate is not None
        run = self.first
        is_accuracy = run.metric in ("acc_avg", "recall-macro_all")
        return run.metric == "r2" or (run.task == "classification" and is_accuracy)

    @property
    def rival_guess(self) -> Guess | None:
        """The way of guessing that may be about as good as the model, if there is one."""
        if not self.can_compare_with_guessing:
            return None
        if not self.measured:
            return Guess("commonest") if any(self.values("estimate", "near_chance")) else None
        run, measured = self.first, fmean(self.measured)
        if run.metric == "r2":
            return Guess("mean", 0) if measured < NEAR_CHANCE else None
        low, _ = self.measured_range or (measured, measured)
        # An older run has not counted the new data's labels.
        counts = run.evidence.get("label_counts") or run.evidence["source_counts"]
        weights = counts if run.metric == "acc_avg" else [count > 0 for count in counts]
        chance = max(weights) / sum(weights)
        if low >= chance + NEAR_CHANCE * (1 - chance):
            return None
        return Guess("commonest", chance if "label_counts" in run.evidence else None)

    @property
    def unfamiliar_share(self) -> float | None:
        """The share of the new data that may be of other classes, if it is worth a warning."""
        if any(self.values("unfamiliar", "notable")) and self.first.may_have_new_classes:
            return fmean(self.values("unfamiliar", "share"))
        return None

    # What adapting changed.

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
        """What adapting changed in each run's measured score."""
        return [after - before for before, after in zip(*self.before_and_after or (), strict=True)]

    @property
    def gain(self) -> float:
        """The mean measured change, with the sign that makes more better, or 0 without one."""
        sign = -1 if self.first.config.get("val_metric_decreasing") else 1
        return sign * fmean(self.changes or [0])

    @property
    def change_can_be_luck(self) -> bool:
        """Whether the new data has too few labels to show a change of the measured size."""
        run = self.first
        if run.is_train:
            return False
        count = run.get("n_scored") or sum(run.evidence["target_counts"])  # at most
        # Only the samples on which two classifiers differ add to the variance of their difference.
        noise = math.sqrt(fmean(self.values("verdict", "changed")) / count)
        return count < LEAST_SAMPLES or abs(self.gain) < NINE_IN_TEN * noise

    @property
    def outcome_counts(self) -> list[tuple[str, int]]:
        """The outcomes of the runs' verdicts, each with its count, and the commonest first."""
        return Counter(self.values("verdict", "outcome")).most_common()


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
    """Find the run in this folder or, where it is a sweep's, each replicate that has finished."""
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

"""The folder of a `train` run: its files' names, the guard against overwriting, and its summary.

summary.json is computed from the metrics that either loop logged, and marks a run as finished.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from wilds_icon.errors import UserError
from wilds_icon.runs.folder import (
    Metrics,
    RunFolder,
    metrics_by_epoch,
    require_folder,
    stored_flags,
)
from wilds_icon.runtime.files import refuse_to_overwrite_inputs, rewind_table, write_json
from wilds_icon.wilds.settings.train import TrainConfig

# Settings that decide what a split's predictions are of. --eval_only rewrites those files.
EVALUATION_FLAGS = frozenset({
    "dataset", "version", "split_scheme", "dataset_kwargs", "frac", "transform",
    "target_resolution", "max_token_length",
})  # fmt: skip
COLONS_ALLOWED = os.name != "nt"


class TrainFolder(RunFolder):
    """Gives predictions, checkpoints and metrics WILDS' names, so that WILDS' tools read them."""

    def __init__(self, config: TrainConfig, path: str | Path | None = None) -> None:
        super().__init__(path or config.log_dir, "train", config.to_flags(), config.given)
        self.config, self.log = config, self.path / "log.txt"
        self.replicate = _replicate(self.flags)

    def checkpoint(self, epoch: int | str) -> Path:
        """Return the path of an epoch's checkpoint. `epoch` is a number, "best" or "last"."""
        return self._file(f"{self.config.dataset}_{self.replicate}_epoch:{epoch}_model.pth")

    def predictions(self, split: str, epoch: int | str) -> Path:
        """Return the path of a split's predictions: a .pth file for boxes, and else a table."""
        suffix = "pth" if self.config.model == "fasterrcnn" else "csv"
        return self._file(
            f"{self.config.dataset}_split:{split}_{self.replicate}_epoch:{epoch}_pred.{suffix}"
        )

    def _file(self, name: str) -> Path:
        return locate(self.path / name)

    def metrics(self, split: str) -> Path:
        return self.path / f"{split}_eval.csv"

    @property
    def evaluates_given_file(self) -> bool:
        """Whether --eval_only reads --pretrained_model_path, since the folder holds no run."""
        if not self.config.eval_only or self.config.pretrained_model_path is None:
            return False
        return stored_flags(self.path) is None and not self._checkpoints()

    def checkpoint_to_evaluate(self) -> Path:
        given, epoch = self.config.pretrained_model_path, self.config.eval_epoch
        if given is not None and self.evaluates_given_file:
            return Path(given)
        return self.checkpoint("best" if epoch is None else epoch)

    @property
    def resumes(self) -> bool:
        """Whether the run continues from a checkpoint."""
        return self.config.resume and self.checkpoint("last").exists()

    def flags_to_continue(self) -> dict[str, Any] | None:
        """Return the stored flags of the run, or else the teacher, that this launch continues."""
        if self.resumes or self.config.eval_only:
            return stored_flags(self.path)
        return stored_flags(self.path / "teacher") if self.config.resume else None

    def check(self) -> None:
        """Refuse to start where that would destroy a run, or continue a different one."""
        config = self.config
        require_folder(self.path)
        if config.eval_only:
            self._check_evaluation()
        elif self.resumes:
            # WILDS lets its own algorithms resume with more epochs.
            self.require_same(ignored=() if config.icon else ("n_epochs",))
        elif config.overwrite:
            return
        elif self.summary.exists():
            raise UserError(
                f"{self.path} holds a finished run. Choose another --log_dir, or replace it with "
                f"--overwrite."
            )
        elif config.resume and config.save_last and stored_flags(self.path) is not None:
            # WILDS' loop saves `best` before its first epoch is whole. That epoch is run again.
            if self._worth_keeping():
                self.require_same()
        elif in_the_way := self._worth_keeping():
            raise self.in_the_way(in_the_way[0], can_resume=self.checkpoint("last").exists())

    def _check_evaluation(self) -> None:
        """Refuse an `--eval_only` with nothing to evaluate, or with other data than the run's."""
        config, path = self.config, self.checkpoint_to_evaluate()
        given, stored = config.pretrained_model_path, stored_flags(self.path)
        of_a_run = config.load_featurizer_only or config.eval_epoch is not None
        if self.evaluates_given_file:
            if of_a_run:
                flag = "load_featurizer_only" if config.load_featurizer_only else "eval_epoch"
                raise UserError(
                    f"--log_dir {self.path} holds no run to evaluate. Name a run's folder, or "
                    f"leave out --{flag} to evaluate {given} as it is."
                )
            return
        # A run's own command, with --eval_only added, still names the weights that it began with.
        if given is not None and stored is not None and not of_a_run:
            known = (path, stored.get("pretrained_model_path") or path)
            if Path(given).resolve() not in [Path(file).resolve() for file in known]:
                raise UserError(
                    f"{self.path} holds a run that did not start from {given}. Choose another "
                    f"--log_dir to evaluate that file, or leave out --pretrained_model_path to "
                    f"evaluate the run."
                )
        self.require_same(ignored={*self.flags, *(stored or ())} - EVALUATION_FLAGS)
        if not path.is_file():
            raise UserError(
                f"--eval_only evaluates the run in --log_dir {self.path}, which has no checkpoint "
                f"file {path.name}. Name the run's folder and seed, or give a file as "
                f"--pretrained_model_path with a new --log_dir."
            )

    def check_inputs_survive(self, config: TrainConfig) -> None:
        """Refuse to start from weights that `begin` is about to remove."""
        weights = filter(None, (config.pretrained_model_path, config.teacher_model_path))
        if not self.resumes:
            refuse_to_overwrite_inputs(self._epoch_files(), map(Path, weights), self.flag)

    def begin(self, splits: Iterable[str]) -> None:
        """Clear what an earlier run left, unless this one continues it."""
        self.summary.unlink(missing_ok=True)
        earlier = [*self._epoch_files(), *self._tables(splits), *self.by_products(), self.log]
        self.start(self.new_config(ignored=("n_epochs",)), earlier, resumes=self.resumes)

    def rewind(self, epoch: int, steps: int, splits: Iterable[str]) -> None:
        """Drop the rows that the run logged after its checkpoint."""
        for path in self._tables(splits):
            rewind_table(path, epoch, steps)

    def _worth_keeping(self) -> list[Path]:
        """List the files that a new run must not replace unasked. In our runs, only checkpoints."""
        if stored_flags(self.path) is not None:
            return self._checkpoints()
        others = [self.settings, self.log, self.terms, self.metrics("val")]
        return [*self._epoch_files(), *filter(Path.exists, others)]

    def _checkpoints(self) -> list[Path]:
        return [path for path in self._epoch_files() if path.name.endswith("_model.pth")]

    def _tables(self, splits: Iterable[str]) -> list[Path]:
        # WILDS' loop writes SPLIT_algo.csv as well.
        paths = [self.path / f"{split}_{kind}.csv" for split in splits for kind in ("eval", "algo")]
        return [path for path in [*paths, self.terms] if path.is_file()]

    def _epoch_files(self) -> list[Path]:
        """List the checkpoints and predictions of this run, and of the one the folder records."""
        runs = [self.flags, self.flags | (stored_flags(self.path) or {})]
        patterns = [f"{flags['dataset']}_*{_replicate(flags)}_epoch:*" for flags in runs]
        either = [pattern.replace(":", "[:_]") for pattern in patterns]
        return sorted({path for pattern in either for path in self.path.glob(pattern)})


def _replicate(flags: Mapping[str, Any]) -> str:
    if flags["dataset"] == "poverty":
        return f"fold:{flags['dataset_kwargs'].get('fold')}"
    return f"seed:{flags['seed']}"


def name_on_disk(name: str) -> str:
    """Spell one of WILDS' file names for this system. Windows gets `_` for each colon."""
    return name if COLONS_ALLOWED else name.replace(":", "_")


def locate(path: Path) -> Path:
    """Find a file with one of WILDS' names in either spelling, or else say where to write it."""
    usual, respelt = (path.with_name(option) for option in (path.name, path.name.replace(":", "_")))
    if not COLONS_ALLOWED:
        return respelt
    # While `last` is being replaced, only the checkpoint before it shows the spelling.
    found = (
        option
        for option in (usual, respelt)
        if option.exists() or Path(f"{option}.previous").exists()
    )
    return next(found, usual)


def write_summary(
    folder: TrainFolder,
    splits: list[str],
    teacher: dict[str, Any] | None = None,
    findings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Select the first epoch that is best on `val`, as WILDS does, and record it.

    `teacher` has the `path` of the run's teacher, and its metrics on `val`. `findings` are what
    the review of the selected model found.
    """
    config = folder.config
    history = {split: metrics_by_epoch(folder.metrics(split)) for split in splits}
    scores = {epoch: metrics[config.val_metric] for epoch, metrics in history["val"].items()}
    finite = {epoch: score for epoch, score in scores.items() if score is not None}
    choose = min if config.val_metric_decreasing else max
    selected = choose(finite, key=finite.__getitem__, default=min(scores))
    summary = {
        **folder.summary_head(config.loop, config.dataset),
        "selected_epoch": selected,
        "selected_by": f"val.{config.val_metric}",
        "metrics": _at(history, selected),
        "last_epoch": max(scores),
        "last_metrics": _at(history, max(scores)),
    }
    if teacher:
        worse = is_worse(scores[selected], teacher["val"].get(config.val_metric), config.to_flags())
        summary["teacher"] = teacher | {"student_is_worse": worse}
    summary |= findings or {}
    write_json(folder.summary, summary)
    return summary


def _at(history: dict[str, dict[int, Metrics]], epoch: int) -> dict[str, Metrics]:
    return {split: epochs[epoch] for split, epochs in history.items() if epoch in epochs}


def is_worse(student: float | None, teacher: float | None, flags: Mapping[str, Any]) -> bool:
    """Compare two scores on `val`. None stands for NaN, which is worse than any number."""
    if student is None or teacher is None:
        return teacher is not None
    return student > teacher if flags["val_metric_decreasing"] else student < teacher


def scores_on_val(summary: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the selected epoch's score on `val` and, if the run had one, the teacher's."""
    metric = summary["config"]["val_metric"]
    scores = {"student": summary["metrics"]["val"].get(metric)}
    if "teacher" in summary:
        scores["teacher"] = summary["teacher"]["val"].get(metric)
    return scores


def shares_warning(summary: Mapping[str, Any]) -> str | None:
    """Return what the run found wrong with the classes' shares among its predictions."""
    return summary.get("class_shares", {}).get("warning")


def format_score(score: float | None) -> str:
    return "NaN" if score is None else f"{score:.4f}"


def describe_summary(summary: dict[str, Any]) -> str:
    """Write a run's result as a small table, followed by any warnings."""
    metric = summary["config"]["val_metric"]
    lines = [f"{summary['algorithm']} on {summary['dataset']}, {metric}:"]
    rows = {"selected": "metrics", "last": "last_metrics"}
    for title, key in rows.items():
        scores = {
            split: found.get(metric) for split, found in summary[key].items() if split != "train"
        }
        cells = "  ".join(
            f"{split} {format_score(x)}" for split, x in scores.items() if x is not None
        )
        lines.append(f"  {title:8} epoch {summary[f'{title}_epoch']:2}  {cells}")
    if teacher := summary.get("teacher"):
        student, before = map(format_score, scores_on_val(summary).values())
        lines.append(f"On val, the teacher has {before} and the student {student}.")
        if teacher["student_is_worse"]:
            lines.append(
                f"Warning: the student is worse than its teacher on val. This run's checkpoints "
                f"and predictions are still the student's. The teacher is {teacher['path']}."
            )
    if verdict := summary.get("verdict"):
        lines.append(f"Verdict, without the new data's labels: {verdict['reason']}")
        if verdict["outcome"] == "hurt" and teacher:
            lines.append(
                f"That is about the new data alone, whose class shares may not be those of `test`. "
                f"Weigh it against `val`, which has labels. The model of the labelled data alone "
                f"is {teacher['path']}."
            )
    if warning := shares_warning(summary):
        lines.append(
            f"Warning: {warning} A good score on val does not settle this. Check some of the "
            f"predictions by hand before you use the model."
        )
    return "\n".join(lines)

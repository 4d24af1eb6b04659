"""The folder of a `train` run: the names of its files, and the guard against overwriting them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from wilds_icon.errors import UserError
from wilds_icon.runs.folder import RunFolder, require_folder, stored_flags
from wilds_icon.runtime.files import rewind_table, write_json
from wilds_icon.wilds.settings.train import TrainConfig

# Settings that decide what a split's predictions are of. --eval_only rewrites those files.
EVALUATION_FLAGS = frozenset({
    "dataset", "version", "split_scheme", "dataset_kwargs", "frac", "transform",
    "target_resolution", "max_token_length",
})  # fmt: skip
COLONS_ALLOWED = os.name != "nt"


def name_on_disk(name: str) -> str:
    """One of WILDS' file names as this system can write it. Windows gets `_` for each colon."""
    return name if COLONS_ALLOWED else name.replace(":", "_")


def locate(path: Path) -> Path:
    """Where a file with one of WILDS' names is, in either spelling, or else is to be written."""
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


def _replicate(flags: Mapping[str, Any]) -> str:
    if flags["dataset"] == "poverty":
        return f"fold:{flags['dataset_kwargs'].get('fold')}"
    return f"seed:{flags['seed']}"


class TrainFolder(RunFolder):
    """Predictions, checkpoints and metrics have WILDS' names, so that WILDS' tools read them."""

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
        """Return the flags of the run, or else the teacher, that this launch takes up again."""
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
            # WILDS' own algorithms have always been resumed to train for longer.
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
        doomed = set() if self.resumes else {path.resolve() for path in self._epoch_files()}
        for path in (config.pretrained_model_path, config.teacher_model_path):
            if path is not None and Path(path).resolve() in doomed:
                raise UserError(
                    f"This run reads {path}, and would replace it. Choose another --log_dir."
                )

    def begin(self, splits: Iterable[str]) -> None:
        """Clear what an earlier run left, unless this one continues it."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.summary.unlink(missing_ok=True)
        if not self.resumes:
            self.note_fresh_start()
            for path in [
                *self._epoch_files(),
                *self._tables(splits),
                *self.by_products(),
                self.log,
            ]:
                path.unlink(missing_ok=True)
        write_json(self.settings, self.new_config(ignored=("n_epochs",)))

    def rewind(self, epoch: int, steps: int, splits: Iterable[str]) -> None:
        for path in self._tables(splits):
            rewind_table(path, epoch, steps)

    def _worth_keeping(self) -> list[Path]:
        """List the files of worth that a new run would replace: of our own runs, checkpoints."""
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
        """The checkpoints and predictions of this run, and of the one that the folder records."""
        runs = [self.flags, self.flags | (stored_flags(self.path) or {})]
        patterns = [f"{flags['dataset']}_*{_replicate(flags)}_epoch:*" for flags in runs]
        either = [pattern.replace(":", "[:_]") for pattern in patterns]
        return sorted({path for pattern in either for path in self.path.glob(pattern)})

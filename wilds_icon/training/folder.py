"""A run's folder: the names of its files, and the guard against overwriting them."""

import csv
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wilds_icon.config import TrainConfig
from wilds_icon.errors import UserError

FORMAT = 1
# Settings that may differ between two launches of the same run.
LAUNCH_FLAGS = frozenset({
    "resume", "overwrite", "dry_run", "log_dir", "root_dir", "wilds_dir", "download", "device",
    "progress_bar", "log_every", "eval_only", "eval_epoch",
})  # fmt: skip
logger = logging.getLogger(__name__)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, and move it onto `path` only once it is whole."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        yield aside
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as aside:
        text = json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False, default=str)
        aside.write_text(text + "\n", encoding="utf-8")


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Add a row to a CSV file, whose first row fixes the columns."""
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, fieldnames=list(row))
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class RunFolder:
    """Predictions, checkpoints and metrics have WILDS' names, so that WILDS' tools read them."""

    def __init__(self, config: TrainConfig, path: str | Path | None = None) -> None:
        self.config = config
        self.path = Path(path or config.log_dir)
        self.summary = self.path / "summary.json"
        self.settings = self.path / "config.json"
        self.log = self.path / "log.txt"
        self.terms = self.path / "terms.csv"
        self.tensorboard = self.path / "tensorboard"
        fold = config.dataset_kwargs.get("fold")
        self._replicate = f"fold:{fold}" if config.dataset == "poverty" else f"seed:{config.seed}"

    def checkpoint(self, epoch: int | str) -> Path:
        """`epoch` is a number, "best" or "last"."""
        return self.path / f"{self.config.dataset}_{self._replicate}_epoch:{epoch}_model.pth"

    def predictions(self, split: str, epoch: int | str) -> Path:
        name = f"{self.config.dataset}_split:{split}_{self._replicate}_epoch:{epoch}_pred.csv"
        return self.path / name

    def metrics(self, split: str) -> Path:
        return self.path / f"{split}_eval.csv"

    def checkpoint_to_evaluate(self) -> Path:
        epoch = self.config.eval_epoch
        return self.checkpoint("best" if epoch is None else epoch)

    @property
    def resumes(self) -> bool:
        """Whether the run continues from a checkpoint."""
        return self.config.resume and self.checkpoint("last").exists()

    def check(self) -> None:
        """Refuse to start where that would destroy a run, or continue a different one."""
        config = self.config
        if any(path.is_file() for path in (self.path, *self.path.parents)):
            raise UserError(f"--log_dir {self.path} is a file, or lies in one. Name a folder.")
        if config.eval_only or config.overwrite:
            return
        if self.resumes:
            if config.icon is not None and (changes := self.changes()):
                raise UserError(
                    f"The run in {self.path} had other settings: {changes}. Resume it with those, "
                    f"or choose another --log_dir."
                )
        elif self.summary.exists():
            raise UserError(
                f"{self.path} holds a finished run. Choose another --log_dir, or replace it with "
                f"--overwrite."
            )
        elif self._holds_results():
            can_resume = self.checkpoint("last").exists()
            raise UserError(
                f"{self.path} holds the files of another run. Choose another --log_dir, "
                f"{'continue it with --resume, ' * can_resume}or replace it with --overwrite."
            )

    def check_inputs_survive(self, config: TrainConfig) -> None:
        """Refuse to start from weights that `begin` is about to remove."""
        doomed = set() if self.resumes else {path.resolve() for path in self._files_of_a_run()}
        for path in (config.pretrained_model_path, config.teacher_model_path):
            if path is not None and Path(path).resolve() in doomed:
                raise UserError(
                    f"This run reads {path}, and would replace it. Choose another --log_dir."
                )

    def changes(self, ignored: frozenset[str] = frozenset()) -> str:
        """How the folder's run differs from this config, in words; empty if it does not."""
        if not self.settings.exists():
            return f"it has no {self.settings.name}"
        stored = json.loads(self.settings.read_text(encoding="utf-8"))
        if stored["format"] > FORMAT:
            raise UserError(f"{self.settings} is in a newer format. Upgrade wilds-icon.")
        then, now = stored["config"], json.loads(json.dumps(self.config.to_flags(), default=str))
        return "; ".join(
            f"--{name} was {then[name]}, not {now[name]}"
            for name in sorted((then.keys() & now.keys()) - LAUNCH_FLAGS - ignored)
            if then[name] != now[name]
        )

    def begin(self) -> None:
        """Clear what an earlier run left, unless this one continues it."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.summary.unlink(missing_ok=True)
        if not self.resumes:
            if self.config.resume:
                logger.info("There is nothing to resume in %s, so the run starts.", self.path)
            for path in self._files_of_a_run():
                path.unlink(missing_ok=True)
        write_json(self.settings, {"config": self.config.to_flags()})

    def rewind(self, epoch: int) -> None:
        """Drop the rows that an interrupted run logged from this epoch on."""
        for path in self._tables():
            rows = [row for row in read_rows(path) if int(row["epoch"]) < epoch]
            with replacing(path) as aside:
                aside.touch()
                for row in rows:
                    append_row(aside, row)

    def _holds_results(self) -> bool:
        """A run of ours that stopped before its first checkpoint left nothing worth keeping."""
        return any(self.path.glob("*_epoch:*_model.pth" if self.settings.exists() else "*_epoch:*"))

    def _tables(self) -> list[Path]:
        # WILDS' loop writes SPLIT_algo.csv as well. Users' own CSV files have no `epoch` first.
        paths = [*self.path.glob("*_eval.csv"), *self.path.glob("*_algo.csv"), self.terms]
        return [path for path in paths if path.is_file() and path.read_bytes()[:6] == b"epoch,"]

    def _files_of_a_run(self) -> list[Path]:
        patterns = ("*_epoch:*_model.pth", "*_epoch:*_pred.*", "tensorboard/events.out.*")
        found = [path for pattern in patterns for path in self.path.glob(pattern)]
        return [*found, *self._tables(), self.log]

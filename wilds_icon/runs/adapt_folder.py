"""The folder of an `adapt` or `classic` run, and the guards against overwriting it."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from wilds_icon.config.adapt import BASELINE_FOLDER, AdaptConfig
from wilds_icon.data.readers.folders import is_path
from wilds_icon.errors import RUN_ADVICE, UserError, require_path
from wilds_icon.runs.checkpoints import previous_checkpoint, read_checkpoint, recover_checkpoint
from wilds_icon.runs.earlier_runs import shares_name_with_a_run
from wilds_icon.runs.folder import (
    PATH_FLAGS,
    RunFolder,
    read_config,
    read_summary,
    require_folder,
    stored_flags,
)
from wilds_icon.runtime import processes
from wilds_icon.runtime.files import (
    MODEL_FILE,
    files_of_model,
    refuse_to_overwrite_inputs,
    rewind_table,
)

CHECKPOINT_FILE = "checkpoint.pth"


class AdaptFolder(RunFolder):
    """`adapted` keeps the adapted model of a run that gives its baseline instead."""

    def __init__(self, config: AdaptConfig) -> None:
        super().__init__(config.folder, config.command, config.to_flags(), config.given)
        self.config = config
        self.checkpoint = self.path / CHECKPOINT_FILE
        self.model = self.path / MODEL_FILE
        self.adapted = self.path / "adapted.safetensors"
        self.predictions = self.path / "predictions.csv"
        self.epochs = self.path / "epochs.csv"
        self.cache = Path(config.cache_dir or self.path / "cache")

    @property
    def resumes(self) -> bool:
        """Whether training goes on from a checkpoint."""
        return self.config.resume and self.checkpoint.exists()

    @property
    def _continues(self) -> bool:
        """Whether this launch takes up the folder's run, finished or not."""
        begun = self.checkpoint, self.summary, self.path / BASELINE_FOLDER / CHECKPOINT_FILE
        return self.config.resume and any(map(Path.exists, begun))

    def baseline(self) -> "AdaptFolder":
        """Return the folder of the baseline. One that has begun keeps its own settings."""
        config = self.config.for_baseline()
        folder = AdaptFolder(config)
        begun = folder.summary, folder.checkpoint, previous_checkpoint(folder.checkpoint)
        stored = stored_flags(folder.path) if config.resume and self.config.has_baseline else None
        if stored is None or not any(map(Path.exists, begun)):
            return folder
        weights, dropout = {"source": stored["icon_source_weight"]}, stored["icon_dropout"]
        icon = replace(config.icon, weights=weights, dropout=dropout)
        return AdaptFolder(replace(config, icon=icon, select=stored["select"]))

    def with_baseline(self) -> list["AdaptFolder"]:
        """List this folder and, if the run trains one, its baseline's."""
        return [self, self.baseline()] if self.config.has_baseline else [self]

    def check(self) -> None:
        """Refuse to start where that would destroy a run or an input, or continue another run.

        A damaged checkpoint gives way to the one before it.
        """
        for each in (self, AdaptFolder(self.config.for_baseline())):
            each._refuse_to_overwrite_inputs()
        for each in self.with_baseline():
            if self.config.resume and not self.summary.exists():
                processes.on_main(partial(recover_checkpoint, each.checkpoint))
            each._check_own_files()

    def check_data(self, digest: str) -> None:
        """Refuse to continue a run with other data."""
        for each in self.with_baseline():
            stored = read_config(each.path) if each._continues else None
            if stored and stored["data"] != digest:
                raise UserError(
                    f"The labelled or the new data has changed since the run in {each.path} began."
                )

    def begin(self, digest: str) -> None:
        """Clear what an earlier run left, or what this one logged after its checkpoint."""
        baseline = self.baseline()
        if self.config.overwrite and read_config(baseline.path) is not None:
            baseline._clear()
        for each in self.with_baseline():
            each._begin_own_files(digest)

    def _files(self) -> list[Path]:
        results = [self.summary, self.checkpoint, self.model, self.predictions, self.epochs]
        results += [previous_checkpoint(self.checkpoint), self.adapted, self.path / "report.html"]
        return [path for path in [*results, *self.by_products(), self.settings] if path.exists()]

    def _clear(self) -> None:
        for path in self._files():
            path.unlink()

    def _refuse_to_overwrite_inputs(self) -> None:
        read = [*map(Path, self.config.input_paths)]
        if not shares_name_with_a_run(self.config):
            read += files_of_model(Path(self.config.model))
        refuse_to_overwrite_inputs(self._files(), read, self.flag)

    def _check_own_files(self) -> None:
        require_folder(self.path)
        require_folder(self.cache, "cache_dir")
        stored = read_config(self.path)
        if self._continues:
            began = stored and stored["config"]["model"]
            is_spelt_out = self.config.model in (f"./{began}", f"timm/{began}")
            self.require_same((*PATH_FLAGS, "model") if is_spelt_out else PATH_FLAGS)
            if stored is not None:
                self._require_same_class_names(stored)
        elif not self.config.overwrite:
            # A run of ours that ended before its first checkpoint left nothing of worth.
            is_ours = stored is not None and stored["command"] != "train"
            worth = [self.summary, self.checkpoint] if is_ours else self._files()
            if in_the_way := next(filter(Path.exists, worth), None):
                can_resume = self.checkpoint.exists() and not self.summary.exists()
                raise self.in_the_way(in_the_way, can_resume=can_resume)

    def _require_same_class_names(self, stored: dict[str, Any]) -> None:
        """Refuse another `--class_names` file. An older run records only whether it had one."""
        began, now = stored["config"].get("class_names"), self._class_names_digest()
        if (began is None) != (now is None) or stored.get("class_names", now) != now:
            raise UserError(
                f"The run in {self.path} began with other --class_names: "
                f"{f'{began}, as it was then' if began else 'none'}, not "
                f"{self.config.class_names or 'none'}. Give the same ones, or choose another "
                f"{self.flag}."
            )

    def _class_names_digest(self) -> str | None:
        if (path := self.config.class_names) is None:
            return None
        require_path(path)
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    def _begin_own_files(self, digest: str) -> None:
        record = self.new_config(ignored=(*PATH_FLAGS, "model")) | {
            "data": digest,
            "target": str(Path(self.config.target or "").absolute()),
            "class_names": self._class_names_digest(),
            "own_preprocessing": self.config.own_preprocessing,
        }
        if self.resumes and self.terms.exists():
            rewind_table(self.terms, 0, read_checkpoint(self.checkpoint)["training"]["steps_done"])
        self.start(record, self._files(), resumes=self.resumes)


def learnt_ids(run: Path, data: Any) -> set[str | int]:
    """Return the ids whose labels a run was given, if `data` is the path of that run's new data."""
    own = (read_config(run) or {}).get("target")
    is_own = own and is_path(data) and Path(own).resolve() == Path(data).resolve()
    if not (is_own and (run / "summary.json").exists()):
        return set()
    return set(read_summary(run).get("target_labels", ()))


def stored_target(run: Path) -> Path:
    """Find the new data that a run read: where it lay then, or by the same path from here."""
    stored = read_config(run)
    if stored is None or stored["command"] == "train":
        raise UserError(f"{run} is not a run of `adapt`. {RUN_ADVICE}")
    places = [Path(place) for place in (stored.get("target"), stored["config"]["target"]) if place]
    if found := next(filter(Path.exists, places), None):
        return found
    raise UserError(
        f"The run's new data was {places[-1]}, which is not there. Give it as --target."
    )

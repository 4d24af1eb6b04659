"""The folder of an `adapt` or `classic` run, and the guard against overwriting it."""

import hashlib
from dataclasses import replace
from pathlib import Path

from wilds_icon.errors import RUN_ADVICE, UserError, require_path
from wilds_icon.models.weights import read_checkpoint
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.earlier_runs import shares_name_with_a_run
from wilds_icon.storage.files import read_json, rewind_table, write_json
from wilds_icon.storage.folder import MODEL_FILE, Folder, differences, require_folder, stored_flags
from wilds_icon.storage.saving import previous
from wilds_icon.storage.sparing import files_of_model, spare_inputs

# The data is compared by its content, wherever it lies now.
PLACES = (
    "source",
    "target",
    "root",
    "log_root",
    "exp_name",
    "source_labels",
    "target_labels",
    "class_names",
)


class AdaptFolder(Folder):
    def __init__(self, config: AdaptConfig) -> None:
        super().__init__(config.log_dir, config.to_flags())
        self.config = config
        self.checkpoint = self.path / "checkpoint.pth"
        self.model = self.path / MODEL_FILE
        self.adapted = self.path / "adapted.safetensors"
        self.predictions = self.path / "predictions.csv"
        self.epochs = self.path / "epochs.csv"
        self.cache = Path(config.cache_dir or self.path / "cache")

    @property
    def resumes(self) -> bool:
        return self.config.resume and self.checkpoint.exists()

    @property
    def _continues(self) -> bool:
        """Whether the run is that of the folder, finished or not."""
        begun = Path(self.config.source_only().log_dir, self.checkpoint.name)
        return self.config.resume and any(
            file.exists() for file in (self.checkpoint, self.summary, begun)
        )

    @property
    def predates_own_preprocessing(self) -> bool:
        """Whether this launch continues a run that began before models were fed as they ask."""
        is_recorded = self._continues and self.settings.exists()
        return is_recorded and not read_json(self.settings).get("own_preprocessing")

    def source_only(self) -> "AdaptFolder":
        """Find the folder of the model of S alone.

        In older folders T chose that model's epoch, and in the oldest it has no dropout and a
        `source` weight of 1. Such a model resumes with the settings that it began with.
        """
        folder = AdaptFolder(self.config.source_only())
        begun = (folder.summary, folder.checkpoint, previous(folder.checkpoint))
        if not (self.config.resume and self.config.trains_source_only):
            return folder
        if not any(map(Path.exists, begun)):
            return folder
        config, stored = folder.config, stored_flags(folder.path) or {}
        icon = replace(config.icon, weights={"source": 1}, dropout=0.0)
        icon = config.icon if differences(stored, icon.to_flags()) else icon
        return AdaptFolder(replace(config, icon=icon, select=stored.get("select", config.select)))

    def _files(self) -> list[Path]:
        results = [self.summary, self.checkpoint, self.model, self.predictions, self.epochs]
        results += [previous(self.checkpoint), self.adapted, self.path / "report.html"]
        return [path for path in [*results, *self.by_products(), self.settings] if path.exists()]

    def spare_inputs(self) -> None:
        """Refuse to start if one of this folder's files is the run's data or its model."""
        read = [*map(Path, self.config.inputs)]
        if not shares_name_with_a_run(self.config):
            read += files_of_model(Path(self.config.model))
        spare_inputs(self._files(), read, self.place)

    def check(self) -> None:
        """Refuse to start where that would destroy a run, or continue a different one."""
        require_folder(self.path)
        require_folder(self.cache, "cache_dir")
        stored = stored_flags(self.path)
        if self._continues:
            began = (stored or {}).get("model")
            is_spelt_out = self.config.model in (f"./{began}", f"timm/{began}")
            self.require_same((*PLACES, "model") if is_spelt_out else PLACES)
            self._require_same_words()
        elif not self.config.overwrite:
            # A run of ours that ended before its first checkpoint left nothing of worth.
            ours = stored is not None and "source" in stored
            worth = [self.summary, self.checkpoint] if ours else self._files()
            if in_the_way := next(filter(Path.exists, worth), None):
                can_resume = self.checkpoint.exists() and not self.summary.exists()
                raise self.in_the_way(in_the_way, can_resume=can_resume)

    def _require_same_words(self) -> None:
        """Refuse other `--class_names`. An older run records only whether it had any."""
        if not self.settings.exists():
            return
        stored, now = read_json(self.settings), self._words_digest()
        began = stored["config"].get("class_names")
        if (began is None) != (now is None) or stored.get("class_names", now) != now:
            raise UserError(
                f"The run in {self.path} began with other --class_names: "
                f"{f'{began}, as it was then' if began else 'none'}, not "
                f"{self.config.class_names or 'none'}. Give the same ones, or choose another "
                f"{self.place}."
            )

    def _words_digest(self) -> str | None:
        if (path := self.config.class_names) is None:
            return None
        require_path(path)
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    def check_data(self, digest: str) -> None:
        if (
            self._continues
            and self.settings.exists()
            and read_json(self.settings)["data"] != digest
        ):
            raise UserError(f"S or T has changed since the run in {self.path} began.")

    def clear(self) -> None:
        for path in self._files():
            path.unlink()

    def begin(self, digest: str) -> None:
        """Clear what an earlier run left, or what this one logged after its checkpoint."""
        if not self.resumes:
            self.note_fresh_start()
            self.clear()
        elif self.terms.exists():
            rewind_table(self.terms, 0, read_checkpoint(self.checkpoint)["training"]["steps_done"])
        self.path.mkdir(parents=True, exist_ok=True)
        target = str(Path(self.config.target).absolute())
        read = {"data": digest, "target": target, "class_names": self._words_digest()}
        own = self.config.own_preprocessing
        write_json(self.settings, {"config": self.flags, **read, "own_preprocessing": own})


def stored_target(run: Path) -> Path:
    """Find the new data that a run read: where it lay then, or by the same path from here."""
    if "target" not in (stored_flags(run) or {}):
        raise UserError(f"{run} is not a run of `adapt`. {RUN_ADVICE}")
    stored = read_json(run / "config.json")
    places = [Path(place) for place in (stored.get("target"), stored["config"]["target"]) if place]
    if found := next(filter(Path.exists, places), None):
        return found
    raise UserError(
        f"The run's new data was {places[-1]}, which is not there. Give it as --target."
    )

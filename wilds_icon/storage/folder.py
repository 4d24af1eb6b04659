"""What every run's folder has in common, and how two launches of a run are compared."""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from wilds_icon.errors import UserError
from wilds_icon.method.terms import terms_in
from wilds_icon.settings.former import unrecorded_umap
from wilds_icon.settings.layers import command_recipe, former_values
from wilds_icon.settings.train import PLAIN_TUNING
from wilds_icon.storage.files import FORMAT

TERMS_FILE, TENSORBOARD, MODEL_FILE = "terms.csv", "tensorboard", "model.safetensors"
# Settings that may differ between two launches of the same run.
LAUNCH_FLAGS = frozenset({
    "resume", "overwrite", "dry_run", "log_dir", "root_dir", "wilds_dir", "download", "device",
    "progress_bar", "log_every", "eval_only", "eval_epoch", "workers", "cache_dir", "print_freq",
    "compile", "checkpoint_minutes", "trial", "use_wandb", "wandb_kwargs", "wandb_api_key_path",
    "pass_batch_size", "estimate",
})  # fmt: skip
# What a run had in effect if it is older than the flag, and so does not record it.
BEFORE_THE_FLAG = {
    "align": False, "verdict": False, "freeze_backbone": False, "gradient_accumulation_steps": 1,
    "icon_balanced": False, "icon_consistency_detached": True, **PLAIN_TUNING,
    **command_recipe("adapt").former[0].values,
}  # fmt: skip
# The same among the arguments of a DataLoader: they decide how fast batches come, and not which.
LOADER_FLAGS = ("loader_kwargs", "unlabeled_loader_kwargs")
LAUNCH_LOADER_KWARGS = frozenset({
    "num_workers", "pin_memory", "pin_memory_device", "prefetch_factor", "persistent_workers",
    "timeout", "multiprocessing_context",
})  # fmt: skip
logger = logging.getLogger(__name__)


class Folder:
    """The files that any command's run has. `flags` are the settings of this launch."""

    def __init__(self, path: str | Path, flags: Mapping[str, Any]) -> None:
        self.path, self.flags = Path(path), json.loads(json.dumps(flags, default=str))
        self.summary = self.path / "summary.json"
        self.settings = self.path / "config.json"
        self.evidence = self.path / "evidence.json"
        self.terms = self.path / TERMS_FILE

    def by_products(self) -> list[Path]:
        """List the files that are about a run, and go when it is replaced."""
        events = (self.path / TENSORBOARD).glob("events.out.*")
        return [self.evidence, self.terms, *events]

    def changes(self, ignored: Collection[str] = ()) -> str:
        """Say how the run that the folder records differs from this launch."""
        return differences(stored_flags(self.path) or {}, self.flags, ignored)

    def require_same(self, ignored: Collection[str] = ()) -> None:
        if changes := self.changes(ignored):
            raise UserError(
                f"The run in {self.path} had other settings: {changes}. Give the same ones, or "
                f"choose another {self.place}."
            )

    def in_the_way(self, file: Path, *, can_resume: bool) -> UserError:
        """Return the error for a file that this launch would replace."""
        return UserError(
            f"{self.path} already holds {file.name}. Choose another {self.place}, "
            f"{'continue that run with --resume, ' * can_resume}or add --overwrite."
        )

    @property
    def place(self) -> str:
        """What a message calls the folder. `classic` has no --log_dir."""
        return "--exp-name" if "exp_name" in self.flags else "--log_dir"

    def note_fresh_start(self) -> None:
        if self.flags["resume"]:
            logger.info("There is nothing to resume in %s, so the run starts.", self.path)


def require_folder(log_dir: Path, flag: str = "log_dir") -> None:
    if any(path.is_file() for path in (log_dir, *log_dir.parents)):
        raise UserError(f"--{flag} {log_dir} is a file, or lies in one. Name a folder.")


def stored_flags(folder: Path) -> dict[str, Any] | None:
    """The flags in a run's config.json, unless that is missing or is somebody else's file."""
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes())
        version, flags = stored["format"], stored["config"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    if version != FORMAT:
        raise UserError(f"{path} is in the format {version}. Upgrade wilds-icon.")
    return flags


def as_it_ran(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings that are newer than a run of `train`, with the values that it had."""
    return BEFORE_THE_FLAG | former_values(stored) | unrecorded_umap(stored) | dict(stored)


def differences(
    then: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str] = ()
) -> str:
    """How the settings of two launches differ, in words. It is empty for the same run."""
    then, now = _lasting({**BEFORE_THE_FLAG, **then} if then else then), _lasting(now)
    # A user's term that only one launch has is off in the other.
    if terms_in(then) and terms_in(now):
        off = {f"icon_{term}_weight": 0.0 for term in terms_in(then | now)}
        then, now = off | then, off | now
    if not (then.get("icon_umap_dim") or now.get("icon_umap_dim")):
        ignored = [*ignored, "icon_umap_components"]
    return "; ".join(
        f"--{name} was {then[name]}, not {now[name]}"
        for name in sorted((then.keys() & now.keys()) - set(ignored))
        if then[name] != now[name]
    )


def _lasting(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that every launch of a run must share."""
    lasting = {name: value for name, value in flags.items() if name not in LAUNCH_FLAGS}
    for name in lasting.keys() & LOADER_FLAGS:
        lasting[name] = {k: v for k, v in lasting[name].items() if k not in LAUNCH_LOADER_KWARGS}
    return lasting

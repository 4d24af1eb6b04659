"""What every run's folder has in common, and how two launches of a run are compared."""

import json
import logging
import math
import platform
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from wilds_icon import __version__
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.method.terms import terms_in
from wilds_icon.runs.upgrade import upgrade
from wilds_icon.runtime.files import (
    TENSORBOARD,
    TERMS_FILE,
    read_json,
    read_rows,
    require_known_format,
    write_json,
)

# Settings that may differ between two launches of the same run.
LAUNCH_FLAGS = frozenset({
    "resume", "overwrite", "dry_run", "log_dir", "root_dir", "wilds_dir", "download", "device",
    "progress_bar", "log_every", "eval_only", "eval_epoch", "workers", "cache_dir", "print_freq",
    "compile", "checkpoint_minutes", "trial", "use_wandb", "wandb_kwargs", "wandb_api_key_path",
    "pass_batch_size", "estimate",
})  # fmt: skip
# These flags are paths. The data is compared by its content, wherever it lies now.
PATH_FLAGS = (
    "source", "target", "root", "log_root", "exp_name", "source_labels", "target_labels",
    "class_names",
)  # fmt: skip
# Some arguments of a DataLoader may differ too: they decide how fast batches come, and not which.
LOADER_FLAGS = ("loader_kwargs", "unlabeled_loader_kwargs")
LAUNCH_LOADER_KWARGS = frozenset({
    "num_workers", "pin_memory", "pin_memory_device", "prefetch_factor", "persistent_workers",
    "timeout", "multiprocessing_context",
})  # fmt: skip
# Each replicate of a setting may have weights of its own here.
WEIGHTS = ("teacher_model_path", "pretrained_model_path")
Metrics = dict[str, float | None]
LIBRARIES = ("torch", "torchvision", "wilds", "accelerate", "transformers", "numpy", "pandas")

logger = logging.getLogger(__name__)


class RunFolder:
    """The files that any command's run has.

    `flags` are the settings of this launch, and `given` names those that the user set.
    """

    def __init__(
        self, path: str | Path, command: str, flags: Mapping[str, Any], given: Collection[str]
    ) -> None:
        self.path, self.command, self.given = Path(path), command, given
        self.flags = as_json(flags)
        self.summary = self.path / "summary.json"
        self.settings = self.path / "config.json"
        self.evidence = self.path / "evidence.json"
        self.terms = self.path / TERMS_FILE
        self.flag = "--exp-name" if command == "classic" else "--log_dir"  # for messages

    def by_products(self) -> list[Path]:
        """List the files that are about a run, and go when it is replaced."""
        events = (self.path / TENSORBOARD).glob("events.out.*")
        return [self.evidence, self.terms, *events]

    def changes(self, ignored: Collection[str] = ()) -> str:
        """Say how the run that the folder records differs from this launch."""
        return differences(stored_flags(self.path) or {}, self.flags, ignored)

    def require_same(self, ignored: Collection[str] = ()) -> None:
        """Refuse to continue a run that had other settings."""
        if changes := self.changes(ignored):
            raise UserError(
                f"The run in {self.path} had other settings: {changes}. Give the same ones, or "
                f"choose another {self.flag}."
            )

    def in_the_way(self, file: Path, *, can_resume: bool) -> UserError:
        """Return the error for a file that this launch would replace."""
        return UserError(
            f"{self.path} already holds {file.name}. Choose another {self.flag}, "
            f"{'continue that run with --resume, ' * can_resume}or add --overwrite."
        )

    def start(self, config: Mapping[str, Any], earlier: Iterable[Path], *, resumes: bool) -> None:
        """Write config.json. Unless the run `resumes`, first remove an `earlier` run's files."""
        if not resumes:
            if self.flags["resume"]:
                logger.info("There is nothing to resume in %s, so the run starts.", self.path)
            for path in earlier:
                path.unlink(missing_ok=True)
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.settings, config)

    def new_config(self, ignored: Collection[str] = ()) -> dict[str, Any]:
        """Return the content of config.json. A run that goes on keeps its first `given` flags."""
        stored = read_config(self.path) if self.flags["resume"] else None
        given = stored["given"] if stored and not self.changes(ignored) else sorted(self.given)
        return {"command": self.command, "config": self.flags, "given": given}

    def summary_head(self, loop: str, dataset: str, *libraries: str) -> dict[str, Any]:
        """Return what every summary starts with: what ran, and on which versions."""
        versions = {"wilds_icon": __version__, "python": platform.python_version()}
        return {
            "command": self.command,
            "loop": loop,
            "algorithm": self.flags["algorithm"],
            "dataset": dataset,
            "seed": self.flags["seed"],
            "config": self.flags,
            "versions": versions | {name: version(name) for name in (*LIBRARIES, *libraries)},
        }


def require_folder(log_dir: Path, flag: str = "log_dir") -> None:
    if any(path.is_file() for path in (log_dir, *log_dir.parents)):
        raise UserError(f"--{flag} {log_dir} is a file, or lies in one. Name a folder.")


def read_config(folder: Path) -> dict[str, Any] | None:
    """Read and upgrade a run's config.json. Return None if it is missing, or is not ours."""
    path = folder / "config.json"
    try:
        stored = json.loads(path.read_bytes())
        require_known_format(path, stored["format"])
        return upgrade(stored)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def stored_flags(folder: Path) -> dict[str, Any] | None:
    """Return the settings of the run in a folder, or None if it holds none."""
    stored = read_config(folder)
    return stored and stored["config"]


def read_summary(folder: Path) -> dict[str, Any]:
    """Read and upgrade the summary.json of a finished run."""
    path = folder / "summary.json"
    with as_user_error(f"{path} is damaged, or is not a summary of ours", KeyError):
        return upgrade(read_json(path))


def as_json(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as they would come back from a file."""
    return json.loads(json.dumps(flags, default=str))


def values_to_keep(
    stored: Mapping[str, Any],
    given: Collection[str],
    resolve: Callable[[Mapping[str, Any]], Mapping[str, Any]],
) -> dict[str, Any]:
    """Find the defaults with which a stored run began, where this launch would have others.

    `given` names this launch's flags. `resolve` returns its settings, with some values added.
    One value may decide another's default, so this asks until nothing more differs.
    """
    then, kept = stored["config"], dict[str, Any]()
    open_names = stored["defaults"] - set(given)
    while more := (_changed(then, as_json(resolve(kept))).keys() & open_names) - kept.keys():
        # The recipe decides many other defaults, which then need not be kept one by one.
        kept |= {name: then[name] for name in sorted(more & {"recipe"} or more)}
    return kept


def differences(
    then: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str] = ()
) -> str:
    """Say how the settings of two launches differ. The text is empty for the same run."""
    return "; ".join(
        f"--{name} was {before}, not {after}"
        for name, (before, after) in sorted(_changed(then, now).items())
        if name not in ignored
    )


def _changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each setting that differs, among those that decide the result."""
    then, now = _lasting(then), _lasting(now)
    # A user's term that only one launch has is off in the other.
    if terms_in(then) and terms_in(now):
        off = {f"icon_{term}_weight": 0.0 for term in terms_in(then | now)}
        then, now = off | then, off | now
    if not (then.get("icon_umap_dim") or now.get("icon_umap_dim")):
        then.pop("icon_umap_components", None)
    return {x: (then[x], now[x]) for x in then.keys() & now.keys() if then[x] != now[x]}


def _lasting(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that every launch of a run must share."""
    lasting = {name: value for name, value in flags.items() if name not in LAUNCH_FLAGS}
    for name in lasting.keys() & LOADER_FLAGS:
        lasting[name] = {k: v for k, v in lasting[name].items() if k not in LAUNCH_LOADER_KWARGS}
    return lasting


def metrics_by_epoch(path: Path) -> dict[int, Metrics]:
    """The content of a SPLIT_eval.csv, if there is one."""
    rows = read_rows(path) if path.exists() else []
    history: dict[int, Metrics] = {}
    for row in rows:  # a later row for the same epoch comes from --eval_only
        history.setdefault(int(row.pop("epoch")), {k: _number(v) for k, v in row.items()})
    return history


def _number(text: str) -> float | None:
    """JSON has no NaN, which WILDS gives for an empty group. Some of its metrics are tensors."""
    value = float(text.removeprefix("tensor(").split(",")[0].removesuffix(")") or "nan")
    return value if math.isfinite(value) else None

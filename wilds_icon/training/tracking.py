"""Sends a run's curves to TensorBoard and, with `--use_wandb`, to Weights & Biases."""

import inspect
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from wilds_icon import processes
from wilds_icon.errors import UserError, as_user_error, require_path
from wilds_icon.storage.folder import TENSORBOARD

PROJECT = "wilds-icon"
MODES_WITHOUT_LOGIN = ("offline", "dryrun", "disabled")


def require_tracker(flags: Mapping[str, Any]) -> None:
    """Log in for `--use_wandb` at the start of a run, or refuse the flag if it could not work."""
    if not flags.get("use_wandb"):
        return
    if find_spec("wandb") is None:
        raise UserError("--use_wandb needs wandb. Run `pip install wandb`, or leave it out.")
    if path := flags.get("wandb_api_key_path"):
        require_path(path, "Check --wandb_api_key_path.")
        os.environ["WANDB_API_KEY"] = Path(path).read_text(encoding="utf-8").strip()
    # Only WILDS' loop logs a run that does not train.
    if not flags.get("eval_only") or flags.get("loop") == "wilds":
        processes.on_main(lambda: _log_in(flags.get("wandb_kwargs") or {}))


def _log_in(kwargs: Mapping[str, Any]) -> None:
    """Check the arguments for `wandb.init` and, unless the run is offline, the user's key."""
    import wandb

    with as_user_error("Weights & Biases cannot take these --wandb_kwargs"):
        inspect.signature(wandb.init).bind(**kwargs)
    advice = "Run `wandb login`, give --wandb_api_key_path, or set WANDB_MODE=offline"
    with as_user_error(f"Cannot log in to Weights & Biases. {advice}", wandb.Error):
        if (kwargs.get("mode") or wandb.setup().settings.mode) not in MODES_WITHOUT_LOGIN:
            wandb.login(verify=True)


class Trackers:
    """Opens the trackers that a run's flags ask for. They hide what was logged from `step` on."""

    def __init__(self, folder: Path, flags: Mapping[str, Any], step: int) -> None:
        # WILDS' loop opens a run of Weights & Biases itself.
        wanted = flags.get("use_wandb") and flags.get("loop") != "wilds"
        self._others = _wandb(folder, flags) if wanted else []
        self._board = SummaryWriter(str(folder / TENSORBOARD), purge_step=step)

    def log(self, figures: Mapping[str, float], step: int) -> None:
        for name, value in figures.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        for tracker in self._others:
            tracker.log(dict(figures), step=step)

    def close(self) -> None:
        self._board.close()
        for tracker in self._others:
            tracker.finish()


def _wandb(folder: Path, flags: Mapping[str, Any]) -> list[Any]:
    """Start a run through Accelerate. `--wandb_kwargs` go to `wandb.init`, as in WILDS."""
    from wandb import Error

    kwargs = {"dir": str(folder), "config": dict(flags), **(flags.get("wandb_kwargs") or {})}
    project = kwargs.pop("project", os.environ.get("WANDB_PROJECT", PROJECT))
    accelerator = processes.accelerator(log_with="wandb")
    with as_user_error("Cannot start Weights & Biases. Try WANDB_MODE=offline", Error):
        accelerator.init_trackers(project, init_kwargs={"wandb": kwargs})
    return list(accelerator.trackers)

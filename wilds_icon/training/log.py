"""Logs the loss's terms to terms.csv, TensorBoard and Weights & Biases, and stops on a NaN."""

import inspect
import logging
import math
import os
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wilds_icon.errors import DivergedError, UserError, as_user_error, require_path, writing
from wilds_icon.method.objective import Loss
from wilds_icon.runtime import processes
from wilds_icon.runtime.files import TENSORBOARD, TERMS_FILE, append_row

PROJECT = "wilds-icon"
MODES_WITHOUT_LOGIN = ("offline", "dryrun", "disabled")

logger = logging.getLogger(__name__)


def diverged(figures: Mapping[str, float], epoch: int) -> DivergedError:
    """Return the error for a batch whose loss is not finite, which names the terms at fault."""
    bad = [name for name, x in figures.items() if name != "objective" and not math.isfinite(x)]
    terms = ", ".join(bad) or "objective"
    return DivergedError(f"The loss stopped being finite in epoch {epoch}. Terms: {terms}.")


def require_finite(what: str, tensors: Iterable[Tensor], epoch: int) -> None:
    """Raise if a tensor is not finite. No later loss would show that after an epoch's end."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DivergedError(f"The model's {what} stopped being finite in epoch {epoch}.")


class TrainingLog:
    """Collects each batch's figures on the device, and writes their means every few steps.

    An epoch's last row comes before its checkpoint, so a run that diverged saves nothing more.
    Without a folder, nothing is written. A caller that opens Weights & Biases itself passes
    `opens_wandb=False`.
    """

    def __init__(
        self, folder: Path | None, flags: Mapping[str, Any], *, opens_wandb: bool = True
    ) -> None:
        self.folder, self._flags = folder, flags
        self._wandb = opens_wandb and bool(flags.get("use_wandb"))
        self.latest: dict[str, float] = {}
        self._names: list[str] = []
        self._pending: list[Tensor] = []
        self._trackers: Trackers | None = None

    def state_dict(self, epoch: int) -> dict[str, Any]:
        """Return the figures that are not yet in a row, or raise if the run has diverged."""
        pending = list(self._checked(epoch)) if self._pending else []
        return {"names": self._names, "pending": pending, "latest": self.latest}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        self._names, self.latest = state["names"], state["latest"]
        self._pending = [figures.to(device) for figures in state["pending"]]

    def _checked(self, epoch: int) -> Tensor:
        batches = torch.stack(self._pending).cpu()
        if len(bad := batches[~batches.isfinite().all(1)]):
            raise diverged(dict(zip(self._names, bad[0].tolist(), strict=True)), epoch)
        return batches

    def record(self, loss: Loss) -> None:
        figures = {**loss.terms, "objective": loss.total, **loss.health}
        self._names = list(figures)
        self._pending.append(torch.stack(list(figures.values())).detach())

    def write(self, epoch: int, step: int) -> None:
        """Log the means since the last row. `step` counts optimiser steps from the run's start."""
        batches, self._pending = self._checked(epoch), []
        self.latest = dict(zip(self._names, batches.mean(0).tolist(), strict=True))
        if processes.rank() > 0 or self.folder is None:
            return
        append_row(self.folder / TERMS_FILE, {"epoch": epoch, "step": step, **self.latest})
        shown = "  ".join(f"{name} {value:.4f}" for name, value in self.latest.items())
        logger.debug("Epoch %d, step %d: %s", epoch, step, shown)
        self._track("train", self.latest, step, hide_from=step)

    def write_scores(self, split: str, scores: Mapping[str, float], step: int) -> None:
        """Send an evaluation's finite scores to the trackers."""
        if processes.rank() == 0:
            finite = {name: float(x) for name, x in scores.items() if math.isfinite(x)}
            self._track(split, finite, step, hide_from=step + 1)

    def _track(self, group: str, figures: Mapping[str, float], step: int, hide_from: int) -> None:
        if self.folder is None:
            return
        with writing(self.folder / TENSORBOARD):
            self._trackers = self._trackers or Trackers(
                self.folder, self._flags, hide_from, wandb=self._wandb
            )
            self._trackers.log({f"{group}/{name}": x for name, x in figures.items()}, step)

    def close(self) -> None:
        """End the trackers' threads and close their files. A later `write` opens new ones."""
        trackers, self._trackers = self._trackers, None
        if trackers is not None:
            trackers.close()


def require_tracker(flags: Mapping[str, Any], *, logs_evaluations: bool = False) -> None:
    """Log in for `--use_wandb` at the start of a run, or refuse the flag if it could not work.

    A run that only evaluates needs no login, unless its loop `logs_evaluations`.
    """
    if not flags.get("use_wandb"):
        return
    if find_spec("wandb") is None:
        raise UserError("--use_wandb needs wandb. Run `pip install wandb`, or leave it out.")
    if path := flags.get("wandb_api_key_path"):
        require_path(path, "Check --wandb_api_key_path.")
        os.environ["WANDB_API_KEY"] = Path(path).read_text(encoding="utf-8").strip()
    if logs_evaluations or not flags.get("eval_only"):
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
    """Writes to TensorBoard and, with `wandb`, to Weights & Biases.

    TensorBoard hides what an earlier launch logged from `step` on.
    """

    def __init__(self, folder: Path, flags: Mapping[str, Any], step: int, *, wandb: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._others = _wandb(folder, flags) if wandb else []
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

"""Logs every term and the health of the pairs, and ends a run whose loss is not finite."""

from functools import cached_property

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from wilds_icon.errors import DivergedError
from wilds_icon.method.objective import Loss
from wilds_icon.training.folder import RunFolder, append_row


class Monitor:
    """Keeps each batch's figures on the device, and reads them only to write a row.

    An epoch's last row comes before its checkpoint, so a run that diverged saves nothing more.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.latest: dict[str, float] = {}
        self._names: list[str] = []
        self._pending: list[Tensor] = []

    @cached_property
    def _board(self) -> SummaryWriter:
        return SummaryWriter(str(self.folder.tensorboard))

    def record(self, loss: Loss) -> None:
        figures = {**loss.terms, "objective": loss.total, **loss.health}
        self._names = list(figures)
        self._pending.append(torch.stack(list(figures.values())).detach())

    def write(self, epoch: int, step: int) -> None:
        """Log the means since the last row. `step` counts optimiser steps from the run's start."""
        batches, self._pending = torch.stack(self._pending).cpu(), []
        bad = ~batches.isfinite()
        if bad.any():
            first = dict(zip(self._names, bad[bad.any(1)][0].tolist(), strict=True))
            terms = [name for name, is_bad in first.items() if is_bad and name != "objective"]
            where = ", ".join(terms) or "their weighted sum"
            raise DivergedError(f"The loss stopped being finite in epoch {epoch}. Terms: {where}.")
        self.latest = dict(zip(self._names, batches.mean(0).tolist(), strict=True))
        append_row(self.folder.terms, {"epoch": epoch, "step": step, **self.latest})
        for name, value in self.latest.items():
            self._board.add_scalar(f"train/{name}", value, step)
        self._board.flush()

"""Passes over a whole domain, and the features of a frozen backbone, which are computed once."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from wilds_icon import processes
from wilds_icon.adapting.batches import InOrder, Inputs, loaded
from wilds_icon.devices import to_device
from wilds_icon.errors import blaming
from wilds_icon.method.config import View
from wilds_icon.training.files import replacing

# A CPU is fastest on a few images at a time: larger activations are mapped anew for each layer.
CPU_PIXELS = 8 * 224 * 224
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Passes:
    """Runs a module over a domain in evaluation mode.

    The plain view is always in float32, so that a run, `predict` and an export agree.
    """

    device: torch.device
    workers: int = 0
    progress_bar: bool = False
    bfloat16: bool = False

    @torch.no_grad()
    def __call__(
        self,
        module: nn.Module,
        inputs: Inputs,
        rows: np.ndarray | None = None,
        views: Sequence[View] = ("plain",),
    ) -> Tensor:
        """The module's outputs, (views, rows, width), on the CPU."""
        batches = InOrder(inputs, np.arange(len(inputs)) if rows is None else rows, views)
        was_training, outputs, done = module.training, torch.empty(0), 0
        processes.share_buffers(module.eval())
        own = processes.block(len(batches))
        quiet = not self.progress_bar or processes.rank() > 0
        for batch in tqdm(loaded(batches, self.workers, own), leave=False, disable=quiet):
            found = torch.stack(
                [self._apply(module, *pair) for pair in zip(batch, views, strict=True)]
            )
            if not done:  # one block: many small ones between large batches fragment the heap
                outputs = torch.empty(len(views), len(own) * found.shape[1], found.shape[2])
            outputs[:, done : done + found.shape[1]] = found
            done += found.shape[1]
        module.train(was_training)
        blocks = processes.collect([outputs[:, :done]] if done else [])
        return torch.cat([part for block in blocks for part in block], dim=1)

    def _apply(self, module: nn.Module, inputs: Tensor, view: View) -> Tensor:
        inputs = to_device(inputs, self.device)
        coarse = self.bfloat16 and view != "plain"
        # Without a backward pass, a CPU gains from this layout in float32 too.
        if inputs.dim() == 4 and (coarse or inputs.is_cpu):
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=coarse):
            if inputs.is_cpu and inputs.dim() == 4:
                parts = inputs.split(max(CPU_PIXELS // inputs[0, 0].numel(), 1))
                return torch.cat([module(part) for part in parts]).float()
            return module(inputs).float()


@dataclass(frozen=True)
class FrozenInputs:
    """Features, (views, rows, width). The first view is the plain one, which serves as the weak."""

    features: Tensor

    def __len__(self) -> int:
        return self.features.shape[1]

    def batch(self, rows: Sequence[int], views: Sequence[View], seeds: np.ndarray) -> list[Tensor]:
        strong = 1 + seeds.astype(np.int64) % max(len(self.features) - 1, 1)
        return [self.features[strong if view == "strong" else 0, rows] for view in views]


def frozen(
    backbone: nn.Module, inputs: Inputs, strong_views: int, passes: Passes, cache: Path, key: Any
) -> FrozenInputs:
    """A domain's features, from the cache if it has those of the same weights and `key`."""
    digest = hashlib.sha256(
        json.dumps([key, strong_views, passes.bfloat16 and strong_views]).encode()
    )
    for weight in backbone.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    path = cache / f"features_{digest.hexdigest()[:24]}.safetensors"
    cached = None
    with suppress(FileNotFoundError, SafetensorError):  # a crash may have left it cut short
        cached = load_file(path)["features"]
    if all(processes.collect(cached is not None)) and cached is not None:
        return FrozenInputs(cached)
    views: list[View] = ["plain"]
    views += ["strong"] * strong_views
    logger.info("Computing the features of %d samples, in %d views.", len(inputs), len(views))
    features = passes(backbone, inputs, views=views)
    processes.on_main(lambda: _keep(features, path))
    return FrozenInputs(features)


def _keep(features: Tensor, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as aside, blaming(f"Cannot write {path}", SafetensorError):
        save_file({"features": features}, aside)

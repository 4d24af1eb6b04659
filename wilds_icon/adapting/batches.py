"""A run's batches. Each is a function of the seed and the step, whichever process makes it."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from wilds_icon import processes
from wilds_icon.data.loaders import SOURCE, TARGET, Batch, as_is
from wilds_icon.inputs.views import batched
from wilds_icon.method.config import IconConfig, View
from wilds_icon.signals import spare_worker

EVALUATION_BATCH = 32


class Inputs(Protocol):
    """One domain, as the network takes it."""

    def __len__(self) -> int: ...

    def batch(self, rows: Sequence[int], views: Sequence[View], seeds: np.ndarray) -> list[Tensor]:
        """These rows in each view. A row's augmentation depends on its seed alone."""


@dataclass(frozen=True)
class RawInputs:
    """Images or texts, which are read and augmented anew each time."""

    contents: Sequence[Any]
    views: Callable[[Any, Sequence[View]], list[Tensor]]

    def __len__(self) -> int:
        return len(self.contents)

    def batch(self, rows: Sequence[int], views: Sequence[View], seeds: np.ndarray) -> list[Tensor]:
        samples = []
        for row, seed in zip(rows, seeds.tolist(), strict=True):
            random.seed(seed)  # timm's RandAugment draws from this and from NumPy
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            samples.append(self.views(self.contents[row], views))
        return [batched(view) for view in zip(*samples, strict=True)]


@lru_cache(maxsize=4)
def _shuffled(size: int, *key: int) -> np.ndarray:
    return np.random.default_rng(key).permutation(size)


@dataclass(frozen=True)
class Steps(Dataset[list[Batch]]):
    """Each step's batch of S and, unless the objective ignores it, of T.

    A domain is reshuffled when too few rows are left for a batch. `source_rows` are those of S
    that are not held out.
    """

    source: Inputs
    source_rows: np.ndarray
    labels: np.ndarray
    target: Inputs
    icon: IconConfig
    batch_size: int
    seed: int
    standing: tuple[int, int] = field(default_factory=processes.standing)

    def __getitem__(self, step: int) -> list[Batch]:
        views = self.icon.source_views
        if self.icon.is_baseline and not self.icon.single_view:
            views = ("strong" if step % 2 else "weak",)  # so that it sees what ICON sees
            if self.icon.target_views and len(self.target) == 1:
                views = ("weak", "strong")  # BatchNorm cannot take T's one sample alone in a view
        rows = self.source_rows[self._rows(SOURCE, len(self.source_rows), step)]
        source = self._batch(SOURCE, self.source, rows, views, step)
        batches = [source._replace(labels=torch.from_numpy(self.labels[rows]))]
        if self.icon.target_views:
            rows = self._rows(TARGET, len(self.target), step)
            batches.append(self._batch(TARGET, self.target, rows, self.icon.target_views, step))
        return batches

    def _rows(self, domain: int, count: int, step: int) -> np.ndarray:
        size = min(self.batch_size, count)
        lap, place = divmod(step, count // size)
        return _shuffled(count, self.seed, domain, lap)[place * size : (place + 1) * size]

    def _batch(
        self, domain: int, inputs: Inputs, rows: Any, views: Sequence[View], step: int
    ) -> Batch:
        seeds = np.random.SeedSequence([self.seed, domain, step]).generate_state(len(rows))
        own = processes.shard(len(rows), self.standing)
        made = inputs.batch(rows[own], views, seeds[own])
        return Batch(dict(zip(views, made, strict=True)), torch.from_numpy(rows))


@dataclass(frozen=True)
class InOrder(Dataset[list[Tensor]]):
    """Some rows once, as batches in these views. No run's seed changes them."""

    inputs: Inputs
    rows: np.ndarray
    views: Sequence[View] = ("plain",)

    def __len__(self) -> int:
        return -(-len(self.rows) // EVALUATION_BATCH)

    def __getitem__(self, number: int) -> list[Tensor]:
        rows = self.rows[number * EVALUATION_BATCH : (number + 1) * EVALUATION_BATCH]
        return self.inputs.batch(rows.tolist(), self.views, rows)


def loaded(batches: Dataset[Any], workers: int, numbers: Iterable[int]) -> DataLoader[Any]:
    """Make the batches with these numbers ahead of their use."""
    return DataLoader(
        batches,
        batch_size=None,
        sampler=numbers,
        collate_fn=as_is,
        worker_init_fn=spare_worker,
        num_workers=workers,
        pin_memory=torch.cuda.is_available(),
    )

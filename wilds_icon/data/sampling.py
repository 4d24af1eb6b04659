"""Chooses rows: those of each training batch, and those that are held out.

A batch depends only on the run's seed and on its place in the run. So it is the same in any loop
and any loader worker, and a run can resume at any batch without a stored random state.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from torch import Tensor

from wilds_icon.data.batches import SOURCE, Batch, BatchRequest, TrainingData
from wilds_icon.method.config import IconConfig, View
from wilds_icon.runtime import processes

# These parts of an epoch have seeds of their own, as SOURCE and TARGET do.
IN_ORDER, STEP, GIVEN = 2, 3, 4
GIVEN_IN_BATCH = 16
# Balancing draws a row at most about this often in a pass, or a tiny class would fill every batch.
MOST_REPEATS = 25

logger = logging.getLogger(__name__)


class BatchSampler(Protocol):
    """Decides which rows make up each batch, and in which views."""

    @property
    def n_batches(self) -> int:
        """The number of batches in an epoch."""

    @property
    def n_given(self) -> int:
        """The number of rows at the end of each batch of new data that the user labelled."""

    def requests(
        self, domain: int, epoch: int, first: int, balance_by: Tensor | None
    ) -> Iterator[BatchRequest]:
        """Request an epoch's batches, from number `first` on.

        `balance_by` has a class for each row. If it is given, each class is drawn equally often.
        """

    def stage(self, epoch: int, number: int) -> tuple[int, ...]:
        """Return the numbers from which this batch's seed for dropout is derived."""

    def in_order(self, domain: int, epoch: int, rows: np.ndarray | None) -> Iterable[Batch]:
        """Load a domain once, in the view that is relabelled and embedded."""


@dataclass(frozen=True)
class CyclingSampler:
    """Draws a set number of batches in each epoch, as the paper does outside WILDS.

    Each domain is reshuffled when too few of its rows are left for a batch.
    """

    data: TrainingData
    icon: IconConfig
    seed: int
    n_batches: int
    batch_size: int

    @property
    def n_given(self) -> int:
        return 0 if self.data.given is None else min(len(self.data.given.rows), GIVEN_IN_BATCH)

    def requests(
        self, domain: int, epoch: int, first: int, balance_by: Tensor | None
    ) -> Iterator[BatchRequest]:
        count = len(self.data.domain(domain))
        pool = self.data.training_rows if domain == SOURCE else np.arange(count)
        size = min(self.batch_size, len(pool))
        chances = None if balance_by is None else balancing_weights(balance_by).numpy()
        for number in range(epoch * self.n_batches + first, (epoch + 1) * self.n_batches):
            if chances is None:
                cycle, place = divmod(number, len(pool) // size)
                rows = pool[_shuffled(len(pool), self.seed, domain, cycle)[place * size :][:size]]
            else:
                rows = np.random.default_rng([self.seed, number]).choice(pool, size, p=chances)
            if domain != SOURCE and self.data.given is not None:
                rng = np.random.default_rng([self.seed, GIVEN, number])
                given = rng.choice(self.data.given.rows, self.n_given, replace=False)
                rows = np.r_[rows, given] if self.icon.target_views else given
            seeds = np.random.SeedSequence([self.seed, domain, number]).generate_state(len(rows))
            own = processes.shard(len(rows))
            yield BatchRequest(rows, self._views(domain, number), rows[own], seeds[own])

    def _views(self, domain: int, number: int) -> tuple[View, ...]:
        """Choose a batch's views. A baseline alternates between ICON's weak and strong one."""
        icon, target = self.icon, self.data.target
        if domain != SOURCE and not icon.target_views:  # ERM, on the rows that the user labelled
            return self._views(SOURCE, number)
        if icon.single_view or not icon.is_baseline:
            return icon.source_views if domain == SOURCE else icon.target_views
        if domain != SOURCE:
            return ("strong",) if icon.needs_teacher else icon.target_views
        if icon.target_views and target is not None and len(target) == 1:
            return "weak", "strong"  # BatchNorm cannot take a lone new sample in a view
        return ("strong" if number % 2 else "weak",)

    def stage(self, epoch: int, number: int) -> tuple[int, ...]:
        return (epoch * self.n_batches + number,)

    def in_order(self, domain: int, epoch: int, rows: np.ndarray | None) -> Iterable[Batch]:
        return self.data.domain(domain).in_order(rows)


@lru_cache(maxsize=4)
def _shuffled(size: int, *key: int) -> np.ndarray:
    return np.random.default_rng(key).permutation(size)


def balancing_weights(labels: Tensor) -> Tensor:
    """Return each row's chance of being drawn, such that every class is equally likely.

    `labels` has a class, or a row of probabilities, for each row.
    """
    classes = labels.argmax(1) if labels.dim() == 2 else labels
    _, place, counts = classes.unique(return_inverse=True, return_counts=True)
    least = len(classes) / (len(counts) * MOST_REPEATS)
    weights = 1 / counts.double().clamp_min(least)[place]
    return weights / weights.sum()


def hold_out(
    classes: np.ndarray, share: float, seed: int, *, stratify: bool, groups: np.ndarray | None
) -> np.ndarray:
    """Return about this share of the rows, sorted. Rows of one group stay together."""
    rng, wanted = np.random.default_rng(seed), int(np.ceil(share * len(classes)))
    wanted = min(wanted, len(classes) - 2)  # BatchNorm needs two samples
    if groups is not None:
        return _whole_groups(classes, groups, wanted, rng)
    order = rng.permutation(len(classes))
    spare = np.delete(order, np.unique(classes[order], return_index=True)[1])
    if stratify:
        # The n-th sample of a class of size m comes at about n / m, so each class keeps pace.
        spare = spare[np.argsort(classes[spare], kind="stable")]
        own, counts = classes[spare], np.bincount(classes)
        ranks = np.arange(len(spare)) - np.searchsorted(own, own)
        spare = spare[np.argsort((ranks + rng.random(len(counts))[own]) / counts[own])]
    return np.sort(spare[:wanted])


def _whole_groups(
    classes: np.ndarray, groups: np.ndarray, wanted: int, rng: np.random.Generator
) -> np.ndarray:
    """Hold out whole groups at random, each only if it brings the count nearer to `wanted`.

    If no group does, the smallest is held out. Every class keeps a row for training.
    """
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    left, taken = np.bincount(classes), list[int]()

    def can_go(rows: np.ndarray) -> bool:
        own, counts = np.unique(classes[rows], return_counts=True)
        return bool((counts < left[own]).all()) and len(taken) + len(rows) <= len(classes) - 2

    for number in rng.permutation(len(members)):
        rows = members[number]
        if len(rows) < 2 * (wanted - len(taken)) and can_go(rows):
            np.subtract.at(left, classes[rows], 1)
            taken += rows.tolist()
    if wanted and not taken:
        taken = min((rows.tolist() for rows in members if can_go(rows)), key=len, default=[])
        if not taken:
            logger.info("Note: nothing is held out, as each group holds the whole of some class.")
    return np.sort(np.array(taken, int))

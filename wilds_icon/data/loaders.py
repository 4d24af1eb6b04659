"""Batches of S and T in several views, from subsets of WILDS data sets.

A batch is a function of the seed, the epoch and its number, so an epoch can start at any batch.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Sampler
from wilds.common.data_loaders import get_train_loader

from wilds_icon import processes
from wilds_icon.config import TrainConfig
from wilds_icon.data.balance import BalancedRows
from wilds_icon.data.collation import take
from wilds_icon.data.views import Views
from wilds_icon.data.workers import dataset_to_send, labels_to_send
from wilds_icon.errors import UserError
from wilds_icon.method.config import View
from wilds_icon.seeds import seed_stage
from wilds_icon.signals import spare_worker

# What is drawn within an epoch, each from seeds of its own.
SOURCE, TARGET, IN_ORDER, STEP = range(4)


class Batch(NamedTuple):
    """The inputs in each view, and their rows in the subset. T has no labels and no metadata.

    In training on several processes, `views` has only this one's shard of the rows.
    """

    views: dict[View, Any]
    rows: Tensor
    labels: Any = None
    metadata: Tensor | None = None


class _Order(NamedTuple):
    """A batch's rows, those among them to read, and the seeds of their views."""

    rows: np.ndarray
    own: np.ndarray
    seeds: tuple[int, ...]


@dataclass
class Position:
    """The epoch that the loaders draw, and how many of its batches they pass over."""

    epoch: int = 0
    done: int = 0


def truth_of(subset: Any, rows: Any) -> tuple[Any, Tensor]:
    """The labels and the metadata of some rows of a labelled subset."""
    dataset, indices = subset.dataset, subset.indices[rows]
    return take(dataset.y_array, indices), dataset.metadata_array[indices]


@dataclass(frozen=True)
class _Batches(Dataset[Batch]):
    """Reads a whole batch at a time, and each input once for all its views."""

    subset: Any
    views: Views
    wanted: tuple[View, ...]
    labelled: bool

    def __len__(self) -> int:
        return len(self.subset)

    def __getitem__(self, order: _Order) -> Batch:
        seed_stage(*order.seeds)
        inputs = [self.subset.dataset.get_input(index) for index in self.subset.indices[order.own]]
        views = {view: self.views(inputs, view) for view in self.wanted}
        labels, metadata = truth_of(self.subset, order.rows) if self.labelled else (None, None)
        return Batch(views, torch.from_numpy(order.rows), labels_to_send(labels), metadata)


@dataclass(frozen=True)
class _Epoch(Sampler[_Order]):
    """The first `length` batches that a random sampler draws, from the position on."""

    batches: Iterable[Any]
    length: int
    seed: int
    domain: int
    position: Position

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[_Order]:
        seeds = self.seed, self.position.epoch, self.domain
        seed_stage(*seeds)
        drawn = [np.asarray(rows, dtype=np.int64) for rows in self.batches][: self.length]
        return (
            _Order(rows, rows[processes.shard(len(rows))], (*seeds, number, processes.rank()))
            for number, rows in list(enumerate(drawn))[self.position.done :]
        )


def check_group_batches(
    config: TrainConfig, subset: Any, grouper: Any, *, labelled: bool = True
) -> None:
    """Refuse batches that WILDS' group loader cannot draw. It would fail only at the first one."""
    if config.train_loader != "group":
        return
    flags, prefix = config.to_flags(), "" if labelled else "unlabeled_"
    split = "train" if labelled else config.unlabeled_split
    size, wanted = flags[f"{prefix}batch_size"], flags.get(f"{prefix}n_groups_per_batch")
    if size is None or size > len(subset):
        raise UserError(
            f"The group loader needs a --{prefix}batch_size of at most {len(subset)}, the size of "
            f"`{split}`."
        )
    present = len(grouper.metadata_to_group(subset.metadata_array).unique())
    most = present if config.distinct_groups else grouper.n_groups
    possible = [count for count in range(1, min(most, size) + 1) if size % count == 0]
    if wanted not in possible:
        raise UserError(
            f"--{prefix}n_groups_per_batch is {'not set' if wanted is None else wanted}, and must "
            f"be one of: {', '.join(map(str, possible))}. It must divide --{prefix}batch_size "
            f"{size}, and the groups in `{split}` number {present} "
            f"(--groupby_fields {' '.join(config.groupby_fields or ['none'])})."
        )


def as_is(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Loaders:
    """Builds a run's loaders. It reads a subset's rows and inputs, never its transform."""

    config: TrainConfig
    views: Views
    position: Position = field(default_factory=Position)

    def source(self, subset: Any, wanted: tuple[View, ...], grouper: Any) -> DataLoader[Batch]:
        """One pass over S, drawn as WILDS draws it.

        A last batch of one is left out: it has no pairs, and breaks BatchNorm.
        """
        config = self.config
        check_group_batches(config, subset, grouper)
        batches = get_train_loader(
            config.train_loader,
            subset,
            config.batch_size,
            uniform_over_groups=config.uniform_over_groups,
            grouper=grouper,
            distinct_groups=config.distinct_groups,
            n_groups_per_batch=config.n_groups_per_batch,
        ).batch_sampler
        has_single = config.train_loader == "standard" and len(subset) % config.batch_size == 1
        orders = _Epoch(batches, len(batches) - has_single, config.seed, SOURCE, self.position)
        return self._loader(subset, wanted, orders, labelled=True)

    def target(
        self,
        subset: Any,
        wanted: tuple[View, ...],
        n_batches: int,
        balanced_by: Callable[[], Tensor] | None = None,
    ) -> DataLoader[Batch]:
        """Full batches of T, reshuffled as often as it takes, or balanced by its pseudo-labels.

        T is never drawn by groups: on some data sets they are its hidden labels.
        """
        size = min(self.config.unlabeled_batch_size or 0, len(subset))
        rows: Sampler[int] = RandomSampler(range(len(subset)), num_samples=n_batches * size)
        if balanced_by is not None:
            rows = BalancedRows(balanced_by, n_batches * size)
        batches = BatchSampler(rows, size, drop_last=False)
        orders = _Epoch(batches, n_batches, self.config.seed, TARGET, self.position)
        return self._loader(subset, wanted, orders, labelled=False)

    def in_order(
        self, subset: Any, view: View, *, labelled: bool, rows: np.ndarray | None = None
    ) -> DataLoader[Batch]:
        """This process's block of a pass that has these rows, or all, once and in order."""
        config, rows = self.config, np.arange(len(subset)) if rows is None else rows
        size = config.batch_size if labelled else config.unlabeled_batch_size or 0
        size = -(-size // processes.count())
        batches = np.split(rows, range(size, len(rows), size))
        seeds = config.seed, self.position.epoch, IN_ORDER
        orders = [
            _Order(batches[n], batches[n], (*seeds, n)) for n in processes.block(len(batches))
        ]
        return self._loader(subset, (view,), orders, labelled=labelled)

    def _loader(
        self, subset: Any, wanted: tuple[View, ...], orders: Iterable[_Order], *, labelled: bool
    ) -> DataLoader[Batch]:
        config = self.config
        kwargs = dict(config.loader_kwargs if labelled else config.unlabeled_loader_kwargs)
        if not torch.cuda.is_available():
            kwargs["pin_memory"] = False
        return DataLoader(
            dataset_to_send(_Batches(subset, self.views, wanted, labelled), kwargs),
            batch_size=None,
            sampler=orders,
            collate_fn=as_is,
            worker_init_fn=spare_worker,
            **kwargs,
        )

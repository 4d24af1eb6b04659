"""Batches of S and T in several views, from subsets of WILDS data sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler, Sampler
from wilds.common.data_loaders import get_train_loader

from wilds_icon.config import TrainConfig
from wilds_icon.data.collation import take
from wilds_icon.data.views import Views
from wilds_icon.method.config import View


class Batch(NamedTuple):
    """The inputs in each view, and their rows in the subset. T has no labels and no metadata."""

    views: dict[View, Any]
    rows: Tensor
    labels: Any = None
    metadata: Tensor | None = None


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

    def __getitems__(self, rows: Sequence[int]) -> Batch:
        inputs = [self.subset.dataset.get_input(index) for index in self.subset.indices[rows]]
        batch = Batch({view: self.views(inputs, view) for view in self.wanted}, torch.tensor(rows))
        if not self.labelled:
            return batch
        labels, metadata = truth_of(self.subset, rows)
        return batch._replace(labels=labels, metadata=metadata)


class _WithoutSingles(Sampler[list[int]]):
    """Leaves out a last batch of one, which has no pairs and breaks BatchNorm."""

    def __init__(self, batches: Any, has_single: bool) -> None:
        self.batches, self.has_single = batches, has_single

    def __len__(self) -> int:
        return len(self.batches) - self.has_single

    def __iter__(self) -> Iterator[list[int]]:
        return (rows for rows in self.batches if len(rows) > 1 or not self.has_single)


def _as_is(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Loaders:
    """Builds a run's loaders. It reads a subset's rows and inputs, never its transform."""

    config: TrainConfig
    views: Views

    def source(self, subset: Any, wanted: tuple[View, ...], grouper: Any) -> DataLoader[Batch]:
        """One pass over S, drawn as WILDS draws it."""
        config = self.config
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
        sampler = _WithoutSingles(batches, has_single)
        return self._loader(subset, wanted, labelled=True, batch_sampler=sampler)

    def target(self, subset: Any, wanted: tuple[View, ...], n_batches: int) -> DataLoader[Batch]:
        """Full batches of T, reshuffled as often as it takes.

        T is never drawn by groups: on some data sets they are its hidden labels.
        """
        size = min(self.config.unlabeled_batch_size or 0, len(subset))
        sampler = RandomSampler(range(len(subset)), num_samples=n_batches * size)
        return self._loader(subset, wanted, labelled=False, sampler=sampler, batch_size=size)

    def in_order(self, subset: Any, view: View, *, labelled: bool) -> DataLoader[Batch]:
        """Every row once, in order."""
        size = self.config.batch_size if labelled else self.config.unlabeled_batch_size
        return self._loader(subset, (view,), labelled=labelled, batch_size=size)

    def _loader(
        self, subset: Any, wanted: tuple[View, ...], *, labelled: bool, **sampling: Any
    ) -> DataLoader[Batch]:
        config = self.config
        kwargs = dict(config.loader_kwargs if labelled else config.unlabeled_loader_kwargs)
        if not torch.cuda.is_available():
            kwargs["pin_memory"] = False
        batches = _Batches(subset, self.views, wanted, labelled)
        return DataLoader(batches, collate_fn=_as_is, **sampling, **kwargs)

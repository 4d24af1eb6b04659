"""The data that training sees, from WILDS or from a user's files, and its loaders.

A `TrainingData` holds a `Split` for each domain. A sampler sends a split a `BatchRequest`, and gets
back a `Batch`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from wilds_icon.data.inputs import Inputs, take
from wilds_icon.data.labels import strata
from wilds_icon.data.modality import Description, Modality
from wilds_icon.data.workers import dataset_to_send, default_workers, labels_to_send
from wilds_icon.method.config import View
from wilds_icon.method.task import Task
from wilds_icon.runtime import processes
from wilds_icon.runtime.overrides import delay_worker_signals
from wilds_icon.runtime.seeds import stage_seeds
from wilds_icon.tasks.multitask import MultiTask
from wilds_icon.tasks.regression import Regression

SOURCE, TARGET = 0, 1  # the labelled data and the new data
GPU_PASS_SIZE = 128  # with a GPU, the samples in a batch without gradients


class BatchRequest(NamedTuple):
    """Asks for a batch: its rows and views, the rows that this process reads, and their seeds."""

    rows: np.ndarray
    views: Sequence[View]
    own: np.ndarray
    seeds: np.ndarray


class Batch(NamedTuple):
    """Holds the inputs in each view, and the numbers of their rows in the split.

    A batch of the new data has no labels and no metadata. In training on several processes, `views`
    has only this process's shard of the rows.
    """

    views: dict[View | int, Any]
    rows: Tensor
    labels: Any = None
    metadata: Tensor | None = None


@runtime_checkable
class TwoStageInputs(Protocol):
    """Inputs that a loader's worker only `load`s. The main process then `finish`es their views."""

    def load(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> Any: ...

    def finish(self, loaded: Any) -> list[Tensor]: ...


class _FinishingLoader(DataLoader[Batch]):
    """Makes the views of `TwoStageInputs` as each batch arrives from a worker."""

    finish: Callable[[Any], list[Tensor]]

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for batch in super().__iter__():
            yield batch._replace(views=_named(batch.views["views"], self.finish(batch.views)))


def _named(views: Sequence[View], made: Sequence[Any]) -> dict[View | int, Any]:
    """Key each view by its name. A repeated view, as of frozen features, is keyed by its index."""
    names = [i if view in views[:i] else view for i, view in enumerate(views)]
    return dict(zip(names, made, strict=True))


@dataclass(frozen=True)
class Split(Dataset[Batch]):
    """Some samples, with their labels and WILDS' metadata if they have any.

    `pass_size` is the size of a batch in a pass without gradients.
    """

    inputs: Inputs
    labels: Any = None
    metadata: Tensor | None = None
    pass_size: int = 32
    loader_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, request: BatchRequest) -> Batch:
        if isinstance(self.inputs, TwoStageInputs):
            views = self.inputs.load(request.own, request.views, request.seeds)
        else:
            views = _named(
                request.views, self.inputs.batch(request.own, request.views, request.seeds)
            )
        labels, metadata = (take(table, request.rows) for table in (self.labels, self.metadata))
        return Batch(views, torch.from_numpy(request.rows), labels_to_send(labels), metadata)

    def loader(self, requests: Iterable[BatchRequest]) -> DataLoader[Batch]:
        """Make a loader that prepares the requested batches ahead of their use."""
        kwargs = dict(self.loader_kwargs)
        if not torch.cuda.is_available():
            kwargs["pin_memory"] = False
        finish = self.inputs.finish if isinstance(self.inputs, TwoStageInputs) else None
        loader: Any = (_FinishingLoader if finish else DataLoader)(
            dataset_to_send(self, kwargs),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            worker_init_fn=delay_worker_signals,
            **kwargs,
        )
        loader.finish = finish
        return loader

    def in_order(
        self,
        rows: np.ndarray | None = None,
        views: Sequence[View] = ("plain",),
        stage: Sequence[int] = (),
    ) -> DataLoader[Batch]:
        """Load these rows, or all, once and in order. Each process gets one block of the batches.

        The views are seeded by `stage`, which starts with the run's seed, or else by each row's
        number.
        """
        rows = np.arange(len(self)) if rows is None else rows
        batches, requests = np.split(rows, range(self.pass_size, len(rows), self.pass_size)), []
        for number in processes.block(len(batches)):
            own = batches[number]
            seeds = stage_seeds(len(own), stage[0], *stage[1:], number) if stage else own
            requests.append(BatchRequest(own, views, own, seeds))
        return self.loader(requests)


def split_of(
    modality: Modality,
    contents: Sequence[Any],
    description: Description,
    workers: int | None,
    *,
    random_crop: bool = False,
) -> Split:
    """Make a split of a user's samples, in the form that the described model takes."""
    inputs = modality.inputs(contents, description, random_crop=random_crop)
    has_gpu = torch.cuda.is_available()
    if workers is None:  # on a CPU, they would only take the model's cores
        workers = default_workers() if has_gpu and modality.loads_slowly else 0
    size = modality.pass_size or (GPU_PASS_SIZE if has_gpu else Split.pass_size)
    return Split(inputs, pass_size=size, loader_kwargs={"num_workers": workers, "pin_memory": True})


def _unchanged(batch: Any) -> Any:
    return batch


class GivenLabels(NamedTuple):
    """The rows of the new data that the user labelled for training, and their labels.

    With a `weight` of 1, they count together as much as all the labelled data does.
    """

    rows: np.ndarray
    labels: Tensor
    weight: float = 1.0

    def labels_of(self, rows: Tensor) -> Tensor:
        return self.labels[np.searchsorted(self.rows, rows.numpy())]


@dataclass(frozen=True)
class TrainingData:
    """Holds the labelled data, the new data if the run has any, and the `splits` to evaluate.

    `held_out` are labelled rows that are not trained on. The new data's hidden labels are never in
    here. With `is_drawn`, the labelled rows are made up from a summary.
    """

    task: Task
    source: Split
    target: Split | None
    splits: Mapping[str, Split] = field(default_factory=dict)
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    given: GivenLabels | None = None
    is_drawn: bool = False

    @cached_property
    def classes(self) -> Tensor:
        """The labelled rows' classes or, for another task, the groups that stand in for them."""
        names = {Regression: "regression", MultiTask: "multilabel"}
        task = names.get(type(self.task), "classification")
        return torch.from_numpy(strata(self.source.labels.numpy(), task))

    @property
    def training_rows(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.source)), self.held_out)

    def domain(self, number: int) -> Split:
        """Return the labelled data for `SOURCE`, and the new data for `TARGET`."""
        split = (self.source, self.target)[number]
        assert split is not None
        return split

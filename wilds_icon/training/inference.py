"""Passes over a whole split in evaluation mode. Each process takes one block of the batches."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from wilds_icon import processes
from wilds_icon.data.collation import join
from wilds_icon.data.loaders import Batch
from wilds_icon.devices import to_device
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network
from wilds_icon.stopwatch import lap
from wilds_icon.tasks.detection import Detection


@torch.no_grad()
def visit_all(
    network: Network,
    visit: Callable[[Any], None],
    batches: Iterable[Batch],
    title: str,
    progress_bar: bool,
) -> None:
    was_training = network.training
    processes.share_buffers(network.eval())
    for batch in tqdm(
        batches, title, leave=False, disable=not progress_bar or processes.rank() > 0
    ):
        (inputs,) = batch.views.values()
        visit(to_device(inputs, network.device))
        lap()
    network.train(was_training)


def apply_to_all(
    network: Network,
    function: Callable[[Any], Any],
    batches: Iterable[Batch],
    title: str,
    progress_bar: bool,
) -> Any:
    """A function of the network's inputs, for each row, on the CPU."""
    own: list[Any] = []
    visit_all(
        network,
        lambda inputs: own.append(to_device(function(inputs), "cpu")),
        batches,
        title,
        progress_bar,
    )
    return join(
        [batch for block in processes.collect([join(own)] if own else []) for batch in block]
    )


def label_all(
    network: Network,
    task: Task,
    batches: Iterable[Batch],
    *,
    soft: bool,
    progress_bar: bool,
    also: Callable[[Tensor], None] | None = None,
) -> Any:
    """A pseudo-label for each row, on the CPU. `also` is shown the features of the same pass."""

    def label(inputs: Any) -> Any:
        if isinstance(task, Detection):
            return [task.confident_boxes(detections) for detections in network(inputs)]
        features = network.features(inputs)
        if also is not None:
            also(features)
        outputs = network.classify(features)
        return task.soft_labels(outputs) if soft else task.predict(outputs)

    return apply_to_all(network, label, batches, "Labelling T", progress_bar)

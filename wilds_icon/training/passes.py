"""Passes over a whole split in evaluation mode. Each process takes one block of the batches."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from wilds_icon import processes
from wilds_icon.data.collation import join
from wilds_icon.data.shift import Batch, Split
from wilds_icon.devices import to_device
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network
from wilds_icon.stopwatch import lap
from wilds_icon.tasks.detection import Detection


def with_progress(batches: Iterable[Any], title: str | None, done: int = 0) -> Iterator[Any]:
    """Show a progress bar in the main process, unless there is no title."""
    quiet = not title or processes.rank() > 0
    return iter(tqdm(batches, title, leave=False, disable=quiet, initial=done))


@torch.no_grad()
def visit_all(
    module: nn.Module, visit: Callable[..., None], batches: Iterable[Batch], title: str | None
) -> None:
    """Call `visit` with each batch's views, on the module's device."""
    tensors = chain(module.parameters(), module.buffers(), [torch.empty(0)])
    was_training, device = module.training, next(tensors).device
    processes.share_buffers(module.eval())
    for batch in with_progress(batches, title):
        visit(*to_device(list(batch.views.values()), device))
        lap()
    module.train(was_training)


def apply_to_all(
    module: nn.Module, function: Callable[..., Any], batches: Any, title: str | None = None
) -> Any:
    """Return a function of each batch's views for all rows, on the CPU: a tensor or a list."""
    outputs: Any = []
    done = 0

    def keep(*views: Any) -> None:
        nonlocal outputs, done
        found = to_device(function(*views), "cpu")
        if not done and isinstance(found, Tensor):
            # One block: many small ones between large batches would fragment the heap.
            outputs = found.new_empty(len(batches) * len(found), *found.shape[1:])
        outputs[done : done + len(found)] = found
        done += len(found)

    visit_all(module, keep, batches, title)
    return join([block for block in processes.collect(outputs[:done]) if len(block)])


def label_all(
    network: Network,
    task: Task,
    batches: Iterable[Batch],
    *,
    soft: bool,
    title: str | None = None,
    also: Callable[[Tensor], None] | None = None,
) -> Any:
    """Return a pseudo-label for each row. `also` is shown the features of the same pass."""

    def label(inputs: Any) -> Any:
        if isinstance(task, Detection):
            return [task.confident_boxes(detections) for detections in network(inputs)]
        features = network.features(inputs)
        if also is not None:
            also(features)
        outputs = network.classify(features)
        return task.soft_labels(outputs) if soft else task.predict(outputs)

    return apply_to_all(network, label, batches, title)


@torch.no_grad()
def classify_all(
    network: Network,
    split: Split,
    rows: np.ndarray | None = None,
    *,
    aligned: bool,
    title: str | None = None,
    task: Task | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the features that the classifier reads, and its probabilities. T is `aligned`.

    With a `task`, the second are its soft labels, such as a regression's numbers.
    """
    layers = nn.Sequential(network.aligner if aligned else nn.Identity(), network.bottleneck)
    batches = split.in_order(rows)
    features = apply_to_all(network, lambda x: layers(network.features(x)), batches, title)
    outputs = network.heads.classifier(features.to(network.device))
    return features, (task.soft_labels(outputs) if task else outputs.softmax(1)).cpu()

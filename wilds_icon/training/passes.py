"""Runs a network over a whole split in evaluation mode, for features, outputs or pseudo-labels.

Each process takes one block of the batches. A frozen backbone's features are cached on disk.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from wilds_icon.data.batches import Batch, Split
from wilds_icon.data.inputs import FrozenInputs, join
from wilds_icon.errors import as_user_error
from wilds_icon.method.task import Task
from wilds_icon.models.inference import infer
from wilds_icon.models.network import Network
from wilds_icon.runtime import processes
from wilds_icon.runtime.devices import to_device
from wilds_icon.runtime.files import replacing
from wilds_icon.runtime.stopwatch import lap
from wilds_icon.tasks.detection import Detection

logger = logging.getLogger(__name__)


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
    """Apply a function to each batch's views, and return all rows' results on the CPU."""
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
    """Return a pseudo-label for each row. `also` is called with each batch's features."""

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
    """Return the features that the classifier reads, and its probabilities.

    With `aligned`, as for the new data, the features pass through the aligner. With a `task`, its
    soft labels, such as a regression's numbers, take the place of the probabilities.
    """
    layers = nn.Sequential(network.aligner if aligned else nn.Identity(), network.bottleneck)
    batches = split.in_order(rows)
    features = apply_to_all(network, lambda x: layers(network.features(x)), batches, title)
    outputs = network.heads.classifier(features.to(network.device))
    return features, (task.soft_labels(outputs) if task else outputs.softmax(1)).cpu()


def frozen_inputs(
    backbone: nn.Module,
    split: Split,
    strong_views: int,
    cache: Path | None,
    key: Any,
    *,
    bfloat16: bool,
    progress_bar: bool,
) -> FrozenInputs:
    """Compute a split's features, unless the cache has those of the same weights and `key`.

    The plain view is always in float32, so that a run, `predict` and an export agree.
    """
    path = cache and cache / _cache_name(backbone, [key, strong_views, bfloat16 and strong_views])
    cached = None
    with suppress(FileNotFoundError, SafetensorError):  # a crash may have left it cut short
        cached = load_file(path)["features"] if path else None
    if all(processes.collect(cached is not None)) and cached is not None:
        return FrozenInputs(cached)

    def features_of(plain: Tensor, *strong: Tensor) -> Tensor:
        views = [infer(backbone, plain), *(infer(backbone, x, bfloat16=bfloat16) for x in strong)]
        return torch.stack(views, dim=1)

    logger.info("Computing the features of %d samples, in %d views.", len(split), 1 + strong_views)
    batches = split.in_order(views=["plain", *(["strong"] * strong_views)])  # type: ignore[list-item]
    features = apply_to_all(backbone, features_of, batches, "Features" * progress_bar)
    features = features.transpose(0, 1).contiguous()
    if path:
        processes.on_main(lambda: _write_cache(features, path))
    return FrozenInputs(features)


def _cache_name(backbone: nn.Module, key: Any) -> str:
    """Name a cache file by a digest of the backbone's weights and of `key`."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode())
    for weight in backbone.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    return f"features_{digest.hexdigest()[:24]}.safetensors"


def _write_cache(features: Tensor, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as aside, as_user_error(f"Cannot write {path}", SafetensorError):
        save_file({"features": features}, aside)

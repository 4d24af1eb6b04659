"""Passes over a whole split in evaluation mode: predictions, pseudo-labels and the embedding."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from tqdm import tqdm

from wilds_icon.data.collation import join
from wilds_icon.data.loaders import Batch
from wilds_icon.errors import UserError
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network
from wilds_icon.tasks.detection import Detection


@torch.no_grad()
def apply_to_all(
    network: Network,
    function: Callable[[Any], Any],
    batches: Iterable[Batch],
    title: str,
    progress_bar: bool,
) -> Any:
    """A function of the network's inputs, for each row, on the CPU."""
    was_training, results = network.training, []
    network.eval()
    for batch in tqdm(batches, desc=title, leave=False, disable=not progress_bar):
        (inputs,) = batch.views.values()
        result = function(inputs.to(network.device, non_blocking=True))
        results.append(send_to_device(result, "cpu"))
    network.train(was_training)
    return join(results)


def label_all(
    network: Network, task: Task, batches: Iterable[Batch], *, soft: bool, progress_bar: bool
) -> Any:
    """A pseudo-label for each row, on the CPU."""

    def label(inputs: Any) -> Any:
        outputs: Any = network(inputs)
        if isinstance(task, Detection):
            return [task.confident_boxes(detections) for detections in outputs]
        return task.soft_labels(outputs) if soft else task.predict(outputs)

    return apply_to_all(network, label, batches, "Labelling T", progress_bar)


def embed_all(
    network: Network, domains: list[Iterable[Batch]], dim: int, *, seed: int, progress_bar: bool
) -> list[Tensor]:
    """The UMAP embedding of each domain, on the CPU."""
    features = [
        apply_to_all(network, network.features, batches, "Embedding", progress_bar)
        for batches in domains
    ]
    return umap_embedding(features, dim, seed)


def umap_embedding(features: list[Tensor], dim: int, seed: int) -> list[Tensor]:
    """One embedding of several domains' features, as (rows, dim) for each."""
    from umap import UMAP

    sizes = [len(domain) for domain in features]
    if sum(sizes) < dim + 2:
        raise UserError(f"{sum(sizes)} samples are too few for --icon_umap_dim {dim}. Lower it.")
    reducer = UMAP(n_components=dim, random_state=seed, n_jobs=1)
    embedding = reducer.fit_transform(torch.cat(features).numpy())
    return list(torch.from_numpy(embedding).split(sizes))

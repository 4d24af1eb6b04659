"""Passes over a whole split in evaluation mode: Noisy Student's labels, and the UMAP refresh."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from wilds_icon.data.loaders import Batch
from wilds_icon.errors import UserError
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network


@torch.no_grad()
def _features(
    network: Network, batches: Iterable[Batch], title: str, progress_bar: bool
) -> Iterator[Tensor]:
    was_training, device = network.training, network.heads.classifier.weight.device
    network.eval()
    for batch in tqdm(batches, desc=title, leave=False, disable=not progress_bar):
        (inputs,) = batch.views.values()
        yield network.features(inputs.to(device, non_blocking=True))
    network.train(was_training)


@torch.no_grad()
def label_all(
    network: Network, task: Task, batches: Iterable[Batch], *, soft: bool, progress_bar: bool
) -> Tensor:
    """A pseudo-label for each row, on the CPU."""
    to_labels = task.soft_labels if soft else task.predict
    features = _features(network, batches, "Labelling T", progress_bar)
    return torch.cat([to_labels(network.heads.classifier(batch)).cpu() for batch in features])


def embed_all(
    network: Network, domains: list[Iterable[Batch]], dim: int, *, seed: int, progress_bar: bool
) -> list[Tensor]:
    """One UMAP embedding of all the domains' features, as (rows, dim) for each, on the CPU."""
    from umap import UMAP

    features = [
        torch.cat([batch.cpu() for batch in _features(network, batches, "Embedding", progress_bar)])
        for batches in domains
    ]
    sizes = [len(domain) for domain in features]
    if sum(sizes) < dim + 2:
        raise UserError(f"{sum(sizes)} samples are too few for --icon_umap_dim {dim}. Lower it.")
    reducer = UMAP(n_components=dim, random_state=seed, n_jobs=1)
    embedding = reducer.fit_transform(torch.cat(features).numpy())
    return list(torch.from_numpy(embedding).split(sizes))

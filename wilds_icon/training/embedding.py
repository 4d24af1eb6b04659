"""Embeds both domains' features with UMAP, for the rank statistics to read."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig
from wilds_icon.runtime import processes
from wilds_icon.runtime.stopwatch import timed

CHUNK = 16_384  # rows that are placed in the embedding at once
NEIGHBOURS = 15  # UMAP's default
ROWS_AT_ONCE = 1024

logger = logging.getLogger(__name__)


@contextmanager
def _keeping_threads() -> Iterator[None]:
    """Restore torch's number of threads, which UMAP resets and on which rounding depends."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


class QuickUmap:
    """Fits UMAP to a sample's first `components` principal components, which is faster.

    Neighbours are found exactly, by matrix products. Any other row is placed at a weighted mean of
    its nearest neighbours in the sample, which is where UMAP would start to optimise it from.
    """

    def __init__(self, features: Tensor, dim: int, components: int, seed: int) -> None:
        from umap import UMAP

        self.mean = features.mean(0)
        centred = features - self.mean
        _, axes = torch.linalg.eigh(centred.T @ centred)
        self.axes = axes[:, -components:].contiguous()
        self.sample = centred @ self.axes
        distances, places = self._nearest(self.sample)
        known = places.int().numpy(), distances.numpy()
        # From principal components, many rows end with the same largest coordinates, and the rank
        # statistics then pair them wrongly. A random start also beat the spectral one at that.
        reducer = UMAP(
            places.shape[1], dim, random_state=seed, n_jobs=1, init="random", precomputed_knn=known
        )
        with warnings.catch_warnings():  # that it cannot place other rows, which `transform` does
            warnings.filterwarnings("ignore", "precomputed_knn")
            self.embedding = torch.from_numpy(reducer.fit_transform(self.sample.numpy()))

    def _nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distances to each row's nearest rows in the sample, and their indices."""
        sample, count = self.sample.to(rows.device), min(NEIGHBOURS, len(self.sample) - 1)
        lengths = sample.square().sum(1)
        places = torch.cat(
            [
                torch.addmm(lengths, part, sample.T, alpha=-2).topk(count, largest=False).indices
                for part in rows.split(ROWS_AT_ONCE)
            ]
        )
        return (sample[places] - rows[:, None]).norm(dim=2).cpu(), places.cpu()

    def transform(self, features: Tensor, device: torch.device) -> Tensor:
        """Place rows in the embedding. The search runs on `device`."""
        distances, places = self._nearest(((features - self.mean) @ self.axes).to(device))
        beyond = distances - distances[:, :1]
        # As in UMAP, the nearest counts fully, and the others less as they are further.
        weights = (-2 * beyond / beyond.mean(1, keepdim=True).clamp(min=1e-12)).softmax(1)
        return (weights[:, :, None] * self.embedding[places]).sum(1)


class Embedder:
    """Collects each domain's features a batch at a time, and embeds them all with UMAP.

    Up to `umap_samples` rows are embedded together. With more, UMAP is fitted to a random sample,
    whose features `features_of(domain, rows)` returns. All rows are then placed in that embedding a
    chunk at a time, so memory does not grow with the size of the new data.
    """

    def __init__(
        self,
        icon: IconConfig,
        seed: int,
        sizes: Sequence[int],
        features_of: Callable[[int, np.ndarray], Tensor],
    ) -> None:
        self._dim, self._seed, self._sizes = icon.umap_dim, seed, list(sizes)
        self._components = icon.umap_components and max(icon.umap_components, icon.umap_dim)
        self._device = torch.device("cpu")
        self._waiting: list[list[Tensor]] = [[] for _ in sizes]
        self._placed: list[list[Tensor]] = [[] for _ in sizes]
        self._reducer: Any = None
        if (fitted := min(sum(sizes), icon.umap_samples)) < self._dim + 2:
            raise UserError(
                f"{fitted} samples are too few for --icon_umap_dim {self._dim}. Lower it."
            )
        if fitted < sum(sizes):
            chosen = np.random.default_rng(seed).permutation(sum(sizes)) < fitted
            parts = enumerate(np.split(chosen, np.cumsum(sizes)[:-1]))
            with timed("UMAP", "fitted"):
                sample = torch.cat(
                    [features_of(i, mask.nonzero()[0]) for i, mask in parts if mask.any()]
                )
            self._reducer = processes.on_main(lambda: self._fit_sample(sample))

    @_keeping_threads()
    def _fit_sample(self, sample: Tensor) -> Any:
        if not self._components or sample.shape[1] < self._dim:
            return self._fit(sample)
        with timed("UMAP", "fitted"):
            return QuickUmap(sample, self._dim, self._components, self._seed)

    @_keeping_threads()
    def _fit(self, features: Tensor) -> Any:
        from umap import UMAP

        reducer = UMAP(n_components=self._dim, random_state=self._seed, n_jobs=1)
        with timed("UMAP", "fitted"):
            return reducer.fit(features.numpy())

    def add(self, domain: int, features: Tensor) -> None:
        """Take the next batch of a domain's features. Each process adds its own batches."""
        waiting, self._device = self._waiting[domain], features.device
        waiting.append(features.cpu())
        if self._reducer is not None and len(waiting) * len(waiting[0]) >= CHUNK:
            self._place(domain)

    @_keeping_threads()
    def _place(self, domain: int) -> None:
        if waiting := self._waiting[domain]:
            with timed("UMAP", "placed"):
                if isinstance(self._reducer, QuickUmap):
                    placed = self._reducer.transform(torch.cat(waiting), self._device)
                else:
                    placed = torch.from_numpy(self._reducer.transform(torch.cat(waiting).numpy()))
            self._placed[domain].append(placed)
            waiting.clear()

    def finish(self) -> list[Tensor]:
        """Return each domain's embedding, (rows, `umap_dim`), on the CPU."""
        if self._reducer is None:
            features = _joined(self._waiting)
            whole = torch.from_numpy(processes.on_main(lambda: self._fit(features).embedding_))
        else:
            for domain in range(len(self._sizes)):
                self._place(domain)
            whole = _joined(self._placed)
        return list(whole.split(self._sizes))


def centred_if_degenerate(embeddings: list[Tensor], topk: int, classes: Tensor) -> list[Tensor]:
    """Centre both embeddings on the new data's median, if their ranks would pair most of it.

    UMAP preserves distances, but where its result lies is chance. Far from the origin, the same few
    coordinates are the largest in every row. "Most" is over halfway from the share of labelled
    pairs that have the same class to all pairs. `classes` are the labelled rows'.
    """
    _, target = embeddings
    paired = _share_of_ranks_paired(target, topk)
    if paired <= (1 + _share_of_equal_pairs(classes)) / 2:
        return embeddings
    centre = target.median(0).values
    logger.info(
        "Note: UMAP's ranks matched %.0f%% of the new data's pairs, so it is centred. "
        "Now they match %.0f%%.",
        100 * paired, 100 * _share_of_ranks_paired(target - centre, topk),
    )  # fmt: skip
    return [rows - centre for rows in embeddings]


def _share_of_ranks_paired(rows: Tensor, topk: int) -> float:
    """Find the share of pairs that `rank_pairs` calls the same, without a square matrix."""
    return _share_of_equal_pairs(rows.topk(topk).indices.sort().values)


def _share_of_equal_pairs(rows: Tensor) -> float:
    _, counts = np.unique(rows.numpy(), axis=0, return_counts=True)
    return float(np.square(counts / len(rows)).sum())


def _joined(domains: list[list[Tensor]]) -> Tensor:
    """Join every process's batches of each domain, the labelled data first."""
    blocks = [block for batches in domains for block in processes.collect(batches)]
    return torch.cat([batch for block in blocks for batch in block])

"""The UMAP embedding of S and T that the rank statistics may read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wilds_icon import processes
from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig
from wilds_icon.stopwatch import timed
from wilds_icon.training.quick_umap import QuickUmap

CHUNK = 16_384


@contextmanager
def _keeping_threads() -> Iterator[None]:
    """UMAP's numba resets OpenMP's threads, which torch shares, and so how torch rounds."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


class Embedder:
    """Takes each domain's features a batch at a time, each process those of its own block.

    Up to `umap_samples` rows are embedded together. Of more, a random sample is, whose features
    `features_of` gives for a domain and its rows. All rows are then placed in that embedding, a
    chunk at a time, so memory does not grow with the features of T.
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
        """(rows, `umap_dim`) for each domain, on the CPU."""
        if self._reducer is None:
            features = _joined(self._waiting)
            whole = torch.from_numpy(processes.on_main(lambda: self._fit(features).embedding_))
        else:
            for domain in range(len(self._sizes)):
                self._place(domain)
            whole = _joined(self._placed)
        return list(whole.split(self._sizes))


def _joined(domains: list[list[Tensor]]) -> Tensor:
    """Join every process's batches of each domain, S first."""
    blocks = [block for batches in domains for block in processes.collect(batches)]
    return torch.cat([batch for block in blocks for batch in block])

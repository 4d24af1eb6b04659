"""UMAP for more samples than it can be fitted to, with the slow searches done by torch."""

import warnings

import torch
from torch import Tensor

NEIGHBOURS = 15  # UMAP's default
ROWS_AT_ONCE = 1024


class QuickUmap:
    """Fits UMAP to a sample, in its first `components` principal components.

    Neighbours are found exactly, by matrix products. Another row is placed among its nearest in
    the sample, as UMAP places it before it would optimise that place.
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
        """Return the distances to each row's nearest in the sample, and their places in it."""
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

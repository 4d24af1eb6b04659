"""Regression: outputs and labels are both (batch, values)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wilds_icon.method.pairs import signs


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, None] - second).square().mean(2)


@dataclass(frozen=True)
class Regression:
    """Values within `margin` are the same, and a same pair within `tolerance` costs nothing.

    The defaults are the authors', for labels with a spread of about 1.
    """

    n_outputs: int = 1
    n_clusters: int = 150
    margin: float = 0.25
    tolerance: float = 0.1

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels.reshape(outputs.shape)).square().mean(1)

    def label_pairs(self, labels: Tensor) -> Tensor:
        values = labels.reshape(len(labels), -1)
        return signs(_squared_distances(values, values) < self.margin**2)

    def pair_loss(self, weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
        """Pulls same pairs together, and pushes different ones apart as far as the margin."""
        squared = _squared_distances(weak, strong)
        counts = torch.where(pairs > 0, squared >= self.tolerance**2, squared <= self.margin**2)
        return (pairs * squared * counts).mean()

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs

    def soft_labels(self, outputs: Tensor) -> Tensor:
        return outputs

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs.new_ones(len(outputs))

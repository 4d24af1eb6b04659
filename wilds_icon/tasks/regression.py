"""Regression: outputs and labels are both (batch, values)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wilds_icon.method.pairs import signs


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, None] - second).square().mean(2)


@dataclass(frozen=True)
class Regression:
    """Predicts numbers. Two labels within `margin` of each other count as the same.

    Such a pair costs nothing while its outputs are within `tolerance`.

    The defaults are the authors', for labels with a spread of about 1. For any others, give their
    `mean` and `spread`: an output of 0 then stands for the mean, and 1 for one spread more. With
    `double`, predictions are in float64, as labels must be whose spread is tiny beside their mean.
    """

    n_outputs: int = 1
    n_clusters: int = 150
    margin: float = 0.25
    tolerance: float = 0.1
    mean: float = 0.0
    spread: float = 1.0
    double: bool = False

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        wanted = (labels.reshape(outputs.shape) - self.mean) / self.spread
        return (outputs - wanted.to(outputs.dtype)).square().mean(1)

    def label_pairs(self, labels: Tensor) -> Tensor:
        values = labels.reshape(len(labels), -1) / self.spread
        return signs(_squared_distances(values, values) < self.margin**2)

    def pair_loss(self, weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
        """Pull same pairs together, and push different ones apart as far as the margin."""
        squared = _squared_distances(weak, strong)
        counts = torch.where(pairs > 0, squared >= self.tolerance**2, squared <= self.margin**2)
        return (pairs * squared * counts).mean()

    def predict(self, outputs: Tensor) -> Tensor:
        return (outputs.double() if self.double else outputs) * self.spread + self.mean

    def soft_labels(self, outputs: Tensor) -> Tensor:
        return self.predict(outputs)

    def difference(self, first: Tensor, second: Tensor) -> Tensor:
        """Return nearly 0 for close values, and nearly 1 for those over two spreads apart."""
        return 1 - (-((first - second) / self.spread).float().square().mean(-1) / 2).exp()

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs.new_ones(len(outputs))

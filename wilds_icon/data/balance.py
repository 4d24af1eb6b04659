"""Draws rows of T so that its pseudo-labels' classes come equally often."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Sampler

# A class that has a handful of samples would otherwise fill every batch with them.
MOST_REPEATS = 25


def balancing_weights(labels: Tensor) -> Tensor:
    """Each row's chance of being drawn. `labels` are classes, or a row of probabilities each."""
    classes = labels.argmax(1) if labels.dim() == 2 else labels
    _, place, counts = classes.unique(return_inverse=True, return_counts=True)
    least = len(classes) / (len(counts) * MOST_REPEATS)
    weights = 1 / counts.double().clamp_min(least)[place]
    return weights / weights.sum()


@dataclass(frozen=True)
class BalancedRows(Sampler[int]):
    """`count` rows, drawn with replacement by the labels that hold when the epoch starts."""

    labels: Callable[[], Tensor]
    count: int

    def __iter__(self) -> Iterator[int]:
        weights = balancing_weights(self.labels())
        return iter(torch.multinomial(weights, self.count, replacement=True).tolist())

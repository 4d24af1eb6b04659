"""Weighs the rows of T so that its pseudo-labels' classes come equally often."""

from torch import Tensor

# A class that has a handful of samples would otherwise fill every batch with them.
MOST_REPEATS = 25


def balancing_weights(labels: Tensor) -> Tensor:
    """Each row's chance of being drawn. `labels` are classes, or a row of probabilities each."""
    classes = labels.argmax(1) if labels.dim() == 2 else labels
    _, place, counts = classes.unique(return_inverse=True, return_counts=True)
    least = len(classes) / (len(counts) * MOST_REPEATS)
    weights = 1 / counts.double().clamp_min(least)[place]
    return weights / weights.sum()

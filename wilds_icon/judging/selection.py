"""Scores for choosing an epoch. None of them reads a label of T."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_mutual_info_score
from torch import Tensor
from torch.nn import functional

CLUSTERED = 5000


def clusters_of(features: Tensor, count: int) -> np.ndarray:
    """Cluster features (rows, width) by k-means on their directions, fitted to a few thousand."""
    directions = functional.normalize(features - features.mean(0), dim=1).numpy()
    fitted = directions[:: -(-len(directions) // CLUSTERED)]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # repeated samples
        return (
            KMeans(min(count, len(fitted)), n_init=3, random_state=0)
            .fit(fitted)
            .predict(directions)
        )


def agreement(predictions: np.ndarray, clusters: np.ndarray) -> float:
    """Return the adjusted mutual information: 1 for the same grouping, about 0 for unrelated."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # many small classes
        return float(adjusted_mutual_info_score(clusters, predictions))


def chosen_epoch(history: Sequence[Mapping[str, float]], score: str) -> int:
    """The last epoch that is best by this score. Where there is no such score, the last of all."""
    return max(range(len(history)), key=lambda epoch: (history[epoch].get(score, 0), epoch))

"""Chooses the samples whose labels would teach most, after CLUE (Prabhu et al., 2021)."""

import warnings

import numpy as np
from scipy.special import entr
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize

CLUSTERED = 20_000
LEAST_DOUBT = 0.05


def worth_labelling(
    features: np.ndarray, scores: np.ndarray, task: str, count: int, known: np.ndarray
) -> np.ndarray:
    """Return the rows of the most typical sample of each of `count` clusters, the largest first.

    Doubtful samples weigh more, so clusters gather where the model is unsure. Rows that are `known`
    are left out, and so are repeats.
    """
    _, first = np.unique(features, axis=0, return_index=True)
    labelled = {row.tobytes() for row in features[known]}
    rows = np.array([row for row in first if features[row].tobytes() not in labelled], int)
    if len(rows) <= count:
        return np.sort(rows)
    rows = np.random.default_rng(0).permutation(rows)[: max(CLUSTERED, 2 * count)]
    points, weights = normalize(features[rows] - features.mean(0)), _doubt(scores[rows], task)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clusters = KMeans(count, n_init=3, random_state=0).fit(points, sample_weight=weights)
    distances, chosen = clusters.transform(points), list[int]()
    for cluster in np.argsort(-np.bincount(clusters.labels_, weights, count), kind="stable"):
        chosen.append(int(distances[:, cluster].argmin()))
        distances[chosen[-1]] = np.inf
    return rows[chosen]


def _doubt(scores: np.ndarray, task: str) -> np.ndarray:
    if task == "regression":
        return np.ones(len(scores))
    entropy = entr(scores).sum(1) + (entr(1 - scores).sum(1) if task == "multilabel" else 0)
    return LEAST_DOUBT + entropy

"""Finds the threshold at which a class reaches a recall, from a sample of the class's rows.

A threshold at the sample's own quantile falls short about half the time. This one is a tolerance
limit (Wilks, 1941): whatever the scores' distribution, the recall at the k-th of n rows follows
Beta(k, n + 1 - k), and k is the first rank at which the recall is reached with the chance `SURE`.
"""

import math

import numpy as np
from scipy import stats

SURE = 0.95
LEAST_ROWS = 3
MARGIN = 1e-3  # of a logit: keeps the row at the threshold inside it, however a runtime rounds


def rows_needed(recall: float) -> int:
    """Return how many rows of a class can vouch for this recall."""
    return math.ceil(math.log(1 - SURE) / math.log(recall))


def least_raise(shortfalls: np.ndarray, recall: float) -> float:
    """Return what to add to a class's logit. It is never negative, as the recall is only a floor.

    `shortfalls` say, for each held-out row of the class, how far that logit lies below the highest
    other one. With too few rows the threshold goes beyond the hardest, as far as it would have to
    if they were normally distributed.
    """
    count = len(shortfalls)
    if count >= rows_needed(recall):
        limit = np.sort(shortfalls)[_rank(count, recall) - 1]
    else:
        root = math.sqrt(count)
        factor = stats.nct.ppf(SURE, count - 1, stats.norm.ppf(recall) * root) / root
        limit = max(shortfalls.max(), shortfalls.mean() + factor * shortfalls.std(ddof=1))
    return max(float(limit) + MARGIN, 0.0)


def recall_range(count: int, right: int, recall: float, *, is_raised: bool) -> tuple[float, float]:
    """Return a range for the recall on more such rows, which holds it 9 times in 10.

    `right` of the `count` held-out rows are found. With too few rows the range rests on those
    alone, and assumes nothing of their distribution.
    """
    tail = 1 - SURE
    rank = _rank(count, recall) if is_raised else right
    low = stats.beta.ppf(tail, rank, count + 1 - rank)
    return float(low), float(stats.beta.isf(tail, right + 1, count - right)) if right < count else 1


def _rank(count: int, recall: float) -> int:
    return min(int(stats.binom.ppf(SURE, count, recall)) + 1, count)

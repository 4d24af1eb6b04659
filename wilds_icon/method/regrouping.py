"""Relabels T from a classifier's logits and T's own neighbourhoods, where nothing is known of S."""

import numpy as np
from torch import Tensor

from wilds_icon.method.ensemble import (
    GRAPH_VOTE,
    NETWORK_VOTE,
    TINY,
    Hints,
    clamped,
    mixture,
    voted,
)
from wilds_icon.method.space import FeatureSpace

MOST_CENTRING = 0.6
# Centring is whole, and is off, where it would multiply the neighbours that disagree by these.
CENTRING_COSTS = (1.15, 1.4)
LEAST_MENDED = 0.035  # the share of neighbours that must come to agree
SHARE_STEPS = 20


def regrouped(space: FeatureSpace, logits: Tensor, given: Tensor | None) -> Tensor | None:
    """Return new logits, or None if they would not clearly follow T's neighbourhoods better.

    Both sides of the `space` are T, and its labels are the classifier's. A shift often adds to some
    logits throughout, but so does a class that is common. So they are centred only as far as that
    cuts through no more neighbourhoods.
    """
    before, offset = _disagreeing(space, logits), logits.mean(0)
    cost = _disagreeing(space, logits - offset) / before
    centring = float(np.interp(cost, CENTRING_COSTS, (MOST_CENTRING, 0)))
    start = clamped((logits - centring * offset).softmax(1), given)
    spread = _in_shares(space.spread(start), start, steps=1)
    votes = [(GRAPH_VOTE, spread), (NETWORK_VOTE, start)]
    votes = [(weight, (x + TINY).log()) for weight, x in votes]
    found = voted([*votes, (1, mixture(space, spread, Hints(given)))])
    # Neighbours also agree more if one class swallows the others, which is no evidence.
    if before - _disagreeing(space, _in_shares(found, start, SHARE_STEPS)) < LEAST_MENDED:
        return None
    return (clamped(found / found.sum(1, keepdim=True), given) + TINY).log()


def _disagreeing(space: FeatureSpace, scores: Tensor) -> float:
    first, second = scores.argmax(1)[space.graph.indices()]
    return float((first != second).float().mean()) + 1e-3


def _in_shares(scores: Tensor, like: Tensor, steps: int) -> Tensor:
    """Scale each class's probabilities, until it has the share that it has in `like`."""
    for _ in range(steps):
        scores = scores * like.sum(0) / scores.sum(0).clamp_min(TINY)
        scores = scores / scores.sum(1, keepdim=True)
    return scores

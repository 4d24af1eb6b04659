"""Scores how unlike anything in S each sample of T is. It may then be of a class that S lacks."""

import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.space import Space

CHOSEN_WEIGHT, RIDGE = 0.3, 0.05
UNFAMILIAR = 0.65  # a score above this is unfamiliar
NOTABLE = 0.15  # with more than this share unfamiliar, a run warns


def novelty(space: Space) -> Tensor:
    """Return a score for each row of T, which is about 0 for those most like S.

    A shift moves all of T away, so each sample is compared with the rest of T: how near is it to a
    class of S, and how often do S's samples find it among their nearest? Neighbours are averaged.
    """
    source, target, means = (
        functional.normalize(x, dim=1) for x in (space.source, space.target, space.means)
    )
    count = max(5, len(target) // (2 * space.n_classes))
    picks = (source @ target.T).topk(count).indices.flatten().bincount(minlength=len(target))
    chosen = (picks / picks.float().mean() + 0.1).log()
    nearness, chosen = space.spread(torch.stack([(target @ means.T).amax(1), chosen], 1)).T
    nearness = nearness / nearness.quantile(0.8).clamp_min(1e-6)
    return -nearness.clamp_min(0.05).log() - CHOSEN_WEIGHT * chosen


def as_linear(features: Tensor, scores: Tensor) -> tuple[Tensor, float]:
    """Find weights and a bias that give about these scores, so that new samples get one too."""
    mean, spread = features.mean(0), features.std(0) + 0.1 * features.std(0).mean() + 1e-9
    scaled, wanted = ((features - mean) / spread).double(), (scores - scores.mean()).double()
    ridge = RIDGE * len(scaled) * torch.eye(min(scaled.shape))
    if scaled.shape[1] <= len(scaled):
        weights = torch.linalg.solve(scaled.T @ scaled + ridge, scaled.T @ wanted)
    else:
        weights = scaled.T @ torch.linalg.solve(scaled @ scaled.T + ridge, wanted)
    weights = weights.float() / spread
    return weights, float(scores.mean() - mean @ weights)

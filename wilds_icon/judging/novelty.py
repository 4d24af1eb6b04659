"""Scores how unlike the labelled data each new sample is. It may then be of a new class."""

import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.space import FeatureSpace

NEAREST, CHOSEN_WEIGHT, RIDGE = 5, 0.3, 0.05
UNFAMILIAR = 0.6  # a score above this is unfamiliar
NOTABLE = 0.2  # with more than this share unfamiliar, a run warns


def novelty(space: FeatureSpace) -> Tensor:
    """Return a score for each new row, which is about 0 for those most like the labelled ones.

    A shift moves all new rows away, so each is compared with the others: how near is it to a class,
    and how often do labelled rows find it among their nearest? Neighbours are averaged.
    """
    source, target, means = (
        functional.normalize(x, dim=1) for x in (space.source, space.target, space.means)
    )
    count = max(NEAREST, len(target) // (2 * space.n_classes))
    picks = (source @ target.T).topk(count).indices.flatten().bincount(minlength=len(target))
    chosen = (picks / picks.float().mean() + 0.1).log()
    similar = (target @ source.T).topk(NEAREST).values.mean(1)
    measures = (target @ means.T).amax(1), similar, chosen, _reach(space.target, space.source)
    to_class, to_samples, chosen, reach = space.spread(torch.stack(measures, 1)).T
    # A class that has only become commoner also scores high. It is near labelled rows, though.
    usual = _reach(space.source, space.source, skip=1)
    beyond = UNFAMILIAR + (reach - usual.quantile(0.75)) / usual.std().clamp_min(1e-6)
    limit = torch.minimum(beyond, 0.15 + 2 * _shortfall(to_samples))
    return torch.minimum(_shortfall(to_class) - CHOSEN_WEIGHT * chosen, limit.clamp_min(0))


def _reach(points: Tensor, source: Tensor, skip: int = 0) -> Tensor:
    """Return each point's mean distance to its nearest labelled rows, but for the first `skip`."""
    return torch.cdist(points, source).topk(NEAREST + skip, largest=False).values[:, skip:].mean(1)


def _shortfall(similarity: Tensor) -> Tensor:
    """Say how far each similarity is below the high ones, as a logarithm."""
    return -(similarity / similarity.quantile(0.8).clamp_min(1e-6)).clamp_min(0.05).log()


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

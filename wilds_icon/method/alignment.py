"""Moves T's features onto S's, by the part of the shift that is not one of class shares."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn import functional

SHRINKAGE, FEW_FEATURES = 0.1, 25
FLOOR, COLUMN_FLOOR, STUCK = 1e-3, 1e-8, 1e-10  # variances
LEAST_SAMPLES, ROWS = 30, 5000
MOST_CLASSES = 1000  # the estimate takes time as their cube


class Alignment(NamedTuple):
    """T's features times `scale` plus `offset`, both (views, 1, width), are like S's."""

    scale: Tensor
    offset: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return features * self.scale + self.offset

    @torch.no_grad()
    def fold_into(self, layer: nn.Module) -> None:
        """Make a linear layer that takes the aligned plain view take T's features as they are."""
        weight, bias = layer.parameters()
        bias.add_(weight @ self.offset[0, 0].to(weight.device))
        weight.mul_(self.scale[0].to(weight.device))


class Aligner(nn.Module):
    """The latest alignment of a backbone that is learning. It is saved with the weights."""

    scale: Tensor
    offset: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(1, 1, width))
        self.register_buffer("offset", torch.zeros(1, 1, width))

    @property
    def alignment(self) -> Alignment:
        return Alignment(self.scale, self.offset)

    def forward(self, features: Tensor) -> Tensor:
        return self.alignment(features)[0]


def sampled_rows(labels: np.ndarray) -> np.ndarray:
    """A few thousand rows at random, and one of each class."""
    drawn = np.random.default_rng(0).permutation(len(labels))[:ROWS]
    return np.union1d(drawn, np.unique(labels, return_index=True)[1])


def estimate_shares(
    source: Tensor, labels: Tensor, target: Tensor, shrinkage: float = SHRINKAGE
) -> Tensor:
    """The mix of S's classes whose mean is nearest to T's. Features are (rows, width).

    The more of the gap no mix explains, the closer the estimate stays to S's own shares. A class
    that S lacks gets a share of 0.
    """
    classes, places = labels.unique(return_inverse=True)
    shares = torch.zeros(int(classes[-1]) + 1)
    shares[classes] = _nearest_mix(source, places, target, shrinkage)
    return shares


def _nearest_mix(source: Tensor, labels: Tensor, target: Tensor, shrinkage: float) -> Tensor:
    """Estimate the shares of classes that are numbered without gaps."""
    counts = labels.bincount()
    if len(counts) > MOST_CLASSES:
        return counts / len(labels)
    means = (
        source.new_zeros(len(counts), source.shape[1]).index_add_(0, labels, source)
        / counts[:, None]
    )
    spread = ((source.var(0) + target.var(0)) / 2 + FLOOR).sqrt()
    gaps = ((means - target.mean(0)) / spread).T.double().numpy()
    own, heavy = (counts / len(labels)).double().numpy(), 100 * (1 + np.linalg.norm(gaps))

    def nearest(pull: float) -> np.ndarray:
        """Least squares with shares of at least 0. The last row makes them sum to 1."""
        prior = np.diag(np.sqrt(pull / own))
        rows = np.vstack([gaps, prior, np.full(len(own), heavy)])
        shares = nnls(rows, np.r_[np.zeros(len(gaps)), prior @ own, heavy], maxiter=100 * len(own))[
            0
        ]
        return shares / shares.sum()

    unexplained = np.square(gaps @ nearest(0)).sum()
    return torch.from_numpy(nearest(shrinkage * unexplained)).float()


def align(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    shares: Tensor | None = None,
    moves: Tensor | None = None,
) -> Alignment:
    """Give each of T's features the mean and spread that S's would have in T's class shares.

    Features are (views, rows, width). Without `shares`, they are estimated from the features. A
    domain too small to measure leaves T as it is. Where `moves` is given, as for a table, only the
    features that it marks move.
    """
    if min(source.shape[1], target.shape[1]) < LEAST_SAMPLES:
        return Alignment(torch.ones_like(target[:, :1]), torch.zeros_like(target[:, :1]))
    if shares is None or not shares[labels].any():
        shares = _shares_for_aligning(source[0], labels, target[0], moves)
    weights = functional.normalize(shares[labels] / labels.bincount()[labels], p=1, dim=0)
    mean = (weights @ source)[:, None]
    variance = (weights @ (source - mean).square())[:, None]
    new_variance, floor = target.var(1, keepdim=True), torch.tensor(FLOOR)
    if moves is not None:  # in another unit, a column can have any spread, unless it is stuck
        floor = floor.where(new_variance < STUCK, COLUMN_FLOOR)
    scale = ((variance + floor) / (new_variance + floor)).sqrt()
    offset = mean - scale * target.mean(1, keepdim=True)
    if moves is None:
        return Alignment(scale, offset)
    return Alignment(scale.where(moves, 1), offset.where(moves, 0))


def _shares_for_aligning(
    source: Tensor, labels: Tensor, target: Tensor, moves: Tensor | None
) -> Tensor:
    if moves is None:
        return estimate_shares(source, labels, target)
    if moves.float().mean() < 0.5:  # the features that stay are enough, and mislead less
        stays = ~moves.expand(source.shape[1])
        return estimate_shares(
            source[:, stays], labels, target[:, stays], FEW_FEATURES / len(stays)
        )
    # Among a table's few features, a drift passes more easily for a change of shares.
    return estimate_shares(source, labels, target, max(SHRINKAGE, FEW_FEATURES / source.shape[1]))

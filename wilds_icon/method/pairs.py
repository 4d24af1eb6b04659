"""Pair labels and the pair loss.

Pair labels are a square float matrix of +1 (same), -1 (different) and 0 (ignored), diagonal
included.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from wilds_icon.method.config import IconConfig
from wilds_icon.runtime.devices import to_device

EPSILON = 1e-7
POOL_BATCHES = 30
LARGE_POOL_BATCHES = 10
LARGE_BATCH_PAIRS = 100_000
BLOCK_PAIRS = 2**20
JOINED_VALUES = 2**18


def signs(same: Tensor) -> Tensor:
    """Pair labels from a boolean matrix: +1 where it is true, else -1."""
    return torch.where(same, 1.0, -1.0)


def rank_pairs(features: Tensor, topk: int) -> Tensor:
    """Same where two rows of `features` (batch, width) have the same `topk` largest indices.

    Of tied features the lower index ranks higher, on every device.
    """
    top = features.detach().argsort(dim=1, descending=True, stable=True)[:, :topk]
    members = torch.zeros_like(features, dtype=torch.float32).scatter_(1, top, 1.0)
    return signs(members @ members.T == top.shape[1])


def pair_loss(weak_logits: Tensor, strong_logits: Tensor, pairs: Tensor) -> Tensor:
    """Binary cross-entropy of the chance that weak view i and strong view j share a class.

    The logits are (batch, classes). The mean runs over all pairs, ignored ones too.
    """
    weak, strong = weak_logits.float().softmax(1), strong_logits.float().softmax(1)
    return summed(_pair_costs, weak, strong, pairs) / pairs.numel()


def _pair_costs(weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
    agreement = weak @ strong.T
    # Rounding can lift the agreement of saturated softmaxes above 1.
    likelihood = torch.where(pairs > 0, agreement, 1 - agreement).clamp_min(0)
    return -(pairs.abs() * torch.log(likelihood + EPSILON)).sum()


def summed(costs: Callable[..., Tensor], weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
    """`costs(weak, strong, pairs)`, which is a sum over the pairs.

    A large batch goes in blocks of rows, which the backward pass computes again. That keeps no
    square matrix in memory.
    """
    rows = max(BLOCK_PAIRS // pairs.shape[1], 1)
    if rows >= len(pairs):
        return costs(weak, strong, pairs)
    blocks = zip(weak.split(rows), pairs.split(rows), strict=True)
    again = partial(checkpoint, costs, use_reentrant=False, preserve_rng_state=False)
    return torch.stack([again(block, strong, labels) for block, labels in blocks]).sum()


class ConfidentPairs(nn.Module):
    """Labels the most and the least similar pairs, judged against the last few batches.

    `pool` has each batch's similarities, sorted.
    """

    def __init__(self, config: IconConfig) -> None:
        super().__init__()
        self.config = config
        self.pool: list[Tensor] = []

    @torch.no_grad()
    def forward(self, cluster_logits: Tensor) -> Tensor:
        """Pair labels from the cluster head's logits (batch, clusters), which join the pool."""
        if self.config.confident_pairs == "cosine":
            vectors = functional.normalize(cluster_logits.float(), dim=1)
        else:
            vectors = cluster_logits.float().softmax(1)
        similarity = vectors @ vectors.T
        length = LARGE_POOL_BATCHES if similarity.numel() > LARGE_BATCH_PAIRS else POOL_BATCHES
        self.pool = [batch.to(vectors.device) for batch in self.pool[1 - length :]]
        self.pool.append(_sorted(similarity.flatten()))
        low, high = self.thresholds(self.pool)
        # A pair that meets both thresholds cancels to 0.
        return ((similarity >= high).char() - (similarity <= low).char()).float()

    def thresholds(self, pool: Tensor | list[Tensor]) -> tuple[Tensor, Tensor]:
        """The similarities at or below which a pair differs, and at or above which it matches."""
        batches = pool if isinstance(pool, list) else [_sorted(pool)]
        config, size = self.config, sum(map(len, batches))
        lowest = min(int(size * config.different_ratio) + 1, size)
        highest = size + 1 - max(int(size * config.same_ratio), 1)
        low, high = kth_smallest(batches, [lowest, highest])
        if config.different_bound is not None:
            low = low.clamp_max(config.different_bound)
        if config.same_bound is not None:
            high = high.clamp_min(config.same_bound)
        return low, high

    def get_extra_state(self) -> list[Tensor]:
        return list(self.pool)

    def set_extra_state(self, state: list[Tensor]) -> None:
        self.pool = [*map(_sorted, state)]


def _sorted(values: Tensor) -> Tensor:
    """NumPy sorts many times faster on a CPU."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def kth_smallest(batches: list[Tensor], ranks: list[int]) -> Tensor:
    """The values of these ranks, from 1, among sorted float32 batches.

    Large batches are never joined. The answer is found by bisection, one of its 32 bits at a time.
    """
    if sum(map(len, batches)) <= JOINED_VALUES:
        joined = torch.cat(batches)
        return torch.stack([joined.kthvalue(rank).values for rank in ranks])
    wanted = to_device(torch.tensor(ranks), batches[0].device)
    place = torch.full_like(wanted, -(2**31))
    for bit in reversed(range(32)):
        trial = _float_at(place + 2**bit)
        below = torch.stack([torch.searchsorted(batch, trial) for batch in batches]).sum(0)
        place += 2**bit * (below < wanted)
    return _float_at(place)


def _float_at(places: Tensor) -> Tensor:
    """The floats at these places in the order of all floats, where place 0 is 0.0."""
    return places.abs().int().view(torch.float32).copysign(places)

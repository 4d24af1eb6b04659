"""Pair labels and the pair loss.

Pair labels are a square float matrix of +1 (same), -1 (different) and 0 (ignored), diagonal
included.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from wilds_icon.method.config import IconConfig

EPSILON = 1e-7
POOL_BATCHES = 30
LARGE_POOL_BATCHES = 10
LARGE_BATCH_PAIRS = 100_000


def signs(same: Tensor) -> Tensor:
    """Pair labels from a boolean matrix: +1 where it is true, else -1."""
    return same.float() * 2 - 1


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
    agreement = weak_logits.float().softmax(1) @ strong_logits.float().softmax(1).T
    # Rounding can lift the agreement of saturated softmaxes above 1.
    likelihood = torch.where(pairs > 0, agreement, 1 - agreement).clamp_min(0)
    return -(pairs.abs() * torch.log(likelihood + EPSILON)).mean()


class ConfidentPairs(nn.Module):
    """Labels the most and the least similar pairs, judged against the last few batches."""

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
        self.pool.append(similarity.flatten())
        low, high = self.thresholds(torch.cat(self.pool))
        # A pair that meets both thresholds cancels to 0.
        return (similarity >= high).float() - (similarity <= low).float()

    def thresholds(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """The similarities at or below which a pair differs, and at or above which it matches."""
        config, size = self.config, len(pool)
        low = pool.kthvalue(min(int(size * config.different_ratio) + 1, size)).values
        high = pool.kthvalue(size + 1 - max(int(size * config.same_ratio), 1)).values
        if config.different_bound is not None:
            low = low.clamp_max(config.different_bound)
        if config.same_bound is not None:
            high = high.clamp_min(config.same_bound)
        return low, high

    def get_extra_state(self) -> list[Tensor]:
        return list(self.pool)

    def set_extra_state(self, state: list[Tensor]) -> None:
        self.pool = list(state)

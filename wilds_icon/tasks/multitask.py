"""Many yes-or-no tasks: outputs are logits, and labels 0, 1 or NaN, both (batch, tasks)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from wilds_icon.method.pairs import signs, summed


def _cosine_costs(weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
    cosines = weak @ strong.T
    return (torch.where(pairs > 0, 1 - cosines, cosines.relu()) * pairs.abs()).sum()


@dataclass(frozen=True)
class MultiTask:
    n_outputs: int
    n_clusters: int = 150

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return each label's loss, scaled so that the mean is that over the known labels."""
        known = ~labels.isnan()
        losses = functional.binary_cross_entropy_with_logits(
            outputs, labels.nan_to_num().to(outputs.dtype), reduction="none"
        )
        return losses * known * (known.numel() / known.sum().clamp_min(1))

    def label_pairs(self, labels: Tensor) -> Tensor:
        """Pair two samples as the same, unless they disagree on a task that both have."""
        disagreements = (labels == 1).float() @ (labels == 0).float().T
        return signs(disagreements + disagreements.T == 0)

    def pair_loss(self, weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
        """Average the cosine-embedding loss, with margin 0, over the pairs that are not ignored."""
        weak, strong = functional.normalize(weak, dim=1), functional.normalize(strong, dim=1)
        return summed(_cosine_costs, weak, strong, pairs) / pairs.count_nonzero().clamp_min(1)

    def predict(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).float()

    def soft_labels(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def difference(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the chance that two samples differ in a task, averaged over the tasks."""
        return (first + second - 2 * first * second).mean(-1)

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs.abs().sigmoid()

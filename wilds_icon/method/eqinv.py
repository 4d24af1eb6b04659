"""EqInv (Wang et al., ECCV 2022): a contrastive loss that must hold in two halves of S."""

import torch
from torch import Tensor, nn
from torch.nn import functional

TEMPERATURE = 0.07
MEMORY_PER_CLASS = 500


def supervised_contrast(source: Tensor, labels: Tensor, negatives: Tensor) -> Tensor:
    """The supervised contrastive loss, with extra negatives that are never anchors or positives.

    `source` is (views, batch, width) with at least two views, `labels` (batch,) and `negatives`
    (any, width). An empty batch costs 0.
    """
    anchors = functional.normalize(source.flatten(0, 1), dim=1)
    candidates = torch.cat([anchors, functional.normalize(negatives, dim=1)])
    count, labels = len(anchors), labels.repeat(len(source))
    itself = torch.eye(count, len(candidates), dtype=torch.bool, device=source.device)
    logits = anchors @ candidates.T / TEMPERATURE
    log_shares = logits - logits.masked_fill(itself, -torch.inf).logsumexp(1, keepdim=True)
    positives = (labels[:, None] == labels) & ~itself[:, :count]
    losses = -(log_shares[:, :count] * positives).sum(1) / positives.sum(1)
    return losses.sum() / max(count, 1)


class Environments(nn.Module):
    """Splits a batch of S into the samples that are less and more typical of their class."""

    memory: Tensor

    def __init__(self, n_classes: int, n_clusters: int) -> None:
        super().__init__()
        self.n_classes = n_classes
        # The latest rows of (label, cluster, 1). Rows that are still empty count for nothing.
        self.register_buffer("memory", torch.zeros(MEMORY_PER_CLASS * n_classes, 3).long())
        self.n_clusters = n_clusters

    @torch.no_grad()
    def forward(self, cluster_logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The row numbers of each half, from logits (batch, clusters) that join the memory."""
        latest = torch.stack([labels, cluster_logits.argmax(1), torch.ones_like(labels)], dim=1)
        self.memory = torch.cat([self.memory, latest])[len(latest) :]
        classes, clusters, filled = self.memory.unbind(1)
        counts = self.memory.new_zeros(self.n_classes, self.n_clusters)
        dominant = counts.index_put_((classes, clusters), filled, accumulate=True).argmax(1)
        typicality = cluster_logits.softmax(1).gather(1, dominant[labels, None]).squeeze(1)
        order, half = typicality.argsort(stable=True), len(labels) // 2
        return order[:half], order[half:]

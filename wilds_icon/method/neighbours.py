"""Pairs from mutual nearest neighbours, in a memory of T."""

import torch
from torch import Tensor, nn
from torch.nn import functional

SLOTS = 16_384
ROUNDING = 1e-6


class Neighbours(nn.Module):
    """Remembers each sample of T as it was last seen. In a larger T, rows share the slots."""

    def __init__(self, count: int, n_classes: int, target_size: int) -> None:
        super().__init__()
        self.slots = min(max(target_size, 2), SLOTS)
        # In a small T, a sample's further neighbours are bound to be of other classes.
        self.count = min(count, max(self.slots // (2 * n_classes), 1))
        self.memory: list[Tensor] = []

    @torch.no_grad()
    def forward(
        self, features: Tensor, probabilities: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The probabilities (batch, count, classes) of each sample's nearest, and which are mutual.

        A neighbour is mutual if the sample is as near as the furthest of that neighbour's own.
        """
        if not self.memory:
            zeros = [
                features.new_zeros(self.slots, table.shape[1])
                for table in (features, probabilities)
            ]
            self.memory = [*zeros, features.new_full((self.slots,), torch.inf)]
        self.memory = [table.to(features.device) for table in self.memory]
        directions, remembered, reach = self.memory
        slots = rows.to(features.device) % self.slots
        first = (slots[:, None] == slots).byte().argmax(1)  # of rows in one slot, the first is kept
        own = functional.normalize(features, dim=1)
        directions[slots], remembered[slots] = own[first], probabilities[first]
        similarity = (own @ directions.T).scatter_(1, slots[:, None], -torch.inf)
        nearest, places = similarity.topk(self.count)
        reach[slots] = nearest[first, -1]
        return remembered[places], nearest >= reach[places] - ROUNDING

    def get_extra_state(self) -> list[Tensor]:
        """Copy the tables, since `forward` writes into them."""
        return [table.clone() for table in self.memory]

    def set_extra_state(self, state: list[Tensor]) -> None:
        self.memory = [table.clone() for table in state]


def disagreement(probabilities: Tensor, theirs: Tensor, mutual: Tensor) -> Tensor:
    """The chance that a sample and a neighbour differ in class, where that is a mutual one.

    Unlike the pair loss it is bounded, so a wrong pair cannot drag a sure sample along. Pairs that
    are not mutual are unknown: they cost nothing, and count in the mean.
    """
    return ((1 - (theirs * probabilities[:, None]).sum(2)) * mutual).mean()

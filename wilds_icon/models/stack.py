"""A logistic regression and boosted trees, as tensors. They vote with a table's network."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from wilds_icon.models.leaves import LeafFinder

DEPTH = 8
MANY_ROWS, WIDEST = 256, 300
_FINDERS = WeakKeyDictionary[nn.Module, LeafFinder | None]()  # apart, so that no pickle holds one


class Stack(nn.Module):
    """Gives logits for the features of `ColumnScaler`. training/stacking.py fits it.

    The trees' nodes are numbered together, and each tree begins at one of the `roots`. A row goes
    from a node to its `left` if its `feature` is at most the `threshold`, and else to its `right`.
    Both are the node itself at a leaf, whose `value` goes to the logits as `classes` says.
    """

    NAMES = (
        "weight", "bias", "tree_share", "tree_bias", "classes", "roots", "feature", "threshold",
        "left", "right", "value", "importance", "total_importance",
    )  # fmt: skip
    weight: Tensor
    bias: Tensor
    tree_share: Tensor
    tree_bias: Tensor
    classes: Tensor
    roots: Tensor
    feature: Tensor
    threshold: Tensor
    left: Tensor
    right: Tensor
    value: Tensor
    importance: Tensor
    total_importance: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in self.NAMES:
            self.register_buffer(name, tensors[name])

    def forward(
        self,
        raw: Tensor | None,
        aligned: Tensor,
        network: Tensor,
        share: float,
        factor: float = 1.0,
    ) -> Tensor:
        """Give the `network`'s logits this `share` beside the regression's and the trees'.

        The mix is scaled by `factor`. Neither trees nor a network know what to make of a column
        that was never empty in training. So as far as the `raw` features have `lost` such columns,
        the regression answers alone, and is the less sure for it.
        """
        own = linear = aligned @ self.weight.T + self.bias
        if len(self.roots) and share < 1:
            own = linear + self.tree_share * (self.trees(aligned) - linear)
        mixed = factor * (own + share * (network - own))
        return mixed if raw is None else mixed + self.lost(raw) * (linear - mixed)

    def lost(self, raw: Tensor) -> Tensor:
        """Return the importance of each row's newly empty columns, from 0 to 1, as (rows, 1)."""
        kept = (raw != 0).to(raw.dtype) @ self.importance[:, None]
        return (self.total_importance - kept).clamp(0, 1)

    def for_classes(self, rows: list[int]) -> "Stack":
        """Return a stack that has these of this one's logits."""
        chosen = {"weight": self.weight[rows], "bias": self.bias[rows]}
        if len(self.roots):
            chosen |= {"tree_bias": self.tree_bias[rows], "classes": self.classes[:, rows]}
        return Stack(self.state_dict() | chosen)

    def shifted(self, logits: Tensor) -> "Stack":
        """Return a stack whose logits are this one's plus these."""
        names = ("bias", "tree_bias") if len(self.roots) else ("bias",)
        return Stack(self.state_dict() | {name: getattr(self, name) + logits for name in names})

    def trees(self, features: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and (finder := self._finder(features)):
            values = finder(features.detach().numpy(), self.value.numpy())
            return torch.from_numpy(values) @ self.classes + self.tree_bias
        node = self.roots.expand(features.shape[0], -1)
        for _ in range(DEPTH):
            goes_left = features.gather(1, self.feature[node]) <= self.threshold[node]
            node = torch.where(goes_left, self.left[node], self.right[node])
        return self.value[node] @ self.classes + self.tree_bias

    def _finder(self, features: Tensor) -> LeafFinder | None:
        """Return what finds the same leaves several times faster, for many rows on a CPU."""
        if not (features.is_cpu and len(features) >= MANY_ROWS and features.shape[1] <= WIDEST):
            return None
        if self not in _FINDERS:
            names = "roots", "left", "right", "feature", "threshold"
            arrays = [getattr(self, name).numpy() for name in names]
            _FINDERS[self] = LeafFinder(*arrays) if LeafFinder.fits(*arrays[:2]) else None
        return _FINDERS[self]

"""Single-label classification: outputs are logits, and labels are class numbers."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from wilds_icon.method.pairs import pair_loss, signs


@dataclass(frozen=True)
class Classification:
    n_classes: int

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    @property
    def n_clusters(self) -> int:
        return self.n_classes

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, labels, reduction="none")

    def label_pairs(self, labels: Tensor) -> Tensor:
        return signs(labels[:, None] == labels)

    def pair_loss(self, weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
        return pair_loss(weak, strong, pairs)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def soft_labels(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1).amax(1)

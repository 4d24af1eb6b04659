"""What the objective asks of a kind of task. `wilds_icon.tasks` has the answers."""

from typing import Protocol, runtime_checkable

from torch import Tensor


class Task(Protocol):
    """What "same" and "agree" mean. Outputs are the classifier's, (batch, n_outputs)."""

    @property
    def n_outputs(self) -> int: ...

    @property
    def n_clusters(self) -> int:
        """The usual size of the cluster heads."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The supervised loss of each sample, (batch,), or of each of its labels."""

    def label_pairs(self, labels: Tensor) -> Tensor:
        """Which labelled samples belong together: (batch, batch) of +1, -1 and 0."""

    def pair_loss(self, weak: Tensor, strong: Tensor, pairs: Tensor) -> Tensor:
        """How far the outputs on two views are from agreeing with the pair labels."""

    def predict(self, outputs: Tensor) -> Tensor:
        """Outputs as labels."""

    def soft_labels(self, outputs: Tensor) -> Tensor:
        """Outputs as labels that keep their uncertainty, in a form that `loss` accepts."""

    def confidence(self, outputs: Tensor) -> Tensor:
        """How sure `predict` is, from 0 to 1, in the shape of `loss`."""


@runtime_checkable
class HasDifference(Protocol):
    """A task whose outputs are not one class each, and which `neighbours` can still compare."""

    def difference(self, first: Tensor, second: Tensor) -> Tensor:
        """How far two samples' `soft_labels` are apart, from 0 to 1. The last axis is dropped."""

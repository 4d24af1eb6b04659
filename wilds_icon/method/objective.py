"""The objective: a weighted sum of named terms. docs/method.md defines each."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig
from wilds_icon.method.eqinv import Environments, supervised_contrast
from wilds_icon.method.heads import Heads
from wilds_icon.method.losses import cluster_fixmatch, thresholded_self_training, tsallis_entropy
from wilds_icon.method.neighbours import SLOTS, Neighbours, disagreement
from wilds_icon.method.pairs import ConfidentPairs, pair_loss, rank_pairs
from wilds_icon.method.task import HasDifference, Task
from wilds_icon.method.terms import ADDED_TERMS


@dataclass(frozen=True)
class Domain:
    """One domain's share of a batch.

    `weak` and `strong` are the features of its two views, (batch, width). `labels` are S's own
    or, under Noisy Student, T's pseudo-labels. `embedding` (batch, any) is what the rank
    statistics read in place of `weak`. `loss` stands in for the task's loss on the labels, where
    the model computes its own, as a detector does. `rows` (batch,) number the samples within
    their domain, which only `neighbours` needs.
    """

    weak: Tensor
    strong: Tensor
    labels: Tensor | None = None
    embedding: Tensor | None = None
    loss: Tensor | None = None
    rows: Tensor | None = None


class Loss(NamedTuple):
    """The total, each term before weighting, the pairs' health, and the outputs on S."""

    total: Tensor
    terms: dict[str, Tensor]
    health: dict[str, Tensor]
    source_outputs: Tensor


class Objective(nn.Module):
    """ICON's loss. It has no parameters; its state is the pair pool and two memories.

    `target_size`, the number of samples in T, sizes the memory of `neighbours`.
    """

    def __init__(self, config: IconConfig, task: Task, target_size: int = SLOTS) -> None:
        super().__init__()
        self.config = config
        self.task = task
        self.confident_pairs = ConfidentPairs(config)
        self.environments = Environments(task.n_outputs, config.clusters or task.n_clusters)
        if "neighbours" in config.terms:
            self.neighbours = Neighbours(config.neighbour_count, task.n_outputs, target_size)

    def forward(
        self,
        heads: Heads,
        source: Domain,
        target: Domain | None = None,
        *,
        epoch: int = 0,
        progress: float = 1.0,
    ) -> Loss:
        """Compute every term that is on, in float32, and sum those that have started.

        `progress` is the share of all steps that is done, which the ramp and the warm-up read.
        """
        config = self.config
        with torch.autocast(source.weak.device.type, enabled=False):
            batch = _Terms(self, heads, source, target, epoch)
            terms = {name: batch.compute(name) for name in config.terms}
            weights = {name: config.weights[name] for name in config.started(epoch)}
            ramping = config.self_training == "pseudo_label" and progress < config.ramp
            if ramping and "self_training" in weights:
                weights["self_training"] *= progress / config.ramp
            if "neighbours" in weights and progress < config.warm_up:
                weights["neighbours"] = 0
            total = torch.stack([weight * terms[name] for name, weight in weights.items()]).sum()
            return Loss(total, terms, batch.health(), batch.source_outputs.detach())


class DomainOutputs:
    """What the terms read of one domain's batch. The weak view comes first, then the strong one.

    `features` are (2, batch, width), and `outputs` are the classifier's, (2, batch, n_outputs).
    `detached_outputs` are the same outputs, but their gradient stops short of the backbone.
    """

    def __init__(self, heads: Heads, domain: Domain) -> None:
        self.heads, self.domain = heads, domain
        self.features = torch.stack([domain.weak, domain.strong]).float()
        self.dropped = heads.dropout(self.features)
        self.outputs = heads.classifier(self.dropped)
        self.ranked = domain.weak if domain.embedding is None else domain.embedding

    @cached_property
    def detached_outputs(self) -> Tensor:
        return self.heads.classifier(self.dropped.detach())

    @property
    def labels(self) -> Tensor:
        if self.domain.labels is None:
            raise ValueError("S needs labels, and so does T under Noisy Student.")
        return self.domain.labels


class _Terms:
    """One batch, with a method for each term, under the term's name."""

    def __init__(
        self, objective: Objective, heads: Heads, source: Domain, target: Domain | None, epoch: int
    ) -> None:
        self.objective, self.config, self.task = objective, objective.config, objective.task
        self.heads, self.epoch = heads, epoch
        self.s = DomainOutputs(heads, source)
        if target is not None:
            self.t = DomainOutputs(heads, target)
        elif self.config.target_views:
            raise ValueError("Every term but `source` needs a batch of T.")

    def compute(self, name: str) -> Tensor:
        if name not in ADDED_TERMS:
            return getattr(self, name)()
        value = ADDED_TERMS[name](self.s, self.t)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UserError(
                f"The term `{name}` must return a tensor of one number, such as a mean."
            )
        return value.reshape(())

    def source(self) -> Tensor:
        if self.s.domain.loss is not None:
            return self.s.domain.loss
        views = self.s.outputs if self.config.both_views else [self.source_outputs]
        return torch.cat([self.task.loss(outputs, self.s.labels) for outputs in views]).mean()

    def self_training(self) -> Tensor:
        if self.t.domain.loss is not None:
            return self.t.domain.loss
        strong = self.t.outputs[1]
        if self.config.self_training == "noisy_student":
            return self.task.loss(strong, self.t.labels).mean()
        return thresholded_self_training(self.task, self.guesses, strong, self.config.threshold)

    def cluster(self) -> Tensor:
        attached = self.config.cluster_is_attached(self.epoch)
        logits = self.clusters if attached else self.heads.cluster_head(self.t.features.detach())
        return pair_loss(logits[0], logits[1], self.rank_pairs)

    def consistency(self) -> Tensor:
        weak, strong = (
            self.t.detached_outputs if self.config.consistency_detached else self.t.outputs
        )
        return self.task.pair_loss(weak, strong, self.confident_pairs)

    def invariance(self) -> Tensor:
        source, target = (
            side.detached_outputs if self.config.invariance_detached else side.outputs
            for side in (self.s, self.t)
        )
        on_source = self.task.pair_loss(source[0], source[1], self.label_pairs)
        on_target = self.task.pair_loss(target[0], target[1], self.rank_pairs)
        return (on_source - on_target) ** 2 / 2

    def cluster_source(self) -> Tensor:
        weak, strong = self.heads.cluster_head(self.s.features.detach())
        return pair_loss(weak, strong, self.label_pairs)

    def cluster_self_training(self) -> Tensor:
        return cluster_fixmatch(self.clusters[0], self.clusters[1], self.config.threshold)

    def entropy(self) -> Tensor:
        config = self.config
        return tsallis_entropy(self.t.outputs[0], config.entropy_temperature, config.entropy_q)

    def eqinv_cluster(self) -> Tensor:
        if self.config.eqinv_cluster_on == "target":
            features, pairs = self.t.features, self.rank_pairs
        else:
            features = torch.cat([self.s.features, self.t.features], dim=1)
            pairs = rank_pairs(torch.cat([self.s.ranked, self.t.ranked]), self.config.topk)
        weak, strong = self.heads.eqinv_head(features.detach())
        return pair_loss(weak, strong, pairs)

    def eqinv_contrast(self) -> Tensor:
        return self.contrasts[0] + self.contrasts[1]

    def eqinv_variance(self) -> Tensor:
        return (self.contrasts[0] - self.contrasts[1]) ** 2

    def neighbours(self) -> Tensor:
        if isinstance(self.task, HasDifference):
            (theirs, mutual), own = self.nearest, self.task.soft_labels(self.t.outputs[1])
            return (self.task.difference(own[:, None], theirs) * mutual).mean()
        return disagreement(self.t.outputs[1].softmax(1), *self.nearest)

    @cached_property
    def nearest(self) -> tuple[Tensor, Tensor]:
        if self.t.domain.rows is None:
            raise ValueError("`neighbours` needs the `rows` of T's samples.")
        weak = self.t.outputs[0]
        weak = (
            self.task.soft_labels(weak) if isinstance(self.task, HasDifference) else weak.softmax(1)
        )
        return self.objective.neighbours(self.t.features[0], weak, self.t.domain.rows)

    @property
    def source_outputs(self) -> Tensor:
        return self.s.outputs[0 if self.config.source_view == "weak" else 1]

    @property
    def guesses(self) -> Tensor:
        """The outputs that FixMatch or Pseudo-Label takes its labels from."""
        return self.t.outputs[0 if self.config.self_training == "fixmatch" else 1]

    @cached_property
    def clusters(self) -> Tensor:
        return self.heads.cluster_head(self.t.features)

    @cached_property
    def label_pairs(self) -> Tensor:
        return self.task.label_pairs(self.s.labels)

    @cached_property
    def rank_pairs(self) -> Tensor:
        return rank_pairs(self.t.ranked, self.config.topk)

    @cached_property
    def confident_pairs(self) -> Tensor:
        if self.config.confident_pairs == "rank":
            return self.rank_pairs
        return self.objective.confident_pairs(self.clusters[0])

    @cached_property
    def contrasts(self) -> list[Tensor]:
        features, labels = self.s.features, self.s.labels
        halves = self.objective.environments(self.heads.eqinv_head(features[0]), labels)
        negatives = self.t.features.flatten(0, 1)
        return [supervised_contrast(features[:, rows], labels[rows], negatives) for rows in halves]

    @torch.no_grad()
    def health(self) -> dict[str, Tensor]:
        """Figures that show whether the pairs and the pseudo-labels are of any use."""
        config, shares = self.config, {}
        if "self_training" in config.terms and not config.needs_teacher:
            shares["pseudo_labels_kept"] = self.task.confidence(self.guesses) >= config.threshold
        if "cluster" in config.terms:
            shares["rank_same"] = self.rank_pairs > 0
        if "consistency" in config.terms:
            shares["pairs_same"] = self.confident_pairs > 0
            shares["pairs_different"] = self.confident_pairs < 0
            shares["pairs_ignored"] = self.confident_pairs == 0
        if "neighbours" in config.terms:
            shares["neighbours_mutual"] = self.nearest[1]
        health = {name: flags.count_nonzero() / flags.numel() for name, flags in shares.items()}
        if "cluster" in config.terms:
            chosen = functional.one_hot(self.clusters[0].argmax(1), self.clusters.shape[2])
            health["clusters_in_use"] = chosen.any(0).sum().float()
        return health

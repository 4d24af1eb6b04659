"""Turns batches into a loss: the part of training that every command and both loops share."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import cycle, islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.data.batches import SOURCE, TARGET, Batch, BatchRequest, GivenLabels, TrainingData
from wilds_icon.data.inputs import join, take
from wilds_icon.data.sampling import BatchSampler
from wilds_icon.method.alignment import Aligner, align, sampled_rows
from wilds_icon.method.config import IconConfig, View
from wilds_icon.method.heads import Heads
from wilds_icon.method.objective import Domain, Loss, Objective
from wilds_icon.method.task import Task
from wilds_icon.models.network import Network
from wilds_icon.runtime import processes
from wilds_icon.runtime.devices import to_device
from wilds_icon.runtime.seeds import seed_stage
from wilds_icon.runtime.stopwatch import timed
from wilds_icon.training.embedding import Embedder, centred_if_degenerate
from wilds_icon.training.heads import fit_head, refit_weak_head
from wilds_icon.training.log import TrainingLog, require_finite
from wilds_icon.training.passes import apply_to_all, label_all, visit_all

HEAD_FIRST_STAGE = (0, 0, 0, 0)  # for the seed; no batch has it
# At the usual momentum, so many batches in two views replace 97% of BatchNorm's statistics.
SETTLING_BATCHES = 16
GIVEN_TERM = "target_labels"  # the name of the loss on the labels given for the new data

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """The settings of a run that a `Learner` reads. `name` is the algorithm's, for the log."""

    name: str
    icon: IconConfig
    seed: int
    n_epochs: int
    accumulation: int = 1  # batches in an optimiser step
    schedule_epochs: int | None = None  # the ramps are sized for at most so many
    # From this step on, aligning takes the new data's class shares from the classifier.
    predicted_shares_from: float = math.inf
    moves: Tensor | None = None  # marks the features that are aligned; None: all
    head_first_steps: int = 0
    checks_head: bool = False  # refit a head that came with the model, if it is weak
    log_every: int = 50
    progress_bar: bool = False


@dataclass
class Position:
    """The current epoch, how many of its batches are done, and whether it is under way."""

    epoch: int = 0
    done: int = 0
    under_way: bool = False


@dataclass(frozen=True)
class _RestOfEpoch:
    """A loader's sampler, which requests the batches that are left of the current epoch."""

    learner: "Learner"
    domain: int

    def __len__(self) -> int:
        return self.learner.n_batches

    def __iter__(self) -> Iterator[BatchRequest]:
        learner, position = self.learner, self.learner.position
        balanced = self.domain == TARGET and learner.icon.balanced
        labels = learner.pseudo_labels if balanced else None
        return learner.sampler.requests(self.domain, position.epoch, position.done, labels)


class Learner:
    """Holds the network, the objective and the loaders. The loop around it owns the optimiser.

    For each epoch a loop calls `start_epoch`, then `step` for each batch of `source_loader`, and
    then `end_epoch`. Noisy Student needs `teacher` to be set, and `load_best` if it relabels from
    the best epoch.
    """

    teacher: Callable[[], Network]
    load_best: Callable[[], None]

    def __init__(
        self,
        data: TrainingData,
        sampler: BatchSampler,
        network: Network,
        settings: LearnerSettings,
        log: TrainingLog,
    ) -> None:
        self.data, self.sampler, self.network = data, sampler, network
        self.settings, self.icon, self.log = settings, settings.icon, log
        self.device = network.device
        self.objective = Objective(self.icon, data.task, len(data.target or ())).to(self.device)
        self.position = Position()
        self.pseudo_labels: Any = None
        self.embeddings: list[Tensor] = []

        self.source_loader = data.source.loader(_RestOfEpoch(self, SOURCE))
        self.target_loader = None
        if data.target is not None and (self.icon.target_views or sampler.n_given):
            self.target_loader = data.target.loader(_RestOfEpoch(self, TARGET))
        self.n_batches = sampler.n_batches
        self.steps_per_epoch = math.ceil(self.n_batches / settings.accumulation)
        self.n_steps = self.steps_per_epoch * settings.n_epochs
        scheduled_epochs = min(settings.n_epochs, settings.schedule_epochs or settings.n_epochs)
        self.schedule_steps = self.steps_per_epoch * scheduled_epochs

    @property
    def steps_done(self) -> int:
        """The number of optimiser steps since the run began. It is valid between two steps."""
        epoch, done = self.position.epoch, self.position.done
        return epoch * self.steps_per_epoch + math.ceil(done / self.settings.accumulation)

    def title(self, words: str) -> str | None:
        """Return the title of a progress bar, or None if the run shows none."""
        return words if self.settings.progress_bar else None

    def start_epoch(self, epoch: int) -> bool:
        """Relabel, embed or train the heads, if due. Return whether that work is worth saving."""
        icon, network = self.icon, self.network
        if epoch == 0:
            logger.info(
                "%s: %d labelled and %d unlabelled samples, %d steps, on %s in %s.",
                self.settings.name, len(self.data.source), len(self.data.target or ()),
                self.n_steps, self.device, "bf16" if network.autocast else "fp32",
            )  # fmt: skip
        if epoch == 0 and self.settings.checks_head:
            refit_weak_head(network, self.data)
        head_first = epoch == 0 and self.settings.head_first_steps > 0
        if epoch == 0 and not head_first:
            self._realign()
        self.position = Position(epoch)
        due = epoch == 0 or (icon.relabel_every and epoch % icon.relabel_every == 0)
        labeller = self._labeller(epoch) if icon.needs_teacher and due else None
        embeds = bool(icon.umap_dim) and not icon.is_baseline
        # One pass gives the pseudo-labels and the features, unless the teacher labels.
        if labeller is not None and not (embeds and labeller is network):
            self._relabel(labeller)
        if embeds:
            self._embed(relabel=labeller is network)
        if head_first:
            self._train_head_first()
            self._realign()
        self.position.under_way = True
        return embeds or head_first or labeller is not None

    def step(self, source: Batch, target: Batch | None) -> Loss:
        """Compute the loss on the epoch's next batches, log it, and move on."""
        position, settings = self.position, self.settings
        loss = self.loss(source, target, position.done)
        self.log.record(loss)
        position.done += 1
        is_last = position.done == self.n_batches
        if is_last or position.done % (settings.accumulation * settings.log_every) == 0:
            self.log.write(position.epoch, self.steps_done)
        return loss

    def loss(self, source: Batch, target: Batch | None, number: int) -> Loss:
        """Compute the loss on a pair of batches. `number` is their place in the epoch."""
        epoch = self.position.epoch
        seed_stage(self.settings.seed, *self.sampler.stage(epoch, number))  # for dropout
        domains, detections = self.domains(source, target)
        steps = epoch * self.steps_per_epoch + number // self.settings.accumulation
        progress = steps / self.schedule_steps
        objective = partial(self.objective, self.network.heads, epoch=epoch, progress=progress)
        if self.data.given is None:
            loss: Loss = objective(*domains)
        else:
            rest, given = split_given(domains[TARGET], self.data.given, self.sampler.n_given)
            loss = objective(domains[SOURCE], rest)
            loss = add_given_loss(
                loss, self.network.heads, self.data.task, given, self.data.given.weight
            )
        return loss if detections is None else loss._replace(source_outputs=detections)

    def end_epoch(self) -> None:
        """Make the network ready to be evaluated."""
        require_finite("weights", self.network.state_dict().values(), self.position.epoch)
        self._realign()

    def progress(self) -> dict[str, Any]:
        """Return what a checkpoint within an epoch needs, or raise if the run has diverged."""
        epoch, done = self.position.epoch, self.position.done
        log = self.log.state_dict(epoch)
        require_finite("weights", self.network.state_dict().values(), epoch)
        steps, embeddings = self.steps_done, self.embeddings
        return {"batches": done, "steps": steps, "embeddings": embeddings, "monitor": log}

    def continue_epoch(self, epoch: int, progress: Mapping[str, Any]) -> None:
        """Resume within an epoch from a checkpoint's `progress`, in place of `start_epoch`."""
        self.position = Position(epoch, progress["batches"], under_way=True)
        self.embeddings = [table for table in progress["embeddings"] if table is not None]
        self.log.load_state_dict(progress["monitor"], self.device)

    def domains(self, source: Batch, target: Batch | None) -> tuple[list[Domain], Any]:
        """Run the network. Return the objective's inputs, and a detector's detections if any."""
        batches, network = self.on_device(source, target), self.network
        move = partial(to_device, device=self.device)
        # If the labelled data has no weak view, the new data's only gives pseudo-labels.
        learns = "weak" in source.views and self.icon.learns_from_weak_view(self.position.epoch)
        domains = sample_domains(network, batches, weak_learns=learns)
        for i, table in enumerate(self.embeddings):
            domains[i] = replace(domains[i], embedding=move(table[batches[i].rows]))
        return domains, None

    def on_device(self, source: Batch, target: Batch | None) -> list[Batch]:
        """Move the batches to the network's device, and give the new data its pseudo-labels."""
        batches = [source]
        if target is not None:
            batches.append(target._replace(labels=take(self.pseudo_labels, target.rows)))
        move = partial(to_device, device=self.device)
        return [x._replace(views=move(x.views), labels=move(x.labels)) for x in batches]

    def _labeller(self, epoch: int) -> Network:
        """Return the network that labels the new data for this epoch."""
        if epoch == 0:
            logger.info("Labelling the new data with the teacher.")
            return self.teacher()
        if self.icon.relabel_from == "best":
            self.load_best()
        logger.info("Labelling the new data with the current model.")
        return self.network

    @timed("head first")
    def _train_head_first(self) -> None:
        """Train the bottleneck and the classifier before the backbone (Kumar et al., 2022).

        A random head would send the backbone gradients that distort its features. The new data
        takes no part: its terms would fix the mistakes that are made before fine-tuning.
        """
        network, settings, data = self.network, self.settings, self.data
        logger.info("Training the heads first, for %d steps.", settings.head_first_steps)
        self._settle_batch_norm()
        views: list[View] = ["plain", "strong"] if "strong" in self.icon.source_views else ["plain"]
        kept = [self.sampled_features(SOURCE, data.training_rows, view) for view in views]
        features, labels = torch.stack([x for x, _ in kept]), data.source.labels[kept[0][1]]
        require_finite("outputs", [features], 0)
        head = nn.Sequential(network.bottleneck, network.heads.classifier)

        def train() -> dict[str, Tensor]:
            seed_stage(settings.seed, *HEAD_FIRST_STAGE)
            samples = to_device([features, labels], self.device)
            fit_head(head, data.task, *samples, n_steps=settings.head_first_steps)
            return to_device(head.state_dict(), "cpu")

        head.load_state_dict(processes.on_main(train))

    @torch.no_grad()
    def _settle_batch_norm(self) -> None:
        """Update BatchNorm's statistics to this data, so that the heads are fitted to them."""
        layers = self.network.train().backbone.modules()
        if any(layer.training and getattr(layer, "track_running_stats", False) for layer in layers):
            pairs = zip(self.source_loader, self.target_loader or repeat(None), strict=False)
            for number, batches in enumerate(islice(cycle(pairs), SETTLING_BATCHES)):
                seed_stage(self.settings.seed, *HEAD_FIRST_STAGE, number)
                self.domains(*batches)

    def _in_order(self, domain: int, rows: np.ndarray | None = None) -> Any:
        return self.sampler.in_order(domain, self.position.epoch, rows)

    @timed("labelling", "target")
    def _relabel(self, labeller: Network, also: Callable[[Tensor], None] | None = None) -> None:
        """Compute the new data's pseudo-labels. `also` is given each batch's features."""
        batches, soft = self._in_order(TARGET), self.icon.soft_labels
        title = self.title("Labelling")
        self.pseudo_labels = label_all(
            labeller, self.data.task, batches, soft=soft, title=title, also=also
        )

    @timed("UMAP")
    def _embed(self, *, relabel: bool) -> None:
        """Embed both domains with UMAP and, with `relabel`, relabel in the same pass."""
        logger.info("Embedding both domains with UMAP.")
        network, title = self.network, self.title("Embedding")

        def ranked(inputs: Any) -> Tensor:
            return network.ranked(network.features(inputs))

        def features_of(domain: int, rows: np.ndarray) -> Tensor:
            return apply_to_all(network, ranked, self._in_order(domain, rows), title)

        def add_all(domain: int) -> None:
            batches = self._in_order(domain)
            visit_all(network, lambda x: embedder.add(domain, ranked(x)), batches, title)

        sizes = [len(self.data.domain(domain)) for domain in (SOURCE, TARGET)]
        embedder = Embedder(self.icon, self.settings.seed, sizes, features_of)
        with timed("UMAP", "train"):
            add_all(SOURCE)
        if relabel:
            self._relabel(network, lambda features: embedder.add(TARGET, network.ranked(features)))
        else:
            with timed("UMAP", "target"):
                add_all(TARGET)
        classes = self.data.classes
        self.embeddings = centred_if_degenerate(embedder.finish(), self.icon.topk, classes)

    def features_of(self, domain: int, rows: np.ndarray, view: View = "plain") -> Tensor:
        """Return the backbone's features of these rows."""
        batches, network = self.data.domain(domain).in_order(rows, [view]), self.network
        return apply_to_all(network, network.rough_features, batches, self.title("Features"))

    def sampled_features(
        self, domain: int, rows: np.ndarray, view: View = "plain"
    ) -> tuple[Tensor, np.ndarray]:
        """Return the backbone's features of a few thousand of these rows, and which they are."""
        labels = self.data.classes[rows].numpy() if domain == SOURCE else np.zeros(len(rows))
        rows = rows[sampled_rows(labels)]
        return self.features_of(domain, rows, view), rows

    @torch.no_grad()
    def _predicted_shares(self, features: Tensor) -> Tensor:
        """Return the share of each class among the classifier's answers, before any alignment."""
        bottleneck, was_training = self.network.bottleneck, self.network.training
        logits = self.network.heads.classifier(bottleneck.eval()(features.to(self.device))).cpu()
        bottleneck.train(was_training)
        return logits.argmax(1).bincount(minlength=logits.shape[1]) / len(logits)

    def _realign(self) -> None:
        """Fit the network's aligner, if it has one, to the current features of the plain view."""
        data, aligner = self.data, self.network.aligner
        if isinstance(aligner, Aligner):
            source, rows = self.sampled_features(SOURCE, data.training_rows)
            target, _ = self.sampled_features(TARGET, np.arange(len(data.domain(TARGET))))
            require_finite("outputs", [source, target], self.position.epoch)
            trusted = self.steps_done >= self.settings.predicted_shares_from
            shares = self._predicted_shares(target) if trusted else None
            features = source[None], data.classes[rows], target[None]
            alignment = align(*features, shares, self.settings.moves)
            aligner.load_state_dict(alignment._asdict())


def sample_domains(
    network: Network, batches: list[Batch], *, weak_learns: bool = True
) -> list[Domain]:
    """Run the network once for each view, on both domains together, so BatchNorm sees both."""
    bottlenecked: list[list[Tensor]] = [[] for _ in batches]
    ranked: dict[int, Tensor] = {}
    for view in ("plain", "weak", "strong"):
        if having := {i: batch for i, batch in enumerate(batches) if view in batch.views}:
            with nullcontext() if weak_learns or view != "weak" else torch.no_grad():
                features = _features(network, list(having.values()), view)
                if TARGET in having:
                    features[-1] = network.aligner(features[-1])
                after = network.bottleneck(torch.cat(features)).split([*map(len, features)])
            for i, before, part in zip(having, features, after, strict=True):
                bottlenecked[i].append(part)
                ranked.setdefault(i, part if network.ranks_bottleneck else before)
    return [
        Domain(views[0], views[-1], batch.labels, ranked[i], rows=batch.rows)
        for i, (batch, views) in enumerate(zip(batches, bottlenecked, strict=True))
    ]


def _features(network: Network, batches: list[Batch], view: View) -> list[Tensor]:
    """Return each whole batch's features. This process computes those of its own shards."""
    with processes.own_randomness():
        own = network.features(join([batch.views[view] for batch in batches]))
    sizes = [len(batch.rows) for batch in batches]
    shards = own.split([len(processes.shard(size)) for size in sizes])
    return list(map(processes.gather, shards, sizes))


def split_given(target: Domain, given: GivenLabels, count: int) -> tuple[Domain | None, Domain]:
    """Split a batch into its unlabelled rows, if any, and the last `count`, which have labels."""
    tensors = {item.name: getattr(target, item.name) for item in fields(target)}
    rest, last = (
        Domain(**{name: x[part] for name, x in tensors.items() if x is not None})
        for part in (slice(-count), slice(-count, None))
    )
    assert last.rows is not None
    labels = to_device(given.labels_of(last.rows), last.weak.device)
    return rest if len(rest.weak) else None, replace(last, labels=labels)


def add_given_loss(loss: Loss, heads: Heads, task: Task, given: Domain, weight: float) -> Loss:
    """Add the task's loss on both views of the new rows that the user labelled."""
    assert given.labels is not None
    outputs = heads.classifier(heads.dropout(torch.stack([given.weak, given.strong]).float()))
    term = torch.cat([task.loss(view, given.labels) for view in outputs]).mean()
    return loss._replace(total=loss.total + weight * term, terms=loss.terms | {GIVEN_TERM: term})

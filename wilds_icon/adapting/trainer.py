"""Trains on a shift, one epoch at a time. T's labels are not among what it is given."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from wilds_icon import processes
from wilds_icon.adapting.alignment import Aligner, Alignment, align, sampled_rows
from wilds_icon.adapting.batches import Steps, loaded
from wilds_icon.adapting.config import AdaptConfig
from wilds_icon.adapting.features import Passes
from wilds_icon.adapting.selection import agreement, chosen_epoch, clusters_of
from wilds_icon.data.loaders import Batch
from wilds_icon.devices import to_device
from wilds_icon.method.objective import Loss, Objective
from wilds_icon.models.network import Network
from wilds_icon.seeds import seed_stage
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.domains import sample_domains
from wilds_icon.training.embedding import CHUNK, Embedder
from wilds_icon.training.monitor import Monitor, require_finite
from wilds_icon.training.stopping import Keeper

# The least steps in an epoch, so that small domains are learnt too: fine-tuned, and frozen.
LEAST_STEPS = (10, 50)
PARTS = ("network", "objective", "optimizer", "schedule")
RECORDS = ("history", "predictions", "best", "steps_done", "embeddings")
logger = logging.getLogger(__name__)


class Trainer:
    """Keeps each epoch's scores (`history`) and classes for T, and the chosen weights (`best`)."""

    def __init__(
        self,
        config: AdaptConfig,
        network: Network,
        steps: Steps,
        passes: Passes,
        monitor: Monitor,
        alignment: Alignment | None = None,
    ) -> None:
        self.config, self.network, self.steps = config, network, steps
        self.passes, self.monitor, self.alignment = passes, monitor, alignment
        self.held_out = np.setdiff1d(np.arange(len(steps.source)), steps.source_rows)
        self.n_classes = network.heads.classifier.out_features
        task = Classification(self.n_classes)
        self.objective = Objective(config.icon, task, len(steps.target)).to(network.device)
        a_pass = max(len(steps.source_rows), len(steps.target)) // config.batch_size
        self.steps_per_epoch = config.steps_per_epoch or max(
            a_pass, LEAST_STEPS[config.freeze_backbone]
        )
        self.n_steps = self.steps_per_epoch * config.n_epochs
        self.optimizer: Any = self._build_optimizer()
        gamma = 10 / self.n_steps if config.lr_gamma is None else config.lr_gamma
        self.schedule = LambdaLR(
            getattr(self.optimizer, "base_optimizer", self.optimizer),
            lambda step: (1 + gamma * step) ** -config.lr_decay,
        )
        self.history: list[dict[str, float]] = []
        self.predictions: list[Tensor] = []
        self.best: dict[str, Tensor] = {}
        self.embeddings: list[Tensor] = []
        self.steps_done = 0

    def _build_optimizer(self) -> Optimizer:
        config, network = self.config, self.network
        groups: list[dict[str, Any]] = [
            {
                "params": list(network.backbone.parameters()),
                "lr": config.lr * config.backbone_lr_share,
            },
            {"params": [*network.bottleneck.parameters(), *network.heads.parameters()]},
        ]
        common: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
        if config.optimizer == "adamw":
            return AdamW(groups, fused=True, **common)
        if config.optimizer == "sgd":
            return SGD(groups, momentum=config.momentum, **common)
        from pytorch_optimizer import SAM

        return SAM(groups, SGD, config.rho, adaptive=True, momentum=config.momentum, **common)

    def epochs(self, keeper: Keeper) -> Iterator[int]:
        """Train and evaluate each epoch that is left, and yield its number."""
        icon = self.config.icon
        if not self.steps_done:
            self._realign()
        for epoch in range(len(self.history), self.config.n_epochs):
            if icon.umap_dim and not icon.is_baseline and not self.embeddings:
                self._embed()
                keeper.save()
            with keeper.changing():
                self.train(epoch, keeper)
            with keeper.reading():
                scores, predictions = self._evaluate(epoch)
            with keeper.changing():
                self.history.append(scores)
                self.predictions.append(predictions)
                self.embeddings = []
                if chosen_epoch(self.history, self.config.select) == epoch:
                    self.best = {
                        k: x.to("cpu", copy=True) for k, x in self.network.state_dict().items()
                    }
            keeper.save()
            yield epoch

    def train(self, epoch: int, keeper: Keeper) -> None:
        config, first = self.config, epoch * self.steps_per_epoch
        self.network.train()
        numbers = range(self.steps_done, first + self.steps_per_epoch)
        quiet = not config.progress_bar or config.freeze_backbone or processes.rank() > 0
        batches = loaded(self.steps, self.passes.workers, numbers)
        for batch in tqdm(batches, f"Epoch {epoch}", leave=False, disable=quiet):
            moved = to_device(batch, self.network.device)
            self.monitor.record(self._step(moved, self.steps_done))
            self.steps_done += 1
            if (self.steps_done - first) % config.log_every == 0 or self.steps_done == numbers.stop:
                self.monitor.write(epoch, self.steps_done)
            keeper.between_steps()
        require_finite("weights", self.network.state_dict().values(), epoch)

    def _step(self, batches: list[Batch], step: int) -> Loss:
        if self.config.optimizer == "sam":
            memories = self.objective.state_dict()
            loss = self._backward(batches, step)
            self.optimizer.first_step(zero_grad=True)
            self.objective.load_state_dict(memories)  # they advance once a step, not twice
            self._backward(batches, step)
            self.optimizer.second_step()
        else:
            loss = self._backward(batches, step)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss

    def _backward(self, batches: list[Batch], step: int) -> Loss:
        seed_stage(self.config.seed, step)  # for dropout
        epoch, progress = step // self.steps_per_epoch, step / self.n_steps
        # On every other step a baseline's S is in the strong view, and T's weak one only guesses.
        learns = "weak" in batches[0].views and self.config.icon.learns_from_weak_view(epoch)
        domains = sample_domains(
            self.network, batches, weak_learns=learns, rank_bottleneck=self.config.freeze_backbone
        )
        for i, embedding in enumerate(self.embeddings):
            domains[i] = replace(domains[i], embedding=embedding[batches[i].rows])
        loss = self.objective(self.network.heads, *domains, epoch=epoch, progress=progress)
        loss.total.backward()
        processes.average_gradients(self.network)
        return loss

    def _embed(self) -> None:
        logger.info("Embedding S and T with UMAP.")
        config, network = self.config, self.network
        ranked = network.bottleneck if config.freeze_backbone else network.backbone
        features = [self.passes(ranked, it)[0] for it in (self.steps.source, self.steps.target)]
        sizes = [*map(len, features)]
        embedder = Embedder(config.icon, config.seed, sizes, lambda i, rows: features[i][rows])
        for domain, size in enumerate(sizes):
            starts = range(0, size, CHUNK)
            for number in processes.block(len(starts)):
                # A copy: a slice would take the whole domain with it to the other processes.
                rows = slice(starts[number], starts[number] + CHUNK)
                embedder.add(domain, features[domain][rows].clone())
            features[domain] = torch.empty(0)  # the copies take its place in memory
        self.embeddings = to_device(embedder.finish(), network.device)

    def _realign(self) -> None:
        """A backbone that learns is aligned anew for each epoch, on the plain view."""
        steps, network = self.steps, self.network
        if isinstance(network.aligner, Aligner):
            rows = steps.source_rows[sampled_rows(steps.labels[steps.source_rows])]
            source = self.passes(network.backbone, steps.source, rows)
            target_rows = sampled_rows(np.zeros(len(steps.target)))
            target = self.passes(network.backbone, steps.target, target_rows)
            require_finite("outputs", [source, target], len(self.history))
            alignment = align(source, torch.from_numpy(steps.labels[rows]), target)
            network.aligner.load_state_dict(alignment._asdict())

    def fold_alignment(self) -> None:
        """Make the bottleneck take T's features as the backbone gives them. S's no longer fit."""
        network, alignment = self.network, self.alignment
        if isinstance(network.aligner, Aligner):
            alignment = Alignment(network.aligner.scale, network.aligner.offset)
            network.aligner = nn.Identity()
        if alignment is not None:
            alignment.fold_into(network.bottleneck.get_submodule("0"))

    @torch.no_grad()
    def outputs(self, inputs: Any, rows: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """The bottleneck's features and the classes' probabilities, on the CPU."""
        network = self.network
        aligner = network.aligner if inputs is self.steps.target else nn.Identity()
        layers = nn.Sequential(network.backbone, aligner, network.bottleneck)
        (features,) = self.passes(layers, inputs, rows)
        return features, network.heads.classifier(features.to(network.device)).softmax(1).cpu()

    def _evaluate(self, epoch: int) -> tuple[dict[str, float], Tensor]:
        """The epoch's scores, and its classes for T."""
        self._realign()
        features, probabilities = self.outputs(self.steps.target)
        require_finite("outputs", [probabilities], epoch)
        predictions = probabilities.argmax(1)
        scores = processes.on_main(
            lambda: {"ami": agreement(predictions.numpy(), clusters_of(features, self.n_classes))}
        )
        if len(self.held_out):
            guesses = self.outputs(self.steps.source, self.held_out)[1].argmax(1).numpy()
            scores["source_val"] = float((guesses == self.steps.labels[self.held_out]).mean())
        return scores, predictions.short()

    def state_dict(self) -> dict[str, Any]:
        """The state between two steps. A run that has diverged gets its error instead."""
        epoch = min(len(self.history), self.config.n_epochs - 1)
        state = {"monitor": self.monitor.state_dict(epoch)}
        state |= {name: getattr(self, name).state_dict() for name in PARTS}
        require_finite("weights", state["network"].values(), epoch)
        return state | {name: getattr(self, name) for name in RECORDS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in PARTS:
            getattr(self, name).load_state_dict(state[name])
        for name in RECORDS:
            setattr(self, name, state[name])
        self.monitor.load_state_dict(state["monitor"], self.network.device)
        self.embeddings = to_device(self.embeddings, self.network.device)

"""Trains on a shift, one epoch at a time. T's labels are not among what it is given."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from wilds_icon.adapting.batches import Steps, loaded
from wilds_icon.adapting.config import AdaptConfig
from wilds_icon.adapting.features import Passes
from wilds_icon.adapting.selection import agreement, chosen_epoch, clusters_of
from wilds_icon.data.loaders import Batch
from wilds_icon.method.objective import Loss, Objective
from wilds_icon.models.network import Network
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.domains import sample_domains
from wilds_icon.training.hardware import seed_stage
from wilds_icon.training.inference import umap_embedding
from wilds_icon.training.monitor import Monitor, require_finite

# The least steps in an epoch, so that small domains are learnt too: fine-tuned, and frozen.
LEAST_STEPS = (10, 50)
PARTS = ("network", "objective", "optimizer", "schedule")
RECORDS = ("history", "predictions", "best", "start_clusters")
logger = logging.getLogger(__name__)


class Trainer:
    """Keeps each epoch's scores (`history`) and classes for T, and the chosen weights (`best`)."""

    def __init__(
        self, config: AdaptConfig, network: Network, steps: Steps, passes: Passes, monitor: Monitor
    ) -> None:
        self.config, self.network, self.steps = config, network, steps
        self.passes, self.monitor = passes, monitor
        self.held_out = np.setdiff1d(np.arange(len(steps.source)), steps.source_rows)
        self.n_classes = network.heads.classifier.out_features
        self.objective = Objective(config.icon, Classification(self.n_classes)).to(network.device)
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
        self.start_clusters: Tensor | None = None
        self._embeddings: list[Tensor] = []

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
            return AdamW(groups, **common)
        if config.optimizer == "sgd":
            return SGD(groups, momentum=config.momentum, **common)
        from pytorch_optimizer import SAM

        return SAM(groups, SGD, config.rho, adaptive=True, momentum=config.momentum, **common)

    def epochs(self) -> Iterator[int]:
        """Train and evaluate each epoch that is left, and yield its number."""
        if self.start_clusters is None:
            (features,) = self.passes(self.network.backbone, self.steps.target)
            self.start_clusters = torch.from_numpy(clusters_of(features, self.n_classes))
        for epoch in range(len(self.history), self.config.n_epochs):
            self._train(epoch)
            self._evaluate(epoch)
            if chosen_epoch(self.history, self.config.select) == epoch:
                self.best = send_to_device(copy.deepcopy(self.network.state_dict()), "cpu")
            yield epoch

    def _train(self, epoch: int) -> None:
        config, first = self.config, epoch * self.steps_per_epoch
        if config.icon.umap_dim and not config.icon.is_baseline:
            self._embed()
        self.network.train()
        numbers = range(first, first + self.steps_per_epoch)
        batches = loaded(self.steps, self.passes.workers, numbers)
        quiet = not config.progress_bar or config.freeze_backbone
        for step, batch in enumerate(
            tqdm(batches, f"Epoch {epoch}", leave=False, disable=quiet), first
        ):
            self.monitor.record(self._step(send_to_device(batch, self.network.device, True), step))
            if (step + 1 - first) % config.log_every == 0 or step == numbers[-1]:
                self.monitor.write(epoch, step + 1)
        require_finite("weights", self.network.state_dict().values(), epoch)

    def _step(self, batches: list[Batch], step: int) -> Loss:
        memories = self.objective.state_dict()
        loss = self._backward(batches, step)
        if self.config.optimizer == "sam":
            self.optimizer.first_step(zero_grad=True)
            self.objective.load_state_dict(memories)  # they advance once a step, not twice
            self._backward(batches, step)
            self.optimizer.second_step()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss

    def _backward(self, batches: list[Batch], step: int) -> Loss:
        seed_stage(self.config.seed, step)  # for dropout
        domains = sample_domains(self.network, batches, rank_bottleneck=self.config.freeze_backbone)
        for i, embedding in enumerate(self._embeddings):
            domains[i] = replace(domains[i], embedding=embedding[batches[i].rows])
        epoch, progress = step // self.steps_per_epoch, step / self.n_steps
        loss = self.objective(self.network.heads, *domains, epoch=epoch, progress=progress)
        loss.total.backward()
        return loss

    def _embed(self) -> None:
        logger.info("Embedding S and T with UMAP.")
        config, network = self.config, self.network
        ranked = network.bottleneck if config.freeze_backbone else network.backbone
        features = [self.passes(ranked, it)[0] for it in (self.steps.source, self.steps.target)]
        embeddings = umap_embedding(features, config.icon.umap_dim, config.seed)
        self._embeddings = [embedding.to(network.device) for embedding in embeddings]

    @torch.no_grad()
    def outputs(self, inputs: Any, rows: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """The bottleneck's features and the classes' probabilities, on the CPU."""
        network = self.network
        (features,) = self.passes(nn.Sequential(network.backbone, network.bottleneck), inputs, rows)
        return features, network.heads.classifier(features.to(network.device)).softmax(1).cpu()

    def _evaluate(self, epoch: int) -> None:
        features, probabilities = self.outputs(self.steps.target)
        require_finite("outputs", [probabilities], epoch)
        predictions = probabilities.argmax(1)
        assert self.start_clusters is not None
        scores = {
            "ami": agreement(predictions.numpy(), clusters_of(features, self.n_classes)),
            "ami_start": agreement(predictions.numpy(), self.start_clusters.numpy()),
        }
        if len(self.held_out):
            guesses = self.outputs(self.steps.source, self.held_out)[1].argmax(1).numpy()
            scores["source_val"] = float((guesses == self.steps.labels[self.held_out]).mean())
        self.history.append(scores)
        self.predictions.append(predictions.short())

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state_dict() for name in PARTS}
        return parts | {name: getattr(self, name) for name in RECORDS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in PARTS:
            getattr(self, name).load_state_dict(state[name])
        for name in RECORDS:
            setattr(self, name, state[name])

"""The part of training that is the same in both loops: batches in, a loss out."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wilds_icon.config import TrainConfig
from wilds_icon.data.collation import take
from wilds_icon.data.datasets import Subsets
from wilds_icon.data.loaders import SOURCE, STEP, TARGET, Batch, Loaders
from wilds_icon.data.views import Views
from wilds_icon.devices import to_device
from wilds_icon.errors import blaming
from wilds_icon.method.config import View
from wilds_icon.method.objective import Domain, Loss, Objective
from wilds_icon.models.detector import Detector
from wilds_icon.models.network import Network
from wilds_icon.models.weights import load_weights, read_checkpoint
from wilds_icon.seeds import seed_stage
from wilds_icon.stopwatch import timed
from wilds_icon.tasks.detection import Detection
from wilds_icon.training.assembly import ModelBuilder, build_network, check_input, task_of
from wilds_icon.training.domains import region_domains, sample_domains
from wilds_icon.training.embedding import Embedder
from wilds_icon.training.folder import RunFolder
from wilds_icon.training.inference import apply_to_all, label_all, visit_all
from wilds_icon.training.monitor import Monitor, require_finite

logger = logging.getLogger(__name__)


class Learner:
    """Holds the network, the objective and the loaders. The loop around it owns the optimiser.

    A loop calls `start_epoch`, and then `step` once for each batch of `source_loader`.
    """

    def __init__(
        self,
        config: TrainConfig,
        subsets: Subsets,
        views: Views,
        build_model: ModelBuilder,
        device: torch.device,
    ) -> None:
        assert config.icon is not None
        self.config, self.icon, self.subsets, self.device = config, config.icon, subsets, device
        source = subsets.splits["train"]
        self.task = task_of(source.dataset, self.icon)
        self.network = build_network(config, self.task, build_model, device)
        self.objective = Objective(self.icon, self.task, len(subsets.target or ())).to(device)
        self.monitor = Monitor(Path(config.log_dir))

        self.loaders = Loaders(config, views)
        self.position = self.loaders.position
        with blaming("Cannot build the loaders from these flags"):
            self.source_loader = self.loaders.source(
                source, self.icon.source_views, subsets.grouper
            )
            self.n_batches = len(self.source_loader)
            self.target_loader = None
            if subsets.target is not None:
                balanced = self.icon.balanced and self.icon.needs_teacher
                self.target_loader = self.loaders.target(
                    subsets.target,
                    self.icon.target_views,
                    self.n_batches,
                    balanced_by=(lambda: self.pseudo_labels) if balanced else None,
                )
        self.steps_per_epoch = math.ceil(self.n_batches / config.gradient_accumulation_steps)
        self.n_steps = self.steps_per_epoch * config.n_epochs
        scheduled_epochs = min(config.n_epochs, config.schedule_epochs or config.n_epochs)
        self.schedule_steps = self.steps_per_epoch * scheduled_epochs

        self.pseudo_labels: Any = None
        self._embeddings: list[Tensor | None] = [None, None]

    def check(self) -> None:
        """Fail now, and not after hours, if the teacher or the inputs do not fit the model."""
        config, source = self.config, self.subsets.splits["train"]
        if config.needs_teacher and config.teacher_model_path is not None:
            self._teacher()
        raw = source.dataset.get_input(source.indices[0])
        check_input(config, self.network, self.loaders.views, raw)

    def _teacher(self) -> Network:
        """A copy of the network, with the weights in `--teacher_model_path`."""
        path, teacher = self.config.teacher_model_path, copy.deepcopy(self.network)
        assert path is not None
        parts = teacher.backbone, teacher.heads.classifier
        load_weights(path, self.config.model, *parts, classifier_required=True)
        return teacher

    def _labeller(self, epoch: int) -> Network:
        """The network that labels T for this epoch."""
        if epoch == 0:
            logger.info("Labelling T with the teacher.")
            return self._teacher()
        if self.icon.relabel_from == "best":
            path = RunFolder(self.config).checkpoint("best")
            best = read_checkpoint(path)
            logger.info("Going back to the weights of epoch %d, the best so far.", best["epoch"])
            backbone, heads = self.network.backbone, self.network.heads
            load_weights(path, self.config.model, backbone, heads.classifier)
            heads.load_state_dict(best["icon"]["heads"])
        logger.info("Labelling T with the current model.")
        return self.network

    def start_epoch(self, epoch: int) -> bool:
        """Refresh T's labels and the embedding where the recipe says so, and say whether it did."""
        config, icon = self.config, self.icon
        self.position.epoch, self.position.done = epoch, 0
        if epoch == 0:
            logger.info(
                "%s: %d labelled and %d unlabelled samples, %d steps, on %s in %s.",
                config.algorithm, len(self.subsets.splits["train"]), len(self.subsets.target or ()),
                self.n_steps, self.device, "bf16" if self.network.autocast else "fp32",
            )  # fmt: skip
        due = epoch == 0 or (icon.relabel_every and epoch % icon.relabel_every == 0)
        labeller = self._labeller(epoch) if icon.needs_teacher and due else None
        embeds = bool(icon.umap_dim) and not icon.is_baseline
        # T's labels and features come from one pass, unless the labels are the teacher's.
        if labeller is not None and not (embeds and labeller is self.network):
            self._relabel(labeller)
        if embeds:
            self._embed(relabel=labeller is self.network)
        return embeds or labeller is not None

    def _in_order(self, domain: int, rows: np.ndarray | None = None) -> Iterable[Batch]:
        subset = (self.subsets.splits["train"], self.subsets.target)[domain]
        view: View = "plain" if self.icon.single_view else "weak"
        return self.loaders.in_order(subset, view, labelled=domain == SOURCE, rows=rows)

    @timed("labelling", "target")
    def _relabel(self, labeller: Network, also: Callable[[Tensor], None] | None = None) -> None:
        self.pseudo_labels = label_all(
            labeller,
            self.task,
            self._in_order(TARGET),
            soft=self.icon.soft_labels,
            progress_bar=self.config.progress_bar,
            also=also,
        )

    @timed("UMAP")
    def _embed(self, *, relabel: bool) -> None:
        logger.info("Embedding S and T with UMAP.")
        network, shown = self.network, ("Embedding", self.config.progress_bar)
        embedder = Embedder(
            self.icon,
            self.config.seed,
            [len(self.subsets.splits["train"]), len(self.subsets.target or ())],
            lambda *part: apply_to_all(network, network.features, self._in_order(*part), *shown),
        )

        def add(domain: int, inputs: Any) -> None:
            embedder.add(domain, network.features(inputs))

        with timed("UMAP", "train"):
            visit_all(network, partial(add, SOURCE), self._in_order(SOURCE), *shown)
        if relabel:
            self._relabel(network, partial(embedder.add, TARGET))
        else:
            with timed("UMAP", "target"):
                visit_all(network, partial(add, TARGET), self._in_order(TARGET), *shown)
        self._embeddings[:] = embedder.finish()

    def progress(self) -> dict[str, Any]:
        """What a checkpoint within an epoch needs. It comes between two optimiser steps."""
        epoch, done = self.position.epoch, self.position.done
        monitor = self.monitor.state_dict(epoch)
        require_finite("weights", self.network.state_dict().values(), epoch)
        steps = epoch * self.steps_per_epoch + math.ceil(
            done / self.config.gradient_accumulation_steps
        )
        return {"batches": done, "steps": steps, "embeddings": self._embeddings, "monitor": monitor}

    def continue_epoch(self, epoch: int, progress: Mapping[str, Any]) -> None:
        """In place of `start_epoch`."""
        self.position.epoch, self.position.done = epoch, progress["batches"]
        self._embeddings = progress["embeddings"]
        self.monitor.load_state_dict(progress["monitor"], self.device)

    def step(self, source: Batch, target: Batch | None) -> Loss:
        """The loss on the epoch's next batches, which also goes into the log."""
        at, accumulation = self.position, self.config.gradient_accumulation_steps
        steps_done = at.epoch * self.steps_per_epoch + at.done // accumulation
        seed_stage(self.config.seed, at.epoch, STEP, at.done)
        domains, detections = self._domains(source, target)
        progress = steps_done / self.schedule_steps
        loss: Loss = self.objective(self.network.heads, *domains, epoch=at.epoch, progress=progress)
        self.monitor.record(loss)
        at.done += 1
        if at.done % (accumulation * self.config.log_every) == 0 or at.done == self.n_batches:
            self.monitor.write(at.epoch, steps_done + 1)
        return loss if detections is None else loss._replace(source_outputs=detections)

    def _domains(self, source: Batch, target: Batch | None) -> tuple[list[Domain], Any]:
        """The objective's inputs and, from a detector, its detections on S."""
        batches = [source]
        if target is not None:
            batches.append(target._replace(labels=self._rows_of(self.pseudo_labels, target)))
        moved = [
            batch._replace(views=self._moved(batch.views), labels=self._moved(batch.labels))
            for batch in batches
        ]
        if isinstance(self.network, Detector) and isinstance(self.task, Detection):
            return region_domains(self.network, self.task, moved)
        weak_learns = self.icon.learns_from_weak_view(self.position.epoch)
        domains = sample_domains(self.network, moved, weak_learns=weak_learns)
        return [
            replace(domain, embedding=self._moved(self._rows_of(embedding, batch)))
            for domain, batch, embedding in zip(domains, batches, self._embeddings, strict=False)
        ], None

    def _rows_of(self, table: Any, batch: Batch) -> Any:
        """A table has a row for each row of the subset, so `--frac` cannot part the two."""
        return None if table is None else take(table, batch.rows)

    def _moved(self, values: Any) -> Any:
        return to_device(values, self.device)

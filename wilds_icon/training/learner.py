"""The part of training that is the same in both loops: batches in, a loss out."""

import copy
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from wilds_icon.config import TrainConfig
from wilds_icon.data.collation import take
from wilds_icon.data.datasets import Subsets
from wilds_icon.data.loaders import Batch, Loaders
from wilds_icon.data.views import Views
from wilds_icon.errors import blaming
from wilds_icon.method.config import View
from wilds_icon.method.objective import Domain, Loss, Objective
from wilds_icon.models.detector import Detector
from wilds_icon.models.network import Network
from wilds_icon.models.weights import load_weights, read_checkpoint
from wilds_icon.tasks.detection import Detection
from wilds_icon.training.assembly import ModelBuilder, build_network, check_input, task_of
from wilds_icon.training.domains import region_domains, sample_domains
from wilds_icon.training.folder import RunFolder
from wilds_icon.training.hardware import seed_stage
from wilds_icon.training.inference import embed_all, label_all
from wilds_icon.training.monitor import Monitor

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
        self.objective = Objective(self.icon, self.task).to(device)
        self.monitor = Monitor(Path(config.log_dir))

        self.loaders = Loaders(config, views)
        with blaming("Cannot build the loaders from these flags"):
            self.source_loader = self.loaders.source(
                source, self.icon.source_views, subsets.grouper
            )
            self.n_batches = len(self.source_loader)
            self.target_loader = None
            if subsets.target is not None:
                wanted = self.icon.target_views
                self.target_loader = self.loaders.target(subsets.target, wanted, self.n_batches)
        self.steps_per_epoch = math.ceil(self.n_batches / config.gradient_accumulation_steps)
        self.n_steps = self.steps_per_epoch * config.n_epochs

        self.pseudo_labels: Any = None
        self._embeddings: list[Tensor | None] = [None, None]
        self._epoch = self._batches_done = 0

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

    def _relabel(self, labeller: Network) -> None:
        view: View = "plain" if self.icon.single_view else "weak"
        self.pseudo_labels = label_all(
            labeller,
            self.task,
            self.loaders.in_order(self.subsets.target, view, labelled=False),
            soft=self.icon.soft_labels,
            progress_bar=self.config.progress_bar,
        )

    def start_epoch(self, epoch: int) -> None:
        """Seed the epoch, and refresh T's labels and the embedding where the recipe says so."""
        config, icon, target = self.config, self.icon, self.subsets.target
        self._epoch, self._batches_done = epoch, 0
        seed_stage(config.seed, epoch)
        if epoch == 0:
            logger.info(
                "%s: %d labelled and %d unlabelled samples, %d steps, on %s in %s.",
                config.algorithm, len(self.subsets.splits["train"]), len(target or ()),
                self.n_steps, self.device, "bf16" if self.network.autocast else "fp32",
            )  # fmt: skip
        due = epoch == 0 or (icon.relabel_every and epoch % icon.relabel_every == 0)
        if icon.needs_teacher and due:
            self._relabel(self._labeller(epoch))
        if icon.umap_dim and not icon.is_baseline:
            logger.info("Embedding S and T with UMAP.")
            source_batches = self.loaders.in_order(
                self.subsets.splits["train"], "plain", labelled=True
            )
            self._embeddings[:] = embed_all(
                self.network,
                [source_batches, self.loaders.in_order(target, "plain", labelled=False)],
                icon.umap_dim,
                seed=config.seed,
                progress_bar=config.progress_bar,
            )

    def step(self, source: Batch, target: Batch | None) -> Loss:
        """The loss on the epoch's next batches, which also goes into the log."""
        accumulation = self.config.gradient_accumulation_steps
        steps_done = self._epoch * self.steps_per_epoch + self._batches_done // accumulation
        domains, detections = self._domains(source, target)
        loss: Loss = self.objective(
            self.network.heads, *domains, epoch=self._epoch, progress=steps_done / self.n_steps
        )
        self.monitor.record(loss)
        self._batches_done += 1
        row_is_due = self._batches_done % (accumulation * self.config.log_every) == 0
        if row_is_due or self._batches_done == self.n_batches:
            self.monitor.write(self._epoch, steps_done + 1)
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
        domains = zip(sample_domains(self.network, moved), batches, self._embeddings, strict=False)
        return [
            replace(domain, embedding=self._moved(self._rows_of(embedding, batch)))
            for domain, batch, embedding in domains
        ], None

    def _rows_of(self, table: Any, batch: Batch) -> Any:
        """A table has a row for each row of the subset, so `--frac` cannot part the two."""
        return None if table is None else take(table, batch.rows)

    def _moved(self, values: Any) -> Any:
        return send_to_device(values, self.device, non_blocking=True)

"""The part of training that is the same in both loops: batches in, a loss out."""

import copy
import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from wilds_icon.config import TrainConfig
from wilds_icon.data.datasets import Subsets
from wilds_icon.data.loaders import Batch, Loaders
from wilds_icon.data.views import Views
from wilds_icon.errors import UserError, blaming
from wilds_icon.method.config import View
from wilds_icon.method.heads import Heads
from wilds_icon.method.objective import Domain, Loss, Objective
from wilds_icon.models.network import Network
from wilds_icon.models.weights import load_weights
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.folder import RunFolder
from wilds_icon.training.hardware import seed_stage, uses_bfloat16
from wilds_icon.training.inference import embed_all, label_all
from wilds_icon.training.monitor import Monitor

# From the number of outputs to a new backbone and its classifier.
ModelBuilder = Callable[[int], tuple[nn.Module, nn.Linear]]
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
        self.task = Classification(source.dataset.n_classes)
        self.network = self._build_network(build_model)
        self.objective = Objective(self.icon, self.task).to(device)
        self.monitor = Monitor(RunFolder(config))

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

        self.pseudo_labels: Tensor | None = None
        self._embeddings: list[Tensor | None] = [None, None]
        self._epoch = self._batches_done = 0

    def _build_network(self, build_model: ModelBuilder) -> Network:
        config, icon = self.config, self.icon
        seed_stage(config.seed)
        backbone, classifier = build_model(self.task.n_outputs)
        if icon.topk >= classifier.in_features:
            raise UserError(
                f"--icon_topk {icon.topk} would match every pair: {config.model} has "
                f"{classifier.in_features} features. Use fewer; the paper uses 3 to 6."
            )
        if config.pretrained_model_path is not None:
            head = None if config.load_featurizer_only else classifier
            load_weights(config.pretrained_model_path, config.model, backbone, head)
        heads = Heads(classifier, icon.clusters or self.task.n_clusters, icon.dropout)
        bfloat16 = uses_bfloat16(config.precision, self.device)
        return Network(backbone, heads, autocast=bfloat16).to(self.device)

    def check(self) -> None:
        """Fail now, and not after hours, if the teacher or the inputs do not fit the model."""
        config = self.config
        if config.needs_teacher and config.teacher_model_path is not None:
            self._teacher()
        source = self.subsets.splits["train"]
        inputs = self.loaders.views([source.dataset.get_input(source.indices[0])], "plain")
        misfit = f"--model {config.model} cannot take {tuple(inputs.shape[1:])} inputs. Change it"
        with (
            blaming(f"{misfit}, or --target_resolution. Torch says", RuntimeError),
            torch.no_grad(),
        ):
            self.network.eval()(inputs.to(self.device))

    def _teacher(self) -> Network:
        """A copy of the network, with the weights in `--teacher_model_path`."""
        path, teacher = self.config.teacher_model_path, copy.deepcopy(self.network)
        assert path is not None
        parts = teacher.backbone, teacher.heads.classifier
        load_weights(path, self.config.model, *parts, classifier_required=True)
        return teacher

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
            logger.info("Labelling T with the %s.", "current model" if epoch else "teacher")
            self.pseudo_labels = label_all(
                self.network if epoch else self._teacher(),
                self.task,
                self.loaders.in_order(target, "weak", labelled=False),
                soft=icon.soft_labels,
                progress_bar=config.progress_bar,
            )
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
        domains = self._domains([source] if target is None else [source, target])
        loss: Loss = self.objective(
            self.network.heads, *domains, epoch=self._epoch, progress=steps_done / self.n_steps
        )
        self.monitor.record(loss)
        self._batches_done += 1
        row_is_due = self._batches_done % (accumulation * self.config.log_every) == 0
        if row_is_due or self._batches_done == self.n_batches:
            self.monitor.write(self._epoch, steps_done + 1)
        return loss

    def _domains(self, batches: list[Batch]) -> list[Domain]:
        """Run the backbone once for each view, on S and T together, so that BatchNorm sees both."""
        features: list[dict[View, Tensor]] = [{} for _ in batches]
        for view in ("plain", "weak", "strong"):
            inputs = {
                i: batch.views[view] for i, batch in enumerate(batches) if view in batch.views
            }
            if inputs:
                joined = torch.cat([x.to(self.device, non_blocking=True) for x in inputs.values()])
                parts = self.network.features(joined).split([len(x) for x in inputs.values()])
                for i, part in zip(inputs, parts, strict=True):
                    features[i][view] = part
        domains = []
        for batch, by_view, embedding in zip(batches, features, self._embeddings, strict=False):
            views = list(by_view.values())
            labels = (
                self._rows_of(self.pseudo_labels, batch)
                if batch.labels is None
                else batch.labels.to(self.device, non_blocking=True)
            )
            domains.append(Domain(views[0], views[-1], labels, self._rows_of(embedding, batch)))
        return domains

    def _rows_of(self, table: Tensor | None, batch: Batch) -> Tensor | None:
        return None if table is None else table[batch.rows].to(self.device, non_blocking=True)

"""Builds the `Shift` and the `Learner` of an `adapt` or `classic` run."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from wilds_icon.data.augment.aimed import aimed_augmentation, fingerprint
from wilds_icon.data.device_views import BatchViews, DeviceInputs
from wilds_icon.data.draws import CyclingDraw
from wilds_icon.data.files.samples import Unlabelled
from wilds_icon.data.held_out import hold_out
from wilds_icon.data.inputs import FrozenInputs, RawInputs
from wilds_icon.data.labels import has_label, strata
from wilds_icon.data.modalities.base import Description
from wilds_icon.data.own_data import OwnData
from wilds_icon.data.shift import TARGET, Given, Shift, Split
from wilds_icon.errors import UserError
from wilds_icon.judging.places import Placement
from wilds_icon.method.alignment import Aligner
from wilds_icon.method.heads import Heads
from wilds_icon.method.task import Task
from wilds_icon.models.lora import add_adapters
from wilds_icon.models.network import Network
from wilds_icon.results.classifier import OF_THE_TARGET, Classifier
from wilds_icon.results.stock_models import without_origin
from wilds_icon.seeds import seed_stage
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.tasks.classification import Classification
from wilds_icon.tasks.multitask import MultiTask
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.frozen import frozen_inputs
from wilds_icon.training.hardware import default_device, uses_bfloat16
from wilds_icon.training.learner import Learner, Plan
from wilds_icon.training.monitor import Monitor

# The least steps in an epoch, so that small domains are learnt too: fine-tuned, and frozen.
LEAST_STEPS = (10, 50)
FEATURES_IN_A_PASS = 1024
# The keys of a description, and of a transformers config, on which cached features do not depend.
# The range of an image's pixels is in its own digest.
NOT_OF_THE_BACKBONE = (
    "classes", "task", "reading", "text_column", "pixel_range", "outlines", "origin", *OF_THE_TARGET
)  # fmt: skip
OF_THE_OUTPUTS = ("id2label", "label2id", "problem_type", "architectures")
logger = logging.getLogger(__name__)


def build_split(
    config: AdaptConfig,
    model: Classifier,
    domain: Unlabelled,
    cache: Path | None,
    *,
    centred: bool = True,
) -> Split:
    """Return a domain's samples or, with a frozen backbone, their features."""
    split = model.split_of(domain.contents, config.workers, random_crop=not centred)
    split = replace(split, pass_size=config.pass_batch_size or split.pass_size)
    augment = aimed_augmentation(config.augment, config.augment_kwargs)
    if augment is not None or config.device_views:
        assert isinstance(split.inputs, RawInputs)
        inputs = replace(split.inputs, augment=augment)
        if config.device_views:
            inputs = _on_device(inputs, model.description["crop"], centred=centred)
        split = replace(split, inputs=inputs)
    if not config.freeze_backbone:
        return split
    count, device = 0 if config.icon.single_view else config.strong_views, default_device()
    key = [domain.digest, _of_the_backbone(model.description), centred]
    bfloat16 = uses_bfloat16(config.precision, device)
    if augment is not None or config.device_views:
        key += [augment and fingerprint(augment), config.device_views]
    backbone, shown = model.to(device)[0], config.progress_bar
    if config.input == "table" or model.description.get("library") == "module":
        cache = None  # a table's features cost nothing, and a module's depend on its code too
    kept = frozen_inputs(backbone, split, count, cache, key, bfloat16=bfloat16, progress_bar=shown)
    if not kept.features.isfinite().all():
        raise UserError(f"--model {config.model} gives NaN or infinity for some samples.")
    return Split(kept, pass_size=FEATURES_IN_A_PASS)


def _of_the_backbone(description: Description) -> Description:
    """Leave out of a model's description what is known not to change its backbone's features."""
    kept = {key: x for key, x in description.items() if key not in NOT_OF_THE_BACKBONE}
    if kept.get("library") == "transformers":
        config = without_origin(kept["config"])
        kept["config"] = {key: x for key, x in config.items() if key not in OF_THE_OUTPUTS}
    return kept


def _on_device(inputs: RawInputs, side: int, *, centred: bool) -> DeviceInputs:
    views = BatchViews(side=side, n_operations=2, random_crop=not centred, colour_jitter=True)
    device = default_device()
    return DeviceInputs(**vars(inputs), square=inputs.decode, batch_views=views, device=device)


def build_shift(
    config: AdaptConfig,
    source: Split,
    labels: np.ndarray,
    target: Split,
    groups: np.ndarray | None = None,
) -> Shift:
    """Label S, and hold out a share of it. Every class keeps a sample to train on."""
    share, seed = config.source_val, config.seed
    held_out = hold_out(strata(labels), share, seed, stratify=config.stratify, groups=groups)
    source = replace(source, labels=torch.from_numpy(labels))
    return Shift(_task_of(labels), source, target, held_out=held_out)


def own_shift(config: AdaptConfig, data: OwnData, source: Split, target: Split) -> Shift:
    """Build the shift of a user's data, with any labels that they gave for T."""
    shift = build_shift(config, source, data.labels, target, data.groups)
    if data.given is None:
        return shift
    rows = np.flatnonzero(has_label(data.given))
    return replace(shift, given=Given(rows, torch.from_numpy(data.given[rows])))


def _task_of(labels: np.ndarray) -> Task:
    if labels.dtype.kind != "f":
        return Classification(int(labels.max()) + 1)
    if labels.ndim == 2:
        return MultiTask(labels.shape[1])
    mean, spread = labels.mean(dtype=float), labels.std(dtype=float)
    return Regression(mean=float(mean), spread=float(spread) or 1.0, double=labels.dtype == float)


def build_learner(
    config: AdaptConfig, model: Classifier, shift: Shift, *, logs: bool = True
) -> tuple[Learner, Placement | None]:
    """Build a learner that trains this very model.

    A frozen backbone is left out, as its features stand for it. They are aligned here, once, and
    that alignment is returned. Only with `logs` does it write to the run's folder.
    """
    device, frozen = default_device(), config.freeze_backbone
    backbone, neck, head, *_ = model.to(device)
    assert isinstance(head, nn.Linear)
    if (
        not frozen
        and device.type == "cpu"
        and config.dataset == "custom"
        and config.input != "table"
    ):
        logger.info("Note: fine-tuning on a CPU is slow. --freeze_backbone takes minutes.")
    seed_stage(config.seed, 0, 0)
    if config.lora_rank:
        add_adapters(backbone, config.lora_rank)
    network = Network(
        nn.Identity() if frozen else backbone,
        Heads(head, config.icon.clusters or shift.task.n_clusters, config.icon.dropout),
        autocast=not frozen and uses_bfloat16(config.precision, device),
        bottleneck=neck,
        exact=True,
        ranks_bottleneck=frozen,
    )
    if config.compile and not frozen:
        network.compile_backbone()

    source, target = shift.source.inputs, shift.domain(TARGET).inputs
    rows, placement = shift.training_rows, None
    if config.align and isinstance(source, FrozenInputs) and isinstance(target, FrozenInputs):
        labelled = source.features[:, rows], shift.classes[rows]
        placement = Placement.of(*labelled, target.features, config.align_gap)
        aligned = FrozenInputs(placement(target.features))
        shift = replace(shift, target=replace(shift.domain(TARGET), inputs=aligned))
    elif config.align:
        network.aligner = Aligner(model.first_layer.in_features)

    accumulation = config.gradient_accumulation_steps
    a_pass = max(len(rows), len(target)) // (config.batch_size * accumulation)
    steps = config.steps_per_epoch or max(a_pass, LEAST_STEPS[frozen])
    draw = CyclingDraw(shift, config.icon, config.seed, steps * accumulation, config.batch_size)
    keeps_head = model.came_trained and "head_first_steps" not in config.given
    head_first_steps = 0 if frozen or keeps_head else config.head_first_steps
    plan = Plan(
        name=config.algorithm,
        icon=config.icon,
        seed=config.seed,
        n_epochs=config.n_epochs,
        accumulation=accumulation,
        head_first_steps=head_first_steps,
        checks_head=model.came_trained,
        predicted_shares_from=0 if head_first_steps and config.classifies else math.inf,
        align_gap=config.align_gap,
        log_every=config.log_every,
        progress_bar=config.progress_bar and not frozen,
    )
    monitor = Monitor(Path(config.log_dir) if logs else None, config.to_flags())
    return Learner(shift, draw, network.to(device), plan, monitor), placement

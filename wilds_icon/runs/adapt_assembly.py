"""Builds the classifier, the `Shift` and the `Learner` of an `adapt` or `classic` run."""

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
from wilds_icon.data.inputs import FrozenInputs, RawInputs
from wilds_icon.data.modalities.base import Description
from wilds_icon.data.own_data import OwnData
from wilds_icon.data.shift import TARGET, Shift, Split
from wilds_icon.errors import UserError
from wilds_icon.method.alignment import Aligner, Alignment, align
from wilds_icon.method.heads import Heads
from wilds_icon.models.hub import feature_width
from wilds_icon.models.lora import add_adapters
from wilds_icon.models.network import Network
from wilds_icon.results.classifier import Classifier, bottleneck
from wilds_icon.seeds import seed_stage
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.tasks.classification import Classification
from wilds_icon.training.frozen import frozen_inputs
from wilds_icon.training.hardware import default_device, uses_bfloat16
from wilds_icon.training.learner import Learner, Plan
from wilds_icon.training.monitor import Monitor

# The least steps in an epoch, so that small domains are learnt too: fine-tuned, and frozen.
LEAST_STEPS = (10, 50)
logger = logging.getLogger(__name__)


def build_classifier(config: AdaptConfig, data: OwnData) -> Classifier:
    """Build the classifier that a run starts from. A backbone that cannot take S is refused."""
    aimed_augmentation(config.augment, config.augment_kwargs)  # or refuse it
    seed_stage(config.seed)
    backbone, description = data.modality.load_backbone(config)
    description = {"classes": data.classes, **description, "input": data.modality.name}
    inputs = data.modality.inputs(data.source.contents, description)
    (longest,) = inputs.batch(np.array([-1]), ["plain"], np.zeros(1, int))
    width = feature_width(config.model, backbone, longest)
    ranked = config.bottleneck_dim if config.freeze_backbone else width
    if config.icon.topk >= ranked and not config.icon.is_baseline:
        raise UserError(
            f"The top {config.icon.topk} of {ranked} features would match every pair. Use fewer."
        )
    return with_new_heads(config, backbone, width, description)


def with_new_heads(
    config: AdaptConfig, backbone: nn.Module, width: int, description: Description
) -> Classifier:
    """Put the bottleneck and the classifier that the seed gives on a backbone of this width."""
    seed_stage(config.seed)
    head = nn.Linear(config.bottleneck_dim, len(description["classes"]))
    return Classifier(backbone, bottleneck(width, config.bottleneck_dim), head, description)


def build_split(
    config: AdaptConfig, model: Classifier, domain: Unlabelled, cache: Path, *, centred: bool = True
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
    preprocessing = [model.description.get(key) for key in ("crop", "mean", "std", "tokenizer")]
    key, bfloat16 = [domain.digest, preprocessing, centred], uses_bfloat16(config.precision, device)
    if "resize" in model.description:
        key.append(model.description["resize"])
    if augment is not None or config.device_views:
        key += [augment and fingerprint(augment), config.device_views]
    backbone, shown = model.to(device)[0], config.progress_bar
    return Split(
        frozen_inputs(backbone, split, count, cache, key, bfloat16=bfloat16, progress_bar=shown)
    )


def _on_device(inputs: RawInputs, side: int, *, centred: bool) -> DeviceInputs:
    views = BatchViews(side=side, n_operations=2, random_crop=not centred, colour_jitter=True)
    device = default_device()
    return DeviceInputs(**vars(inputs), square=inputs.decode, batch_views=views, device=device)


def build_shift(config: AdaptConfig, source: Split, labels: np.ndarray, target: Split) -> Shift:
    """Label S, and hold out a random share of it. Every class keeps a sample to train on."""
    order = np.random.default_rng(config.seed).permutation(len(labels))
    spare = np.delete(order, np.unique(labels[order], return_index=True)[1])
    held_out = np.sort(spare[: int(np.ceil(config.source_val * len(labels)))])
    source = replace(source, labels=torch.from_numpy(labels))
    return Shift(Classification(int(labels.max()) + 1), source, target, held_out=held_out)


def build_learner(
    config: AdaptConfig, model: Classifier, shift: Shift
) -> tuple[Learner, Alignment | None]:
    """Build a learner that trains this very model.

    A frozen backbone is left out, as its features stand for it. They are aligned here, once, and
    that alignment is returned.
    """
    device, frozen = default_device(), config.freeze_backbone
    backbone, neck, head = model.to(device)
    assert isinstance(head, nn.Linear)
    if not frozen and device.type == "cpu" and config.dataset == "custom":
        logger.info("Note: fine-tuning on a CPU is slow. --freeze_backbone takes minutes.")
    seed_stage(config.seed, 0, 0)
    if config.lora_rank:
        add_adapters(backbone, config.lora_rank)
    network = Network(
        nn.Identity() if frozen else backbone,
        Heads(head, config.icon.clusters or head.out_features, config.icon.dropout),
        autocast=not frozen and uses_bfloat16(config.precision, device),
        bottleneck=neck,
        exact=True,
        ranks_bottleneck=frozen,
    )
    if config.compile and not frozen:
        network.compile_backbone()

    source, target = shift.source.inputs, shift.domain(TARGET).inputs
    rows, alignment = shift.training_rows, None
    if config.align and isinstance(source, FrozenInputs) and isinstance(target, FrozenInputs):
        alignment = align(source.features[:, rows], shift.source.labels[rows], target.features)
        shift = replace(shift, target=Split(FrozenInputs(alignment(target.features))))
    elif config.align:
        network.aligner = Aligner(next(neck.parameters()).shape[1])

    accumulation = config.gradient_accumulation_steps
    a_pass = max(len(rows), len(target)) // (config.batch_size * accumulation)
    steps = config.steps_per_epoch or max(a_pass, LEAST_STEPS[frozen])
    draw = CyclingDraw(shift, config.icon, config.seed, steps * accumulation, config.batch_size)
    head_first_steps = 0 if frozen else config.head_first_steps
    plan = Plan(
        name=config.algorithm,
        icon=config.icon,
        seed=config.seed,
        n_epochs=config.n_epochs,
        accumulation=accumulation,
        head_first_steps=head_first_steps,
        predicted_shares_from=0 if head_first_steps else math.inf,
        log_every=config.log_every,
        progress_bar=config.progress_bar and not frozen,
    )
    monitor = Monitor(Path(config.log_dir), config.to_flags())
    return Learner(shift, draw, network.to(device), plan, monitor), alignment

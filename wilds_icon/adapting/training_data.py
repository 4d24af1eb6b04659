"""Turns two data sets and a model into what the loop needs: `TrainingData` and a `Learner`."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.adapting.starting_model import StartingModel
from wilds_icon.config.adapt import AdaptConfig, FeatureOptions
from wilds_icon.data.batches import TARGET, GivenLabels, Split, TrainingData, split_of
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.inputs import FrozenInputs, RawInputs
from wilds_icon.data.labels import has_label, strata
from wilds_icon.data.modality import Description
from wilds_icon.data.sampling import CyclingSampler, hold_out
from wilds_icon.errors import UserError
from wilds_icon.judging.places import PartialAlignment
from wilds_icon.method.alignment import Aligner
from wilds_icon.method.heads import Heads
from wilds_icon.method.task import Task
from wilds_icon.models.lora import add_adapters
from wilds_icon.models.model import KEYS_OF_THE_NEW_DATA, KEYS_OF_THE_PLACES, Model
from wilds_icon.models.network import Network
from wilds_icon.models.transformers_models import without_origin
from wilds_icon.runtime.devices import default_device, uses_bfloat16
from wilds_icon.runtime.seeds import seed_stage
from wilds_icon.tasks.classification import Classification
from wilds_icon.tasks.multitask import MultiTask
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.learner import Learner, LearnerSettings
from wilds_icon.training.log import TrainingLog
from wilds_icon.training.passes import frozen_inputs

# The least steps in an epoch, so that small data sets are learnt too: fine-tuned, and frozen.
LEAST_STEPS = (10, 50)
FEATURES_IN_A_PASS = 1024
# The keys of a description, and of a transformers config, on which cached features do not depend.
# The range of an image's pixels is in its own digest.
NOT_OF_THE_BACKBONE = (
    "classes", "task", "reading", "text_column", "pixel_range", "outlines", "origin", "summaries",
    *KEYS_OF_THE_NEW_DATA, *KEYS_OF_THE_PLACES,
)  # fmt: skip
OF_THE_OUTPUTS = ("id2label", "label2id", "problem_type", "architectures")


def training_data(
    config: AdaptConfig, model: Model, labelled: Dataset, new: Dataset | None, cache: Path | None
) -> TrainingData:
    """Load both data sets for this model, and hold out a share of the labelled one."""
    labels, task = labelled.known_labels, labelled.task
    source = _split(config, model, labelled, cache, centred=config.center_crop)
    classes, share, groups = strata(labels, task), config.source_val, labelled.groups
    held_out = hold_out(classes, share, config.seed, stratify=config.stratify, groups=groups)
    given = None
    if new is not None and new.labels is not None:
        rows = np.flatnonzero(has_label(new.labels))
        given = GivenLabels(rows, torch.from_numpy(new.labels[rows]))
    return TrainingData(
        _task(task, labels),
        replace(source, labels=torch.from_numpy(labels)),
        None if new is None else _split(config, model, new, cache, centred=True),
        held_out=held_out,
        given=given,
        is_drawn=labelled.is_drawn,
    )


def with_features(
    options: FeatureOptions, model: Model, data: Dataset, cache: Path | None
) -> Dataset:
    """Compute the features that this model's frozen backbone gives the new data."""
    inputs = _split(options, model, data, cache, centred=True).inputs
    assert isinstance(inputs, FrozenInputs)
    return replace(data, features=inputs.features)


def _task(name: str, labels: np.ndarray) -> Task:
    if name == "classification":
        return Classification(int(labels.max()) + 1)
    if name == "multilabel":
        return MultiTask(labels.shape[1])
    mean, spread = labels.mean(dtype=float), labels.std(dtype=float)
    return Regression(mean=float(mean), spread=float(spread) or 1.0, double=labels.dtype == float)


def _split(
    options: FeatureOptions, model: Model, data: Dataset, cache: Path | None, *, centred: bool
) -> Split:
    """Return a data set's samples or, with a frozen backbone, their features."""
    if data.features is not None:
        return Split(FrozenInputs(data.features), pass_size=FEATURES_IN_A_PASS)
    modality, about, device = data.modality, model.description, default_device()
    split = split_of(modality, data.contents, about, options.workers, random_crop=not centred)
    split = replace(split, pass_size=options.pass_batch_size or split.pass_size)
    key = [data.digest, _of_the_backbone(about), centred]
    if options.augment is not None or options.device_views:
        from wilds_icon.data.device_views import with_device_views
        from wilds_icon.data.image_views import build_augmentation, fingerprint

        assert isinstance(split.inputs, RawInputs)
        augment = build_augmentation(options.augment, options.augment_kwargs)
        inputs = replace(split.inputs, augment=augment)
        if options.device_views:
            inputs = with_device_views(inputs, about["crop"], device, random_crop=not centred)
        split = replace(split, inputs=inputs)
        key += [augment and fingerprint(augment), options.device_views]
    if not options.freeze_backbone:
        return split
    if modality.has_cheap_features or about.get("library") == "module":
        cache = None  # a module's features depend on its code too, which no key can hold
    kept = frozen_inputs(
        model.to(device)[0],
        split,
        0 if modality.single_view else options.strong_views,
        cache,
        key,
        bfloat16=uses_bfloat16(options.precision, device),
        progress_bar=options.progress_bar,
    )
    if not kept.features.isfinite().all():
        raise UserError("The backbone of --model gives NaN or infinity for some samples.")
    return Split(kept, pass_size=FEATURES_IN_A_PASS)


def _of_the_backbone(description: Description) -> Description:
    """Leave out of a model's description what is known not to change its backbone's features."""
    kept = {key: x for key, x in description.items() if key not in NOT_OF_THE_BACKBONE}
    if kept.get("library") == "transformers":
        config = without_origin(kept["config"])
        kept["config"] = {key: x for key, x in config.items() if key not in OF_THE_OUTPUTS}
    return kept


def build_learner(
    config: AdaptConfig,
    start: StartingModel,
    data: TrainingData,
    log_folder: Path | None = None,
    moves: Tensor | None = None,
) -> tuple[Learner, PartialAlignment | None]:
    """Build a learner that trains this very model.

    A frozen backbone is left out, as its features stand for it. They are aligned here, once, and
    that alignment is returned.
    """
    model, device, frozen = start.model, default_device(), config.freeze_backbone
    backbone, neck, head, *_ = model.to(device)
    assert isinstance(head, nn.Linear)
    seed_stage(config.seed, 0, 0)
    if config.lora_rank:
        add_adapters(backbone, config.lora_rank)
    network = Network(
        nn.Identity() if frozen else backbone,
        Heads(head, config.icon.clusters or data.task.n_clusters, config.icon.dropout),
        autocast=not frozen and uses_bfloat16(config.precision, device),
        bottleneck=neck,
        exact=True,
        ranks_bottleneck=frozen,
    )
    if config.compile and not frozen:
        network.compile_backbone()

    source, target = data.source.inputs, data.target.inputs if data.target else ()
    rows, placement = data.training_rows, None
    if config.align and isinstance(source, FrozenInputs) and isinstance(target, FrozenInputs):
        labelled = source.features[:, rows], data.classes[rows]
        placement = PartialAlignment.of(*labelled, target.features, moves)
        aligned = FrozenInputs(placement(target.features))
        data = replace(data, target=replace(data.domain(TARGET), inputs=aligned))
    elif config.align:
        network.aligner = Aligner(model.first_layer.in_features)

    accumulation = config.gradient_accumulation_steps
    a_pass = max(len(rows), len(target)) // (config.batch_size * accumulation)
    steps = config.steps_per_epoch or max(a_pass, LEAST_STEPS[frozen])
    sampler = CyclingSampler(
        data, config.icon, config.seed, steps * accumulation, config.batch_size
    )
    keeps_head = start.has_trained_head and "head_first_steps" not in config.given
    head_first_steps = 0 if frozen or keeps_head else config.head_first_steps
    settings = LearnerSettings(
        name=config.algorithm,
        icon=config.icon,
        seed=config.seed,
        n_epochs=config.n_epochs,
        accumulation=accumulation,
        head_first_steps=head_first_steps,
        checks_head=start.has_trained_head and not data.is_drawn,
        predicted_shares_from=0 if head_first_steps and config.classifies else math.inf,
        moves=moves,
        log_every=config.log_every,
        progress_bar=config.progress_bar and not frozen,
    )
    log = TrainingLog(log_folder, config.to_flags())
    return Learner(data, sampler, network.to(device), settings, log), placement

"""Puts a backbone, the heads and a shift together as a trainer."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from wilds_icon.adapting.alignment import Aligner, align
from wilds_icon.adapting.batches import Inputs, RawInputs, Steps
from wilds_icon.adapting.config import AdaptConfig
from wilds_icon.adapting.features import FrozenInputs, Passes, frozen
from wilds_icon.adapting.trainer import Trainer
from wilds_icon.errors import UserError, blaming
from wilds_icon.inputs.samples import Unlabelled
from wilds_icon.inputs.shift import Shift
from wilds_icon.inputs.views import PhotoViews, TokenViews, resized_side
from wilds_icon.method.heads import Heads
from wilds_icon.models.classifier import Classifier, bottleneck
from wilds_icon.models.hub import Description, load_backbone
from wilds_icon.models.network import Network
from wilds_icon.processes import require_usable
from wilds_icon.seeds import seed_stage
from wilds_icon.training.hardware import uses_bfloat16
from wilds_icon.training.monitor import Monitor

GPU_WORKERS = 4
logger = logging.getLogger(__name__)


def raw_inputs(contents: Any, description: Description, *, random_crop: bool = False) -> RawInputs:
    """Images or texts, as the described model takes them."""
    if description["input"] == "text":
        return RawInputs(contents, TokenViews(description["tokenizer"]))
    return RawInputs(contents, PhotoViews(description["crop"], random_crop=random_crop))


def default_passes(workers: int | None, progress_bar: bool, precision: str = "fp32") -> Passes:
    """On a CPU, loader workers would only take its cores from the model."""
    device = require_usable(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    workers = GPU_WORKERS * (device.type == "cuda") if workers is None else workers
    return Passes(device, workers, progress_bar, uses_bfloat16(precision, device))


def build_classifier(config: AdaptConfig, shift: Shift) -> Classifier:
    """The classifier that a run starts from. A backbone that cannot take S is refused."""
    seed_stage(config.seed)
    size = config.image_size if isinstance(shift.source.contents[0], Path) else None
    backbone, description = load_backbone(
        config.model,
        pretrained=config.pretrained,
        image_size=size,
        max_tokens=config.max_token_length,
    )
    description = {"classes": shift.classes, **description}
    if size is not None:
        description["resize"] = resized_side(size)
    else:
        description["text_column"] = config.text_column
    # Texts are in order of length, so this is the longest.
    (last,) = raw_inputs(shift.source.contents, description).batch(
        [-1], ["plain"], np.zeros(1, int)
    )
    misfit = f"--model {config.model} cannot take inputs of the shape {tuple(last.shape[1:])}"
    with blaming(misfit, RuntimeError, AssertionError, IndexError), torch.no_grad():
        width = backbone.eval()(last).shape[1]
    ranked = config.bottleneck_dim if config.freeze_backbone else width
    if config.icon.topk >= ranked and not config.icon.is_baseline:
        raise UserError(
            f"The top {config.icon.topk} of {ranked} features would match every pair. Use fewer."
        )
    return with_new_heads(config, backbone, width, description)


def with_new_heads(
    config: AdaptConfig, backbone: nn.Module, width: int, description: Description
) -> Classifier:
    """A backbone of `width` features under the bottleneck and classifier that the seed gives."""
    seed_stage(config.seed)
    head = nn.Linear(config.bottleneck_dim, len(description["classes"]))
    return Classifier(backbone, bottleneck(width, config.bottleneck_dim), head, description)


def domain_inputs(
    config: AdaptConfig, model: Classifier, domain: Unlabelled, cache: Path, *, centred: bool = True
) -> Inputs:
    """A domain's images or texts or, with a frozen backbone, their features."""
    inputs = raw_inputs(domain.contents, model.description, random_crop=not centred)
    if not config.freeze_backbone:
        return inputs
    passes = default_passes(config.workers, config.progress_bar, config.precision)
    count = 0 if config.icon.single_view else config.strong_views
    preprocessing = [model.description.get(key) for key in ("crop", "mean", "std", "tokenizer")]
    key = [domain.digest, preprocessing, centred]
    return frozen(model.to(passes.device)[0], inputs, count, passes, cache, key)


def build_trainer(
    config: AdaptConfig, model: Classifier, source: Inputs, labels: np.ndarray, target: Inputs
) -> Trainer:
    """A trainer of this very model. A frozen backbone is left out, as its features stand for it."""
    passes = default_passes(config.workers, config.progress_bar, config.precision)
    backbone, neck, head = model.to(passes.device)
    assert isinstance(head, nn.Linear)
    if config.freeze_backbone:
        backbone, passes = nn.Identity(), Passes(passes.device)
    elif passes.device.type == "cpu" and config.dataset == "custom":
        logger.info("Note: fine-tuning on a CPU is slow. --freeze_backbone takes minutes.")
    seed_stage(config.seed, 0, 0)
    heads = Heads(head, config.icon.clusters or head.out_features, config.icon.dropout)
    network = Network(backbone, heads, autocast=passes.bfloat16, bottleneck=neck).to(passes.device)
    if config.compile and not config.freeze_backbone:
        network.compile_backbone()
    rows = _training_rows(labels, config.source_val, config.seed)
    alignment = None
    if config.align and isinstance(source, FrozenInputs) and isinstance(target, FrozenInputs):
        alignment = align(source.features[:, rows], torch.from_numpy(labels[rows]), target.features)
        target = FrozenInputs(alignment(target.features))
    elif config.align:
        network.aligner = Aligner(next(neck.parameters()).shape[1]).to(passes.device)
    steps = Steps(source, rows, labels, target, config.icon, config.batch_size, config.seed)
    return Trainer(config, network, steps, passes, Monitor(Path(config.log_dir)), alignment)


def _training_rows(labels: np.ndarray, held_out_share: float, seed: int) -> np.ndarray:
    """All but a random share of S. Every class keeps a sample."""
    order = np.random.default_rng(seed).permutation(len(labels))
    spare = np.delete(order, np.unique(labels[order], return_index=True)[1])
    return np.setdiff1d(order, spare[: int(np.ceil(held_out_share * len(labels)))])

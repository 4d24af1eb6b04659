"""Builds the classifier that an `adapt` or `classic` run starts from.

That is a backbone with new heads, or the user's own classifier with the head that it came with.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.data.augment.aimed import aimed_augmentation
from wilds_icon.data.files.samples import UNKNOWN, Sample, class_numbers, listed
from wilds_icon.data.labels import NUMBER
from wilds_icon.data.modalities.base import Description
from wilds_icon.data.own_data import OwnData
from wilds_icon.errors import UserError
from wilds_icon.models import classifiers
from wilds_icon.models.hub import cutting_on_the_right, feature_width
from wilds_icon.results.classifier import OF_THE_TARGET, Classifier, bottleneck
from wilds_icon.results.trained_model import load_classifier
from wilds_icon.seeds import seed_stage
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.earlier_runs import earlier_run

# What an earlier run's description says of that run's data, and not of its network.
OF_THE_DATA = ("classes", "task", "reading", "pixel_range")
OF_THE_HEAD = ("network_share", "origin")
logger = logging.getLogger(__name__)


def build_classifier(config: AdaptConfig, data: OwnData) -> Classifier:
    """Build the classifier that a run starts from. A backbone that cannot take S is refused."""
    aimed_augmentation(config.augment, config.augment_kwargs)  # or refuse it
    seed_stage(config.seed)
    came, names = _as_it_came(config, data)
    description = came.description | _describe(config, data)
    if "tokenizer" in description and not config.own_preprocessing:
        description["tokenizer"] = cutting_on_the_right(description["tokenizer"])
    width = feature_width(config.model, came[0], _example(data, description))
    ranked = (config.freeze_backbone and config.bottleneck_dim) or width
    if "cluster" in config.icon.terms and config.icon.topk >= ranked:
        raise UserError(
            f"The top {config.icon.topk} of {ranked} features would match every pair. Use fewer."
        )
    rows = _head_rows(config, data, came[2], names)
    if rows is None:
        return with_new_heads(config, came[0], width, _for_no_target(description))
    logger.info("The head of %s is kept, and that model is the baseline.", config.model)
    stack = came.stack.for_classes(rows) if came.stack and UNKNOWN not in rows else None
    if stack is None:
        description.pop("network_share", None)
    model = came.changed(
        {"alignment": None} | description, head=_rearranged(came[2], rows), stack=stack
    )
    model.came_trained = True
    return model


def with_new_heads(
    config: AdaptConfig, backbone: nn.Module, width: int, description: Description
) -> Classifier:
    """Put the bottleneck and the classifier that the seed gives on a backbone of this width."""
    seed_stage(config.seed)
    head = nn.Linear(config.bottleneck_dim or width, len(description["classes"]))
    neck = bottleneck(width, config.bottleneck_dim) if config.bottleneck_dim else nn.Identity()
    return Classifier(backbone, neck, head, description)


def _for_no_target(description: Description) -> Description:
    kept = {k: x for k, x in description.items() if k not in (*OF_THE_TARGET, *OF_THE_HEAD)}
    return kept | {"alignment": None}


def _describe(config: AdaptConfig, data: OwnData) -> Description:
    """Describe the data for the saved model, so that `predict` reads more of it the same way."""
    description = {"classes": data.classes, "input": data.modality.name, **data.description}
    if data.task != "classification":
        description["task"] = data.task
    if data.modality.name == "text":
        description["text_column"] = config.text_column
    return description | {"reading": config.kept_flags()}


def _example(data: OwnData, description: Description) -> Tensor:
    """Return a batch of S's longest sample."""
    inputs = data.modality.inputs(data.source.contents, description)
    return inputs.batch(np.array([-1]), ["plain"], np.zeros(1, int))[0]


def _as_it_came(config: AdaptConfig, data: OwnData) -> tuple[Classifier, Sequence[str] | None]:
    """Load `--model`, with any head that it has, and the names of that head's outputs."""
    kind, module = data.modality.name, config.module
    if earlier_run(config):
        return _earlier_run(config, data)
    if module is not None:
        names = config.model_classes or classifiers.module_classes(module)
        framing = classifiers.module_image_settings(module) if names and kind == "image" else {}
        config = _with_framing(config, framing)
        example = _example(data, {}) if kind not in ("image", "text") else None
        parts = classifiers.module_parts(module, example=example, **_sizes(config, kind))
        return _whole(config, parts), names
    if kind in ("image", "text"):
        if config.keep_head and config.pretrained and (own := _saved_classifier(config, data)):
            return own
        if not config.bottleneck_dim:  # the library's own classifier, which exports as such
            parts = classifiers.load_classifier_parts(
                config.model, pretrained=config.pretrained, new_head=True, **_sizes(config, kind)
            )
            return _whole(config, parts), None
    backbone, description = data.modality.new_backbone(config, data.description)
    return Classifier(backbone, nn.Identity(), nn.Identity(), description), None


def _saved_classifier(
    config: AdaptConfig, data: OwnData
) -> tuple[Classifier, Sequence[str]] | None:
    """Load a timm or transformers classifier whole, if it is one that knows these classes."""
    kind, saved = data.modality.name, classifiers.saved_classes(config.model)
    if saved is None and config.model_classes:
        raise UserError(
            f"--model_classes names a classifier's outputs, and {config.model} is none."
        )
    if saved is None or _matches(config, data, names := config.model_classes or saved) is None:
        return None
    if kind == "image":
        config = _with_framing(config, classifiers.saved_image_settings(config.model))
    try:
        parts = classifiers.load_classifier_parts(
            config.model, pretrained=True, **_sizes(config, kind)
        )
    except UserError as error:
        logger.info("Note: only the backbone is used, with a new head. %s", error)
        return None
    return _whole(config, parts), names


def _earlier_run(config: AdaptConfig, data: OwnData) -> tuple[Classifier, Sequence[str] | None]:
    model = load_classifier(Path(config.model))
    if model.modality is not data.modality:
        raise UserError(
            f"--model {config.model} takes {model.modality.form}, not {data.modality.form}."
        )
    names = config.model_classes or model.description["classes"]
    if model.task != data.task:
        model.classifier = nn.Identity()
    model.description = {k: x for k, x in model.description.items() if k not in OF_THE_DATA}
    return model, names


def _sizes(config: AdaptConfig, kind: str) -> dict[str, Any]:
    side = config.image_size if kind == "image" else None
    return {"image_size": side, "max_tokens": config.max_token_length}


def _whole(config: AdaptConfig, parts: classifiers.Parts) -> Classifier:
    description = parts.description
    if "crop" in description:
        description = description | {"resize": round(config.image_size / config.crop_share)}
    return Classifier(parts.backbone, nn.Identity(), parts.head or nn.Identity(), description)


def _with_framing(config: AdaptConfig, framing: Mapping[str, Any]) -> AdaptConfig:
    """Show a classifier images as it was trained on them, unless the user said otherwise."""
    return replace(config, **{k: x for k, x in framing.items() if k not in config.given})


def _head_rows(
    config: AdaptConfig, data: OwnData, head: nn.Module, names: Sequence[str] | None
) -> list[int] | None:
    """Find the head's output for each of S's classes, or return None if the head is not kept."""
    if not (config.keep_head and isinstance(head, nn.Linear)):
        return None
    if names is None:
        names = [str(number) for number in range(head.out_features)]
        numbered = set(data.classes) <= set(names)
        if not numbered and len(names) == len(data.classes) > 1:
            are_numbers = all(map(NUMBER.fullmatch, data.classes))
            names = sorted(data.classes, key=_as_number if are_numbers else str)
            logger.info(
                "Note: the module's outputs are taken to be: %s. If their order is another, give "
                "it as model_classes.",
                listed(names),
            )
    if len(names) != head.out_features:
        raise UserError(
            f"--model_classes has {len(names)} names, and {config.model} has {head.out_features} "
            f"outputs. Name each output, in order."
        )
    return _matches(config, data, names)


def _as_number(name: str) -> float:
    return float(name.replace(",", "."))


def _matches(config: AdaptConfig, data: OwnData, names: Sequence[str]) -> list[int] | None:
    """Match classes by name. A head is kept if it knows all of them, or most and few others."""
    if data.task == "regression":
        return [0] if len(names) == 1 else None
    rows = class_numbers([Sample(0, None, (x,)) for x in data.classes], names, config.exact_labels)
    known = sum(row != UNKNOWN for row in rows)
    all_numbers = all(name.isdigit() for name in names)  # which may only be placeholders
    if (known == len(rows) and not all_numbers) or 2 * known > max(len(rows), len(names)):
        return rows
    logger.info(
        "Note: %s gets a new head, as its classes (%s) are not those of the labelled data. To keep "
        "its head, name its outputs in order with --model_classes.",
        config.model, listed(names[:5]) + ", ..." * (len(names) > 5),
    )  # fmt: skip
    return None


@torch.no_grad()
def _rearranged(head: Any, rows: list[int]) -> nn.Linear:
    """Put a head's outputs in the order of S's classes. One that it lacks starts at their mean."""
    weight = torch.cat([head.weight, head.weight.mean(0, keepdim=True)])
    bias = torch.zeros(len(head.weight)) if head.bias is None else head.bias
    bias = torch.cat([bias, bias.mean(0, keepdim=True) - 1])
    new = nn.Linear(head.in_features, len(rows))
    new.load_state_dict({"weight": weight[rows], "bias": bias[rows]})
    return new

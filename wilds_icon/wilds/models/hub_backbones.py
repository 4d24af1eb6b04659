"""A timm or Hugging Face model as the backbone of a `train` run."""

from functools import partial
from typing import Any

import torch
from torch import nn

from wilds_icon.data.modality import Description
from wilds_icon.models.hub import ImageBackbone, feature_width, load_backbone
from wilds_icon.models.image_settings import IMAGENET_MEAN, IMAGENET_STD


def normalisation_of(transform: str | None) -> dict[str, Any]:
    """Return the mean and the deviation that one of WILDS' transforms of images has applied."""
    if transform == "digits":
        return {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    return {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}


def load_hub_backbone(config: Any, *, pretrained: bool) -> tuple[nn.Module, Description]:
    """Load `config.model` for the inputs of `config.transform`. A checkout's config will do."""
    own = getattr(config, "own_preprocessing", False)
    load = partial(load_backbone, config.model, pretrained=pretrained, own_preprocessing=own)
    if config.transform == "bert":
        return load(max_tokens=config.max_token_length)
    return load(image_size=config.target_resolution[0])


def build_hub_backbone(config: Any, n_outputs: int) -> tuple[nn.Module, nn.Linear]:
    """Return a backbone that takes WILDS' views, and a new classifier for its features."""
    backbone, description = load_hub_backbone(config, pretrained=config.model_kwargs["pretrained"])
    example = torch.ones(2, 4, 2, dtype=torch.long)
    if isinstance(backbone, ImageBackbone):
        backbone.undo(**normalisation_of(config.transform))
        example = torch.zeros(2, 3, description["crop"], description["crop"])
    width = feature_width(config.model, backbone, example)
    return backbone.train(), nn.Linear(width, n_outputs)

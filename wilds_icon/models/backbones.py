"""Backbones under WILDS' names, with WILDS' keys."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

from wilds_icon.errors import UserError, blaming
from wilds_icon.models.small_cnn import SmallCNN

# The attribute under which each whole model keeps its last layer.
LAST_LAYERS = {
    "densenet121": "classifier",
    "resnet18": "fc",
    "resnet34": "fc",
    "resnet50": "fc",
    "resnet101": "fc",
    "wideresnet50": "fc",
    "small_cnn": "fc",
}
TORCHVISION_NAMES = {"wideresnet50": "wide_resnet50_2"}


def build_backbone(
    name: str, kwargs: Mapping[str, Any], n_outputs: int
) -> tuple[nn.Module, nn.Linear]:
    """A backbone that gives features, and a new classifier for them."""
    kwargs = dict(kwargs)
    pretrained = kwargs.pop("pretrained", False)
    with building(name):
        if name != "small_cnn":
            # These are the weights that WILDS' `pretrained=True` has always meant.
            kwargs.setdefault("weights", "IMAGENET1K_V1" if pretrained else None)
            backbone = torchvision.models.get_model(TORCHVISION_NAMES.get(name, name), **kwargs)
        elif pretrained:
            raise UserError("small_cnn has no pretrained weights. Leave out pretrained=True.")
        else:
            backbone = SmallCNN(**kwargs)
    width = getattr(backbone, LAST_LAYERS[name]).in_features
    setattr(backbone, LAST_LAYERS[name], nn.Identity())
    return backbone, nn.Linear(width, n_outputs)


@contextmanager
def building(name: str) -> Iterator[None]:
    """Explain a failure to build a model or to fetch its weights. Nothing falls back."""
    try:
        with blaming(f"Cannot build --model {name} with these --model_kwargs", KeyError):
            yield
    except OSError as error:
        raise UserError(
            f"The pretrained weights of {name} could not be fetched: {error}. Check the "
            f"connection, or copy them from a machine that has them (torchvision looks in "
            f"{Path(torch.hub.get_dir(), 'checkpoints')}, transformers in HF_HOME). To use a file "
            f"of your own or none, give --model_kwargs pretrained=False, with or without "
            f"--pretrained_model_path."
        ) from error

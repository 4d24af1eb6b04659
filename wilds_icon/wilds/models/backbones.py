"""Builds the backbone of a `train` run: one of WILDS' models, or timm's or Hugging Face's.

WILDS' models keep WILDS' names for their weights. Each library is imported when first needed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.models.cnns import build_cnn
from wilds_icon.models.hub import ImageBackbone, feature_width
from wilds_icon.models.loading import load_backbone
from wilds_icon.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from wilds_icon.models.text import DISTILBERT, TextBackbone
from wilds_icon.wilds.models.detector import faster_rcnn
from wilds_icon.wilds.repairs import repair_wilds_package

DETECTOR = "fasterrcnn"
# The attribute under which each whole model keeps its last layer.
LAST_LAYERS = {
    "densenet121": "classifier",
    "resnet18": "fc",
    "resnet34": "fc",
    "resnet50": "fc",
    "resnet101": "fc",
    "wideresnet50": "fc",
    "small_cnn": "fc",
    "texture_cnn": "fc",
    "resnet18_ms": "fc",
    "gin-virtual": "graph_pred_linear",
    DISTILBERT: "classifier",
    DETECTOR: "roi_heads.box_predictor.cls_score",
}


def build_backbone(
    name: str, kwargs: Mapping[str, Any], n_outputs: int
) -> tuple[nn.Module, nn.Linear]:
    """Build one of WILDS' models as a backbone and a new classifier. A detector stays whole."""
    with building(name):
        if name == DETECTOR:
            # WILDS lists these two among the detector's arguments, and reads neither.
            read = {key: x for key, x in kwargs.items() if key not in ("n_classes", "pretrained")}
            detector = faster_rcnn(n_outputs, **read)
            return detector, detector.get_submodule(LAST_LAYERS[name])
        if name == DISTILBERT:
            text = TextBackbone(_distilbert(**kwargs))
            return text, nn.Linear(text.width, n_outputs)
        backbone, width = _gin(**kwargs) if name == "gin-virtual" else build_cnn(name, **kwargs)
    return backbone, nn.Linear(width, n_outputs)


def freeze(model: Any) -> None:
    """Fix a backbone's weights and statistics. DistilBERT's hidden layer still learns."""
    frozen = getattr(model, "distilbert", model).requires_grad_(False).eval()
    frozen.train = partial(_stay_in_evaluation, frozen)


def _stay_in_evaluation(module: nn.Module, mode: bool = True) -> nn.Module:
    return module


def _distilbert(**kwargs: Any) -> nn.Module:
    """Load DistilBERT's encoder, and refuse one that has layers without pretrained weights."""
    from transformers import DistilBertForMaskedLM

    with as_user_error(
        f"Cannot build --model {DISTILBERT} with these --model_kwargs", RuntimeError
    ):
        model, loading = DistilBertForMaskedLM.from_pretrained(
            DISTILBERT, output_loading_info=True, **kwargs
        )
    # The head for masked words is dropped. The encoder's keys may come with or without a prefix.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("vocab_")):
        raise UserError(
            f"The pretrained weights of {DISTILBERT} lack {len(missing)} of the model's tensors, "
            f"such as {missing[0]}, so those would be random. Check that --model_kwargs adds no "
            f"layers."
        )
    return model.distilbert


def _gin(pretrained: bool = False, **kwargs: Any) -> tuple[nn.Module, int]:
    if pretrained:
        raise UserError(
            "gin-virtual has no pretrained weights. Give --model_kwargs pretrained=False."
        )
    repair_wilds_package()  # before ogb is imported
    from wilds_icon.wilds.models.graph import VirtualNodeGIN

    model: Any = VirtualNodeGIN(**kwargs)
    width, model.graph_pred_linear = model.graph_pred_linear.in_features, nn.Identity()
    return model, width


@contextmanager
def building(name: str) -> Iterator[None]:
    """Explain a failure to build a model or to fetch its weights."""
    try:
        with as_user_error(f"Cannot build --model {name} with these --model_kwargs", KeyError):
            yield
    except OSError as error:
        off = "pretrained=False"
        if name == DETECTOR:
            off = "pretrained_model=False pretrained_backbone=False"
        without = (
            f" To use a file of your own or none, give --model_kwargs {off}, with or without "
            f"--pretrained_model_path."
        )
        if "bert" in name:  # which has no such switch
            without = ""
        raise UserError(
            f"The pretrained weights of {name} could not be fetched: {error}. Check the "
            f"connection, or copy them from a machine that has them (torchvision looks in "
            f"{Path(torch.hub.get_dir(), 'checkpoints')}, transformers in HF_HOME).{without}"
        ) from error


def normalisation_of(transform: str | None) -> dict[str, Any]:
    """Return the mean and the deviation that one of WILDS' transforms of images has applied."""
    if transform == "digits":
        return {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    return {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}


def load_hub_backbone(config: Any, *, pretrained: bool) -> tuple[nn.Module, Description]:
    """Load `config.model` from timm or Hugging Face. `config` may be a checkout's namespace."""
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

"""Builds a `Model` from the best checkpoint of a `train` run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError
from wilds_icon.models.hub import rebuild_backbone, tokenizer_json
from wilds_icon.models.model import Model
from wilds_icon.models.text import DISTILBERT, TextBackbone
from wilds_icon.wilds.models.backbones import building
from wilds_icon.wilds.models.hub_backbones import load_hub_backbone, normalisation_of
from wilds_icon.wilds.models.weights import classifier_shape, load_weights
from wilds_icon.wilds.settings.limits import BUILTIN_MODELS
from wilds_icon.wilds.settings.recipes import dataset_recipes
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.folder import TrainFolder


def load_trained_model(path: Path, flags: Mapping[str, Any]) -> Model:
    """Load the model of the run in this folder, which had these flags, in evaluation mode."""
    config = TrainConfig.from_flags(flags)
    _require_known_inputs(config, path)
    checkpoint = TrainFolder(config, path).checkpoint("best")
    if not checkpoint.is_file():
        raise UserError(
            f"{path} has no {checkpoint.name}. The run must have finished an epoch, with "
            f"--save_best on."
        )
    if config.has_hub_model:
        backbone, description = load_hub_backbone(config, pretrained=False)
    else:
        description = _describe(config)
        backbone = rebuild_backbone(description)
    # WILDS' image models are stored bare, and here lie in a wrapper that normalises.
    stored = backbone.get_submodule("model" if description["library"] == "wilds" else "")
    n_classes, width = classifier_shape(checkpoint, config.model, stored) or (1, 1)
    head = nn.Linear(width, n_classes)
    load_weights(checkpoint, config.model, stored, head, classifier_required=True)
    if isinstance(backbone, TextBackbone):
        description["hidden_layer"] = backbone.pre_classifier is not None
    if description["input"] == "image":
        description["resize"] = description["crop"]
    description["classes"] = [str(number) for number in range(n_classes)]
    description["reading"] = ReadOptions().recorded_flags()
    return Model(backbone, nn.Identity(), head, description).eval()


def _require_known_inputs(config: TrainConfig, path: Path) -> None:
    """Refuse a run whose preprocessing or model an export cannot describe."""
    recipe, needs = dataset_recipes().get(config.dataset), None
    own = recipe.layers[0].values if recipe else {}
    if own.get("loss_function") != "cross_entropy":
        needs = "one of our data sets that have a class for each image or text"
    elif config.transform != own["transform"]:
        needs = f"--transform {own['transform']}"
    elif config.transform != "bert" and config.square_side is None:
        needs = "a square --target_resolution"
    elif not (config.has_hub_model or config.model in BUILTIN_MODELS):
        needs = "a model that the built-in loop has"
    if needs:
        raise UserError(
            f"`predict` and `export` need a run with {needs}, unlike {path}. `train --eval_only` "
            f"writes its predictions for the data set's own splits."
        )


def _describe(config: TrainConfig) -> Description:
    """Describe one of WILDS' own models, with no weights."""
    if config.model != DISTILBERT:
        arguments = config.model_kwargs | {"pretrained": False}
        arguments.pop("weights", None)
        own = {"library": "wilds", "architecture": config.model, "arguments": arguments}
        return (
            own
            | {"input": "image", "crop": config.square_side}
            | normalisation_of(config.transform)
        )
    from transformers import AutoConfig

    with building(DISTILBERT):
        settings = AutoConfig.from_pretrained(DISTILBERT, **config.model_kwargs)
        tokenizer, limit = tokenizer_json(DISTILBERT, config.max_token_length or 512)
    return {
        "library": "transformers",
        "config": json.loads(settings.to_json_string(use_diff=False)),
        "pooling": "first",
        "hidden_layer": False,
        "input": "text",
        "max_tokens": limit,
        "tokenizer": tokenizer,
    }

"""Loads any run's model as a `Classifier`. That of `train` is built from its best checkpoint."""

import json
import logging
from pathlib import Path

from torch import nn

from wilds_icon.errors import UserError, require_choice
from wilds_icon.models.backbones import building
from wilds_icon.models.for_wilds import load_hub_backbone, normalisation_of
from wilds_icon.models.hub import Description, rebuild_backbone, tokenizer_json
from wilds_icon.models.text import DISTILBERT, TextBackbone
from wilds_icon.models.weights import classifier_shape, load_weights
from wilds_icon.results.classifier import Classifier, model_file, read_description
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.layers import dataset_recipes
from wilds_icon.settings.limits import BUILTIN_MODELS
from wilds_icon.settings.reading import Reading
from wilds_icon.settings.train import TrainConfig
from wilds_icon.storage.earlier_runs import earlier_run
from wilds_icon.storage.folder import stored_flags
from wilds_icon.storage.train_folder import RunFolder

logger = logging.getLogger(__name__)


def stored_description(config: AdaptConfig) -> Description:
    """Return the description of `--model`, if `adapt` wrote it."""
    path = earlier_run(config)
    return read_description(path) if path and model_file(path).is_file() else {}


def load_serving(path: Path, domain: str, module: nn.Module | None = None) -> Classifier:
    """Load a model for data from the "source" or the "target", or with "auto" from either."""
    require_choice("domain", domain, ("auto", "target", "source"))
    model, flags = load_classifier(path, module), stored_flags(path) or {"align": True}
    if domain != "source" or "alignment" in model.description or not flags.get("align"):
        return model.serving(domain)
    if (path / "source_only").is_dir():
        logger.info(
            "Note: %s does not record its alignment, so its source_only model is used.", path
        )
        return load_classifier(path / "source_only")
    raise UserError(
        f"{path} does not record its alignment, so it cannot be set for the old place. Only the "
        f"models of a current `adapt` can. Leave out --domain, or adapt again."
    )


def load_classifier(path: Path, module: nn.Module | None = None) -> Classifier:
    """Load an exported file, or the model of any command's run, in evaluation mode."""
    flags = stored_flags(path)
    if flags is None or "val_metric" not in flags:
        return Classifier.load(path, module)
    config = TrainConfig.from_flags(flags)
    _require_known_inputs(config, path)
    checkpoint = RunFolder(config, path).checkpoint("best")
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
    description["reading"] = Reading().kept_flags()
    return Classifier(backbone, nn.Identity(), head, description).eval()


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

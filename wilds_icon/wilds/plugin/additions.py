"""Adds ICON, digits, its views and our models to a checkout, and makes it load weights strictly.

This module imports from the checkout. It must be installed before `run_expt` is imported, whose
modules keep their own references to `initialize_model` and `initialize_transform`.
"""

from argparse import Namespace
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import transforms
import wilds
from configs import supported
from configs.algorithm import algorithm_defaults
from configs.datasets import dataset_defaults
from configs.model import model_defaults
from models import initializer
from torch import nn

from wilds_icon.config.recipes import merge
from wilds_icon.data.inputs import Views
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.models.cnns import SMALL_MODELS
from wilds_icon.models.safeguards import use_torch_layers
from wilds_icon.models.text import DISTILBERT, TextBackbone
from wilds_icon.runs.checkpoints import numpy_scalars_allowed
from wilds_icon.wilds.data.datasets import EMBEDDED
from wilds_icon.wilds.data.digits import DigitViews
from wilds_icon.wilds.data.views import SampleViews, text_views
from wilds_icon.wilds.models.backbones import (
    DETECTOR,
    LAST_LAYERS,
    build_backbone,
    build_hub_backbone,
    building,
    freeze,
)
from wilds_icon.wilds.models.weights import load_weights
from wilds_icon.wilds.plugin.workers import padded_tokens, transform_to_send, view_of_one
from wilds_icon.wilds.settings.resolve import dataset_recipes
from wilds_icon.wilds.settings.train import SOURCE_VIEWS, has_single_view

_initialize_model = initializer.initialize_model
_initialize_transform = transforms.initialize_transform
_hub_models: set[str] = set()


@cache
def install() -> None:
    """Register our names in the checkout's tables, and replace two of its functions."""
    supported.algorithms.append("ICON")
    algorithm_defaults["ICON"] = {
        "train_loader": "standard",
        "eval_loader": "standard",
        "uniform_over_groups": False,
    }
    supported.models.extend(SMALL_MODELS)
    model_defaults.update({name: {} for name in SMALL_MODELS})
    supported.transforms.append("digits")
    wilds.supported_datasets.extend(EMBEDDED)
    wilds.unlabeled_datasets.extend(EMBEDDED)
    initializer.initialize_model = initialize_model
    transforms.initialize_transform = initialize_transform


def set_embedded_defaults(flags: Mapping[str, Any]) -> None:
    """Give the checkout's algorithms the recipes of the data sets that we bring."""
    for name in EMBEDDED:
        layers = [layer.values for layer in dataset_recipes()[name].applying(flags)]
        # Another optimiser must not get the arguments of the recipe's.
        chosen = {key: flags[key] for key in ("optimizer", "scheduler") if key in flags}
        dataset_defaults[name] = merge([*layers, chosen])


def admit_hub_model(flags: Mapping[str, Any]) -> bool:
    """Let the checkout accept a `--model` that it does not know, and say whether this is one."""
    name = flags.get("model")
    if name is not None and name not in (*supported.models, *model_defaults):
        supported.models.append(name)
        _hub_models.add(name)
    if name in _hub_models:  # with the optimiser and the schedule that WILDS gives its text models
        reads_text = dataset_defaults.get(flags["dataset"], {}).get("transform") == "bert"
        model_defaults[name] = model_defaults[DISTILBERT] if reads_text else {}
    return name in _hub_models


def initialize_model(
    config: Namespace, d_out: int, is_featurizer: bool = False, **more: Any
) -> Any:
    """Replace the checkout's function of this name, and add `--freeze_backbone` to it."""
    model = _build_model(config, d_out, is_featurizer, **more)
    if getattr(config, "freeze_backbone", False):
        if isinstance(model, tuple):
            freeze(model[0])
        else:
            freeze(model)
            [x for x in model.modules() if isinstance(x, nn.Linear)][-1].requires_grad_(True)
    return model


def _build_model(config: Namespace, d_out: int, is_featurizer: bool, **more: Any) -> Any:
    """Build the checkout's model or one of ours. Where we know the layouts, loading is strict."""
    is_hub_model = config.model in _hub_models
    is_known = is_hub_model or config.model in LAST_LAYERS
    if not is_known or config.model == DISTILBERT:  # see repairs.py
        refusal = as_user_error(f"The checkout cannot build --model {config.model}", OSError)
        with (
            building(DISTILBERT) if config.model == DISTILBERT else refusal,
            numpy_scalars_allowed(),
        ):
            model = _initialize_model(config, d_out, is_featurizer, **more)
        for part in model if isinstance(model, tuple) else [model]:
            use_torch_layers(part)
        return model
    if config.model in SMALL_MODELS:
        model = _small_model(config, d_out, is_featurizer)
    elif is_hub_model:
        model = _hub_model(config, d_out, is_featurizer)
    else:
        with building(config.model):
            model = _initialize_model(_without_weights(config), d_out, is_featurizer, **more)
    if config.pretrained_model_path is not None:
        backbone_only = config.load_featurizer_only
        load_model(config.pretrained_model_path, config.model, model, backbone_only=backbone_only)
    return model


def build_parts(config: Namespace, n_outputs: int) -> tuple[nn.Module, nn.Linear]:
    """Build the checkout's model as a backbone and a classifier, with no stored weights loaded."""
    config = _without_weights(config)
    if config.model == DETECTOR:
        detector = initialize_model(config, n_outputs - 1)  # it adds the background itself
        return detector, detector.get_submodule(LAST_LAYERS[DETECTOR])
    try:
        backbone, classifier = initialize_model(config, n_outputs, is_featurizer=True)
    except (UserError, TypeError, ValueError, NotImplementedError, AssertionError):
        # A fork's own model often comes only whole. Any other fault is raised again here.
        backbone, classifier = _split_off_classifier(
            initialize_model(config, n_outputs), n_outputs, config.model
        )
    if not isinstance(classifier, nn.Linear):
        raise UserError(f"ICON needs a linear classifier, and --model {config.model} has another.")
    return TextBackbone(backbone) if config.model == DISTILBERT else backbone, classifier


def _split_off_classifier(
    model: nn.Module, n_outputs: int, name: str
) -> tuple[nn.Module, nn.Linear]:
    """Split a whole model into its last linear layer and the rest."""
    for path, layer in reversed(list(model.named_modules())):
        if path and isinstance(layer, nn.Linear) and layer.out_features == n_outputs:
            model.set_submodule(path, nn.Identity())
            return model, layer
    raise UserError(f"ICON needs features and a linear classifier, which --model {name} lacks.")


def load_model(
    path: str | Path, name: str, model: Any, *, backbone_only: bool = False, teacher: bool = False
) -> None:
    """Load a model in any of the forms that `initialize_model` returns."""
    if isinstance(model, tuple | nn.Sequential):
        backbone, classifier = model
    else:
        backbone, classifier = model, model.get_submodule(LAST_LAYERS[name])
    head = None if backbone_only else classifier
    load_weights(path, name, backbone, head, classifier_required=teacher)


def _without_weights(config: Namespace) -> Namespace:
    return Namespace(
        **vars(config)
        | {"pretrained_model_path": None, "load_featurizer_only": False, "freeze_backbone": False}
    )


def _small_model(config: Namespace, d_out: int, is_featurizer: bool) -> Any:
    backbone, classifier = build_backbone(config.model, config.model_kwargs, d_out)
    vars(backbone).update(needs_y=False, d_out=classifier.in_features)
    if is_featurizer:
        return backbone, classifier
    setattr(backbone, LAST_LAYERS[config.model], classifier)
    return backbone


def _hub_model(config: Namespace, d_out: int, is_featurizer: bool) -> Any:
    backbone, classifier = build_hub_backbone(config, d_out)
    whole = nn.Sequential(backbone, classifier)
    for module in (backbone, whole):
        vars(module).update(needs_y=False, d_out=classifier.in_features)
    return (backbone, classifier) if is_featurizer else whole


def initialize_transform(
    transform_name: str | None,
    config: Namespace,
    dataset: Any,
    is_training: bool,
    additional_transform_name: str | None = None,
    **more: Any,
) -> Any:
    """Replace the checkout's function of this name, and add our own views to it."""
    if transform_name == "bert" and config.model in _hub_models:
        return partial(padded_tokens, text_views(config), config.max_token_length)
    if transform_name != "digits":
        with building(config.model):  # a text transform fetches the model's tokeniser
            arguments = transform_name, config, dataset, is_training, additional_transform_name
            return transform_to_send(_initialize_transform(*arguments, **more), *arguments, **more)
    one = partial(view_of_one, DigitViews(config.target_resolution))
    if additional_transform_name == "fixmatch":
        return transforms.MultipleTransforms([partial(one, "weak"), partial(one, "strong")])
    return partial(one, SOURCE_VIEWS.get(additional_transform_name or "", "plain"))


def checkout_views(config: Namespace, dataset: Any) -> Views:
    """Build ICON's views from the checkout's own transforms, so that a fork's changes apply."""
    if config.transform == "digits":
        return DigitViews(config.target_resolution)
    if config.transform == "bert" and config.model in _hub_models:
        return text_views(config)
    build = partial(initialize_transform, config.transform, config, dataset)
    if has_single_view(vars(config)):
        return SampleViews({"plain": build(False)})
    training = {view: build(True, name) for name, view in SOURCE_VIEWS.items()}
    return SampleViews({"plain": build(False), **training})

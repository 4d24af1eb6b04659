"""Finds the timm or transformers classifier that a `Model` is, layer for layer."""

from typing import Any

import torch
from torch import Tensor, nn

from wilds_icon.data.modality import Description
from wilds_icon.models import hub
from wilds_icon.models.hub import without_origin
from wilds_icon.models.model import Model
from wilds_icon.models.splitting import MISFITS, agree, example_batch, take_off_head
from wilds_icon.models.text import TextBackbone

# The torchvision models of `train` that timm has too, with the same keys, where its name differs.
TIMM_NAMES = {"wideresnet50": "wide_resnet50_2"}


@torch.no_grad()
def stock_model(model: Model) -> Any | None:
    """Return the library's own classifier with this model's weights, or None if it has none.

    A candidate must have no weight that this model lacks, and must give the same features when it
    is called as a pipeline calls it.
    """
    backbone, neck, head = model
    if not isinstance(neck, nn.Identity):
        return None
    description = model.description
    example = example_batch(description)
    try:
        stock = _blank(description)
        runner = _as_a_pipeline_calls(stock, description)
        if (found := take_off_head(runner, example)) is None:
            return None
        missing = stock.load_state_dict(_weights(backbone, stock, description), strict=False)[0]
        if missing or not agree(runner(example), backbone(example)):
            return None
    except MISFITS:
        return None
    name, layer = found
    weights = head.state_dict()
    if layer.bias is None and weights.pop("bias").any():
        return None
    layer.load_state_dict(weights)
    stock.set_submodule(name, layer)
    return stock


def timm_recipe(description: Description) -> tuple[str, dict[str, Any]]:
    """Return the architecture and the arguments that build a backbone with no `pretrained_cfg`."""
    import timm

    name: str = description["architecture"]
    if description["library"] == "wilds":
        return TIMM_NAMES.get(name, name), {}
    arguments = {key: x for key, x in description["arguments"].items() if key != "num_classes"}
    registered = timm.models.get_pretrained_cfg(name)
    if registered is not None and registered.fixed_input_size:
        arguments["img_size"] = description["crop"]
    return name.partition(".")[0], arguments


def label_settings(description: Description) -> dict[str, Any]:
    """Return the keys of a transformers config that name the outputs and say how to read them.

    A class for each sample gets no `problem_type`: with one, older pipelines apply a sigmoid.
    """
    problems = {"multilabel": "multi_label_classification", "regression": "regression"}
    return {
        "id2label": dict(enumerate(description["classes"])),
        "label2id": {name: number for number, name in enumerate(description["classes"])},
        "problem_type": problems.get(description.get("task", "")),
    }


def _blank(description: Description) -> Any:
    """Build the library's classifier for the described backbone and classes."""
    if description["library"] == "transformers":
        from transformers import AutoConfig

        settings = without_origin(description["config"]) | label_settings(description)
        return hub.auto_classifier(description["input"]).from_config(
            AutoConfig.for_model(**settings)
        )
    import timm

    architecture, arguments = timm_recipe(description)
    return timm.create_model(architecture, num_classes=len(description["classes"]), **arguments)


def _as_a_pipeline_calls(stock: nn.Module, description: Description) -> nn.Module:
    runner = hub.wrapped(stock, description | {"head_layer": None})
    if isinstance(runner, hub.ImageBackbone):
        runner.kwargs = {}  # so a ViT takes only images of its own size
    return runner


def _weights(backbone: Any, stock: Any, description: Description) -> dict[str, Tensor]:
    """Return a backbone's weights under the keys that they have in the library's classifier."""
    if isinstance(backbone, TextBackbone):
        return backbone.state_dict()
    is_bare = description["library"] == "transformers" and "head_layer" not in description
    return backbone.model.state_dict(prefix=f"{stock.base_model_prefix}." if is_bare else "")

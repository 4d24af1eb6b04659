"""Reads checkpoints and loads them strictly: by exact name, in one of a few known layouts."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from wilds_icon.errors import UserError
from wilds_icon.models.text import TextBackbone
from wilds_icon.runs.checkpoints import read_checkpoint, weights_in
from wilds_icon.wilds.models.backbones import LAST_LAYERS
from wilds_icon.wilds.models.layouts import Layout, find_layout, layouts, our_spelling

KEYS_SHOWN = 8


def export_weights(model: str, backbone: nn.Module, classifier: nn.Module) -> dict[str, Tensor]:
    """The weights under the names that WILDS' own tools expect."""
    return _named(model, layouts(model)[0], backbone, classifier)


def classifier_shape(path: str | Path, model: str, backbone: nn.Module) -> torch.Size | None:
    """Return the outputs and the inputs of a file's classifier, or None if it has none."""
    weights, layout = _read_weights(path, model, backbone)
    found = None if layout.classifier is None else weights.get(f"{layout.classifier}weight")
    return None if found is None else found.shape


def _read_weights(
    path: str | Path, model: str, backbone: nn.Module
) -> tuple[dict[str, Tensor], Layout]:
    stored = weights_in(read_checkpoint(path))
    weights = {our_spelling(key, model): value for key, value in stored.items()}
    return weights, find_layout(model, weights, backbone.state_dict())


def load_weights(
    path: str | Path,
    model: str,
    backbone: nn.Module,
    classifier: nn.Module | None,
    *,
    classifier_required: bool = False,
) -> None:
    """Load a backbone and, unless it is None or the file has none, its classifier.

    The backbone may be a whole model, of which the classifier is a part.
    """
    weights, layout = _read_weights(path, model, backbone)
    if layout.classifier is None and classifier_required:
        raise UserError(
            f"{path} holds a backbone with no classifier, as SwAV's files do. Give it as "
            f"--pretrained_model_path instead."
        )
    unused, hidden_layer = layout.unused, f"{layout.backbone}pre_classifier."
    if classifier is None or layout.classifier is None:
        unused = (*unused, layout.classifier or hidden_layer, hidden_layer)
    elif isinstance(backbone, TextBackbone):
        backbone.set_hidden_layer(f"{hidden_layer}weight" in weights)
    weights, into = (
        {key: value for key, value in named.items() if not key.startswith(unused)}
        for named in (weights, _named(model, layout, backbone, classifier))
    )
    advice = "Check --model; if only the classifier differs, add --load_featurizer_only."
    copy_exactly(weights, into, f"{path} does not fit {model}", advice)


def copy_exactly(
    weights: Mapping[str, Tensor], into: Mapping[str, Tensor], problem: str, advice: str
) -> None:
    """Copy weights into a state dict, or change nothing and list the keys that do not fit."""
    faults = {
        # Checkpoints from before BatchNorm counted its batches lack only that count.
        "missing": [k for k in into if k not in weights and not k.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in into],
        "of another shape": [
            f"{key} {tuple(value.shape)} for {tuple(into[key].shape)}"
            for key, value in weights.items()
            if key in into and value.shape != into[key].shape
        ],
    }
    if listed := [
        f"{fault} ({len(keys)}): {_some(keys)}." for fault, keys in faults.items() if keys
    ]:
        raise UserError(f"{problem}. Keys {' Keys '.join(listed)} {advice}")
    for key, value in weights.items():
        into[key].copy_(value)


def _named(
    model: str, layout: Layout, backbone: nn.Module, classifier: nn.Module | None
) -> dict[str, Tensor]:
    last = (f"{LAST_LAYERS[model]}.",) if model in LAST_LAYERS else ()
    own = backbone.state_dict().items()
    named = {layout.backbone + key: value for key, value in own if not key.startswith(last)}
    if classifier is not None and layout.classifier is not None:
        named |= classifier.state_dict(prefix=layout.classifier)
    return named


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:KEYS_SHOWN]) + (", ..." if len(keys) > KEYS_SHOWN else "")

"""Loads and exports weights in the layouts that WILDS' algorithms, SwAV and the libraries use.

Loading is strict: every key must match by name and shape, in one of the known layouts.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wilds_icon.errors import UserError
from wilds_icon.models.text import DISTILBERT, TextBackbone
from wilds_icon.runs.checkpoints import read_checkpoint, weights_in
from wilds_icon.wilds.models.backbones import DETECTOR, LAST_LAYERS

KEYS_SHOWN = 8
# What WILDS' algorithms keep beside `model`: second names for its parts, and their own state.
ALGORITHM_STATE = ("featurizer.", "classifier.", "group_weights")
# Other spellings of a model's keys, and ours.
RESPELT = {
    # torchvision before 0.13, which WILDS' published detectors were trained with
    DETECTOR: [
        (r"(fpn\.\w+_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2"),
        (r"(rpn\.head\.conv)\.(weight|bias)$", r"\1.0.0.\2"),
    ],
    # the bare encoder, which is WILDS' featurizer
    DISTILBERT: [(r"(?<!distilbert\.)\b(embeddings|transformer)\.", r"distilbert.\1.")],
}


class Layout(NamedTuple):
    """The prefixes of a checkpoint's backbone, of its classifier, and of keys that are neither."""

    backbone: str
    classifier: str | None
    unused: tuple[str, ...] = ()


def layouts(model: str, last: str | None = None) -> list[Layout]:
    """List the layouts that a model's weights come in. We write the first, as WILDS' ERM does.

    `last` is the last layer of a model that `LAST_LAYERS` does not list.
    """
    parts = [
        Layout("model.0.", "model.1.", ALGORITHM_STATE),  # FixMatch, deepCORAL, AFN
        Layout("model.featurizer.", "model.classifier.", ("model.domain_classifier.",)),
        Layout("base_model.", None, ("projection_head.", "prototypes.")),  # SwAV
    ]
    if (last := LAST_LAYERS.get(model, last)) is None:
        return parts
    return [Layout("model.", f"model.{last}.", ALGORITHM_STATE), *parts, Layout("", f"{last}.")]


def find_layout(model: str, stored: Collection[str], backbone: Collection[str]) -> Layout:
    """Choose the layout in which the most of a backbone's keys are among the stored ones."""
    # A fork's own model ends in the one layer that its ERM has and its featurizer lacks.
    whole = [key.removeprefix("model.") for key in stored if key.startswith("model.")]
    others = {key.rpartition(".")[0] for key in whole if key not in backbone}
    candidates = layouts(model, others.pop() if len(others) == 1 else None)
    layout = max(
        candidates, key=lambda option: sum(option.backbone + key in stored for key in backbone)
    )
    if model == DISTILBERT and not any("classifier." in key or "model.1." in key for key in stored):
        return Layout(layout.backbone, None, ("vocab_",))  # a masked language model
    return layout


def our_spelling(key: str, model: str) -> str:
    """Respell a stored key as we name it, and drop the `module.` that DataParallel adds."""
    for pattern, ours in [(r"^(model\.)?module\.", r"\1"), *RESPELT.get(model, [])]:
        key = re.sub(pattern, ours, key)
    return key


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


def export_weights(model: str, backbone: nn.Module, classifier: nn.Module) -> dict[str, Tensor]:
    """Return the weights under the names that WILDS' own tools expect."""
    return _named(model, layouts(model)[0], backbone, classifier)


def classifier_shape(path: str | Path, model: str, backbone: nn.Module) -> torch.Size | None:
    """Return the outputs and the inputs of a file's classifier, or None if it has none."""
    weights, layout = _read_weights(path, model, backbone)
    found = None if layout.classifier is None else weights.get(f"{layout.classifier}weight")
    return None if found is None else found.shape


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


def _read_weights(
    path: str | Path, model: str, backbone: nn.Module
) -> tuple[dict[str, Tensor], Layout]:
    stored = weights_in(read_checkpoint(path))
    weights = {our_spelling(key, model): value for key, value in stored.items()}
    return weights, find_layout(model, weights, backbone.state_dict())


def _named(
    model: str, layout: Layout, backbone: nn.Module, classifier: nn.Module | None
) -> dict[str, Tensor]:
    """Return a backbone's and a classifier's tensors under a layout's names."""
    last = (f"{LAST_LAYERS[model]}.",) if model in LAST_LAYERS else ()
    own = backbone.state_dict().items()
    named = {layout.backbone + key: value for key, value in own if not key.startswith(last)}
    if classifier is not None and layout.classifier is not None:
        named |= classifier.state_dict(prefix=layout.classifier)
    return named


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:KEYS_SHOWN]) + (", ..." if len(keys) > KEYS_SHOWN else "")

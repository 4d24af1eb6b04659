"""The names under which WILDS' algorithms, SwAV and the libraries keep a model's weights."""

import re
from collections.abc import Collection
from typing import NamedTuple

from wilds_icon.models.text import DISTILBERT
from wilds_icon.wilds.models.backbones import DETECTOR, LAST_LAYERS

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
    """The layouts that a model's weights come in. We write the first, as WILDS' ERM does.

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
    """The layout that has the most of a backbone's keys among the stored ones."""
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
    """A stored key as we spell it, and without the `module.` that DataParallel adds."""
    for pattern, ours in [(r"^(model\.)?module\.", r"\1"), *RESPELT.get(model, [])]:
        key = re.sub(pattern, ours, key)
    return key

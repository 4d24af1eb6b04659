"""Resolves the flags of `adapt`, which depend on the kind of input. This imports no torch."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.data.modalities import modality_of
from wilds_icon.errors import UserError
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.layers import Layer, command_recipe, merge, modern_layers
from wilds_icon.settings.limits import PAIR_FLAGS

DEFAULT_RECIPE = "robust"


def resolve_adapt(flags: Mapping[str, Any]) -> AdaptConfig:
    """Fill in the flags that the user left out from the recipe."""
    if missing := [f"--{name}" for name in ("source", "target", "log_dir") if name not in flags]:
        raise UserError(f"Give {', '.join(missing)}, as in: --source S --target T --log_dir run")
    modality = modality_of(flags["source"])
    values = {**merge(layer.values for layer in adapt_layers(flags)), **flags}
    if values.get("augment"):  # which is in the strong view alone
        values.setdefault("icon_both_views", True)
    if values.get("icon_invariance_weight"):
        values.setdefault("icon_invariance_start_epoch", values["n_epochs"] // 5)
    return AdaptConfig.from_flags(values, single_view=modality.single_view)


def adapt_layers(flags: Mapping[str, Any]) -> list[Layer]:
    """Return the layers that these flags choose, in order."""
    modality = modality_of(flags["source"])
    facts = {"algorithm": "ICON", **flags, "command": "adapt", "input": modality.name}
    if facts["algorithm"] == "ICON":
        facts.setdefault("recipe", DEFAULT_RECIPE)
    layers = [Layer({"model": modality.default_model}, "ours")]
    layers += command_recipe("adapt").applying(facts)
    if facts.get("recipe") == "robust":
        layers += command_recipe("robust").applying(facts)
    return layers + (modern_layers(facts) if facts.get("recipe") == "modern" else [])


def idle_flags(flags: Mapping[str, Any], config: AdaptConfig) -> list[str]:
    """Flags that only a part of the run which is switched off would read."""
    images = ["image_size", "center_crop", "strong_views"]
    idle = (
        images if config.icon.single_view else ["text_column", "label_column", "max_token_length"]
    )
    idle += (
        ["backbone_lr_share", "compile", "head_first_steps", "layer_decay"]
        if config.freeze_backbone
        else ["strong_views", "cache_dir"]
    )
    idle += {"adamw": ["momentum", "rho"], "sgd": ["rho"], "sam": []}[config.optimizer]
    if config.augment is None:
        idle += ["augment_kwargs"]
    if "self_training" not in config.icon.terms:
        idle += ["icon_self_training"]
    if not config.icon.needs_teacher:
        idle += ["icon_soft_labels", "icon_relabel_every", "icon_relabel_from", "icon_balanced"]
    if config.icon.is_baseline:
        idle += [name for name in flags if name.startswith(PAIR_FLAGS)]
    return [f"--{name}" for name in dict.fromkeys(idle) if name in flags]

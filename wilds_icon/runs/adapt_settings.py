"""Resolves the flags of `adapt`, which depend on the kind of input. This imports no torch."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.data.modalities import modality_of
from wilds_icon.errors import UserError
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.layers import command_recipe
from wilds_icon.settings.limits import PAIR_FLAGS

DEFAULT_RECIPE = "robust"


def resolve_adapt(flags: Mapping[str, Any]) -> AdaptConfig:
    """Fill in the flags that the user left out from the recipe."""
    if missing := [f"--{name}" for name in ("source", "target", "log_dir") if name not in flags]:
        raise UserError(f"Give {', '.join(missing)}, as in: --source S --target T --log_dir run")
    modality = modality_of(flags["source"])
    facts = {"algorithm": "ICON", **flags}
    if facts["algorithm"] == "ICON":
        facts.setdefault("recipe", DEFAULT_RECIPE)
    robust = command_recipe("robust").values({}) if facts.get("recipe") == "robust" else {}
    values = {
        "model": modality.default_model,
        **command_recipe("adapt").values(facts),
        **robust,
        **flags,
    }
    if values.get("icon_invariance_weight"):
        values.setdefault("icon_invariance_start_epoch", values["n_epochs"] // 5)
    return AdaptConfig.from_flags(values, single_view=modality.single_view)


def idle_flags(flags: Mapping[str, Any], config: AdaptConfig) -> list[str]:
    """Flags that only a part of the run which is switched off would read."""
    images = ["image_size", "center_crop", "strong_views"]
    idle = (
        images if config.icon.single_view else ["text_column", "label_column", "max_token_length"]
    )
    idle += (
        ["backbone_lr_share", "compile"]
        if config.freeze_backbone
        else ["strong_views", "cache_dir"]
    )
    idle += {"adamw": ["momentum", "rho"], "sgd": ["rho"], "sam": []}[config.optimizer]
    if "self_training" not in config.icon.terms:
        idle += ["icon_self_training"]
    if not config.icon.needs_teacher:
        idle += ["icon_soft_labels", "icon_relabel_every", "icon_relabel_from", "icon_balanced"]
    if config.icon.is_baseline:
        idle += [name for name in flags if name.startswith(PAIR_FLAGS)]
    return [f"--{name}" for name in dict.fromkeys(idle) if name in flags]

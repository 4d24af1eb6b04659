"""Resolves the flags of `adapt`, which depend on the kind of input. This imports no torch."""

from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from wilds_icon.data.modalities import is_table, modality_for
from wilds_icon.data.modalities.base import Modality
from wilds_icon.errors import UserError
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.former import unrecorded_umap
from wilds_icon.settings.layers import Layer, command_recipe, merge, modern_layers
from wilds_icon.settings.limits import PAIR_FLAGS
from wilds_icon.settings.reading import Reading
from wilds_icon.storage.earlier_runs import is_built_in
from wilds_icon.storage.folder import stored_flags

DEFAULT_RECIPE = "ensemble"
# These defaults depend on the release, the machine or the data, so a resumed run keeps its own.
KEPT_ON_RESUME = ("recipe", "model", "freeze_backbone", "use_names", "select")
FLAGS_OF_INPUT = {
    "image": ["image_size", "crop_share", "center_crop", "class_level", "pixel_range"],
    "text": ["text_column", "max_token_length"],
    "table": ["feature_columns", "categorical_columns"],
}


def resolve_adapt(
    flags: Mapping[str, Any], modality: Modality | None = None, module: Any = None
) -> AdaptConfig:
    """Fill in the flags that the user left out from the recipe. `source` may be a list.

    The `modality` is that of the first source, unless the data is in memory.
    """
    if missing := [f"--{name}" for name in ("source", "target", "log_dir") if name not in flags]:
        raise UserError(f"Give {', '.join(missing)}, as in: --source S --target T --log_dir run")
    first, *more = dict.fromkeys(_sources(flags))
    modality = modality or _modality(flags)
    names_model, flags = "model" in flags, {**_kept_values(flags), **flags}
    values = merge(layer.values for layer in adapt_layers(flags, modality))
    is_default = not names_model and flags.get("model", values["model"]) == values["model"]
    values |= {**flags, "source": first}
    if values.get("augment"):  # which is in the strong view alone
        values.setdefault("icon_both_views", True)
    if values.get("icon_invariance_weight"):
        values.setdefault("icon_invariance_start_epoch", values["n_epochs"] // 5)
    return AdaptConfig.from_flags(
        values,
        single_view=modality.single_view,
        input=modality.name,
        more_sources=tuple(more),
        given=frozenset(flags),
        module=module,
        has_default_model=is_default,
    )


def resolve_objects(flags: Mapping[str, Any], modality: Modality | None) -> AdaptConfig:
    """Resolve flags from Python, among which may be paths, and an `nn.Module` as the model."""
    if isinstance(path := flags.get("model"), PathLike) and is_built_in(fspath(path)):
        flags = {**flags, "model": f"./{fspath(path)}"}  # a Path drops the dot
    flags = {name: fspath(x) if isinstance(x, PathLike) else x for name, x in flags.items()}
    model = flags.get("model", "")
    if isinstance(model, str):
        return resolve_adapt(flags, modality)
    if not hasattr(model, "state_dict"):
        raise UserError(
            f"model must be a name, a path or an nn.Module, not {type(model).__name__}."
        )
    return resolve_adapt(flags | {"model": f"({type(model).__name__})"}, modality, model)


def _sources(flags: Mapping[str, Any]) -> list[str]:
    return (
        [flags["source"]] if isinstance(flags["source"], str) else [*map(fspath, flags["source"])]
    )


def _modality(flags: Mapping[str, Any]) -> Modality:
    return modality_for(_sources(flags)[0], Reading.from_values(flags))


def _kept_values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults with which a run began, where this launch resumes it and has others."""
    stored = stored_flags(Path(flags["log_dir"])) if flags.get("resume") else None
    if stored is None or "source" not in stored:
        return {}
    former = merge(layer.values for layer in command_recipe("adapt").former)
    kept = {name: value for name, value in former.items() if stored.get(name, value) == value}
    if stored.get("algorithm") == flags.get("algorithm", "ICON"):
        kept |= {name: stored[name] for name in KEPT_ON_RESUME if name in stored}
    return kept | unrecorded_umap(stored)


def adapt_layers(flags: Mapping[str, Any], modality: Modality | None = None) -> list[Layer]:
    """Return the layers that these flags choose, in order."""
    modality = modality or _modality(flags)
    facts = {"algorithm": "ICON", **flags, "command": "adapt", "input": modality.name}
    facts.setdefault("recipe", DEFAULT_RECIPE)
    layers = [Layer({"model": modality.default_model}, "ours")]
    layers += command_recipe("adapt").applying(facts)
    if facts["algorithm"] == "ICON" and facts["recipe"] in ("ensemble", "robust"):
        layers += command_recipe("robust").applying(facts)
    return layers + (modern_layers(facts) if facts["recipe"] == "modern" else [])


def idle_flags(flags: Mapping[str, Any], config: AdaptConfig) -> list[str]:
    """Flags that only a part of the run which is switched off would read."""
    idle = [name for kind, own in FLAGS_OF_INPUT.items() if kind != config.input for name in own]
    if config.icon.single_view:
        idle += ["strong_views"]
    if not any(map(is_table, (*config.sources, config.target))):
        idle += ["label_column", "id_column", "image_column", "encoding", "decimal"]
    idle += (
        ["backbone_lr_share", "compile", "head_first_steps", "layer_decay"]
        if config.freeze_backbone
        else ["strong_views", "cache_dir"] * (not config.may_freeze)
    )
    idle += {"adamw": ["momentum", "rho"], "sgd": ["rho"], "sam": []}[config.optimizer]
    if not config.ensemble:
        idle += ["use_names"]
    if config.augment is None:
        idle += ["augment_kwargs"]
    if "self_training" not in config.icon.terms:
        idle += ["icon_self_training"]
    if not config.icon.needs_teacher:
        idle += ["icon_soft_labels", "icon_relabel_every", "icon_relabel_from", "icon_balanced"]
    if config.icon.is_baseline:
        idle += [name for name in flags if name.startswith(PAIR_FLAGS)]
    return [f"--{name}" for name in dict.fromkeys(idle) if name in flags]

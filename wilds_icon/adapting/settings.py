"""From the user's flags to an `AdaptConfig`. Resolving flags imports no torch."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wilds_icon.config.adapt import TABLE_MODEL, AdaptConfig
from wilds_icon.config.reading import ReadOptions
from wilds_icon.config.recipes import Layer, command_recipe, merge, modern_layers
from wilds_icon.config.tuning import PAIR_FLAGS
from wilds_icon.data.modality import Modality
from wilds_icon.data.readers.folders import is_path
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.errors import UserError
from wilds_icon.modalities import MODALITIES, find_modality, modality_named
from wilds_icon.runs.earlier_runs import is_built_in, is_run_or_export, library_model
from wilds_icon.runs.folder import PATH_FLAGS, read_config, stored_flags, values_to_keep

if TYPE_CHECKING:
    from wilds_icon.data.dataset import Dataset

DEFAULT_RECIPE = "ensemble"
TABLE_FLAGS = ("label_column", "id_column", "image_column", "encoding", "decimal")
# What these flags must be without labelled data. The others that are about training are idle.
WITHOUT_LABELLED_DATA = {
    "freeze_backbone": True, "lora_rank": 0, "algorithm": "ICON", "recipe": DEFAULT_RECIPE,
    "keep_head": True, "pretrained": True, "verdict": True, "source_val": 0, "min_recall": (),
    "source_labels": None, "class_names": None,
}  # fmt: skip

logger = logging.getLogger(__name__)


def modality_of(
    labelled: Any, flags: Mapping[str, Any], role: str = "the labelled data"
) -> Modality:
    """Find the modality of the labelled data, which is a path or an object."""
    series = None if is_path(labelled) else _takes_series(flags)
    options = ReadOptions.from_values(flags)
    return find_modality(UserData(labelled, options, role, series, peek=True))


def modality_without_labelled(new: Any, flags: Mapping[str, Any]) -> Modality:
    """Find the modality of the run that `model` names, or else that of the new data."""
    return _modality_of_run(flags["model"]) or modality_of(new, flags, "the new data")


def _modality_of_run(model: Any) -> Modality | None:
    if is_path(model) and model != TABLE_MODEL and is_run_or_export(Path(model)):
        from wilds_icon.models.model import model_file, read_description

        if model_file(Path(model)).is_file():
            return modality_named(read_description(Path(model))["input"])
    return None


def _takes_series(flags: Mapping[str, Any]) -> bool | None:
    """Say whether the model that the flags name takes series and not images, if they name one."""
    begun = stored_flags(Path(flags["log_dir"])) if flags.get("resume") else None
    model = flags.get("model", (begun or {}).get("model"))
    if (modality := _modality_of_run(model)) is not None:
        return modality.takes_series
    return None if model is None and "image_size" not in flags else model == TABLE_MODEL


def resolve_adapt(flags: Mapping[str, Any], modality: Modality) -> AdaptConfig:
    """Fill in the flags that the user left out, from the recipe or from the run that resumes.

    `source` may be a list, any path a `Path`, and `model` an `nn.Module`.
    """
    if isinstance(path := flags.get("model"), PathLike) and is_built_in(fspath(path)):
        flags = {**flags, "model": f"./{fspath(path)}"}  # a Path drops the dot
    own = {name: fspath(x) if isinstance(x, PathLike) else x for name, x in flags.items()}
    module, more_sources = None, list[str]()
    if not isinstance(own.get("model", ""), str):
        module = own["model"]
        own["model"] = f"({type(module).__name__})"
        if not hasattr(module, "state_dict"):
            raise UserError(
                f"model must be a name, a path or an nn.Module, not {type(module).__name__}."
            )
    if not isinstance(own.get("align", True), bool):  # it names columns
        own |= {"align": True, "align_columns": own["align"]}
    if isinstance(wanted := own.get("min_recall"), Mapping):
        own["min_recall"] = [f"{name}={share}" for name, share in wanted.items()]
    if isinstance(own.get("source"), list | tuple):
        own["source"], *more_sources = dict.fromkeys(map(fspath, own["source"]))

    def resolve(kept: Mapping[str, Any]) -> AdaptConfig:
        values = merge(layer.values for layer in adapt_layers({**kept, **own}, modality))
        is_default = "model" not in own and kept.get("model", values["model"]) == values["model"]
        values |= {**kept, **own}
        if values.get("augment"):  # which is in the strong view alone
            values.setdefault("icon_both_views", True)
        if values.get("icon_invariance_weight"):
            values.setdefault("icon_invariance_start_epoch", values["n_epochs"] // 5)
        return AdaptConfig.from_flags(
            values,
            single_view=modality.single_view,
            input=modality.name,
            more_sources=tuple(more_sources),
            given=frozenset(own),
            module=module,
            keeps_columns=module is not None,
            has_default_model=is_default,
        )

    return as_it_began(resolve)


def without_labelled_data(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the flags of a run that has only a model to start from, or refuse them."""
    if flags.get("model") is None:
        raise UserError(
            "Give your labelled data as --source, or a finished run or a classifier as --model."
        )
    for name, value in WITHOUT_LABELLED_DATA.items():
        if (own := flags.get(name, value)) != value and (own or value):
            raise UserError(
                f"--{name} needs the labelled data. Give that as --source, or leave out the flag."
            )
    if flags.get("task") in ("regression", "multilabel"):
        raise needs_classes(flags["task"])
    return {"strong_views": 0, **flags, "freeze_backbone": True, "source_val": 0.0}


def needs_classes(task: str) -> UserError:
    return UserError(
        f"Without the labelled data, only a model with one class for each sample can be adapted, "
        f"and this task is {task}. Give the labelled data too, as --source."
    )


def as_it_began(resolve: Callable[[Mapping[str, Any]], AdaptConfig]) -> AdaptConfig:
    """Resolve a launch's settings. One that resumes a run keeps the defaults that the run had.

    `resolve` takes the values to keep.
    """
    config = resolve({})
    stored = read_config(config.folder) if config.resume else None
    if stored is None or stored["command"] != config.command:
        return config
    if stored["config"]["algorithm"] != config.algorithm:  # another run, which has other defaults
        return config
    kept = values_to_keep(stored, [*config.given, *PATH_FLAGS], lambda x: resolve(x).to_flags())
    return replace(
        resolve(kept),
        given=config.given.union(kept, stored["given"] or ()),
        own_preprocessing=stored["own_preprocessing"],
        is_resumed=True,
    )


def adapt_layers(flags: Mapping[str, Any], modality: Modality) -> list[Layer]:
    """Return the recipe's layers that these flags choose, in order."""
    facts = {"algorithm": "ICON", **flags, "command": "adapt", "input": modality.name}
    facts.setdefault("recipe", DEFAULT_RECIPE)
    layers = [Layer({"model": modality.default_model}, "ours")]
    layers += command_recipe("adapt").applying(facts)
    if facts["algorithm"] == "ICON" and facts["recipe"] in ("ensemble", "robust"):
        layers += command_recipe("robust").applying(facts)
    return layers + (modern_layers(facts) if facts["recipe"] == "modern" else [])


def as_the_paper(config: AdaptConfig) -> AdaptConfig:
    """Return the settings of `--recipe paper` for the same model and data, with nothing added."""
    paper = resolve_adapt({"recipe": "paper"}, modality_named(config.input))
    topk = min(paper.icon.topk, (config.bottleneck_dim or paper.icon.topk + 1) - 1)
    icon = replace(paper.icon, topk=topk, single_view=config.icon.single_view)
    config = replace(config, align=False, align_columns=(), calibrate=False)
    return replace(config, icon=icon, n_epochs=paper.n_epochs)


def with_defaults_for(
    config: AdaptConfig, labelled: "Dataset", new: "Dataset | None"
) -> AdaptConfig:
    """Settle the defaults that depend on the machine or on the data."""
    import torch

    from wilds_icon.adapting.threshold import settle_min_recall

    if config.is_resumed:
        return config
    config = settle_min_recall(config, labelled)
    if config.may_freeze and not torch.cuda.is_available():
        logger.info(
            "Note: there is no GPU, so the backbone is frozen, which takes minutes and not hours. "
            "--freeze_backbone False fine-tunes it."
        )
        config = replace(config, freeze_backbone=True)
    contents = [each.contents for each in (labelled, new) if each is not None]
    origin = library_model(config.model) or config.model
    return replace(config, **labelled.modality.defaults_for(config, contents, origin))


def idle_flags(flags: Mapping[str, Any], config: AdaptConfig) -> list[str]:
    """List the flags that only a part of the run which is switched off would read."""
    idle = [x for kind in MODALITIES.values() if kind.name != config.input for x in kind.own_flags]
    if modality_named(config.input).single_view:
        idle += ["strong_views"]
    if not any(UserData(path, config).is_table for path in (*config.sources, config.target)):
        idle += TABLE_FLAGS
    idle += (
        ["backbone_lr_share", "compile", "head_first_steps", "layer_decay"]
        if config.freeze_backbone
        else ["strong_views", "cache_dir"] * (not config.may_freeze)
    )
    idle += {"adamw": ["momentum", "rho"], "sgd": ["rho"], "sam": []}[config.optimizer]
    if config.source is None and config.target_labels is None:  # then no network trains
        idle += ["n_epochs", "steps_per_epoch", "batch_size", "lr", "optimizer", "select"]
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

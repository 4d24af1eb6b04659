"""Reads, loads and splits timm's models. timm itself is imported only when one is needed."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError
from wilds_icon.models.hub import as_backbone
from wilds_icon.models.preprocessing import InputOptions, framing, image_input
from wilds_icon.models.safeguards import refuse_missing
from wilds_icon.models.splitting import Parts, split_classifier


def name_in_timm(name: str) -> str | None:
    """Return the name under which timm loads this model, unless it is one for transformers."""
    if Path(name, "config.json").is_file():
        config = json.loads(Path(name, "config.json").read_bytes())
        if "architecture" in config:
            return f"local-dir:{name}"
        if "model_type" in config:  # which the config.json of a run lacks
            return None
    if name.startswith(("hf-hub:", "hf_hub:")):
        return name
    if "/" in (bare := name.removeprefix("timm/")):  # none of timm's, whose import takes seconds
        return None
    import timm

    return bare if timm.is_model(bare) else None


@dataclass(frozen=True)
class TimmModel:
    """What is known of a timm model without its weights.

    `name` is the one that timm takes, and is empty for a user's module. `settings` is its
    `pretrained_cfg`, and `arguments` say where it departs from its architecture.
    """

    name: str
    settings: dict[str, Any]
    arguments: dict[str, Any]
    n_classes: int

    @classmethod
    def named(cls, name: str) -> Self:
        """Read a model of timm's registry, a `local-dir:` or an `hf-hub:`."""
        import timm

        with torch.device("meta"):
            blank: Any = timm.create_model(name)
        origin, _, place = name.partition(":")
        if origin == "local-dir":
            arguments = json.loads(Path(place, "config.json").read_bytes()).get("model_args", {})
        else:
            arguments = timm.models.load_model_config_from_hf(place)[2] if place else {}
        return cls(name, blank.pretrained_cfg, arguments, blank.num_classes)

    @classmethod
    def of_module(cls, module: Any) -> Self | None:
        """Read a timm module, also within transformers' wrapper. Return None for any other."""
        model, settings = module, getattr(module, "pretrained_cfg", None)
        if getattr(getattr(module, "config", None), "model_type", None) == "timm_wrapper":
            model = module.timm_model
            settings = model.pretrained_cfg | getattr(module.config, "pretrained_cfg", {})
        if not (isinstance(settings, dict) and "architecture" in settings):
            return None
        recorded = getattr(model, "_model_args", {})  # by recent versions, with no public reader
        arguments = {key: x for key, x in recorded.items() if key != "num_classes"}
        if isinstance(size := arguments.get("img_size"), int):
            settings = settings | {"input_size": (3, size, size)}
        return cls("", settings, arguments, getattr(module, "num_classes", 0))

    @property
    def is_in_registry(self) -> bool:
        """Whether this is one of timm's own, which counts as a backbone and not as a classifier."""
        return bool(self.name) and ":" not in self.name

    def classes(self) -> list[str] | None:
        if self.is_in_registry:
            return None
        names, numbers = self.settings.get("label_names") or [], range(self.n_classes)
        if isinstance(names, dict):  # by number, and there may be gaps
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number.get(number, number) for number in numbers]
        return [str(name) for name in (names if len(names) == len(numbers) else numbers)] or None

    def framing(self) -> dict[str, Any]:
        from timm.data import resolve_data_config

        data = resolve_data_config(pretrained_cfg=dict(self.settings))
        _, height, width = data["input_size"]
        if self.is_in_registry or height != width:
            return {}
        return framing(width, math.floor(width / data["crop_pct"]))

    def load_backbone(self, inputs: InputOptions, *, pretrained: bool) -> tuple[Any, Description]:
        return self._load(self._describe(inputs, 0), pretrained)

    def load_classifier(
        self, label: str, inputs: InputOptions, *, pretrained: bool, new_head: bool
    ) -> Parts:
        if new_head:
            model, description = self.load_backbone(inputs, pretrained=pretrained)
            return Parts(as_backbone(model, description).eval(), None, description)
        description = self._describe(inputs, self.n_classes)
        return split_classifier(label, *self._load(description, pretrained))

    def split(self, label: str, module: nn.Module, inputs: InputOptions) -> Parts:
        model = getattr(module, "timm_model", module)
        parts = split_classifier(label, model, self._describe(inputs, 0), needs_head=False)
        if parts.head is not None:
            parts.description["arguments"]["num_classes"] = parts.head.out_features
        return parts

    def _describe(self, inputs: InputOptions, n_classes: int) -> Description:
        settings, size = self.settings, inputs.image_size
        if size is None:
            shown = self.name.removeprefix("local-dir:")
            raise UserError(f"--model {shown} reads images, and your labelled data has texts.")
        arguments = self.arguments | {"num_classes": n_classes}
        # Only in the registry is a model's size sure to be that of its architecture.
        has_this_size = self.is_in_registry and settings["input_size"][-1] == size
        if settings.get("fixed_input_size") and not has_this_size:
            arguments["img_size"] = size
        architecture = ".".join(filter(None, [settings["architecture"], settings.get("tag")]))
        own = {"library": "timm", "architecture": architecture, "arguments": arguments}
        return own | image_input(size, settings)

    def _load(self, description: Description, pretrained: bool) -> tuple[nn.Module, Description]:
        import timm

        with _recording_missing_keys() as missing:
            try:
                model = timm.create_model(self.name, pretrained, **description["arguments"])
            finally:  # where timm is strict, the first line of its own error names no tensor
                refuse_missing(self.name.removeprefix("local-dir:"), missing)
        return model, description


@contextmanager
def _recording_missing_keys() -> Iterator[set[str]]:
    """Collect the keys that `load_state_dict` misses in any model that is built in the block.

    timm stops being strict when it leaves out a classifier, and only logs what else is missing.
    """
    missing: set[str] = set()

    def record(_: nn.Module, result: Any) -> None:
        missing.update(result.missing_keys)

    def watch(parent: nn.Module, *_: Any) -> None:
        hooks.enter_context(parent.register_load_state_dict_post_hook(record))

    with ExitStack() as hooks, register_module_module_registration_hook(watch):
        yield missing

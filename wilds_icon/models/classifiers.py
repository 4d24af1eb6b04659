"""A user's own classifier as a backbone and a head, which together give its own logits."""

import copy
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.models import hub
from wilds_icon.models.hub_kernels import use_torch_layers
from wilds_icon.models.image_settings import processor_settings, timm_framing
from wilds_icon.models.splitting import (
    MISFITS,
    agree,
    example_batch,
    split_module,
    take_off_head,
    with_bias,
)
from wilds_icon.runtime.overrides import quiet_transformers

CLASSIFIER_ENDINGS = ("ForImageClassification", "ForSequenceClassification")
logger = logging.getLogger(__name__)


class Parts(NamedTuple):
    """A model in evaluation mode. `head` always has a bias, which is fixed at 0 if it had none."""

    backbone: nn.Module
    head: nn.Linear | None
    description: Description


def saved_classes(name: str) -> list[str] | None:
    """Read a saved classifier's class names, in the order of its outputs, from its config.

    Returns None for a bare backbone, a name in timm's registry, or a model that cannot be loaded.
    """
    try:
        if (timm_name := _name_in_timm(name)) is not None:
            settings = _saved_timm_settings(timm_name)
            return _timm_classes(settings, settings.get("num_classes", 0))
        config = _transformers_config(name)
    except Exception:  # loading the model reports the cause
        return None
    is_classifier = any(x.endswith(CLASSIFIER_ENDINGS) for x in config.architectures or [])
    return _transformers_classes(config) if is_classifier else None


def module_classes(module: nn.Module) -> list[str] | None:
    """Return the class names of a timm or transformers classifier, and None for other modules.

    They are None too if its last layer was replaced by one of another size.
    """
    module = _unwrapped(module)
    sizes = [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]
    if _is_transformers_classifier(module):
        classes = _transformers_classes(module.config)
    elif (settings := _timm_settings(module)) is not None:
        classes = _timm_classes(settings, getattr(module, "num_classes", 0))
    else:
        return None
    return classes if classes and sizes[-1:] == [len(classes)] else None


def saved_image_settings(name: str) -> dict[str, Any]:
    """Return the `image_size` and `crop_share` that a saved classifier was trained with.

    A key that cannot be told is left out: without an image processor, a transformers model has
    only its `image_size`.
    """
    try:
        if (timm_name := _name_in_timm(name)) is not None:
            settings = _saved_timm_settings(timm_name)
            return timm_framing(settings) if settings else {}
        return _transformers_framing(name, _transformers_config(name))
    except Exception:  # loading the model reports the cause
        return {}


def module_image_settings(module: nn.Module) -> dict[str, Any]:
    """Return what `saved_image_settings` would for a timm or transformers module's folder."""
    module = _unwrapped(module)
    if (settings := _timm_settings(module)) is not None:
        size = _timm_arguments(module).get("img_size")
        own = {"input_size": (3, size, size)} if isinstance(size, int) else {}
        return timm_framing(settings | own)
    if not _is_transformers(module):
        return {}
    config: Any = module.config
    with hub.fetching(config.name_or_path):
        return _transformers_framing(config.name_or_path, config)


def load_classifier_parts(
    name: str,
    *,
    pretrained: bool,
    image_size: int | None,
    max_tokens: int = 512,
    new_head: bool = False,
) -> Parts:
    """Load a classifier of images of this size or, without a size, of texts, and split it.

    With `new_head` no head is returned, and the model may be a bare backbone. Any layers between
    that and the last one, such as DistilBERT's hidden layer, then start from random weights.
    """
    label = f"--model {name}"
    with hub.fetching(name):
        if (timm_name := _name_in_timm(name)) is not None:
            model, found = hub.from_timm(timm_name, pretrained, image_size, with_head=not new_head)
            if new_head:
                return Parts(hub.wrapped(model, found).eval(), None, found)
            return _split(label, model, found)
        _require_classifier_for(label, _transformers_config(name), image_size)
        auto = hub.auto_classifier("text" if image_size is None else "image")
        model, missing = hub.load_transformers(auto, name, pretrained)
        parts = _split_transformers(label, model, _inputs(name, image_size, max_tokens))
    hub.refuse_missing(name, missing & _needed_keys(model, parts.description, new_head=new_head))
    return parts._replace(head=None) if new_head else parts


def module_parts(
    module: nn.Module,
    *,
    image_size: int | None,
    max_tokens: int = 512,
    example: Tensor | None = None,
) -> Parts:
    """Split a copy of any module, which takes images, texts or rows such as `example`.

    A timm or transformers model is described so that it can be built again. Any other module's
    library is "module", as is that of one whose layers its library would build otherwise.
    """
    label = f"The module {type(module).__name__}"
    with as_user_error(f"{label} cannot be copied", RuntimeError):
        model = copy.deepcopy(_unwrapped(module)).cpu().float()
    use_torch_layers(model)
    model.eval()
    if example is not None:
        rows = torch.cat([example[:2], example[:2]]).float().cpu()
        return Parts(*_split_any(label, model, rows), {"library": "module"})
    if _is_transformers(model) and _timm_settings(model) is None:
        return _checked(_transformers_parts(label, model, image_size, max_tokens))
    if image_size is None:
        raise UserError(
            f"{label} has no tokenizer that we can find, so it cannot read texts. Give a "
            f"transformers model that was loaded from a folder or a name which has its tokenizer."
        )
    if (settings := _timm_settings(model)) is not None:
        return _checked(_timm_parts(label, model, settings, image_size))
    description = {"library": "module"} | hub.image_input(image_size, {})
    wrapper = hub.ImageBackbone(model, description)
    images = (example_batch(description) / 255 - wrapper.mean) / wrapper.std
    backbone, head = _split_any(label, model, images)
    return Parts(hub.ImageBackbone(backbone, description).eval(), head, description)


def _split(label: str, model: nn.Module, description: Description) -> Parts:
    """Take the head off a library's classifier, or refuse it."""
    backbone = hub.wrapped(model, description | {"head_layer": None})
    example = example_batch(description)
    with _running(label, example):
        found = take_off_head(backbone, example)
    if found is None:
        raise UserError(
            f"{label} does not end in one linear layer, so its head cannot be kept. Give a "
            f"classifier that does, or a bare backbone."
        )
    return Parts(backbone, with_bias(found[1]), description | {"head_layer": found[0]})


@torch.no_grad()
def _split_any(label: str, model: nn.Module, example: Tensor) -> tuple[nn.Module, nn.Linear | None]:
    with _running(label, example):
        backbone, head = split_module(model, example)
        output = backbone(example)
    if not isinstance(output, Tensor) or output.dim() < 2 or len(output) != len(example):
        raise UserError(f"{label} must return one tensor, with a row of numbers for each sample.")
    if output.dim() > 2:
        backbone = nn.Sequential(backbone, nn.Flatten())
    return backbone.eval(), None if head is None else with_bias(head)


def _running(label: str, example: Tensor) -> Any:
    misfit = f"{label} cannot take inputs of the shape {tuple(example.shape[1:])}"
    return as_user_error(misfit, *MISFITS)


@torch.no_grad()
def _checked(parts: Parts) -> Parts:
    """Keep a module's description only if that builds a backbone with the same features."""
    example = example_batch(parts.description)
    try:
        with torch.random.fork_rng(devices=[]):
            rebuilt = hub.rebuild_backbone(json.loads(json.dumps(parts.description)))
        rebuilt.load_state_dict(parts.backbone.state_dict())
        if agree(rebuilt.eval()(example), parts.backbone(example)):
            return parts
    except (*MISFITS, KeyError):
        pass
    logger.info("Note: this module's library cannot build it again, so `predict` will need it.")
    building = ("config", "architecture", "arguments", "head_layer")
    inputs = {key: x for key, x in parts.description.items() if key not in building}
    return parts._replace(description=inputs | {"library": "module"})


def _unwrapped(module: nn.Module) -> nn.Module:
    """Take off the wrappers of `torch.compile` and of training on several GPUs."""
    module = getattr(module, "_orig_mod", module)
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return _unwrapped(module.get_submodule("module")) if is_parallel else module


def _name_in_timm(name: str) -> str | None:
    """Return the name under which timm loads a model, also for one on the hub with no prefix."""
    timm_name = hub.name_in_timm(name)
    if timm_name is None and _transformers_config(name).model_type == "timm_wrapper":
        return f"hf-hub:{name}"
    return timm_name


def _saved_timm_settings(timm_name: str) -> dict[str, Any]:
    """Read the `pretrained_cfg` of a folder or a hub's model. A registry name has none saved."""
    from timm.models import _hub

    origin, _, place = timm_name.partition(":")
    if origin == "local-dir":
        return _hub.load_model_config_from_path(place)[0]
    return _hub.load_model_config_from_hf(place)[0] if place else {}


def _timm_settings(module: Any) -> dict[str, Any] | None:
    """Return the `pretrained_cfg` of a timm module, or of one in transformers' wrapper."""
    if _is_transformers(module) and module.config.model_type == "timm_wrapper":
        saved = getattr(module.config, "pretrained_cfg", {})
        return module.timm_model.pretrained_cfg | saved
    settings = getattr(module, "pretrained_cfg", None)
    return settings if isinstance(settings, dict) and "architecture" in settings else None


def _timm_classes(settings: dict[str, Any], count: int) -> list[str] | None:
    names = settings.get("label_names") or []
    if isinstance(names, dict):  # by number, and there may be gaps
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number.get(number, number) for number in range(count)]
    return [str(name) for name in (names if len(names) == count else range(count))] or None


def _timm_arguments(module: nn.Module) -> dict[str, Any]:
    """Return the arguments that built a timm module, where this version of timm records them."""
    recorded = getattr(getattr(module, "timm_model", module), "_model_args", {})
    return {key: x for key, x in recorded.items() if key != "num_classes"}


def _timm_parts(label: str, module: nn.Module, settings: dict[str, Any], size: int) -> Parts:
    model = getattr(module, "timm_model", module)
    arguments = _timm_arguments(model) | {"num_classes": 0}
    if settings.get("fixed_input_size"):
        arguments["img_size"] = size
    description = hub.describe_timm(settings, arguments, size)
    backbone, example = hub.ImageBackbone(model, description), example_batch(description)
    with _running(label, example):
        found = take_off_head(backbone, example)
    if found is None:
        return Parts(backbone, None, description)
    arguments["num_classes"] = found[1].out_features
    return Parts(backbone, with_bias(found[1]), description | {"head_layer": found[0]})


def _is_transformers(module: nn.Module) -> bool:
    """Say whether this is a transformers model, without importing that library."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _is_transformers_classifier(module: nn.Module) -> bool:
    names = (kind.__name__ for kind in type(module).__mro__)
    return _is_transformers(module) and any(x.endswith(CLASSIFIER_ENDINGS) for x in names)


@quiet_transformers()
def _transformers_config(name: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def _transformers_classes(config: Any) -> list[str] | None:
    names = [str(name) for _, name in sorted(config.id2label.items(), key=lambda x: int(x[0]))]
    if all(name == f"LABEL_{number}" for number, name in enumerate(names)):
        names = [name.removeprefix("LABEL_") for name in names]
    return names or None


def _transformers_framing(name: str, config: Any) -> dict[str, Any]:
    if (settings := processor_settings(name)) is not None:
        return settings.framing
    size = getattr(config, "image_size", None)
    return {"image_size": size} if isinstance(size, int) else {}


def _require_classifier_for(label: str, config: Any, image_size: int | None) -> None:
    import transformers

    kind, known = "images", transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if image_size is None:
        kind, known = "texts", transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if type(config) not in known:
        raise UserError(
            f"{label} is a {config.model_type} model, which transformers cannot use to classify "
            f"{kind}. Give a model for {kind}."
        )


def _inputs(name: str, image_size: int | None, max_tokens: int) -> Description:
    """Describe the inputs of the transformers model that was saved under this name."""
    if image_size is None:
        return hub.text_input(name, max_tokens)
    if (settings := processor_settings(name)) is None:
        logger.info("Note: the model has no preprocessor_config.json, so ImageNet's mean applies.")
    elif settings.is_bgr:
        raise UserError(
            f"The image processor of {name} does not keep the channels as red, green and blue, so "
            f"only the model's backbone can be used, from its folder or its name."
        )
    return hub.image_input(image_size, settings.normalisation if settings else {})


def _transformers_parts(label: str, model: Any, image_size: int | None, max_tokens: int) -> Parts:
    name = model.config.name_or_path
    if _is_transformers_classifier(model):
        _require_classifier_for(label, model.config, image_size)
    if image_size is None and not (name and (Path(name).is_dir() or name.count("/") < 2)):
        raise UserError(
            f"{label} was not loaded from a folder or a name that has its tokenizer. Save the "
            f"model and its tokenizer in one folder, and load it from there."
        )
    with hub.fetching(name):
        inputs = _inputs(name, image_size, max_tokens)
    if _is_transformers_classifier(model):
        return _split_transformers(label, model, inputs)
    hub.turn_off_masking(model)
    description = hub.describe_transformers(model) | inputs
    backbone, example = hub.wrapped(model, description).eval(), example_batch(description)
    with _running(label, example), torch.no_grad():
        backbone(example)
    return Parts(backbone, None, description)


@torch.no_grad()
def _split_transformers(label: str, model: Any, inputs: Description) -> Parts:
    if inputs["input"] == "image":
        return _split(label, model, hub.describe_transformers(model) | inputs)
    example = example_batch(inputs)
    unpadded = example[:1, : int(example[0, :, 1].sum())]
    if getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = _padding_token(model.config, int(unpadded[0, -1, 0]))
    parts = _split(label, model, hub.describe_transformers(model) | inputs)
    if not agree(parts.backbone(example)[:1], parts.backbone(unpadded)):
        raise UserError(
            f"{label} gives a text other logits when padding follows it, so its predictions would "
            f"depend on the batch. Give another classifier, or a bare backbone."
        )
    return parts


def _padding_token(config: Any, last_token: int) -> int | None:
    """Choose padding for a model that has none: a special token that does not end its texts."""
    special = (getattr(config, f"{role}_token_id", None) for role in ("eos", "bos"))
    usable = (x for x in special if isinstance(x, int) and x < config.vocab_size)
    return next((number for number in usable if number != last_token), None)


def _needed_keys(model: Any, description: Description, *, new_head: bool) -> set[str]:
    """Name the tensors that the files of a split transformers classifier must hold."""
    if new_head:
        kept, unread = model.base_model, hub.UNREAD_PARTS
    else:
        kept, unread = model, hub.UNREAD_PARTS - {"pooler"}
    head = {f"{description['head_layer']}.{name}" for name in ("weight", "bias")}
    return hub.keys_in_use(model, kept, unread) | (set() if new_head else head)

"""Turns a model's name, a user's module or a saved description into a backbone.

A name or a module is first matched to its library, as a `TimmModel` or a `TransformersModel`. The
two have the same methods (`classes`, `framing`, `load_backbone`, `load_classifier` and `split`),
which the functions here call and explain. Every backbone comes with a description, from which
`rebuild_backbone` builds it again.
"""

import copy
import json
import logging
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.models.hub import ImageBackbone, as_backbone
from wilds_icon.models.preprocessing import InputOptions, image_input
from wilds_icon.models.safeguards import fetching, use_torch_attention, use_torch_layers
from wilds_icon.models.splitting import MISFITS, Parts, agree, example_batch, split_module
from wilds_icon.models.timm_models import TimmModel, name_in_timm
from wilds_icon.models.transformers_models import TransformersModel, auto_classifier

LibraryModel = TimmModel | TransformersModel
logger = logging.getLogger(__name__)


# From a name or a folder. Pretrained weights that lack a tensor which is needed are refused.


def load_backbone(
    name: str,
    *,
    pretrained: bool,
    image_size: int | None = None,
    max_tokens: int = 512,
    own_preprocessing: bool = True,
) -> tuple[nn.Module, Description]:
    """Load a backbone for images of this size or, without a size, for texts."""
    inputs = InputOptions(image_size, max_tokens, own_preprocessing)
    with fetching(name):
        found = _named(name, keep_wrapper=True)
        model, description = found.load_backbone(inputs, pretrained=pretrained)
    return as_backbone(model, description), description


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
    label, inputs = f"--model {name}", InputOptions(image_size, max_tokens)
    with fetching(name):
        return _named(name).load_classifier(label, inputs, pretrained=pretrained, new_head=new_head)


def saved_classes(name: str) -> list[str] | None:
    """Name a saved classifier's outputs, in order.

    Returns None for a bare backbone, a name in timm's registry, or a model that cannot be loaded.
    """
    with suppress(Exception):  # loading the model reports the cause
        return _named(name).classes()
    return None


def saved_image_settings(name: str) -> dict[str, Any]:
    """Return a saved classifier's `image_size` and `crop_share`, as far as they are known."""
    with suppress(Exception):  # loading the model reports the cause
        return _named(name).framing()
    return {}


def _named(name: str, *, keep_wrapper: bool = False) -> LibraryModel:
    """Match a name to its library.

    transformers opens a timm model on the Hub in a wrapper, if its name has no prefix. A backbone
    keeps that wrapper, since stored runs have their weights under its keys.
    """
    if (timm_name := name_in_timm(name)) is not None:
        return TimmModel.named(timm_name)
    found = TransformersModel.named(name)
    if found.config.model_type == "timm_wrapper" and not keep_wrapper:
        return TimmModel.named(f"hf-hub:{name}")
    return found


# From a user's module, which is never changed.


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
        return Parts(*split_module(label, model, rows), {"library": "module"})
    found = _of_module(model)
    if isinstance(found, TransformersModel) or (found and image_size):
        return _if_rebuildable(found.split(label, model, InputOptions(image_size, max_tokens)))
    if image_size is None:
        raise UserError(
            f"{label} has no tokenizer that we can find, so it cannot read texts. Give a "
            f"transformers model that was loaded from a folder or a name which has its tokenizer."
        )
    description = {"library": "module"} | image_input(image_size, {})
    wrapper = ImageBackbone(model, description)
    images = (example_batch(description) / 255 - wrapper.mean) / wrapper.std
    backbone, head = split_module(label, model, images)
    return Parts(ImageBackbone(backbone, description).eval(), head, description)


def module_classes(module: nn.Module) -> list[str] | None:
    """Name the outputs of a timm or transformers classifier, and return None for other modules.

    They are None too if its last layer was replaced by one of another size.
    """
    module = _unwrapped(module)
    # Around a timm model, transformers' wrapper is what has the names.
    found = TransformersModel.of_module(module) or TimmModel.of_module(module)
    classes = found.classes() if found else None
    sizes = [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]
    return classes if classes and sizes[-1:] == [len(classes)] else None


def module_image_settings(module: nn.Module) -> dict[str, Any]:
    """Return a module's `image_size` and `crop_share`, as far as they are known."""
    found = _of_module(_unwrapped(module))
    return found.framing() if found else {}


def _of_module(module: nn.Module) -> LibraryModel | None:
    return TimmModel.of_module(module) or TransformersModel.of_module(module)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Take off the wrappers of `torch.compile` and of training on several GPUs."""
    module = getattr(module, "_orig_mod", module)
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return _unwrapped(module.get_submodule("module")) if is_parallel else module


@torch.no_grad()
def _if_rebuildable(parts: Parts) -> Parts:
    """Keep a module's description only if that builds a backbone with the same features."""
    example = example_batch(parts.description)
    try:
        with torch.random.fork_rng(devices=[]):
            rebuilt = rebuild_backbone(json.loads(json.dumps(parts.description)))
        rebuilt.load_state_dict(parts.backbone.state_dict())
        if agree(rebuilt.eval()(example), parts.backbone(example)):
            return parts
    except (*MISFITS, KeyError):
        pass
    logger.info("Note: this module's library cannot build it again, so `predict` will need it.")
    building = ("config", "architecture", "arguments", "head_layer")
    inputs = {key: x for key, x in parts.description.items() if key not in building}
    return parts._replace(description=inputs | {"library": "module"})


# From a description.


def rebuild_backbone(description: Description) -> nn.Module:
    """Build the described backbone with random weights. Nothing is downloaded."""
    if description["library"] == "module":
        raise UserError(
            "This model came from a Python module, whose code is not saved with its weights. "
            "`wilds_icon.api.predict(..., model=module)` needs that module again."
        )
    if description["library"] == "timm":
        import timm

        model = timm.create_model(description["architecture"], **description["arguments"])
    elif description["library"] == "wilds":
        from wilds_icon.models.cnns import build_cnn

        model, _ = build_cnn(description["architecture"], **description["arguments"])
    else:
        from transformers import AutoConfig, AutoModel

        auto = auto_classifier(description["input"]) if "head_layer" in description else AutoModel
        config = AutoConfig.for_model(**description["config"])
        use_torch_attention(config)
        model = auto.from_config(config, trust_remote_code=False).float()
    if "head_layer" in description:
        model.set_submodule(description["head_layer"], nn.Identity())
    return as_backbone(model, description)

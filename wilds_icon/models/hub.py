"""Any timm or Hugging Face model as a backbone, with a description that builds it again."""

import inspect
import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from wilds_icon.errors import UserError, as_user_error, suggestion
from wilds_icon.models.backbones import build_backbone
from wilds_icon.models.text import TextBackbone

# What a backbone is, and what its inputs are, as JSON. docs/formats.md lists the keys.
Description = dict[str, Any]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Parts of a transformers model that have no effect on the features that we read.
UNREAD_PARTS = frozenset({"pooler", "mask_token"})
logger = logging.getLogger(__name__)


class ImageBackbone(nn.Module):
    """Features of images that are uint8, or else already normalised."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, description: Description) -> None:
        super().__init__()
        self.model, self.gives_features = model, description["library"] != "transformers"
        self.undoes = False
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(description[name]).view(-1, 1, 1), False)
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.kwargs = {"interpolate_pos_encoding": True} if resizes else {}
        names = [name for name, _ in model.named_parameters()]
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in names
        )

    def undo(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """From now on take images that have this other normalisation, and apply the model's own."""
        other_mean, other_std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        self.mean, self.std = (self.mean - other_mean) / other_std, self.std / other_std
        self.undoes = True

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            images = (images / 255 - self.mean) / self.std
        elif self.undoes:
            images = (images - self.mean) / self.std
        if self.gives_features:
            return self.model(images)
        # Not transformers' pooler, whose weights a classifier's checkpoint lacks.
        states = self.model(pixel_values=images, **self.kwargs).last_hidden_state
        if states.dim() == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


class MeanOfTokens(nn.Module):
    """Features of texts, (batch, tokens, 2): each token's number and its mask."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        numbers, mask = tokens.unbind(2)
        states = self.model(input_ids=numbers, attention_mask=mask).last_hidden_state
        return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def load_backbone(
    name: str, *, pretrained: bool, image_size: int | None = None, max_tokens: int = 512
) -> tuple[nn.Module, Description]:
    """Load a backbone for images of this size or, without a size, for text.

    Pretrained weights that lack any tensor which the backbone reads are refused.
    """
    with _fetching(name):
        if (timm_name := _timm_name(name)) is None:
            model, description = _from_transformers(name, pretrained, image_size, max_tokens)
        elif image_size is None:
            raise UserError(f"--model {name} reads images, and S has texts.")
        else:
            model, description = _from_timm(timm_name, pretrained, image_size)
    return _wrapped(model, description), description


@torch.no_grad()
def feature_width(name: str, backbone: nn.Module, example: Tensor) -> int:
    """Find a backbone's number of features from a batch, or refuse one that cannot take it."""
    misfit = f"--model {name} cannot take inputs of the shape {tuple(example.shape[1:])}"
    with as_user_error(misfit, RuntimeError, AssertionError, IndexError):
        return backbone.eval()(example).shape[1]


def rebuild_backbone(description: Description) -> nn.Module:
    """The same backbone with random weights. Nothing is downloaded."""
    if description["library"] == "timm":
        import timm

        model = timm.create_model(description["architecture"], **description["arguments"])
    elif description["library"] == "wilds":
        model, _ = build_backbone(description["architecture"], description["arguments"], 1)
    else:
        from transformers import AutoConfig, AutoModel

        model = AutoModel.from_config(AutoConfig.for_model(**description["config"])).float()
    return _wrapped(model, description)


def _wrapped(model: nn.Module, description: Description) -> nn.Module:
    if description["input"] == "image":
        return ImageBackbone(_encoder(model, images=True), description)
    if description.get("pooling") == "first":
        backbone = TextBackbone(model)
        backbone.set_hidden_layer(description["hidden_layer"])
        return backbone
    return MeanOfTokens(_encoder(model, images=False))


def _encoder(model: Any, *, images: bool) -> nn.Module:
    """Find the part of a model that gives the features of images, or else of texts."""
    if images:
        return getattr(model, "vision_model", model)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    return getattr(encoder, "text_model", encoder)


def _keys_in_use(model: nn.Module, *, images: bool) -> set[str]:
    """Name the weights of a transformers model on which its encoder's features depend.

    Whole numbers, such as BatchNorm's count of batches, are never random, and are left out.
    """
    in_encoder = set(map(id, _encoder(model, images=images).state_dict(keep_vars=True).values()))
    return {
        key
        for key, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in in_encoder
        and tensor.is_floating_point()
        and UNREAD_PARTS.isdisjoint(key.split("."))
    }


def _refuse_missing(name: str, missing: Collection[str]) -> None:
    """Raise an error if any tensor was left with its random values."""
    if missing:
        raise UserError(
            f"The weights of {name} lack {len(missing)} of the model's tensors, such as "
            f"{min(missing)}, so those would be random. Give a model whose weights fit its "
            f"config.json, or turn off --pretrained to start all of it from random weights."
        )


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


def _timm_name(name: str) -> str | None:
    """The name under which timm loads this model, unless it is one for transformers."""
    import timm

    if Path(name, "config.json").is_file():
        config = json.loads(Path(name, "config.json").read_bytes())
        return f"local-dir:{name}" if "architecture" in config else None
    bare = name.removeprefix("timm/")
    return bare if timm.is_model(bare) or name.startswith(("hf-hub:", "hf_hub:")) else None


def _from_timm(name: str, pretrained: bool, size: int) -> tuple[nn.Module, Description]:
    import timm

    arguments = _model_arguments(name) | {"num_classes": 0}
    with torch.device("meta"):
        settings: Any = timm.create_model(name).pretrained_cfg
    if settings.get("fixed_input_size") and settings["input_size"][-1] != size:
        arguments["img_size"] = size
    with _recording_missing_keys() as missing:
        model = timm.create_model(name, pretrained, **arguments)  # type: ignore[arg-type]
    _refuse_missing(name.removeprefix("local-dir:"), missing)
    architecture = ".".join(filter(None, [settings["architecture"], settings.get("tag")]))
    own = {"library": "timm", "architecture": architecture, "arguments": arguments}
    return model, own | _image_input(size, settings)


def _model_arguments(name: str) -> dict[str, Any]:
    """Where a saved timm model departs from its architecture."""
    import timm

    origin, _, place = name.partition(":")
    if origin == "local-dir":
        return json.loads(Path(place, "config.json").read_bytes()).get("model_args", {})
    return timm.models.load_model_config_from_hf(place)[2] if place else {}


def _from_transformers(
    name: str, pretrained: bool, size: int | None, max_tokens: int
) -> tuple[nn.Module, Description]:
    import transformers

    transformers.logging.set_verbosity_error()  # it reports each head that a backbone leaves out
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if pretrained:
        model, loading = transformers.AutoModel.from_pretrained(
            name, config=config, output_loading_info=True
        )
    else:
        model, loading = transformers.AutoModel.from_config(config), {"missing_keys": []}
    model = model.float()
    needed = "input_ids" if size is None else "pixel_values"
    if needed not in inspect.signature(model.forward).parameters:
        raise UserError(f"--model {name} does not read {'text' if size is None else 'images'}.")
    in_use = _keys_in_use(model, images=size is not None)
    _refuse_missing(name, in_use.intersection(loading["missing_keys"]))
    own = {"library": "transformers", "config": json.loads(config.to_json_string(use_diff=False))}
    if size is not None:
        return model, own | _image_input(size, _normalisation(name))
    tokenizer, limit = tokenizer_json(name, max_tokens)
    return model, own | {"input": "text", "max_tokens": limit, "tokenizer": tokenizer}


def tokenizer_json(name: str, max_tokens: int) -> tuple[str, int]:
    """Load a model's tokeniser as JSON, and return it with the length that it cuts texts to."""
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    max_tokens = min(max_tokens, getattr(config, "max_position_embeddings", max_tokens))
    wrapper = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without a tokenizer's files, transformers makes one of special tokens and at most a space.
    if len(wrapper.get_vocab().keys() - set(wrapper.all_special_tokens)) <= 1:
        raise UserError(
            f"{name} has no tokenizer, so every word would be unknown. Save the model's tokenizer "
            f"in the same folder."
        )
    tokenizer, limit = wrapper.backend_tokenizer, min(max_tokens, wrapper.model_max_length)
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)
    return tokenizer.to_str(), limit


def _normalisation(name: str) -> dict[str, Any]:
    from transformers import ImageProcessingMixin

    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        logger.info("Note: %s has no preprocessor_config.json, so ImageNet's mean applies.", name)
        return {}
    settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
    return {key: settings[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in settings}


def _image_input(size: int, settings: Mapping[str, Any]) -> Description:
    mean, std = settings.get("mean", IMAGENET_MEAN), settings.get("std", IMAGENET_STD)
    return {"input": "image", "crop": size, "mean": mean, "std": std}


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    """Nothing falls back to other weights, or to random ones."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each hub client has errors of its own
        import timm

        reason = (str(error).strip().splitlines() or [repr(error)])[0]
        close = "" if timm.is_model(name) else suggestion(name, timm.list_models())
        raise UserError(
            f"Cannot load the model {name}: {reason}{close} Give a timm name, a Hugging Face name "
            f"or a model's folder. Weights come from huggingface.co, or from HF_HOME when offline."
        ) from error

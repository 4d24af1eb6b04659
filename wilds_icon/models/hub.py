"""Any timm or Hugging Face model as a backbone, with a description that builds it again."""

import inspect
import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError, as_user_error, suggestion
from wilds_icon.models.hub_kernels import use_torch_attention, use_torch_layers
from wilds_icon.models.image_settings import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    ImageSettings,
    has_processor,
    processor_settings,
    stated_normalisation,
)
from wilds_icon.models.text import TextBackbone
from wilds_icon.runtime.overrides import quiet_transformers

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
        self.undoes, self.is_headless = False, "head_layer" in description
        self.is_joint = description.get("pooling") == "joint"
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(description[name]).view(-1, 1, 1), False)
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.kwargs = {"interpolate_pos_encoding": True} if resizes else {}
        config = description.get("config", {})
        shuffles = config.get("model_type") == "vit_mae" and not config["mask_ratio"]
        self.shuffled_patch_size = config["patch_size"] if shuffles else None
        names = [name for name, _ in model.named_parameters()]
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in names
        )

    def undo(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """From now on take images that have this other normalisation, and apply the model's own."""
        other_mean, other_std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        self.mean, self.std = (self.mean - other_mean) / other_std, self.std / other_std
        self.undoes = True

    def _patch_order(self, images: Tensor) -> dict[str, Tensor]:
        """Keep ViT-MAE's patches in order. It would shuffle them even where it masks none."""
        if (side := self.shuffled_patch_size) is None:
            return {}
        count = (images.shape[2] // side) * (images.shape[3] // side)
        order = torch.arange(count, dtype=torch.float32, device=images.device)
        return {"noise": order.expand(images.shape[0], -1)}

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            images = (images / 255 - self.mean) / self.std
        elif self.undoes:
            images = (images - self.mean) / self.std
        if self.gives_features:
            return self.model(images)
        if self.is_headless:
            return self.model(pixel_values=images, return_dict=True, **self.kwargs).logits
        outputs = self.model(pixel_values=images, **self.kwargs, **self._patch_order(images))
        if self.is_joint:  # the output that is compared with texts
            return outputs.pooler_output
        # Not transformers' pooler, whose weights a classifier's checkpoint lacks.
        states = outputs.last_hidden_state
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


class HeadlessText(nn.Module):
    """Features of texts from a sequence classifier whose last layer has been taken off.

    Padding gets the model's own token, since models such as GPT-2 find a text's end by it.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.padding = model, getattr(model.config, "pad_token_id", None) or 0

    def forward(self, tokens: Tensor) -> Tensor:
        numbers, mask = tokens.unbind(2)
        numbers = numbers.masked_fill(mask == 0, self.padding)
        return self.model(input_ids=numbers, attention_mask=mask, return_dict=True).logits


def load_backbone(
    name: str,
    *,
    pretrained: bool,
    image_size: int | None = None,
    max_tokens: int = 512,
    own_preprocessing: bool = True,
) -> tuple[nn.Module, Description]:
    """Load a backbone for images of this size or, without a size, for text.

    Pretrained weights that lack any tensor which the backbone reads are refused. Runs of
    earlier releases lack `own_preprocessing`: they read only a processor's mean and deviation,
    left ViT-MAE's masking on, and cut texts on the right.
    """
    with fetching(name):
        if (timm_name := name_in_timm(name)) is None:
            model, description = _from_transformers(
                name, pretrained, image_size, max_tokens, own_preprocessing
            )
        else:
            model, description = from_timm(timm_name, pretrained, image_size)
    return wrapped(model, description), description


@torch.no_grad()
def feature_width(name: str, backbone: nn.Module, example: Tensor) -> int:
    """Find a backbone's number of features from a batch, or refuse one that cannot take it."""
    misfit = f"--model {name} cannot take inputs of the shape {tuple(example.shape[1:])}"
    with as_user_error(misfit, RuntimeError, AssertionError, IndexError):
        return backbone.eval()(example).shape[1]


def rebuild_backbone(description: Description) -> nn.Module:
    """The same backbone with random weights. Nothing is downloaded."""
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
    return wrapped(model, description)


def auto_classifier(kind: str) -> Any:
    """Return the class that builds transformers' classifiers of an "image" or a "text"."""
    import transformers

    if kind == "image":
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForSequenceClassification


def wrapped(model: nn.Module, description: Description) -> nn.Module:
    """Wrap a library's model so that it turns our batches into features."""
    is_headless = "head_layer" in description
    if description["input"] == "image":
        return ImageBackbone(model if is_headless else _encoder(model, images=True), description)
    if is_headless:
        return HeadlessText(model)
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


def keys_in_use(model: nn.Module, part: nn.Module, unread: frozenset[str]) -> set[str]:
    """Name the weights of a transformers model that lie in this part, and in no `unread` layer.

    Whole numbers, such as BatchNorm's count of batches, are never random, and are left out.
    """
    in_part = set(map(id, part.state_dict(keep_vars=True).values()))
    return {
        key
        for key, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in in_part
        and tensor.is_floating_point()
        and unread.isdisjoint(key.split("."))
    }


def refuse_missing(name: str, missing: Collection[str]) -> None:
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


def name_in_timm(name: str) -> str | None:
    """The name under which timm loads this model, unless it is one for transformers."""
    import timm

    if Path(name, "config.json").is_file():
        config = json.loads(Path(name, "config.json").read_bytes())
        if "architecture" in config:
            return f"local-dir:{name}"
        if "model_type" in config:  # which the config.json of a run lacks
            return None
    bare = name.removeprefix("timm/")
    return bare if timm.is_model(bare) or name.startswith(("hf-hub:", "hf_hub:")) else None


def from_timm(
    name: str, pretrained: bool, size: int | None, *, with_head: bool = False
) -> tuple[nn.Module, Description]:
    """Load a timm model, with or without its classifier, and describe it."""
    import timm

    shown = name.removeprefix("local-dir:")
    if size is None:
        raise UserError(f"--model {shown} reads images, and your labelled data has texts.")
    with torch.device("meta"):
        blank: Any = timm.create_model(name)
    settings = blank.pretrained_cfg
    arguments = _model_arguments(name) | {"num_classes": blank.num_classes if with_head else 0}
    is_saved = ":" in name  # and so its size need not be that of its architecture
    if settings.get("fixed_input_size") and (is_saved or settings["input_size"][-1] != size):
        arguments["img_size"] = size
    with _recording_missing_keys() as missing:
        try:
            model = timm.create_model(name, pretrained, **arguments)  # type: ignore[arg-type]
        finally:  # where timm is strict, the first line of its own error names no tensor
            refuse_missing(shown, missing)
    return model, describe_timm(settings, arguments, size)


def describe_timm(settings: Mapping[str, Any], arguments: dict[str, Any], size: int) -> Description:
    """Describe a timm model from its `pretrained_cfg` and the arguments that built it."""
    architecture = ".".join(filter(None, [settings["architecture"], settings.get("tag")]))
    own = {"library": "timm", "architecture": architecture, "arguments": arguments}
    return own | image_input(size, settings)


def _model_arguments(name: str) -> dict[str, Any]:
    """Where a saved timm model departs from its architecture."""
    import timm

    origin, _, place = name.partition(":")
    if origin == "local-dir":
        return json.loads(Path(place, "config.json").read_bytes()).get("model_args", {})
    return timm.models.load_model_config_from_hf(place)[2] if place else {}


def _from_transformers(
    name: str, pretrained: bool, size: int | None, max_tokens: int, own_preprocessing: bool
) -> tuple[nn.Module, Description]:
    import transformers

    model, missing = load_transformers(transformers.AutoModel, name, pretrained)
    needed = "input_ids" if size is None else "pixel_values"
    if needed not in inspect.signature(model.forward).parameters:
        raise UserError(f"--model {name} does not read {'text' if size is None else 'images'}.")
    in_use = keys_in_use(model, _encoder(model, images=size is not None), UNREAD_PARTS)
    refuse_missing(name, in_use & missing)
    if size is None:
        inputs = text_input(name, max_tokens, own_side=own_preprocessing)
        return model, describe_transformers(model) | inputs
    settings = _image_settings(name, own_preprocessing)
    if settings.is_bgr:
        _reverse_channels(name, model)
    if own_preprocessing:
        turn_off_masking(model)
    return model, describe_transformers(model) | image_input(size, settings.normalisation)


def turn_off_masking(model: Any) -> None:
    """Make a masked autoencoder read every patch. ViT-MAE drops most, even in evaluation."""
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0


@torch.no_grad()
def _reverse_channels(name: str, model: nn.Module) -> None:
    """Make a model of blue, green and red take RGB, as every view and export gives it."""
    first = next((x for x in model.modules() if isinstance(x, nn.Conv2d)), None)
    if first is None or first.weight.shape[1] != 3:
        raise UserError(f"{name} takes blue, green and red. Give a model that takes RGB images.")
    first.weight.copy_(first.weight.flip(1))


@quiet_transformers()
def load_transformers(auto: Any, name: str, pretrained: bool) -> tuple[Any, set[str]]:
    """Load a model in float32 through an Auto class, and name the tensors that its files lack."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    use_torch_attention(config)
    if not pretrained:
        return auto.from_config(config, trust_remote_code=False).float(), set()
    model, loading = auto.from_pretrained(
        name, config=config, output_loading_info=True, trust_remote_code=False
    )
    use_torch_layers(model)
    return model.float(), set(loading["missing_keys"])


def describe_transformers(model: Any) -> Description:
    """Describe a transformers model, apart from its inputs."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    return {"library": "transformers", "config": config}


def text_input(name: str, max_tokens: int, *, own_side: bool = True) -> Description:
    """Describe the texts that the model of this name takes."""
    tokenizer, limit = tokenizer_json(name, max_tokens, own_side=own_side)
    return {"input": "text", "max_tokens": limit, "tokenizer": tokenizer}


@quiet_transformers()
def tokenizer_json(name: str, max_tokens: int, *, own_side: bool = True) -> tuple[str, int]:
    """Load a model's tokeniser as JSON, and return it with the length that it cuts texts to.

    It cuts on its `truncation_side` or, without `own_side`, on the right.
    """
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if (positions := getattr(config, "max_position_embeddings", -1)) > 0:  # XLNet's -1 is no limit
        max_tokens = min(max_tokens, positions)
    wrapper = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without a tokenizer's files, transformers makes one of special tokens and at most a space.
    if len(wrapper.get_vocab().keys() - set(wrapper.all_special_tokens)) <= 1:
        raise UserError(
            f"{name} has no tokenizer, so every word would be unknown. Save the model's tokenizer "
            f"in the same folder."
        )
    tokenizer, limit = wrapper.backend_tokenizer, min(max_tokens, wrapper.model_max_length)
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit, direction=wrapper.truncation_side if own_side else "right")
    return tokenizer.to_str(), limit


def cutting_on_the_right(tokenizer: str) -> str:
    """Return a tokeniser's JSON, changed so that it keeps the start of a long text."""
    settings = json.loads(tokenizer)
    if (settings.get("truncation") or {}).get("direction") != "Left":
        return tokenizer
    settings["truncation"]["direction"] = "Right"
    return json.dumps(settings)


def _image_settings(name: str, own_preprocessing: bool) -> ImageSettings:
    """Measure a model's image processor or, where transformers cannot run it, read its file."""
    if not has_processor(name):
        logger.info("Note: %s has no preprocessor_config.json, so ImageNet's mean applies.", name)
        return ImageSettings({}, {})
    with suppress(ImportError, OSError, KeyError, RuntimeError, TypeError, ValueError):
        if own_preprocessing and (measured := processor_settings(name)):
            return measured
    return ImageSettings({}, stated_normalisation(name, with_switches=own_preprocessing))


def image_input(size: int, settings: Mapping[str, Any]) -> Description:
    """Describe images of this size. Unless `settings` says otherwise, the mean is ImageNet's."""
    mean, std = settings.get("mean", IMAGENET_MEAN), settings.get("std", IMAGENET_STD)
    return {"input": "image", "crop": size, "mean": mean, "std": std}


def _hides_a_name(name: str) -> bool:
    """Say whether transformers takes what could be a name on the Hub for a folder with no model."""
    path = Path(name)
    if not path.is_dir() or name.startswith((".", "/")) or len(path.parts) > 2:
        return False
    config = path / "config.json"
    return not (
        config.is_file() and re.search(rb'"(model_type|architecture)"', config.read_bytes())
    )


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Nothing falls back to other weights, or to random ones."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each hub client has errors of its own
        import timm

        reason = (str(error).strip().splitlines() or [repr(error)])[0]
        close = "" if timm.is_model(name) else suggestion(name, timm.list_models())
        if _hides_a_name(name):
            close = (
                f" The folder {name} holds no model, and hides any of that name on the Hub: move "
                f"it, or choose another --log_dir."
            )
        raise UserError(
            f"Cannot load the model {name}: {reason}{close} Give a timm name, a Hugging Face name "
            f"or a model's folder. Weights come from huggingface.co, or from HF_HOME when offline."
        ) from error


def without_origin(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a transformers config, and those within it, without its paths and its precision."""
    return {
        key: without_origin(x) if isinstance(x, dict) and key != "label2id" else x
        for key, x in config.items()
        if key not in ORIGIN_KEYS
    }


# Keys of a config that tell where a model came from, and in what precision it was saved.
ORIGIN_KEYS = ("_name_or_path", "name_or_path", "auto_map", "dtype", "torch_dtype")

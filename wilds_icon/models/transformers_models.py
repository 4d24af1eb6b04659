"""Reads, loads and splits transformers' models. The library is imported only when one is needed."""

import inspect
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError
from wilds_icon.models import preprocessing
from wilds_icon.models.hub import as_backbone, encoder_of
from wilds_icon.models.preprocessing import ImageSettings, InputOptions
from wilds_icon.models.safeguards import (
    fetching,
    quiet_transformers,
    refuse_missing,
    use_torch_attention,
    use_torch_layers,
)
from wilds_icon.models.splitting import (
    Parts,
    agree,
    example_batch,
    refusing_misfits,
    split_classifier,
)

# For each kind of input: the word in the names of its classifiers, and the argument that takes it.
CLASSIFIES = {"image": "Image", "text": "Sequence"}
INPUT_NAMES = {"image": "pixel_values", "text": "input_ids"}
# Layers that have no effect on a backbone's features. A classifier does read its pooler.
UNREAD_LAYERS = frozenset({"pooler", "mask_token"})
# Keys of a config that tell where a model came from, and in what precision it was saved.
ORIGIN_KEYS = ("_name_or_path", "name_or_path", "auto_map", "dtype", "torch_dtype")
JOINT_MODELS = ("clip", "siglip")
PROMPTS = ("{}", "a photo of a {}.", "this is an image of {}.")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TransformersModel:
    """What is known of a transformers model without its weights.

    `name` is its folder or its name on the Hub, where its tokeniser or image processor lies too.
    """

    name: str
    config: Any
    architectures: Sequence[str]

    @classmethod
    def named(cls, name: str) -> Self:
        from transformers import AutoConfig

        with quiet_transformers():
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        use_torch_attention(config)
        return cls(name, config, config.architectures or [])

    @classmethod
    def of_module(cls, module: Any) -> Self | None:
        """Read a transformers module. Return None for any other, without importing the library."""
        bases = [base.__name__ for base in type(module).__mro__]
        if "PreTrainedModel" not in bases:
            return None
        return cls(module.config.name_or_path, module.config, bases)

    @property
    def is_classifier(self) -> bool:
        endings = tuple(f"For{word}Classification" for word in CLASSIFIES.values())
        return any(name.endswith(endings) for name in self.architectures)

    def classes(self) -> list[str] | None:
        if not self.is_classifier:
            return None
        labels = self.config.id2label
        names = [str(labels[number]) for number in sorted(labels, key=int)]
        if all(name == f"LABEL_{number}" for number, name in enumerate(names)):
            names = [name.removeprefix("LABEL_") for name in names]
        return names or None

    def framing(self) -> dict[str, Any]:
        if preprocessing.has_processor(self.name):
            with fetching(self.name):
                return preprocessing.measure_processor(self.name).framing
        size = getattr(self.config, "image_size", None)
        return {"image_size": size} if isinstance(size, int) else {}

    def load_backbone(self, inputs: InputOptions, *, pretrained: bool) -> tuple[Any, Description]:
        from transformers import AutoModel

        model, missing = self.load(AutoModel, pretrained=pretrained)
        if INPUT_NAMES[inputs.kind] not in inspect.signature(model.forward).parameters:
            raise UserError(f"--model {self.name} does not read {inputs.kind}s.")
        in_use = _keys_in_use(model, encoder_of(model, inputs.kind), UNREAD_LAYERS)
        refuse_missing(self.name, missing & in_use)
        if inputs.own_preprocessing:
            _turn_off_masking(model)
        return model, self._describe(model, inputs, lenient=True)

    def load_classifier(
        self, label: str, inputs: InputOptions, *, pretrained: bool, new_head: bool
    ) -> Parts:
        self._require_classifier_of(label, inputs.kind)
        model, missing = self.load(auto_classifier(inputs.kind), pretrained=pretrained)
        parts = _split(label, model, self._describe(model, inputs))
        if new_head:
            needed = _keys_in_use(model, model.base_model, UNREAD_LAYERS)
        else:
            needed = _keys_in_use(model, model, UNREAD_LAYERS - {"pooler"})
            needed |= {f"{parts.description['head_layer']}.{x}" for x in ("weight", "bias")}
        refuse_missing(self.name, missing & needed)
        return parts._replace(head=None) if new_head else parts

    def split(self, label: str, module: nn.Module, inputs: InputOptions) -> Parts:
        name = self.name
        if self.is_classifier:
            self._require_classifier_of(label, inputs.kind)
        else:
            _turn_off_masking(module)
        if inputs.kind == "text" and not (name and (Path(name).is_dir() or name.count("/") < 2)):
            raise UserError(
                f"{label} was not loaded from a folder or a name that has its tokenizer. Save the "
                f"model and its tokenizer in one folder, and load it from there."
            )
        with fetching(name):
            description = self._describe(module, inputs)
        if self.is_classifier:
            return _split(label, module, description)
        backbone, example = as_backbone(module, description).eval(), example_batch(description)
        with refusing_misfits(label, example), torch.no_grad():
            backbone(example)
        return Parts(backbone, None, description)

    @quiet_transformers()
    def load(self, auto: Any, *, pretrained: bool) -> tuple[Any, set[str]]:
        """Load it in float32 through an Auto class, and name the tensors that its files lack."""
        if not pretrained:
            return auto.from_config(self.config, trust_remote_code=False).float(), set()
        model, loading = auto.from_pretrained(
            self.name, config=self.config, output_loading_info=True, trust_remote_code=False
        )
        use_torch_layers(model)
        return model.float(), set(loading["missing_keys"])

    def _require_classifier_of(self, label: str, kind: str) -> None:
        import transformers

        known = getattr(
            transformers, f"MODEL_FOR_{CLASSIFIES[kind].upper()}_CLASSIFICATION_MAPPING"
        )
        if type(self.config) not in known:
            raise UserError(
                f"{label} is a {self.config.model_type} model, which transformers cannot use to "
                f"classify {kind}s. Give a model for {kind}s."
            )

    def _describe(self, model: Any, inputs: InputOptions, *, lenient: bool = False) -> Description:
        """Describe a loaded model and its inputs.

        Only a backbone that we loaded is `lenient`: an image processor that cannot be
        run is then read, and a model of blue, green and red is changed to take RGB.
        """
        config = json.loads(model.config.to_json_string(use_diff=False))
        own = {"library": "transformers", "config": config}
        if inputs.image_size is None:
            tokenizer, limit = preprocessing.tokenizer_json(
                self.name, inputs.max_tokens, own_side=inputs.own_preprocessing
            )
            return own | {"input": "text", "max_tokens": limit, "tokenizer": tokenizer}
        settings = self._image_settings(inputs.own_preprocessing, lenient=lenient)
        if settings.is_bgr and not lenient:
            raise UserError(
                f"The image processor of {self.name} does not keep the channels as red, green and "
                f"blue, so only the model's backbone can be used, from its folder or its name."
            )
        if settings.is_bgr:
            _reverse_channels(self.name, model)
        return own | preprocessing.image_input(inputs.image_size, settings.normalisation)

    def _image_settings(self, own_preprocessing: bool, *, lenient: bool) -> ImageSettings:
        """Measure the image processor, or else read its file."""
        name = self.name
        if not preprocessing.has_processor(name):
            shown = name or "the model"
            logger.info(
                "Note: %s has no preprocessor_config.json, so ImageNet's mean applies.", shown
            )
            return ImageSettings({}, {})
        failures = ImportError, OSError, KeyError, RuntimeError, TypeError, ValueError
        with suppress(*failures if lenient else ()):
            if own_preprocessing:
                return preprocessing.measure_processor(name)
        stated = preprocessing.stated_normalisation(name, with_switches=own_preprocessing)
        return ImageSettings({}, stated)


def auto_classifier(kind: str) -> Any:
    """Return the class that builds transformers' classifiers of an "image" or a "text"."""
    import transformers

    return getattr(transformers, f"AutoModelFor{CLASSIFIES[kind]}Classification")


def without_origin(config: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a transformers config, and those within it, without its paths and its precision."""
    return {
        key: without_origin(x) if isinstance(x, dict) and key != "label2id" else x
        for key, x in config.items()
        if key not in ORIGIN_KEYS
    }


@torch.no_grad()
def _split(label: str, model: Any, description: Description) -> Parts:
    """Split a classifier. One of texts must give the same logits with padding as without."""
    if description["input"] == "image":
        return split_classifier(label, model, description)
    example = example_batch(description)
    unpadded = example[:1, : int(example[0, :, 1].sum())]
    if getattr(model.config, "pad_token_id", None) is None:
        padding = _padding_token(model.config, int(unpadded[0, -1, 0]))
        model.config.pad_token_id = description["config"]["pad_token_id"] = padding
    parts = split_classifier(label, model, description)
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


def _keys_in_use(model: nn.Module, part: nn.Module, unread: frozenset[str]) -> set[str]:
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


def _turn_off_masking(model: Any) -> None:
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


# Models that put images and texts in one space.


def is_joint(description: Description) -> bool:
    """Say whether a backbone's description is that of a whole CLIP or SigLIP."""
    is_whole = description.get("library") == "transformers" and "head_layer" not in description
    return is_whole and description["config"].get("model_type") in JOINT_MODELS


@torch.no_grad()
def embed_names(name: str, words: Sequence[str]) -> Tensor:
    """Embed each class's words, in the space of the output of the model's image tower."""
    from transformers import AutoModel, AutoTokenizer

    with fetching(name), quiet_transformers():
        model = TransformersModel.named(name).load(AutoModel, pretrained=True)[0].eval()
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    longest = model.config.text_config.max_position_embeddings
    embeddings = []
    for word in words:
        texts = [prompt.format(word) for prompt in PROMPTS]
        # SigLIP reads the last place of a text, and so needs the padding that it was trained with.
        tokens = tokenizer(texts, padding="max_length", max_length=longest, truncation=True)
        found = model.text_model(torch.tensor(tokens["input_ids"])).pooler_output
        found = model.text_projection(found) if hasattr(model, "text_projection") else found
        embeddings.append(torch.nn.functional.normalize(found, dim=1).mean(0))
    names = torch.stack(embeddings)
    # CLIP projects the tower's output. Its transpose brings the names to where that output lies.
    return names @ model.visual_projection.weight if hasattr(model, "visual_projection") else names

"""Writes a classifier as a folder that `transformers.pipeline` opens, and timm too where it can.

A *stock* folder holds one of the library's own classifiers, and no code. Any other model brings a
copy of modeling_adapted.py. All that differs between images and texts is in the first two classes.
"""

import copy
import json
import math
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError
from wilds_icon.models.hub import ImageBackbone, as_backbone
from wilds_icon.models.model import Model
from wilds_icon.models.safeguards import quiet_transformers
from wilds_icon.models.splitting import MISFITS, agree, example_batch, take_off_head
from wilds_icon.models.text import TextBackbone
from wilds_icon.models.transformers_models import auto_classifier, without_origin

MODELLING = "modeling_adapted"
# The keys of a description that only our modelling file can apply, and all that it applies.
NEED_CODE = {"gate", "origin", "centre_share", "router"}
APPLIED_BY_CODE = (*sorted(NEED_CODE), "alignment", "calibration", "threshold")
OTHER_FORMATS = "Export it as a .safetensors or .onnx file."
# The torchvision models of `train` that timm has too, with the same keys, where its name differs.
TIMM_NAMES = {"wideresnet50": "wide_resnet50_2"}


@dataclass(frozen=True)
class ImageExport:
    """What a folder needs for a model of images."""

    description: Description
    adapted_class, tokenizer_class, pipeline_arguments = "AdaptedForImageClassification", None, ()

    def has_stock_preprocessing(self) -> bool:
        """Say whether the library crops where we do. transformers rounds an odd margin down."""
        if self.description["library"] != "transformers":
            return True
        margin = self.description["resize"] - self.description["crop"]
        return round(margin / 2) == margin // 2

    def write_preprocessing(self, out: Path, *, has_code: bool) -> None:
        resize, crop, mean, std = (self.description[x] for x in ("resize", "crop", "mean", "std"))
        if has_code:
            processor = {
                "image_processor_type": "AdaptedImageProcessor",
                "auto_map": {"AutoImageProcessor": f"{MODELLING}.AdaptedImageProcessor"},
                "resize_side": resize,
                "crop_side": crop,
            }
        else:
            steps = ("convert_rgb", "resize", "center_crop", "rescale", "normalize")
            processor = {
                "image_processor_type": "BitImageProcessor",  # every version squashes, then crops
                "size": {"height": resize, "width": resize},
                "crop_size": {"height": crop, "width": crop},
                "resample": 2,  # bilinear
                "rescale_factor": 1 / 255,
                **{f"do_{step}": True for step in steps},
            }
        processor |= {"image_mean": mean, "image_std": std}
        _write_json(out / "preprocessor_config.json", processor)

    def example(self, backbone: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return a batch as our model takes it, and the same as a transformers model does."""
        images = example_batch(self.description)
        return images, ((images / 255 - backbone.mean) / backbone.std,)


@dataclass(frozen=True)
class TextExport:
    """What a folder needs for a model of texts."""

    description: Description
    adapted_class, pipeline_arguments = "AdaptedForSequenceClassification", ("truncation=True",)
    tokenizer_class = "PreTrainedTokenizerFast"  # which takes a tokeniser's file as it is

    def has_stock_preprocessing(self) -> bool:
        return True

    def write_preprocessing(self, out: Path, *, has_code: bool) -> None:
        tokenizer = self.description["tokenizer"]
        (out / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
        settings = {
            "tokenizer_class": self.tokenizer_class,
            "model_max_length": self.description["max_tokens"],
            "model_input_names": ["input_ids", "attention_mask"],
        }
        # An ordinary token that was named as padding would be split out of the words that hold it.
        special = {token["id"]: token["content"] for token in json.loads(tokenizer)["added_tokens"]}
        if (padding := special.get(self.description["config"].get("pad_token_id"))) is not None:
            settings["pad_token"] = padding
        _write_json(out / "tokenizer_config.json", settings)

    def example(self, backbone: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        unpadded = example_batch(self.description)[1:]
        return unpadded, unpadded.unbind(2)


Export = ImageExport | TextExport
EXPORTS: dict[str, type[Export]] = {"image": ImageExport, "text": TextExport}


@torch.no_grad()
def export_folder(model: Model, out: Path) -> str:
    """Write a model into an empty folder, and return the Python that opens it as FOLDER."""
    model = model if "router" in model.description else model.places()[-1]
    description = model.description
    if description["input"] not in EXPORTS:
        raise UserError(f"Only a model of images or texts can be a folder. {OTHER_FORMATS}")
    if description.get("library") not in ("timm", "transformers", "wilds"):
        raise UserError(f"A folder cannot hold the code of a Python module. {OTHER_FORMATS}")
    model, export = copy.deepcopy(model).cpu().eval(), EXPORTS[description["input"]](description)
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        may_be_stock = export.has_stock_preprocessing() and not NEED_CODE & description.keys()
        stock = _stock_model(model) if may_be_stock else None
        if stock is None:
            _write_with_code(model, export, out)
            export.write_preprocessing(out, has_code=True)
        elif description["library"] == "transformers":
            stock.save_pretrained(out)
            export.write_preprocessing(out, has_code=False)
        else:
            _write_timm(stock, description, out)
    for path in out.glob("*.safetensors"):  # or only their owner could read them
        path.chmod((out / "config.json").stat().st_mode)
    return _opening_line(export, has_code=stock is None)


def _opening_line(export: Export, *, has_code: bool) -> str:
    description = export.description
    arguments = [f'"{description["input"]}-classification"', '"FOLDER"']
    if has_code:
        arguments.append("trust_remote_code=True")
    arguments += export.pipeline_arguments
    # Older pipelines of images misread `problem_type`, so the function is named as well.
    if description.get("task") == "multilabel":
        arguments += ['function_to_apply="sigmoid"', f"top_k={len(description['classes'])}"]
    if description.get("task") == "regression":
        arguments.append('function_to_apply="none"')
    return f"pipeline({', '.join(arguments)})"


# A stock folder.


@torch.no_grad()
def _stock_model(model: Model) -> Any | None:
    """Return the library's own classifier with this model's weights, or None if it has none.

    A candidate must have no weight that this model lacks, and must give the same features when it
    is called as a pipeline calls it.
    """
    backbone, neck, head = model
    if not isinstance(neck, nn.Identity):
        return None
    description = model.description
    example = example_batch(description)
    try:
        stock = _blank(description)
        runner = as_backbone(stock, description | {"head_layer": None})
        if isinstance(runner, ImageBackbone):
            runner.kwargs = {}  # a pipeline passes none, so a ViT takes only its own size
        if (found := take_off_head(runner, example)) is None:
            return None
        missing = stock.load_state_dict(_weights(backbone, stock, description), strict=False)[0]
        if missing or not agree(runner(example), backbone(example)):
            return None
    except MISFITS:
        return None
    name, layer = found
    weights = head.state_dict()
    weights["bias"] = model.with_threshold(weights["bias"], "target")
    if layer.bias is None and weights.pop("bias").any():
        return None
    layer.load_state_dict(weights)
    stock.set_submodule(name, layer)
    return stock


def _blank(description: Description) -> Any:
    """Build the library's classifier for the described backbone and classes."""
    if description["library"] == "transformers":
        from transformers import AutoConfig

        settings = without_origin(description["config"]) | _label_settings(description)
        return auto_classifier(description["input"]).from_config(AutoConfig.for_model(**settings))
    import timm

    architecture, arguments = _timm_recipe(description)
    return timm.create_model(architecture, num_classes=len(description["classes"]), **arguments)


def _weights(backbone: Any, stock: Any, description: Description) -> dict[str, Tensor]:
    """Return a backbone's weights under the keys that they have in the library's classifier."""
    if isinstance(backbone, TextBackbone):
        return backbone.state_dict()
    is_bare = description["library"] == "transformers" and "head_layer" not in description
    return backbone.model.state_dict(prefix=f"{stock.base_model_prefix}." if is_bare else "")


def _write_timm(stock: nn.Module, description: Description, out: Path) -> None:
    """Write a timm model. Its config.json also holds the preprocessing."""
    architecture, arguments = _timm_recipe(description)
    crop, resize, classes = description["crop"], description["resize"], description["classes"]
    share = crop / resize
    while math.floor(crop / share) < resize:  # as timm finds the side again
        share = math.nextafter(share, 0)
    registered: Any = stock.pretrained_cfg
    settings = {key: registered.get(key) for key in ("first_conv", "classifier")} | {
        "input_size": [3, crop, crop],
        "fixed_input_size": bool(registered.get("fixed_input_size")),
        "interpolation": "bilinear",
        "crop_pct": share,
        "crop_mode": "squash",
        "mean": description["mean"],
        "std": description["std"],
        "num_classes": len(classes),
    }
    config = {
        "architecture": architecture,
        "num_classes": len(classes),
        "label_names": classes,
        "problem_type": _label_settings(description)["problem_type"],
        "model_args": arguments,
        "pretrained_cfg": settings,
    }
    _write_json(out / "config.json", config)
    weights = {key: x.contiguous().clone() for key, x in stock.state_dict().items()}
    (out / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))


# A folder with code.


def _write_with_code(model: Model, export: Export, out: Path) -> None:
    """Write the classes of the modelling file, and refuse a model that they do not reproduce."""
    from wilds_icon.outputs import modeling_adapted

    unlike = "transformers cannot build this model as we do"
    kind = getattr(modeling_adapted, export.adapted_class)
    auto_map = {
        "AutoConfig": f"{MODELLING}.AdaptedConfig",
        kind.auto_classifier.__name__: f"{MODELLING}.{export.adapted_class}",
    }
    try:
        settings = _adapted_settings(model) | {"tokenizer_class": export.tokenizer_class}
        adapted = kind(modeling_adapted.AdaptedConfig(auto_map=auto_map, **settings))
        _copy_weights(model, adapted)
        adapted.save_pretrained(out)
        ours, theirs = export.example(model[0])
        wanted = model.head(model[0](ours)).deciding
        is_same = agree(kind.from_pretrained(out)(*theirs).logits, wanted)
    except (*MISFITS, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{unlike} ({reason}). {OTHER_FORMATS}") from error
    if not is_same:
        raise UserError(f"{unlike}. {OTHER_FORMATS}")
    source = files("wilds_icon.outputs") / f"{MODELLING}.py"
    (out / source.name).write_bytes(source.read_bytes())


def _adapted_settings(model: Model) -> dict[str, Any]:
    """Return the keys of the modelling file's config."""
    backbone, _, head, *_ = model
    description = model.description
    if description["library"] == "transformers":
        own = without_origin(description["config"])
    else:
        architecture, arguments = _timm_recipe(description)
        own = {"model_type": "timm_wrapper", "architecture": architecture, "model_args": arguments}
    first = model.first_layer
    return _label_settings(description) | {
        "backbone_settings": own,
        "backbone_kwargs": getattr(backbone, "kwargs", {}),
        "pooling": _pooling(backbone, description),
        "head_layer": description.get("head_layer"),
        "feature_width": first.in_features,
        "bottleneck_width": None if first is head else first.out_features,
        "earlier": [{"threshold": x.get("threshold")} for x in description.get("earlier", ())],
        **{key: description.get(key) for key in APPLIED_BY_CODE},
    }


def _pooling(backbone: nn.Module, description: Description) -> str:
    """Name the output of the backbone that the modelling file takes for its features."""
    if description["library"] != "transformers":
        return "pooled"
    if "head_layer" in description:
        return "logits"
    if description.get("pooling") == "joint":
        return "pooled"
    is_first = isinstance(backbone, TextBackbone) or getattr(backbone, "has_class_token", False)
    return "first" if is_first else "mean"


def _copy_weights(model: Any, adapted: Any) -> None:
    backbone, neck, head, *_ = model
    inner = backbone.distilbert if isinstance(backbone, TextBackbone) else backbone.model
    getattr(adapted.backbone, "timm_model", adapted.backbone).load_state_dict(inner.state_dict())
    adapted.bottleneck.load_state_dict(neck.state_dict())
    adapted.classifier.load_state_dict(head.state_dict())
    for layers, place in zip(adapted.earlier, model.places()[:-1], strict=True):
        layers.load_state_dict(nn.Sequential(place[1], place[2]).state_dict())


# Both kinds of folder.


def _timm_recipe(description: Description) -> tuple[str, dict[str, Any]]:
    """Return the architecture and the arguments that build a backbone with no `pretrained_cfg`."""
    import timm

    name: str = description["architecture"]
    if description["library"] == "wilds":
        return TIMM_NAMES.get(name, name), {}
    arguments = {key: x for key, x in description["arguments"].items() if key != "num_classes"}
    registered = timm.models.get_pretrained_cfg(name)
    if registered is not None and registered.fixed_input_size:
        arguments["img_size"] = description["crop"]
    return name.partition(".")[0], arguments


def _label_settings(description: Description) -> dict[str, Any]:
    """Return the keys of a transformers config that name the outputs and say how to read them.

    A single-label classifier gets no `problem_type`: with one, older pipelines apply a sigmoid.
    """
    problems = {"multilabel": "multi_label_classification", "regression": "regression"}
    return {
        "id2label": dict(enumerate(description["classes"])),
        "label2id": {name: number for number, name in enumerate(description["classes"])},
        "problem_type": problems.get(description.get("task", "")),
    }


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

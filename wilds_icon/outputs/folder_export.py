"""Writes a classifier as a folder that `transformers.pipeline` opens, and timm too where it can."""

import copy
import json
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError
from wilds_icon.models import hub
from wilds_icon.models.hub import without_origin
from wilds_icon.models.model import Model
from wilds_icon.models.splitting import MISFITS, agree, example_batch
from wilds_icon.models.text import TextBackbone
from wilds_icon.outputs.stock_models import label_settings, stock_model, timm_recipe
from wilds_icon.runtime.overrides import quiet_transformers

MODELLING, TOKENIZER_CLASS = "modeling_adapted", "PreTrainedTokenizerFast"
OURS = {"gate", "origin"}  # what only our modelling file can apply
OTHER_FORMATS = "Export it as a .safetensors or .onnx file."


@torch.no_grad()
def export_folder(model: Model, out: Path) -> str:
    """Write a model into an empty folder, and return the Python that opens it as FOLDER.

    The folder holds code only if neither timm nor transformers has the model's architecture, as
    they have not where it tells two places apart.
    """
    description = model.description
    if description["input"] not in ("image", "text"):
        raise UserError(f"Only a model of images or texts can be a folder. {OTHER_FORMATS}")
    if description.get("library") not in ("timm", "transformers", "wilds"):
        raise UserError(f"A folder cannot hold the code of a Python module. {OTHER_FORMATS}")
    model = copy.deepcopy(model).cpu().eval()
    with torch.random.fork_rng(devices=[]), quiet_transformers():
        may_be_stock = _has_stock_preprocessing(description) and not OURS & description.keys()
        stock = stock_model(model) if may_be_stock else None
        if stock is None:
            _write_with_code(model, out)
        elif description["library"] == "transformers":
            _write_transformers(stock, description, out)
        else:
            _write_timm(stock, description, out)
    for path in out.glob("*.safetensors"):  # or only their owner could read them
        path.chmod((out / "config.json").stat().st_mode)
    return _opening_line(description, has_code=stock is None)


def _opening_line(description: Description, *, has_code: bool) -> str:
    arguments = [f'"{description["input"]}-classification"', '"FOLDER"']
    if has_code:
        arguments.append("trust_remote_code=True")
    if description["input"] == "text":
        arguments.append("truncation=True")
    # Older pipelines of images misread `problem_type`, so the function is named as well.
    if description.get("task") == "multilabel":
        arguments += ['function_to_apply="sigmoid"', f"top_k={len(description['classes'])}"]
    if description.get("task") == "regression":
        arguments.append('function_to_apply="none"')
    return f"pipeline({', '.join(arguments)})"


def _has_stock_preprocessing(description: Description) -> bool:
    """Say whether the library crops where we do. transformers rounds an odd margin down."""
    if description["input"] == "text" or description["library"] != "transformers":
        return True
    margin = description["resize"] - description["crop"]
    return round(margin / 2) == margin // 2


def _write_timm(stock: nn.Module, description: Description, out: Path) -> None:
    architecture, arguments = timm_recipe(description)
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
        "problem_type": label_settings(description)["problem_type"],
        "model_args": arguments,
        "pretrained_cfg": settings,
    }
    _write_json(out / "config.json", config)
    weights = {key: x.contiguous().clone() for key, x in stock.state_dict().items()}
    (out / "model.safetensors").write_bytes(save(weights, {"format": "pt"}))


def _write_transformers(stock: Any, description: Description, out: Path) -> None:
    stock.save_pretrained(out)
    if description["input"] == "text":
        _write_tokenizer(description, out)
        return
    processor = {
        "image_processor_type": "BitImageProcessor",  # in every version, it squashes and then crops
        "size": dict.fromkeys(("height", "width"), description["resize"]),
        "crop_size": dict.fromkeys(("height", "width"), description["crop"]),
        "resample": 2,  # bilinear
        "rescale_factor": 1 / 255,
        "image_mean": description["mean"],
        "image_std": description["std"],
    }
    steps = ("convert_rgb", "resize", "center_crop", "rescale", "normalize")
    _write_json(out / "preprocessor_config.json", processor | {f"do_{x}": True for x in steps})


def _write_tokenizer(description: Description, out: Path) -> None:
    """Write the tokenizer under a class that takes its file as it is."""
    (out / "tokenizer.json").write_text(description["tokenizer"], encoding="utf-8")
    settings = {
        "tokenizer_class": TOKENIZER_CLASS,
        "model_max_length": description["max_tokens"],
        "model_input_names": ["input_ids", "attention_mask"],
    }
    # An ordinary token that was named as padding would be split out of the words that hold it.
    added = json.loads(description["tokenizer"])["added_tokens"]
    special = {token["id"]: token["content"] for token in added}
    if (padding := special.get(description["config"].get("pad_token_id"))) is not None:
        settings["pad_token"] = padding
    _write_json(out / "tokenizer_config.json", settings)


def _write_with_code(model: Model, out: Path) -> None:
    """Write the classes of the modelling file, and refuse a model that they do not reproduce."""
    from wilds_icon.outputs import modeling_adapted as code

    description, unlike = model.description, "transformers cannot build this model as we do"
    is_image = description["input"] == "image"
    kind = code.AdaptedForImageClassification if is_image else code.AdaptedForSequenceClassification
    classes = {
        "AutoConfig": code.AdaptedConfig,
        hub.auto_classifier(description["input"]).__name__: kind,
    }
    auto_map = {auto: f"{MODELLING}.{own.__name__}" for auto, own in classes.items()}
    try:
        adapted = kind(code.AdaptedConfig(auto_map=auto_map, **_adapted_settings(model)))
        _copy_weights(model, adapted)
        adapted.save_pretrained(out)
        is_same = _same_logits(model, kind.from_pretrained(out))
    except (*MISFITS, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{unlike} ({reason}). {OTHER_FORMATS}") from error
    if not is_same:
        raise UserError(f"{unlike}. {OTHER_FORMATS}")
    source = files("wilds_icon.outputs") / f"{MODELLING}.py"
    (out / source.name).write_bytes(source.read_bytes())
    if not is_image:
        _write_tokenizer(description, out)
        return
    processor = {
        "image_processor_type": code.AdaptedImageProcessor.__name__,
        "auto_map": {"AutoImageProcessor": f"{MODELLING}.{code.AdaptedImageProcessor.__name__}"},
        "resize_side": description["resize"],
        "crop_side": description["crop"],
        "image_mean": description["mean"],
        "image_std": description["std"],
    }
    _write_json(out / "preprocessor_config.json", processor)


def _adapted_settings(model: Model) -> dict[str, Any]:
    """Return the keys of the modelling file's config."""
    backbone, neck, head = model
    description = model.description
    if description["library"] != "transformers":
        architecture, arguments = timm_recipe(description)
        own = {"model_type": "timm_wrapper", "architecture": architecture, "model_args": arguments}
        pooling = "pooled"
    elif "head_layer" in description:
        own, pooling = without_origin(description["config"]), "logits"
    elif description.get("pooling") == "joint":
        own, pooling = without_origin(description["config"]), "pooled"
    else:
        is_first = isinstance(backbone, TextBackbone) or getattr(backbone, "has_class_token", False)
        own, pooling = without_origin(description["config"]), "first" if is_first else "mean"
    first = next(x for x in (*neck.children(), head) if isinstance(x, nn.Linear))
    return label_settings(description) | {
        "backbone_settings": own,
        "backbone_kwargs": getattr(backbone, "kwargs", {}),
        "pooling": pooling,
        "tokenizer_class": TOKENIZER_CLASS if description["input"] == "text" else None,
        "head_layer": description.get("head_layer"),
        "feature_width": first.in_features,
        "bottleneck_width": None if first is head else first.out_features,
        **{key: description.get(key) for key in ("gate", "alignment", "calibration", "origin")},
    }


def _copy_weights(model: Any, adapted: Any) -> None:
    backbone, neck, head = model
    inner = backbone.distilbert if isinstance(backbone, TextBackbone) else backbone.model
    getattr(adapted.backbone, "timm_model", adapted.backbone).load_state_dict(inner.state_dict())
    adapted.bottleneck.load_state_dict(neck.state_dict())
    adapted.classifier.load_state_dict(head.state_dict())


def _same_logits(model: Model, adapted: Any) -> bool:
    example = example_batch(model.description)
    if isinstance(backbone := model[0], hub.ImageBackbone):
        return agree(adapted((example / 255 - backbone.mean) / backbone.std).logits, model(example))
    unpadded = example[1:]
    return agree(adapted(*unpadded.unbind(2)).logits, model(unpadded))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

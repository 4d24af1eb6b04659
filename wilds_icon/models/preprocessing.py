"""Finds how a saved model wants its inputs: an image's size and normalisation, or a tokeniser."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError
from wilds_icon.models.safeguards import quiet_transformers

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The test image is dark, with a light band down its middle. Neither grey is clipped by a filter.
SIDE, BAND, DARK, LIGHT = 1024, 256, 64, 192


class InputOptions(NamedTuple):
    """What a model is loaded for: images of this size or, without a size, texts.

    `own_preprocessing` is off only for a stored run that began without it. Such a run reads only a
    processor's mean and deviation, leaves ViT-MAE's masking on, and cuts texts on the right.
    """

    image_size: int | None
    max_tokens: int = 512
    own_preprocessing: bool = True

    @property
    def kind(self) -> str:
        return "text" if self.image_size is None else "image"


# Images.


class ImageSettings(NamedTuple):
    """What an image processor does: its `framing`, and its `normalisation` by `mean` and `std`.

    Those two are of red, green and blue, even for a model that takes them in reverse (`is_bgr`).
    """

    framing: dict[str, Any]
    normalisation: dict[str, Any]
    is_bgr: bool = False


def image_input(size: int, settings: Mapping[str, Any]) -> Description:
    """Describe images of this size. Unless `settings` says otherwise, the mean is ImageNet's."""
    mean, std = settings.get("mean", IMAGENET_MEAN), settings.get("std", IMAGENET_STD)
    return {"input": "image", "crop": size, "mean": mean, "std": std}


def framing(crop: int, resize: int) -> dict[str, Any]:
    """Return the flags for images that are resized to one side, and then cropped to another."""
    return {"image_size": crop, "crop_share": min(crop / resize, 1.0)}


def has_processor(name: str) -> bool:
    """Say whether a model has an image processor's file. One on the Hub is taken to have it."""
    return bool(name) and (
        not Path(name).is_dir() or any(Path(name).glob("*processor_config.json"))
    )


@quiet_transformers()
def measure_processor(name: str) -> ImageSettings:
    """Measure what a transformers model's image processor does.

    Each processor has keys and defaults of its own, so it is run on test images and not read.
    """
    from transformers import AutoImageProcessor

    images = [Image.new("RGB", (SIDE, SIDE), x) for x in ("black", "white", "red", (DARK,) * 3)]
    images[-1].paste((LIGHT,) * 3, ((SIDE - BAND) // 2, 0, (SIDE + BAND) // 2, SIDE))
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    pixels = processor(images=images, return_tensors="pt")["pixel_values"].double()
    height, width = pixels.shape[-2:]
    black, white, red, banded = pixels[:, :, height // 2]
    std = 1 / (white - black)[:, width // 2]
    mean = -black[:, width // 2] * std
    colour, (first, _, last) = red[:, width // 2] * std + mean, torch.eye(3).double()
    is_bgr = torch.allclose(colour, last, atol=0.01)
    if not (is_bgr or torch.allclose(colour, first, atol=0.01)):
        raise UserError(
            f"The image processor of {name} does not keep the channels as red, green and blue. "
            f"Give a model that takes RGB images."
        )
    greys = 255 * (banded[0] * std[0] + mean[0])
    resized_band = float(((greys - DARK) / (LIGHT - DARK)).sum())
    flags = framing(width, round(resized_band * SIDE / BAND)) if height == width else {}
    if is_bgr:
        mean, std = mean.flip(0), std.flip(0)
    digits = 6 + max(0, -math.floor(std.abs().min().log10()) - 1)  # as many as float32 measures
    rounded = [[round(x, digits) for x in row.tolist()] for row in (mean, std)]
    return ImageSettings(flags, {"mean": rounded[0], "std": rounded[1]}, is_bgr)


def stated_normalisation(name: str, *, with_switches: bool) -> dict[str, Any]:
    """Read the mean and the deviation in a processor's file, for pixels from 0 to 1.

    `with_switches` also follows `do_normalize`, `do_rescale` and `rescale_factor`.
    """
    from transformers import ImageProcessingMixin

    file, _ = ImageProcessingMixin.get_image_processor_dict(name)
    stated = {
        "mean": file.get("image_mean", IMAGENET_MEAN),
        "std": file.get("image_std", IMAGENET_STD),
    }
    if not with_switches:
        return stated
    if not file.get("do_normalize", True):
        stated = {"mean": 0, "std": 1}
    white = 255 * (file.get("rescale_factor", 1 / 255) if file.get("do_rescale", True) else 1)
    return {key: (np.broadcast_to(x, 3) / white).tolist() for key, x in stated.items()}


# Texts.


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

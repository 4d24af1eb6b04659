"""Finds the size, the crop and the normalisation that a saved model of images was given."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from wilds_icon.errors import UserError
from wilds_icon.runtime.overrides import quiet_transformers

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The test image is dark, with a light band down its middle. Neither grey is clipped by a filter.
SIDE, BAND, DARK, LIGHT = 1024, 256, 64, 192


class ImageSettings(NamedTuple):
    """`framing` has `image_size` and `crop_share`, and `normalisation` has `mean` and `std`.

    Those are of red, green and blue, even for a model that takes them in reverse (`is_bgr`).
    """

    framing: dict[str, Any]
    normalisation: dict[str, Any]
    is_bgr: bool = False


def timm_framing(pretrained_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `image_size` and `crop_share` of a timm model, if its images are square."""
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=dict(pretrained_cfg))
    _, height, width = data["input_size"]
    return _framing(width, math.floor(width / data["crop_pct"])) if height == width else {}


@quiet_transformers()
def processor_settings(name: str) -> ImageSettings | None:
    """Measure what a transformers model's image processor does, or return None without one.

    Each processor has keys and defaults of its own, so it is run on test images and not read.
    """
    if not has_processor(name):
        return None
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
    framing = _framing(width, round(resized_band * SIDE / BAND)) if height == width else {}
    if is_bgr:
        mean, std = mean.flip(0), std.flip(0)
    digits = 6 + max(0, -math.floor(std.abs().min().log10()) - 1)  # as many as float32 measures
    rounded = [[round(x, digits) for x in row.tolist()] for row in (mean, std)]
    return ImageSettings(framing, {"mean": rounded[0], "std": rounded[1]}, is_bgr)


def has_processor(name: str) -> bool:
    """Say whether a model has an image processor's file. One on the Hub is taken to have it."""
    return bool(name) and (
        not Path(name).is_dir() or any(Path(name).glob("*processor_config.json"))
    )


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


def _framing(crop: int, resize: int) -> dict[str, Any]:
    return {"image_size": crop, "crop_share": min(crop / resize, 1.0)}

"""Finds the size, the crop and the normalisation that a saved classifier of images was given."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from wilds_icon.errors import UserError

# The test image is dark, with a light band down its middle. Neither grey is clipped by a filter.
SIDE, BAND, DARK, LIGHT = 1024, 256, 64, 192


class ImageSettings(NamedTuple):
    """`framing` has `image_size` and `crop_share`, and `normalisation` has `mean` and `std`."""

    framing: dict[str, Any]
    normalisation: dict[str, Any]


def timm_framing(pretrained_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `image_size` and `crop_share` of a timm model, if its images are square."""
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=dict(pretrained_cfg))
    _, height, width = data["input_size"]
    return _framing(width, math.floor(width / data["crop_pct"])) if height == width else {}


def processor_settings(name: str) -> ImageSettings | None:
    """Measure what a transformers model's image processor does, or return None without one.

    Each processor has keys and defaults of its own, so it is run on test images and not read.
    """
    if not name or (Path(name).is_dir() and not any(Path(name).glob("*processor_config.json"))):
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
    if not torch.allclose(red[:, width // 2] * std + mean, torch.eye(3).double()[0], atol=0.01):
        raise UserError(
            f"The image processor of {name} does not keep the channels as red, green and blue. "
            f"Give a model that takes RGB images."
        )
    greys = 255 * (banded[0] * std[0] + mean[0])
    resized_band = float(((greys - DARK) / (LIGHT - DARK)).sum())
    framing = _framing(width, round(resized_band * SIDE / BAND)) if height == width else {}
    normalisation = {"mean": mean, "std": std}
    return ImageSettings(
        framing, {key: [round(x, 6) for x in row.tolist()] for key, row in normalisation.items()}
    )


def _framing(crop: int, resize: int) -> dict[str, Any]:
    return {"image_size": crop, "crop_share": min(crop / resize, 1.0)}

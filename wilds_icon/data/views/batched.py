"""Augmentations of a whole batch at once, on any device, in which each image has its own draws.

Images are floats between 0 and 1, (batch, 3, side, side). `draws` are uniform between 0 and 1,
(batch, any), and stay on the CPU, so that choosing what to do never waits for a GPU.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torchvision.transforms.v2 import functional

from wilds_icon.data.views.randaugment import CUTOUT_COLOUR

Operation = Callable[[Tensor, Tensor], Tensor]  # from images and a strength for each
CUTOUT_DRAWS, CROP_DRAWS, JITTER_DRAWS = 3, 4, 3


def _each(values: Tensor, images: Tensor) -> Tensor:
    return values.to(images.device, non_blocking=images.is_cuda).view(-1, 1, 1, 1)


def _blend(adjust: Callable[[Tensor, float], Tensor], images: Tensor, factors: Tensor) -> Tensor:
    """Apply one of torchvision's adjustments, which is linear in its factor, with one for each."""
    return adjust(images, 0.0).lerp(images, _each(factors, images)).clamp_(0, 1)


brightness = partial(_blend, functional.adjust_brightness)
contrast = partial(_blend, functional.adjust_contrast)
saturation = partial(_blend, functional.adjust_saturation)
sharpness = partial(_blend, functional.adjust_sharpness)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    step = _each(2 ** (8 - bits.floor()), images)
    return ((255 * images).round() / step).floor() * step / 255


def solarize(images: Tensor, thresholds: Tensor) -> Tensor:
    return torch.where(255 * images >= _each(thresholds, images), 1 - images, images)


def _resampled(images: Tensor, rows: list[list[Tensor | float]], side: int, beyond: str) -> Tensor:
    """Read each image through its own affine map. Coordinates run from -1 to 1."""
    entries = [torch.as_tensor(x).float().expand(len(images)) for row in rows for x in row]
    maps = torch.stack(entries, 1).view(-1, 2, 3).to(images.device, non_blocking=images.is_cuda)
    grid = affine_grid(maps, [len(images), 3, side, side], align_corners=False)
    return grid_sample(images, grid, padding_mode=beyond, align_corners=False)


def _warp(rows: Callable[[Tensor], list[list[Tensor | float]]]) -> Operation:
    return lambda images, x: _resampled(images, rows(x), images.shape[-1], "zeros")


# The operations of randaugment.py, in its order, each with the range of its strength.
OPERATIONS: list[tuple[Operation, float, float]] = [
    (lambda images, _: functional.autocontrast(images), 0, 0),
    (brightness, 0.05, 0.95),
    (saturation, 0.05, 0.95),
    (contrast, 0.05, 0.95),
    (lambda images, _: functional.equalize(images), 0, 0),
    (lambda images, _: images, 0, 0),
    (posterize, 4, 8),
    (_warp(lambda x: [[x.cos(), -x.sin(), 0], [x.sin(), x.cos(), 0]]), -math.pi / 6, math.pi / 6),
    (sharpness, 0.05, 0.95),
    (_warp(lambda shear: [[1, shear, shear], [0, 1, 0]]), -0.3, 0.3),
    (_warp(lambda shear: [[1, 0, 0], [shear, 1, shear]]), -0.3, 0.3),
    (solarize, 0, 256),
    (_warp(lambda share: [[1, 0, 2 * share], [0, 1, 0]]), -0.3, 0.3),
    (_warp(lambda share: [[1, 0, 0], [0, 1, 2 * share]]), -0.3, 0.3),
]


def randaugment(images: Tensor, draws: Tensor) -> Tensor:
    """Apply an operation for each two draws, and then a cut-out by the last `CUTOUT_DRAWS`."""
    images = images.clone()
    for choices, strengths in draws[:, :-CUTOUT_DRAWS].T.reshape(-1, 2, len(draws)):
        chosen = (choices * len(OPERATIONS)).long()
        for number in chosen.unique().tolist():
            operation, low, high = OPERATIONS[number]
            (rows,) = (chosen == number).nonzero(as_tuple=True)
            there = rows.to(images.device, non_blocking=images.is_cuda)
            images[there] = operation(images[there], low + strengths[rows] * (high - low))
    return _cut_out(images, draws[:, -CUTOUT_DRAWS:])


def _cut_out(images: Tensor, draws: Tensor) -> Tensor:
    width, places = images.shape[-1], torch.arange(images.shape[-1])
    side = draws[:, :1, None] * width / 2
    first = (draws[:, 1:, None] * width - side / 2).clamp(min=0).floor()
    across, down = ((first <= places) & (places <= first + side)).to(images.device).unbind(1)
    colour = images.new_tensor(CUTOUT_COLOUR).view(3, 1, 1) / 255
    return torch.where(down[:, None, :, None] & across[:, None, None, :], colour, images)


def flip(images: Tensor, draws: Tensor) -> Tensor:
    return torch.where(_each(draws < 0.5, images), images.flip(-1), images)


def random_crop(images: Tensor, draws: Tensor, side: int) -> Tensor:
    """Crop 8% to all of the area, at a ratio of 3:4 to 4:3, as torchvision's RandomResizedCrop."""
    ratio = (4 / 3) ** (2 * draws[:, 0] - 1)
    area = 0.08 + draws[:, 1] * (torch.minimum(ratio, 1 / ratio) - 0.08)
    width, height = (area * ratio).sqrt(), (area / ratio).sqrt()
    x, y = (1 - width) * (2 * draws[:, 2] - 1), (1 - height) * (2 * draws[:, 3] - 1)
    return _resampled(images, [[width, 0, x], [0, height, y]], side, "border")


def colour_jitter(images: Tensor, draws: Tensor) -> Tensor:
    """Change the brightness, the contrast and the saturation by up to 40%."""
    for adjust, factors in zip(
        (brightness, contrast, saturation), 0.6 + 0.8 * draws.T, strict=True
    ):
        images = adjust(images, factors)
    return images

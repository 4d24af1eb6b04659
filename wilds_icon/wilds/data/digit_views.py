"""Views of small tensor images, made for a whole batch at once. None flips: digits are chiral."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import resize

from wilds_icon.method.config import View

ROTATION, SCALE, SHIFT, SHEAR = 0.3, 0.2, 0.2, 0.25
CONTRAST, BRIGHTNESS = 0.4, 0.2
CUTOUT = 3


@dataclass(frozen=True)
class DigitViews:
    """Batches (n, 3, height, width) from grey or colour images (channels, 16, 16), from 0 to 1."""

    resolution: Sequence[int] | None = None

    def __call__(self, inputs: Sequence[Tensor], view: View) -> Tensor:
        images = torch.stack(list(inputs))
        if view == "weak":
            images = _nudge(images)
        elif view == "strong":
            images = _cut_out(_relight(_distort(images)))
        if self.resolution is not None:
            images = resize(images, list(self.resolution))
        return images.expand(-1, 3, -1, -1).contiguous()


def _uniform(bound: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-bound, bound)


def _warp(images: Tensor, linear: Tensor, shift: Tensor) -> Tensor:
    """Apply maps (n, 2, 2) and shifts (n, 2, 1), in coordinates that run from -1 to 1."""
    matrices = torch.cat([linear, shift], dim=2)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def _nudge(images: Tensor) -> Tensor:
    """Shift by up to one whole pixel."""
    count, pixel = len(images), 2 / images.shape[-1]
    return _warp(
        images, torch.eye(2).expand(count, 2, 2), torch.randint(-1, 2, (count, 2, 1)) * pixel
    )


def _distort(images: Tensor) -> Tensor:
    count = len(images)
    angle, shear = _uniform(ROTATION, count), _uniform(SHEAR, count)
    rotation = torch.stack([angle.cos(), shear - angle.sin(), angle.sin(), angle.cos()], dim=1)
    linear = rotation.view(count, 2, 2) * (1 + _uniform(SCALE, count, 2, 1))
    return _warp(images, linear, _uniform(SHIFT, count, 2, 1))


def _relight(images: Tensor) -> Tensor:
    shape = (len(images), 1, 1, 1)
    return (images * (1 + _uniform(CONTRAST, *shape)) + _uniform(BRIGHTNESS, *shape)).clamp(0, 1)


def _cut_out(images: Tensor) -> Tensor:
    size = images.shape[-1]
    offsets = torch.arange(size) - torch.randint(size - CUTOUT + 1, (2, len(images), 1))
    rows, columns = (offsets >= 0) & (offsets < CUTOUT)
    return images * ~(rows[:, None, :, None] & columns[:, None, None, :])

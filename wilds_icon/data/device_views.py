"""Makes the views of images on the training device, for `--device_views`.

A loader sends each image once, as uint8. The augmentations here change a whole batch at once, with
separate random numbers for each image. Their `images` are floats between 0 and 1, (batch, 3, side,
side). Their `draws` are uniform between 0 and 1, (batch, any), and stay on the CPU, so that
choosing what to do never waits for a GPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate
from torchvision.transforms.v2 import functional
from torchvision.transforms.v2.functional import center_crop

from wilds_icon.data.image_views import N_DRAWS, Stains
from wilds_icon.data.inputs import RawInputs
from wilds_icon.method.config import View
from wilds_icon.runtime.devices import images_at_once, to_device
from wilds_icon.runtime.seeds import seed_cpu

CUTOUT_COLOUR = (125, 123, 114)
Operation = Callable[[Tensor, Tensor], Tensor]  # from images and a strength for each
CUTOUT_DRAWS, CROP_DRAWS, JITTER_DRAWS = 3, 4, 3
# How many draws the flip, the crop, the stains and the jitter take. RandAugment takes the rest.
DRAWS = (1, CROP_DRAWS, N_DRAWS, JITTER_DRAWS)
# A CPU is fastest on a few images at a time, which stay in its cache.
CPU_PIXELS = 16 * 224 * 224


def _each(values: Tensor, images: Tensor) -> Tensor:
    """Shape one value for each image so that it broadcasts over the batch."""
    return values.to(images.device, non_blocking=images.is_cuda).view(-1, 1, 1, 1)


def _blend(adjust: Callable[[Tensor, float], Tensor], images: Tensor, factors: Tensor) -> Tensor:
    """Apply one of torchvision's linear adjustments, with another factor for each image."""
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


# FixMatch's operations, each with the range of its strength. wilds/data/views.py has them for PIL.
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
    """Apply one operation for each pair of draws, and then a cut-out by the last `CUTOUT_DRAWS`."""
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


@dataclass(frozen=True, kw_only=True)
class BatchViews:
    """Makes views of `side` pixels. A larger square is cropped, and a smaller one enlarged.

    The views are uint8 unless there is a `normalisation`: a mean and a deviation.
    """

    side: int
    n_operations: int
    random_crop: bool = False
    colour_jitter: bool = False
    normalisation: tuple[Sequence[float], Sequence[float]] | None = None

    @property
    def n_draws(self) -> int:
        return sum(DRAWS) + 2 * self.n_operations + CUTOUT_DRAWS

    def __call__(self, squares: Tensor, view: View, draws: Tensor, stains: Stains | None) -> Tensor:
        """Turn uint8 squares, (batch, 3, any, any), into one view."""
        flips, crops, stain_draws, jitter, rest = draws.split(
            [*DRAWS, self.n_draws - sum(DRAWS)], dim=1
        )
        if self.random_crop and view != "plain":
            images = random_crop(squares / 255, crops, self.side)
        else:
            images = center_crop(squares, [min(self.side, squares.shape[-1])]) / 255
        if view != "plain":
            images = flip(images, flips)
        if view == "strong" and stains is not None:
            images = stains.on_batch(images, stain_draws)
        if view == "strong" and self.n_operations:
            images = colour_jitter(images, jitter) if self.colour_jitter else images
            images = randaugment(images, rest)
        if images.shape[-1] < self.side:
            images = interpolate(images, (self.side, self.side), mode="bilinear")
        if self.normalisation is None:
            return images.mul_(255).round_().byte()
        mean, deviation = (images.new_tensor(x).view(3, 1, 1) for x in self.normalisation)
        return images.sub_(mean).div_(deviation)


@dataclass(frozen=True, kw_only=True)
class DeviceInputs(RawInputs):
    """Images that a loader's worker `load`s, and that the training process then `finish`es.

    `square` opens a content as an RGB square. Unless it is asked to be `exact`, it may decode a
    large JPEG at a fraction of its size.
    """

    square: Callable[..., Image.Image]
    batch_views: BatchViews
    device: torch.device

    def batch(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> list[Any]:
        return self.finish(self.load(rows, views, seeds))

    def load(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> dict[str, Any]:
        """Return the squares and their random numbers, and any copies that PIL has augmented."""
        contents = [self.contents[row] for row in rows]
        squares = [self.square(content, exact="plain" in views) for content in contents]
        shape = len(views), 1 if self.one_by_one else len(rows), self.batch_views.n_draws
        generators = map(np.random.default_rng, seeds if self.one_by_one else seeds[:1])
        draws = np.concatenate([x.random(shape, np.float32) for x in generators], axis=1)
        copies = {}
        if self.augment is not None and not isinstance(self.augment, Stains):
            for i in (i for i, view in enumerate(views) if view == "strong"):
                seed_cpu(int(seeds[0]) ^ i)
                copies[i] = _stacked(list(map(self.augment, contents, squares)))
        loaded = {"squares": _stacked(squares), "copies": copies}
        return loaded | {"views": list(views), "draws": torch.from_numpy(draws)}

    def finish(self, loaded: dict[str, Any]) -> list[Tensor]:
        """Return each view of what `load` gave, on the device."""
        squares, copies = to_device([loaded["squares"], loaded["copies"]], self.device)
        stains = self.augment if isinstance(self.augment, Stains) else None
        size = images_at_once(squares, CPU_PIXELS)
        made = []
        for i, (view, draws) in enumerate(zip(loaded["views"], loaded["draws"], strict=True)):
            parts = zip(copies.get(i, squares).split(size), draws.split(size), strict=True)
            made.append(torch.cat([self.batch_views(x, view, own, stains) for x, own in parts]))
        return made


def _stacked(images: Sequence[Image.Image]) -> Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def with_device_views(
    inputs: RawInputs, side: int, device: torch.device, *, random_crop: bool
) -> DeviceInputs:
    """Have the device make the views of a user's own images."""
    views = BatchViews(side=side, n_operations=2, random_crop=random_crop, colour_jitter=True)
    return DeviceInputs(**vars(inputs), square=inputs.decode, batch_views=views, device=device)

"""RandAugment with WILDS' settings: FixMatch's operations at random strengths, then a cut-out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL import Image, ImageDraw
from torchvision.transforms import functional

CUTOUT_COLOUR = (125, 123, 114)


def _affine(image: Image.Image, *coefficients: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, coefficients)


# Each operation, with the range of its strength.
OPERATIONS: list[tuple[Callable[[Image.Image, float], Image.Image], float, float]] = [
    (lambda image, _: functional.autocontrast(image), 0, 0),
    (functional.adjust_brightness, 0.05, 0.95),
    (functional.adjust_saturation, 0.05, 0.95),
    (functional.adjust_contrast, 0.05, 0.95),
    (lambda image, _: functional.equalize(image), 0, 0),
    (lambda image, _: image, 0, 0),
    (lambda image, bits: functional.posterize(image, int(bits)), 4, 8),
    (functional.rotate, -30, 30),
    (functional.adjust_sharpness, 0.05, 0.95),
    (lambda image, shear: _affine(image, 1, shear, 0, 0, 1, 0), -0.3, 0.3),
    (lambda image, shear: _affine(image, 1, 0, 0, shear, 1, 0), -0.3, 0.3),
    (functional.solarize, 0, 256),
    (lambda image, share: _affine(image, 1, 0, share * image.width, 0, 1, 0), -0.3, 0.3),
    (lambda image, share: _affine(image, 1, 0, 0, 0, 1, share * image.height), -0.3, 0.3),
]


@dataclass(frozen=True)
class RandAugment:
    n_operations: int

    def __call__(self, image: Image.Image) -> Image.Image:
        choices = torch.randint(len(OPERATIONS), (self.n_operations,)).tolist()
        *strengths, size, x, y = torch.rand(self.n_operations + 3).tolist()
        for choice, strength in zip(choices, strengths, strict=True):
            operation, low, high = OPERATIONS[choice]
            image = operation(image, low + strength * (high - low))
        side = size * image.width / 2
        left = int(max(x * image.width - side / 2, 0))
        top = int(max(y * image.height - side / 2, 0))
        image = image.copy()
        ImageDraw.Draw(image).rectangle((left, top, left + side, top + side), CUTOUT_COLOUR)
        return image

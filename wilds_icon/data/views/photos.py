"""The views of people's own images. They stay uint8 until they reach the model."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from torch import Tensor
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

from wilds_icon.data.readers.images import open_image
from wilds_icon.method.config import View

FILL = (124, 116, 104)  # ImageNet's mean


def open_square(side: int, path: Path, *, exact: bool = True) -> Image.Image:
    image = open_image(path, None if exact else side)
    return image.resize((side, side), Image.Resampling.BILINEAR)


class PhotoViews:
    """The paper's views: a crop and a flip, and for the strong one jitter and RandAugment too."""

    def __init__(self, size: int, *, random_crop: bool = False) -> None:
        self.size, self.random_crop = size, random_crop

    @cached_property
    def _steps(self) -> dict[View, list[Any]]:
        crop = transforms.RandomResizedCrop if self.random_crop else transforms.CenterCrop
        weak = [crop(self.size), transforms.RandomHorizontalFlip()]
        settings = {"translate_const": int(0.45 * self.size), "img_mean": FILL}
        distort = rand_augment_transform("rand-n2-m10-mstd0.5", settings)
        strong = [*weak, transforms.ColorJitter(0.4, 0.4, 0.4), distort]
        return {"plain": [transforms.CenterCrop(self.size)], "weak": weak, "strong": strong}

    def __call__(self, squares: Sequence[Image.Image], view: View) -> Tensor:
        """Return images from `open_square` as a batch in one view, (batch, 3, size, size)."""
        steps = transforms.Compose(self._steps[view])
        return torch.stack([pil_to_tensor(steps(square)) for square in squares])

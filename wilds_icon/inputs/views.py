"""The views of people's own images and texts. Images stay uint8 until they reach the model."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision import transforms
from torchvision.transforms.functional import center_crop, pil_to_tensor

from wilds_icon.inputs.images import open_image
from wilds_icon.method.config import View

FILL = (124, 116, 104)  # ImageNet's mean


def resized_side(crop: int) -> int:
    return round(crop * 256 / 224)


class PhotoViews:
    """The paper's: a square, a crop and a flip, and then colour jitter and RandAugment."""

    def __init__(self, size: int, *, random_crop: bool = False) -> None:
        self.size, self.random_crop = size, random_crop

    @cached_property
    def _steps(self) -> dict[View, list[Any]]:
        crop = transforms.RandomResizedCrop if self.random_crop else transforms.CenterCrop
        weak = [crop(self.size), transforms.RandomHorizontalFlip()]
        settings = {"translate_const": int(0.45 * self.size), "img_mean": FILL}
        distort = rand_augment_transform("rand-n2-m10-mstd0.5", settings)
        return {"weak": weak, "strong": [*weak, transforms.ColorJitter(0.4, 0.4, 0.4), distort]}

    def __call__(self, path: Path, views: Sequence[View]) -> list[Tensor]:
        """One image in each view, (3, size, size). It is decoded once."""
        side = resized_side(self.size)
        square = open_image(path).resize((side, side), Image.Resampling.BILINEAR)
        return [
            pil_to_tensor(
                center_crop(square, self.size)
                if view == "plain"
                else transforms.Compose(self._steps[view])(square)
            )
            for view in views
        ]


class TokenViews:
    """A text's one view, (tokens, 2): each token's number and its mask."""

    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = Tokenizer.from_str(tokenizer)

    def __call__(self, text: str, views: Sequence[View]) -> list[Tensor]:
        # A lone surrogate, which JSON can hold, is no character. An empty text still gets a token.
        numbers = self.tokenizer.encode(text.encode(errors="replace").decode()).ids or [0]
        return [torch.tensor([[number, 1] for number in numbers])] * len(views)


def batched(inputs: Sequence[Tensor]) -> Tensor:
    """Images or features stacked, or texts padded to the longest."""
    return pad_sequence(list(inputs), batch_first=True)

"""`--device_views`: a loader sends each image once, as uint8, and the device makes its views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms.v2.functional import center_crop

from wilds_icon.data.inputs import RawInputs
from wilds_icon.data.views import batched
from wilds_icon.data.views.stains import N_DRAWS, Stains
from wilds_icon.method.config import View
from wilds_icon.runtime.devices import to_device
from wilds_icon.runtime.seeds import seed_cpu

# How many of an image's draws each step takes. RandAugment has the rest.
DRAWS = (1, batched.CROP_DRAWS, N_DRAWS, batched.JITTER_DRAWS)
# A CPU is fastest on a few images at a time, which stay in its cache.
CPU_PIXELS = 16 * 224 * 224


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
        return sum(DRAWS) + 2 * self.n_operations + batched.CUTOUT_DRAWS

    def __call__(self, squares: Tensor, view: View, draws: Tensor, stains: Stains | None) -> Tensor:
        """Turn uint8 squares, (batch, 3, any, any), into one view."""
        flips, crops, stain_draws, jitter, rest = draws.split(
            [*DRAWS, self.n_draws - sum(DRAWS)], dim=1
        )
        if self.random_crop and view != "plain":
            images = batched.random_crop(squares / 255, crops, self.side)
        else:
            images = center_crop(squares, [min(self.side, squares.shape[-1])]) / 255
        if view != "plain":
            images = batched.flip(images, flips)
        if view == "strong" and stains is not None:
            images = stains.on_batch(images, stain_draws)
        if view == "strong" and self.n_operations:
            images = batched.colour_jitter(images, jitter) if self.colour_jitter else images
            images = batched.randaugment(images, rest)
        if images.shape[-1] < self.side:
            images = interpolate(images, (self.side, self.side), mode="bilinear")
        if self.normalisation is None:
            return images.mul_(255).round_().byte()
        mean, deviation = (images.new_tensor(x).view(3, 1, 1) for x in self.normalisation)
        return images.sub_(mean).div_(deviation)


@dataclass(frozen=True, kw_only=True)
class DeviceInputs(RawInputs):
    """Images whose loader calls `load`. The process that trains then calls `finish`.

    `square` opens a content as an RGB square. Unless asked to be `exact`, it may have a large JPEG
    decoded at a fraction of its size.
    """

    square: Callable[..., Image.Image]
    batch_views: BatchViews
    device: torch.device

    def batch(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> list[Any]:
        return self.finish(self.load(rows, views, seeds))

    def load(self, rows: np.ndarray, views: Sequence[View], seeds: np.ndarray) -> dict[str, Any]:
        """Return the squares and their draws. An augmentation of PIL images adds its own copies."""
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
        size = max(CPU_PIXELS // squares[0, 0].numel(), 1) if squares.is_cpu else len(squares)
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

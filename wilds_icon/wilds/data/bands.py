"""Views of poverty's satellite images: normalised tensors (8 bands, height, width)."""

import torch
from torch import Tensor
from torchvision import transforms
from wilds.datasets import poverty_dataset

RGB = {"RED": 2, "GREEN": 1, "BLUE": 0}
_jitter = transforms.ColorJitter(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.1)


def recolour(image: Tensor) -> Tensor:
    """Jitter the visible bands as reflectances.

    WILDS never normalises them again, which leaves them nearly flat. The published figures come
    from that transform, so it stays.
    """
    mean, deviation = (
        torch.tensor([table[band] for band in RGB]).view(3, 1, 1)
        for table in (poverty_dataset._MEANS_2009_17, poverty_dataset._STD_DEVS_2009_17)
    )
    bands, image = list(RGB.values()), image.clone()
    image[bands] = _jitter(image[bands] * deviation + mean)
    return image


def cut_out(image: Tensor) -> Tensor:
    """Set a square of up to half the width to the mean, which is 0."""
    size, *centre = (torch.rand(3) * image.shape[-1]).tolist()
    rows, columns = (slice(int(max(x - size / 4, 0)), int(x + size / 4)) for x in centre)
    image = image.clone()
    image[:, rows, columns] = 0
    return image


def strong_steps() -> list[object]:
    return [
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
        transforms.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1), shear=0.1),
        recolour,
        cut_out,
    ]

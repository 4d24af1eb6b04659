"""The plain, weak and strong views of a batch of raw inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms

from wilds_icon.config import TrainConfig
from wilds_icon.data.digit_views import DigitViews
from wilds_icon.data.randaugment import RandAugment
from wilds_icon.method.config import View

# Raw inputs, as a data set's `get_input` gives them, to the model's input in one view.
Views = Callable[[Sequence[Any], View], Tensor]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class SampleViews:
    """Views from transforms that take one sample at a time."""

    transforms: Mapping[View, Callable[[Any], Tensor]]

    def __call__(self, inputs: Sequence[Any], view: View) -> Tensor:
        return torch.stack([self.transforms[view](x) for x in inputs])


def image_views(config: TrainConfig, original_resolution: tuple[int, int]) -> Views:
    """WILDS' `image_base` transform, alone and under its `weak` and `randaugment` ones."""
    size = config.target_resolution or original_resolution
    plain = [transforms.CenterCrop(min(original_resolution)), transforms.Resize(size)]
    weak = [*plain, transforms.RandomHorizontalFlip()]
    strong = [*weak, RandAugment(config.randaugment_n or 0)]
    finish = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    steps: dict[View, list[Any]] = {"plain": plain, "weak": weak, "strong": strong}
    return SampleViews({view: transforms.Compose(steps[view] + finish) for view in steps})


def build_views(config: TrainConfig, dataset: Any) -> Views:
    """The views that `--transform` names, for a labelled WILDS data set."""
    if config.transform == "digits":
        return DigitViews(config.target_resolution)
    return image_views(config, dataset.original_resolution)

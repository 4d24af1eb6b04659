"""The plain, weak and strong views of a batch of raw inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms

from wilds_icon.config import TrainConfig
from wilds_icon.data import band_views
from wilds_icon.data.collation import stack
from wilds_icon.data.digit_views import DigitViews
from wilds_icon.data.randaugment import RandAugment
from wilds_icon.method.config import View

# Raw inputs, as a data set's `get_input` gives them, to the model's input in one view.
Views = Callable[[Sequence[Any], View], Any]
Size = tuple[int, int] | None

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class SampleViews:
    """Views from transforms that take one sample at a time. A view may have none."""

    transforms: Mapping[View, Callable[[Any], Any] | None]

    def __call__(self, inputs: Sequence[Any], view: View) -> Any:
        transform = self.transforms.get(view)
        return stack(inputs if transform is None else [transform(x) for x in inputs])


@dataclass(frozen=True)
class TextViews:
    """The one view of texts: (batch, max_length, 2), each token's number and its mask."""

    tokenizer: Any
    max_length: int | None

    def __call__(self, inputs: Sequence[str], view: View) -> Tensor:
        tokens = self.tokenizer(
            list(inputs), padding="max_length", truncation=True, max_length=self.max_length
        )
        return torch.tensor([tokens["input_ids"], tokens["attention_mask"]]).permute(1, 2, 0)


def _flip_and_crop(config: TrainConfig, original_resolution: Size) -> list[Any]:
    size = config.target_resolution or original_resolution
    return [transforms.RandomHorizontalFlip(), *([transforms.RandomCrop(size)] if size else [])]


def image_views(config: TrainConfig, original_resolution: Size) -> Views:
    """WILDS' `image_base` transform, alone and under its `weak` and `randaugment` ones."""
    plain: list[Any] = []
    if original_resolution is not None and len(set(original_resolution)) > 1:
        plain.append(transforms.CenterCrop(min(original_resolution)))
    if config.target_resolution is not None:
        plain.append(transforms.Resize(config.target_resolution))
    weak = [*plain, *_flip_and_crop(config, original_resolution)]
    strong = [*weak, RandAugment(config.randaugment_n or 0)]
    finish = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    steps: dict[View, list[Any]] = {"plain": plain, "weak": weak, "strong": strong}
    return SampleViews({view: transforms.Compose(steps[view] + finish) for view in steps})


def _poverty_views(config: TrainConfig, original_resolution: Size) -> Views:
    weak, strong = _flip_and_crop(config, original_resolution), band_views.strong_steps()
    return SampleViews({"weak": transforms.Compose(weak), "strong": transforms.Compose(strong)})


def _text_views(config: TrainConfig, _: Size) -> Views:
    from transformers import AutoTokenizer

    return TextViews(AutoTokenizer.from_pretrained(config.model), config.max_token_length)


VIEWS: Mapping[str | None, Callable[[TrainConfig, Size], Views]] = {
    "digits": lambda config, _: DigitViews(config.target_resolution),
    "image_base": image_views,
    "poverty": _poverty_views,
    "bert": _text_views,
    None: lambda *_: SampleViews({}),
}


def build_views(config: TrainConfig, dataset: Any) -> Views:
    """The views that `--transform` names, for a labelled WILDS data set."""
    return VIEWS[config.transform](config, dataset.original_resolution)

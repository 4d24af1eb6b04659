"""The plain, weak and strong views that WILDS' `--transform` names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torchvision import transforms

from wilds_icon.data.inputs import Views, stack
from wilds_icon.data.views.randaugment import RandAugment
from wilds_icon.data.views.tokens import TokenViews
from wilds_icon.method.config import View
from wilds_icon.models.hub import tokenizer_json
from wilds_icon.models.image_settings import IMAGENET_MEAN, IMAGENET_STD
from wilds_icon.wilds.data import bands
from wilds_icon.wilds.data.digit_views import DigitViews
from wilds_icon.wilds.models.backbones import building
from wilds_icon.wilds.settings.train import TrainConfig

Size = tuple[int, int] | None


@dataclass(frozen=True)
class SampleViews:
    """Views from transforms that take one sample at a time. A view may have none."""

    transforms: Mapping[View, Callable[[Any], Any] | None]

    def __call__(self, inputs: Sequence[Any], view: View) -> Any:
        transform = self.transforms.get(view)
        return stack(inputs if transform is None else [transform(x) for x in inputs])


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


def open_square(
    decode: Callable[[int], Image.Image], side: int, crop: int | None, row: int, *, exact: bool
) -> Image.Image:
    """Open an image as `image_base` shapes it: its centre if there is a `crop`, and resized."""
    image = decode(row)
    if crop is not None:
        image = transforms.CenterCrop(crop)(image)
    elif not exact:
        image.draft(None, (side, side))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image.resize((side, side), Image.Resampling.BILINEAR)


def _poverty_views(config: TrainConfig, original_resolution: Size) -> Views:
    weak, strong = _flip_and_crop(config, original_resolution), bands.strong_steps()
    return SampleViews({"weak": transforms.Compose(weak), "strong": transforms.Compose(strong)})


def text_views(config: Any) -> Views:
    """Tokenise texts for `config.model`. A checkout's config will do."""
    most, own_side = config.max_token_length or 512, getattr(config, "own_preprocessing", False)
    with building(config.model):
        return TokenViews(tokenizer_json(config.model, most, own_side=own_side)[0])


VIEWS: Mapping[str | None, Callable[[TrainConfig, Size], Views]] = {
    "digits": lambda config, _: DigitViews(config.target_resolution),
    "image_base": image_views,
    "poverty": _poverty_views,
    "bert": lambda config, _: text_views(config),
    None: lambda *_: SampleViews({}),
}


def build_views(config: TrainConfig, dataset: Any) -> Views:
    """The views that `--transform` names, for a labelled WILDS data set."""
    return VIEWS[config.transform](config, dataset.original_resolution)

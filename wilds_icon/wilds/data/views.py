"""Makes the plain, weak and strong views that WILDS' `--transform` names, a sample at a time.

It also has two data sets' own augmentations: poverty's for satellite bands, and copy-paste for
iwildcam.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional
from wilds.datasets import poverty_dataset

from wilds_icon.data.device_views import CUTOUT_COLOUR
from wilds_icon.data.inputs import TokenViews, Views, stack
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.method.config import View
from wilds_icon.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD, tokenizer_json
from wilds_icon.options import require_range
from wilds_icon.wilds.data.digits import DigitViews
from wilds_icon.wilds.models.backbones import building
from wilds_icon.wilds.settings.train import TrainConfig

Size = tuple[int, int] | None
VISIBLE_BANDS = {"RED": 2, "GREEN": 1, "BLUE": 0}
_jitter = transforms.ColorJitter(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.1)
EMPTY = 0  # iwildcam's class for a frame with no animal


@dataclass(frozen=True)
class SampleViews:
    """Makes views with transforms that take one sample at a time. A view may have none."""

    transforms: Mapping[View, Callable[[Any], Any] | None]

    def __call__(self, inputs: Sequence[Any], view: View) -> Any:
        transform = self.transforms.get(view)
        return stack(inputs if transform is None else [transform(x) for x in inputs])


def build_views(config: TrainConfig, dataset: Any) -> Views:
    """Build the views that `--transform` names, for a labelled WILDS data set."""
    if config.transform is None:  # graphs
        return SampleViews({})
    if config.transform == "bert":
        return text_views(config)
    if config.transform == "digits":
        return DigitViews(config.target_resolution)
    build = {"image_base": image_views, "poverty": _poverty_views}[config.transform]
    return build(config, dataset.original_resolution)


def image_views(config: TrainConfig, original_resolution: Size) -> Views:
    """Build WILDS' `image_base` transform, alone and with its `weak` and `randaugment` steps."""
    plain: list[Any] = []
    if original_resolution is not None and len(set(original_resolution)) > 1:
        plain.append(transforms.CenterCrop(min(original_resolution)))
    if config.target_resolution is not None:
        plain.append(transforms.Resize(config.target_resolution))
    weak = [*plain, *_flip_and_crop(config.target_resolution or original_resolution)]
    strong = [*weak, RandAugment(config.randaugment_n or 0)]
    finish = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    steps: dict[View, list[Any]] = {"plain": plain, "weak": weak, "strong": strong}
    return SampleViews({view: transforms.Compose(steps[view] + finish) for view in steps})


def _flip_and_crop(size: Sequence[int] | None) -> list[Any]:
    return [transforms.RandomHorizontalFlip(), *([transforms.RandomCrop(size)] if size else [])]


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


def text_views(config: Any) -> Views:
    """Build the tokeniser of `config.model`. `config` may also be a checkout's namespace."""
    most, own_side = config.max_token_length or 512, getattr(config, "own_preprocessing", False)
    with building(config.model):
        return TokenViews(tokenizer_json(config.model, most, own_side=own_side)[0])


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
    """Applies FixMatch's operations at random strengths and then a cut-out, as WILDS does."""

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


def _poverty_views(config: TrainConfig, original_resolution: Size) -> Views:
    weak = _flip_and_crop(config.target_resolution or original_resolution)
    strong = poverty_strong_steps()
    return SampleViews({"weak": transforms.Compose(weak), "strong": transforms.Compose(strong)})


def poverty_strong_steps() -> list[object]:
    """List the strong view's steps for poverty's normalised images, (8 bands, height, width)."""
    return [
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
        transforms.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1), shear=0.1),
        _recolour_bands,
        _cut_out_bands,
    ]


def _recolour_bands(image: Tensor) -> Tensor:
    """Jitter the visible bands as reflectances.

    WILDS never normalises them again, which leaves them nearly flat. The published figures come
    from that transform, so it stays.
    """
    mean, deviation = (
        torch.tensor([table[band] for band in VISIBLE_BANDS]).view(3, 1, 1)
        for table in (poverty_dataset._MEANS_2009_17, poverty_dataset._STD_DEVS_2009_17)
    )
    bands, image = list(VISIBLE_BANDS.values()), image.clone()
    image[bands] = _jitter(image[bands] * deviation + mean)
    return image


def _cut_out_bands(image: Tensor) -> Tensor:
    """Set a square of up to half the width to the mean, which is 0."""
    size, *centre = (torch.rand(3) * image.shape[-1]).tolist()
    rows, columns = (slice(int(max(x - size / 4, 0)), int(x + size / 4)) for x in centre)
    image = image.clone()
    image[:, rows, columns] = 0
    return image


class CopyPaste:
    """Pastes iwildcam's animals on empty frames of other cameras (Gao et al., 2023).

    The frames are those of a labelled `subset`. The mask of NAME.jpg is `masks`/NAME.png, and is
    not black where the animal is. An image with no mask stays as it is.
    """

    def __init__(self, subset: Any, masks: str, probability: float = 0.5) -> None:
        require_range("augment_kwargs probability", probability, 0, 1)
        dataset, rows = subset.dataset, np.asarray(subset.indices)
        self.open, self.probability = dataset.get_input, probability
        self.cameras = dataset.metadata_array[:, dataset.metadata_fields.index("location")].numpy()
        is_empty = dataset.y_array[rows].numpy() == EMPTY
        self.backgrounds = rows[is_empty]
        files = {path.stem: path for path in Path(str(masks)).glob("*.png")}
        names = {int(row): Path(dataset._input_array[row]).stem for row in rows[~is_empty]}
        self.masks = {row: files[name] for row, name in names.items() if name in files}
        if not self.masks:
            raise UserError(
                f"{masks} has no mask of an animal in `train`. The mask of NAME.jpg is NAME.png."
            )
        if not len(self.backgrounds):
            raise UserError("copy_paste needs empty frames in `train`, and there is none.")

    def __call__(self, row: int, image: Image.Image) -> Image.Image:
        if row not in self.masks or np.random.random() >= self.probability:
            return image
        elsewhere = self.backgrounds[self.cameras[self.backgrounds] != self.cameras[row]]
        if not len(elsewhere):
            return image
        background = self.open(np.random.choice(elsewhere)).convert("RGB").resize(image.size)
        with as_user_error(f"Cannot read the mask {self.masks[row]}", OSError):
            mask = Image.open(self.masks[row]).convert("RGB")
        animal = Image.fromarray(np.asarray(mask).any(2)).resize(image.size)
        return Image.composite(image, background, animal)

"""Makes the plain, weak and strong views of a user's images, and the extra `--augment`.

The views stay uint8 until they reach the model. `--augment` adds an augmentation that imitates the
shift: one of the two for stained tissue here, or a function of the user's.
"""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from wilds_icon.data.readers.images import open_image
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.method.config import View
from wilds_icon.options import require_range

FILL = (124, 116, 104)  # ImageNet's mean
# The light that haematoxylin, eosin and DAB absorb. A row is a stain, and a column a colour.
STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
UNMIX = STAINS.inverse()
EPSILON = 1e-6
# The random numbers that either augmentation takes for an image.
N_DRAWS = 7
LEVELS = torch.linspace(0, 1, 256).expand(1, 3, 1, 256)
# Takes a sample's content, such as its path, and its RGB image. Returns another RGB image.
Augment = Callable[[Any, Image.Image], Image.Image]


def open_square(side: int, path: Path, *, exact: bool = True) -> Image.Image:
    """Open an image as a square. Unless `exact`, a large JPEG may be decoded at a smaller size."""
    image = open_image(path, None if exact else side)
    return image.resize((side, side), Image.Resampling.BILINEAR)


class PhotoViews:
    """Makes the paper's views: a crop and a flip, plus jitter and RandAugment in the strong one."""

    def __init__(self, size: int, *, random_crop: bool = False) -> None:
        self.size, self.random_crop = size, random_crop

    @cached_property
    def _steps(self) -> dict[View, list[Any]]:
        from timm.data.auto_augment import rand_augment_transform

        crop = transforms.RandomResizedCrop if self.random_crop else transforms.CenterCrop
        weak = [crop(self.size), transforms.RandomHorizontalFlip()]
        settings = {"translate_const": int(0.45 * self.size), "img_mean": FILL}
        distort = rand_augment_transform("rand-n2-m10-mstd0.5", settings)
        strong = [*weak, transforms.ColorJitter(0.4, 0.4, 0.4), distort]
        return {"weak": weak, "strong": strong}

    def __call__(self, squares: Sequence[Image.Image], view: View) -> Tensor:
        """Return images from `open_square` as a batch in one view, (batch, 3, size, size)."""
        plain = [transforms.CenterCrop(self.size)]  # so that `predict` need not import timm
        steps = transforms.Compose(plain if view == "plain" else self._steps[view])
        return torch.stack([pil_to_tensor(steps(square)) for square in squares])


@dataclass(frozen=True)
class StainJitter:
    """Jitters the stains (Tellez et al., 2018), with Gao et al.'s (2023) values for camelyon17."""

    sigma: float = 0.1
    probability: float = 0.568

    def __post_init__(self) -> None:
        require_range("augment_kwargs sigma", self.sigma, 0, 1)
        require_range("augment_kwargs probability", self.probability, 0, 1)

    def __call__(self, content: Any, image: Image.Image) -> Image.Image:
        pixels = pil_to_tensor(image)[None] / 255
        jittered = self.on_batch(pixels, torch.rand(1, N_DRAWS))[0]
        return to_pil_image((255 * jittered).round().byte())

    def on_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        """Jitter images (batch, 3, height, width). They and their `draws` are between 0 and 1."""
        applies = draws[:, :1] < self.probability
        scale, shift = (self.sigma * (2 * draws[:, 1:] - 1) * applies).split(3, dim=1)
        # Unmixing, jittering and mixing again are one affine map of the logarithms.
        matrix = UNMIX @ torch.diag_embed(1 + scale) @ STAINS
        offset = -(shift @ STAINS)[:, :, None]
        logarithms = (255 * images + EPSILON).log().flatten(2)
        light = offset.to(images.device).baddbmm(matrix.mT.to(images.device), logarithms).exp()
        return ((light - EPSILON) / 255).clamp(0, 1).reshape(images.shape)


@dataclass(frozen=True)
class TissueJitter:
    """Turns a tile by a multiple of 90 degrees, and recolours it in optical density.

    Each colour's density is multiplied by up to exp(`colour`) either way, and all three by up to
    exp(`density`). Up to `shift` of haematoxylin and of eosin is then added or taken away. Scanners
    differ in more than the amounts of stain, so this reaches colours that `StainJitter` does not.
    """

    colour: float = 0.5
    density: float = 0.3
    shift: float = 0.125

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_range(f"augment_kwargs {name}", value, 0, 2)

    def __call__(self, content: Any, image: Image.Image) -> Image.Image:
        draws = torch.rand(1, N_DRAWS)
        table = (255 * self._recolour(LEVELS, draws)).round().int().flatten().tolist()
        return image.point(table).rotate(90 * int(4 * draws[0, 0]), expand=True)

    def on_batch(self, images: Tensor, draws: Tensor) -> Tensor:
        """Change squares (batch, 3, side, side). They and their `draws` are between 0 and 1."""
        draws = draws.to(images.device)
        quarters = (4 * draws[:, 0]).long().view(-1, 1, 1, 1)
        images = torch.where(quarters % 2 == 1, images.rot90(1, (2, 3)), images)
        images = torch.where(quarters >= 2, images.flip(2, 3), images)
        return self._recolour(images, draws)

    def _recolour(self, images: Tensor, draws: Tensor) -> Tensor:
        colour, density, stains = (2 * draws[:, 1:] - 1).split([3, 1, 2], dim=1)
        scale = (self.colour * colour + self.density * density).exp()[:, :, None, None]
        shift = (self.shift * stains @ STAINS[:2].to(images.device))[:, :, None, None]
        densities = -((254 * images + 1) / 255).log()  # black has a finite one
        return ((255 * (-scale * densities - shift).exp() - 1) / 254).clamp(0, 1)


Stains = StainJitter | TissueJitter


@dataclass(frozen=True)
class UsersFunction:
    """Calls a user's function from one PIL image to another.

    Only its name is kept, so that it can be sent to loader workers.
    """

    name: str
    kwargs: Mapping[str, Any]

    def find(self) -> Any:
        if "" not in sys.path:  # an installed command does not look in the current folder
            sys.path.append("")
        with as_user_error(f"Cannot import --augment {self.name}", ImportError, AttributeError):
            return pkgutil.resolve_name(self.name)

    def __call__(self, content: Any, image: Image.Image) -> Image.Image:
        with as_user_error(f"--augment {self.name} failed"):
            changed = self.find()(image.copy(), **self.kwargs)
        if not isinstance(changed, Image.Image):
            raise UserError(
                f"--augment {self.name} must return a PIL image, not {type(changed).__name__}."
            )
        return changed.convert("RGB").resize(image.size)


def build_augmentation(
    name: str | None, kwargs: Mapping[str, Any], **more: Callable[..., Augment]
) -> Augment | None:
    """Build the named augmentation, and refuse a broken one at once. `more` adds other names."""
    if name is None:
        return None
    if ":" in name:
        function = UsersFunction(name, kwargs)
        function(None, Image.new("RGB", (256, 256), "grey"))
        return function
    with as_user_error(f"Cannot build {name} with these --augment_kwargs"):
        return ({"stain_jitter": StainJitter, "tissue": TissueJitter} | more)[name](**kwargs)


def fingerprint(augment: Augment) -> str:
    """Return a text that changes when the augmentation does, or when its module is edited."""
    if not isinstance(augment, UsersFunction):
        return repr(augment)
    augment.find()
    module = Path(inspect.getfile(sys.modules[augment.name.partition(":")[0]]))
    return f"{augment!r} {hashlib.sha256(module.read_bytes()).hexdigest()}"

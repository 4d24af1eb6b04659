"""Augmentations that show a slide as another laboratory might have stained and scanned it."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from wilds_icon.options import require_range

# The light that haematoxylin, eosin and DAB absorb. A row is a stain, and a column a colour.
STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
UNMIX = STAINS.inverse()
EPSILON = 1e-6
# The random numbers that either augmentation takes for an image.
N_DRAWS = 7
LEVELS = torch.linspace(0, 1, 256).expand(1, 3, 1, 256)


@dataclass(frozen=True)
class StainJitter:
    """Stain jitter (Tellez et al., 2018), with the values of Gao et al. (2023) for camelyon17."""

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

"""Stain jitter (Tellez et al., 2018): the slide as another laboratory might have stained it."""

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


@dataclass(frozen=True)
class StainJitter:
    """The defaults are those that Gao et al. (2023) tuned for camelyon17."""

    sigma: float = 0.1
    probability: float = 0.568
    n_draws = 7

    def __post_init__(self) -> None:
        require_range("augment_kwargs sigma", self.sigma, 0, 1)
        require_range("augment_kwargs probability", self.probability, 0, 1)

    def __call__(self, content: Any, image: Image.Image) -> Image.Image:
        pixels = pil_to_tensor(image)[None] / 255
        jittered = self.on_batch(pixels, torch.rand(1, self.n_draws))[0]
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

"""The images of S and T, each as several random crops."""

from typing import Any

from lightly.transforms.multi_crop_transform import MultiCropTranform
from lightly.transforms.swav_transform import SwaVViewTransform
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import Compose

from wilds_icon.wilds.data import bands as band_views
from wilds_icon.wilds.data.datasets import Subsets
from wilds_icon.wilds.swav.config import SwavConfig

# The least and the greatest share of an image that a large and a small crop cover (SwAV's).
LEAST_AREA, GREATEST_AREA = (0.14, 0.05), (1.0, 0.14)


class Crops(Dataset[list[Tensor]]):
    """Large crops come first. No label is read, not even S's."""

    def __init__(self, config: SwavConfig, subsets: Subsets) -> None:
        self.source: Any = subsets.splits["train"]
        self.target: Any = subsets.target
        bands, kinds = config.run.transform == "poverty", len(config.crop_sizes)
        self.crop = MultiCropTranform(
            config.crop_sizes,
            config.crop_counts,
            LEAST_AREA[:kinds],
            GREATEST_AREA[:kinds],
            Compose(band_views.strong_steps()) if bands else SwaVViewTransform(),
        )

    def __len__(self) -> int:
        return len(self.source) + len(self.target)

    def __getitem__(self, row: int) -> list[Any]:
        subset = self.source
        if row >= len(subset):
            subset, row = self.target, row - len(subset)
        return self.crop(subset.dataset.get_input(subset.indices[row]))

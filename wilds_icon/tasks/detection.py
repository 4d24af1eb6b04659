"""Detection: the samples that pair up are region proposals, classified as background or object."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wilds_icon.tasks.classification import Classification

# One image's `boxes` (n, 4) and `labels` (n,). Detections also have `scores` (n,).
Boxes = dict[str, Tensor]
TARGET_REGIONS = 512


@dataclass(frozen=True)
class Detection(Classification):
    """Classifies regions. `n_classes` counts the background, which is class 0."""

    threshold: float = 0.5

    def confident_boxes(self, detections: Boxes) -> Boxes:
        """Return one image's pseudo-label: the detections whose score reaches the threshold."""
        kept = detections["scores"] >= self.threshold
        return {name: detections[name][kept] for name in ("boxes", "labels")}

    def choose_regions(self, labels: Tensor) -> Tensor:
        """Draw the new data's regions that pair up. At most half of the places go to objects."""
        rows = torch.randperm(len(labels), device=labels.device)
        objects = rows[labels[rows] > 0][: TARGET_REGIONS // 2]
        return torch.cat([objects, rows[labels[rows] == 0][: TARGET_REGIONS - len(objects)]])

"""Faster R-CNN, opened up so that the objective can read its regions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.models import ResNet50_Weights
from torchvision.models.detection import FasterRCNN, FasterRCNN_ResNet50_FPN_Weights
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss

from wilds_icon.models.network import Network
from wilds_icon.tasks.detection import Boxes

COCO_CLASSES = 91


def faster_rcnn(
    n_outputs: int,
    *,
    pretrained_model: bool = True,
    pretrained_backbone: bool = True,
    min_size: int = 1024,
    max_size: int = 1024,
) -> FasterRCNN:
    """torchvision's detector with WILDS' settings. Its inputs are already normalised."""
    imagenet = pretrained_backbone and not pretrained_model
    pyramid = resnet_fpn_backbone(
        backbone_name="resnet50",
        weights=ResNet50_Weights.IMAGENET1K_V1 if imagenet else None,
        trainable_layers=3 if pretrained_model or pretrained_backbone else 5,
    )
    model = FasterRCNN(pyramid, COCO_CLASSES, min_size, max_size, [0.0] * 3, [1.0] * 3)
    if pretrained_model:
        model.load_state_dict(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.get_state_dict())
    width = model.roi_heads.box_predictor.cls_score.in_features
    model.roi_heads.box_predictor = FastRCNNPredictor(width, n_outputs)
    return model


class Regions(NamedTuple):
    """One image's sampled regions, the detector's own loss on it, and what it would detect."""

    features: Tensor
    labels: Tensor
    loss: Tensor
    detections: Boxes | None


class Detector(Network):
    """`backbone` is a whole Faster R-CNN, and the classifier is its own `cls_score`.

    Only the feature pyramid runs in bfloat16, which is too coarse for coordinates.
    """

    backbone: Any

    def forward(self, inputs: Tensor) -> Any:
        """Each image's detections, in evaluation mode."""
        model = self.backbone
        images, _ = model.transform(list(inputs))
        maps = self._pyramid(images)
        proposals, _ = model.rpn(images, maps)
        detections, _ = model.roi_heads(maps, proposals, images.image_sizes)
        sizes = [inputs.shape[-2:]] * len(inputs)
        return model.transform.postprocess(detections, images.image_sizes, sizes)

    def compile_backbone(self) -> None:
        self.backbone.backbone.compile()

    def regions(self, inputs: Tensor, boxes: list[Boxes], *, detect: bool) -> list[Regions]:
        """A training pass. As in WILDS, each image's loss is normalised by itself."""
        images, boxes = self.backbone.transform(list(inputs), boxes)
        maps = {level: batch.split(1) for level, batch in self._pyramid(images).items()}
        return [
            self._one_image(
                ImageList(images.tensors[row, None], [size]),
                {level: split[row] for level, split in maps.items()},
                boxes[row],
                inputs.shape[-1] / size[-1] if detect else None,
            )
            for row, size in enumerate(images.image_sizes)
        ]

    def _pyramid(self, images: ImageList) -> dict[str, Tensor]:
        with self.casting():
            maps = self.backbone.backbone(self.laid_out(images.tensors))
        return {level: batch.float().contiguous() for level, batch in maps.items()}

    def _one_image(
        self, image: ImageList, maps: dict[str, Tensor], boxes: Boxes, scale: float | None
    ) -> Regions:
        """`scale` takes boxes back to the input's pixels. Without it nothing is detected."""
        heads, sizes = self.backbone.roi_heads, image.image_sizes
        proposals, proposal_losses = self.backbone.rpn(image, maps, [boxes])
        proposals, _, labels, wanted_shifts = heads.select_training_samples(proposals, [boxes])
        features = heads.box_head(heads.box_roi_pool(maps, proposals, sizes))
        logits = self.heads.classifier(self.heads.dropout(features))
        shifts = heads.box_predictor.bbox_pred(features)
        losses = [*proposal_losses.values(), *fastrcnn_loss(logits, shifts, labels, wanted_shifts)]
        detections = None
        if scale is not None:
            (found,), (scores,), (classes,) = heads.postprocess_detections(
                logits.detach(), shifts.detach(), proposals, sizes
            )
            detections = {"boxes": found * scale, "labels": classes, "scores": scores}
        return Regions(
            features, labels[0], torch.stack([x.sum() for x in losses]).sum(), detections
        )

"""Trains Faster R-CNN with ICON, whose objective reads the detector's regions as its samples."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.models import ResNet50_Weights
from torchvision.models.detection import FasterRCNN, FasterRCNN_ResNet50_FPN_Weights
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss

from wilds_icon.data.batches import Batch
from wilds_icon.data.inputs import take
from wilds_icon.method.objective import Domain
from wilds_icon.models.network import Network
from wilds_icon.runtime import processes
from wilds_icon.runtime.devices import to_device
from wilds_icon.tasks.detection import Boxes, Detection
from wilds_icon.training.learner import Learner

COCO_CLASSES = 91


def faster_rcnn(
    n_outputs: int,
    *,
    pretrained_model: bool = True,
    pretrained_backbone: bool = True,
    min_size: int = 1024,
    max_size: int = 1024,
) -> FasterRCNN:
    """Build torchvision's detector with WILDS' settings, for inputs that are already normalised."""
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
    """A network whose `backbone` is a whole Faster R-CNN, with its `cls_score` as the classifier.

    Only the feature pyramid runs in bfloat16, which is too coarse for coordinates.
    """

    backbone: Any

    def forward(self, inputs: Tensor) -> Any:
        """Return each image's detections, in evaluation mode."""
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
        """Run a training pass. As in WILDS, each image's loss is normalised by itself."""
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
        """Sample one image's regions and compute its loss.

        With a `scale`, which takes boxes back to the input's pixels, it also detects.
        """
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


class DetectionLearner(Learner):
    """A learner whose objective reads a detector's regions, and not whole images."""

    def domains(self, source: Batch, target: Batch | None) -> tuple[list[Domain], Any]:
        network, task = self.network, self.data.task
        assert isinstance(network, Detector)
        assert isinstance(task, Detection)
        return region_domains(network, task, self.on_device(source, target))


def region_domains(
    detector: Detector, task: Detection, batches: list[Batch]
) -> tuple[list[Domain], list[Any]]:
    """Return the objective's inputs, and the detections on the labelled images.

    The inputs are every sampled region of the labelled images, and a few of the unlabelled ones'.
    """
    source, *targets = batches
    regions = _regions(detector, task, source, detect=True)
    domains = [_domain(regions)]
    for target in targets:
        whole = _domain(_regions(detector, task, target, detect=False))
        assert whole.labels is not None
        rows = task.choose_regions(whole.labels)
        features = whole.weak[rows]
        domains.append(replace(whole, weak=features, strong=features, labels=whole.labels[rows]))
    # WILDS' log reads each image's loss from among its detections.
    return domains, [
        {**(image.detections or {}), "losses": {"all": image.loss.detach()}} for image in regions
    ]


def _regions(detector: Detector, task: Detection, batch: Batch, *, detect: bool) -> list[Regions]:
    """Return the regions of each image in the whole batch. Gradients reach this process's own."""
    images, size = batch.views["plain"], len(batch.rows)
    if batch.labels is None:
        boxes = _own_boxes(detector, task, images)
    else:
        boxes = take(batch.labels, processes.shard(size))
    with processes.own_randomness():
        own = detector.regions(images, boxes, detect=detect)
    if processes.count() == 1:
        return own
    detached = [
        image._replace(features=image.features.detach(), loss=image.loss.detach()) for image in own
    ]
    shards = to_device(processes.collect(to_device(detached, "cpu")), detector.device)
    shards[processes.rank()] = [
        image._replace(
            features=processes.scale_gradient(image.features),
            loss=processes.scale_gradient(image.loss),
        )
        for image in own
    ]
    regions = [image for shard in shards for image in shard]
    # A shard that is all padding must still give gradients, which are 0, for the average.
    padding = sum(0 * image.loss for image in regions[size:])
    return [regions[0]._replace(loss=regions[0].loss + padding), *regions[1:size]]


def _domain(regions: list[Regions]) -> Domain:
    features, labels, losses, _ = zip(*regions, strict=True)
    joined = torch.cat(features)
    return Domain(joined, joined, torch.cat(labels), loss=torch.stack(losses).mean())


@torch.no_grad()
def _own_boxes(detector: Detector, task: Detection, images: Tensor) -> list[Boxes]:
    """Label a batch with the model's own confident boxes, for a run without a teacher."""
    detections = detector.eval()(images)
    detector.train()
    return [task.confident_boxes(found) for found in detections]

"""The forward pass: from batches of S and T to the features that the objective reads."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wilds_icon.data.collation import join
from wilds_icon.data.loaders import Batch
from wilds_icon.method.objective import Domain
from wilds_icon.models.detector import Detector, Regions
from wilds_icon.models.network import Network
from wilds_icon.tasks.detection import Boxes, Detection


def sample_domains(
    network: Network, batches: list[Batch], *, rank_bottleneck: bool = False
) -> list[Domain]:
    """Run the network once for each view, on S and T together, so that BatchNorm sees both.

    The rank statistics read the backbone's features, unless `rank_bottleneck`.
    """
    narrow: list[list[Tensor]] = [[] for _ in batches]
    ranked: dict[int, Tensor] = {}
    for view in ("plain", "weak", "strong"):
        if having := {i: batch for i, batch in enumerate(batches) if view in batch.views}:
            sizes = [len(batch.rows) for batch in having.values()]
            wide = network.features(join([batch.views[view] for batch in having.values()]))
            parts = zip(network.bottleneck(wide).split(sizes), wide.split(sizes), strict=True)
            for i, (after, before) in zip(having, parts, strict=True):
                narrow[i].append(after)
                ranked.setdefault(i, after if rank_bottleneck else before)
    return [
        Domain(views[0], views[-1], batch.labels, ranked[i])
        for i, (batch, views) in enumerate(zip(batches, narrow, strict=True))
    ]


def region_domains(
    detector: Detector, task: Detection, batches: list[Batch]
) -> tuple[list[Domain], list[Any]]:
    """Every sampled region of S and a few of T's, and the detections on S."""
    source, *targets = batches
    regions = detector.regions(source.views["plain"], source.labels, detect=True)
    domains = [_domain(regions)]
    for target in targets:
        images = target.views["plain"]
        boxes = _guess(detector, task, images) if target.labels is None else target.labels
        whole = _domain(detector.regions(images, boxes, detect=False))
        assert whole.labels is not None
        rows = task.choose_regions(whole.labels)
        features = whole.weak[rows]
        domains.append(replace(whole, weak=features, strong=features, labels=whole.labels[rows]))
    # WILDS' log reads each image's loss from among its detections.
    return domains, [
        {**(it.detections or {}), "losses": {"all": it.loss.detach()}} for it in regions
    ]


def _domain(regions: list[Regions]) -> Domain:
    features, labels, losses, _ = zip(*regions, strict=True)
    joined = torch.cat(features)
    return Domain(joined, joined, torch.cat(labels), loss=torch.stack(losses).mean())


@torch.no_grad()
def _guess(detector: Detector, task: Detection, images: Tensor) -> list[Boxes]:
    """Without a teacher, the model's own confident boxes say where T's objects are."""
    detections = detector.eval()(images)
    detector.train()
    return [task.confident_boxes(found) for found in detections]

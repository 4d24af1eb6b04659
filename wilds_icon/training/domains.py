"""The forward pass: from batches of S and T to the features that the objective reads."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wilds_icon import processes
from wilds_icon.data.collation import join, take
from wilds_icon.data.shift import TARGET, Batch
from wilds_icon.devices import to_device
from wilds_icon.method.config import View
from wilds_icon.method.objective import Domain
from wilds_icon.models.detector import Detector, Regions
from wilds_icon.models.network import Network
from wilds_icon.tasks.detection import Boxes, Detection


def sample_domains(
    network: Network, batches: list[Batch], *, weak_learns: bool = True
) -> list[Domain]:
    """Run the network once for each view, on S and T together, so that BatchNorm sees both."""
    narrow: list[list[Tensor]] = [[] for _ in batches]
    ranked: dict[int, Tensor] = {}
    for view in ("plain", "weak", "strong"):
        if having := {i: batch for i, batch in enumerate(batches) if view in batch.views}:
            with nullcontext() if weak_learns or view != "weak" else torch.no_grad():
                wide = _features(network, list(having.values()), view)
                if TARGET in having:
                    wide[-1] = network.aligner(wide[-1])
                after = network.bottleneck(torch.cat(wide)).split([*map(len, wide)])
            for i, before, part in zip(having, wide, after, strict=True):
                narrow[i].append(part)
                ranked.setdefault(i, part if network.ranks_bottleneck else before)
    return [
        Domain(views[0], views[-1], batch.labels, ranked[i], rows=batch.rows)
        for i, (batch, views) in enumerate(zip(batches, narrow, strict=True))
    ]


def _features(network: Network, batches: list[Batch], view: View) -> list[Tensor]:
    """Each whole batch's features, from one pass over this process's shards."""
    with processes.own_randomness():
        own = network.features(join([batch.views[view] for batch in batches]))
    sizes = [len(batch.rows) for batch in batches]
    shards = own.split([len(processes.shard(size)) for size in sizes])
    return list(map(processes.gather, shards, sizes))


def region_domains(
    detector: Detector, task: Detection, batches: list[Batch]
) -> tuple[list[Domain], list[Any]]:
    """Every sampled region of S and a few of T's, and the detections on S."""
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
    """The regions of each image of the whole batch. Gradients reach this process's own."""
    images, size = batch.views["plain"], len(batch.rows)
    if batch.labels is None:
        boxes = _guess(detector, task, images)
    else:
        boxes = take(batch.labels, processes.shard(size))
    with processes.own_randomness():
        own = detector.regions(images, boxes, detect=detect)
    if processes.count() == 1:
        return own
    inert = [
        image._replace(features=image.features.detach(), loss=image.loss.detach()) for image in own
    ]
    shards = to_device(processes.collect(to_device(inert, "cpu")), detector.device)
    shards[processes.rank()] = [
        image._replace(
            features=processes.weighted(image.features), loss=processes.weighted(image.loss)
        )
        for image in own
    ]
    regions = [image for shard in shards for image in shard]
    # A shard that is all filling must still give gradients, which are 0, for the average.
    filling = sum(0 * image.loss for image in regions[size:])
    return [regions[0]._replace(loss=regions[0].loss + filling), *regions[1:size]]


def _domain(regions: list[Regions]) -> Domain:
    features, labels, losses, _ = zip(*regions, strict=True)
    joined = torch.cat(features)
    return Domain(joined, joined, torch.cat(labels), loss=torch.stack(losses).mean())


@torch.no_grad()
def _guess(detector: Detector, task: Detection, images: Tensor) -> list[Boxes]:
    """Take the model's own confident boxes as T's objects, for a run without a teacher."""
    detections = detector.eval()(images)
    detector.train()
    return [task.confident_boxes(found) for found in detections]

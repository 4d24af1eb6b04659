"""Under torchrun: saves the loss and gradients of a step in each process alone, then together.

BatchNorm and dropout are frozen, and the views are those of one process.
"""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from small import small_detector
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler

from wilds_icon.data.inputs import join
from wilds_icon.method.terms import TERMS
from wilds_icon.runtime import processes
from wilds_icon.tasks.detection import Detection
from wilds_icon.training.fit import Backward
from wilds_icon.wilds.data.datasets import Datasets
from wilds_icon.wilds.models import backbones
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

root, out = map(Path, sys.argv[1:])
COMMON = {
    "algorithm": "ICON",
    "root_dir": str(root),
    "log_dir": str(out),
    "precision": "fp32",
    "icon_self_training": "pseudo_label",
    "icon_ramp": 0,
    "icon_threshold": 0.1,
    "loader_kwargs": {"num_workers": 0},
    "unlabeled_loader_kwargs": {"num_workers": 0},
} | {f"icon_{term}_start_epoch": 0 for term in TERMS}
EVERY_TERM = {f"icon_{term}_weight": 0.5 for term in TERMS} | {"icon_confident_pairs": "cosine"}
# Each of two samples is wholly like itself. A threshold between those ties would follow rounding.
OF_TWO = EVERY_TERM | {"icon_same_ratio": 0.5, "icon_different_ratio": 0.25}
WHEAT = {"dataset": "globalwheat", "unlabeled_batch_size": 3, "icon_confident_pairs": "rank"}
CASES = {
    "even": {"dataset": "digits", **EVERY_TERM},
    "uneven": {"dataset": "digits", "batch_size": 7, "unlabeled_batch_size": 2, **OF_TWO},
    "graphs": {
        "dataset": "ogb-molpcba",
        "batch_size": 9,
        "unlabeled_batch_size": 12,
        "model_kwargs": {"emb_dim": 32, "num_layers": 2},
    },
    "boxes": {**WHEAT, "batch_size": 4},
    "one_image": {**WHEAT, "batch_size": 1},
}


def every_region(self, matches):
    return [(it >= 1).byte() for it in matches], [(it == 0).byte() for it in matches]


def own_shard(batch):
    def cut(view):
        places = processes.shard(len(batch.rows))
        return view[places] if torch.is_tensor(view) else join([view[int(i)] for i in places])

    return batch._replace(views={name: cut(view) for name, view in batch.views.items()})


def step(config, datasets, batches=None):
    learner = BuiltinLoop().learner(config, datasets)
    batches = batches or [next(iter(it)) for it in (learner.source_loader, learner.target_loader)]
    learner.network.train()
    for module in learner.network.modules():
        if "BatchNorm" in type(module).__name__ or "Dropout" in type(module).__name__:
            module.eval()
    backward, shards = Backward(learner.network), list(map(own_shard, batches))
    for is_last in (False, True):  # as a step that accumulates two batches
        loss = backward(partial(learner.step, *shards), 0.5, is_last=is_last)
    named = learner.network.named_parameters()
    gradients = {name: it.grad for name, it in named if it.grad is not None}
    return batches, {"terms": loss.terms, "gradients": gradients}


processes.connect()
backbones.faster_rcnn = small_detector
BalancedPositiveNegativeSampler.__call__ = every_region
Detection.choose_regions = lambda self, labels: torch.arange(0, len(labels), 5)
for name, flags in CASES.items():
    config = resolve(COMMON | flags)
    with processes.main_first():
        datasets = Datasets(config)
    with patch.object(processes, "_connected", lambda: False):
        batches, alone = step(config, datasets)
    if processes.rank() == 0:
        torch.save(alone, out / f"{name}_alone.pt")
    torch.save(step(config, datasets, batches)[1], out / f"{name}_{processes.rank()}.pt")

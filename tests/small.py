"""Flags that keep runs small, readers of a run's files, and a way to interrupt a run."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

from wilds_icon.method.objective import Objective

# An epoch has 8 batches of the 135 labelled digits. `val` has 11 digits, and `test` 43.
DIGITS = "--dataset digits --frac 0.03 --batch_size 18 --unlabeled_batch_size 18 --precision fp32"
SHORT = f"train {DIGITS} --n_epochs 2"
ICON = f"{SHORT} --algorithm ICON"
# Everything that keeps state from one batch or epoch to the next.
STATEFUL = (
    "--icon_self_training noisy_student --teacher_n_epochs 1 --icon_relabel_every 2 "
    "--icon_confident_pairs cosine --icon_eqinv_contrast_weight 0.1 --icon_dropout 0.2 "
    "--icon_eqinv_variance_weight 0.1 --gradient_accumulation_steps 3"
)
QUICK = (
    "--batch_size 8 --unlabeled_batch_size 8 --n_epochs 1 --teacher_n_epochs 1 "
    "--loader_kwargs num_workers=0 --unlabeled_loader_kwargs num_workers=0"
)
IMAGES = "--model_kwargs pretrained=False --target_resolution 32 32"
# Each data set's own model, with no download of torchvision's weights.
REAL = {
    "camelyon17": f"{IMAGES} --frac 0.1 --unlabeled_frac 0.001",
    "iwildcam": IMAGES,
    "fmow": IMAGES,
    "poverty": "--target_resolution 32 32 --frac 0.25",
    "globalwheat": "--batch_size 2 --unlabeled_batch_size 2 --model_kwargs pretrained_model=False "
    "pretrained_backbone=False min_size=128 max_size=128",
    "ogb-molpcba": "",
    "civilcomments": "--max_token_length 16",
    "amazon": "--max_token_length 16",
}
SMALL = {
    "iwildcam": f"{IMAGES} --model small_cnn --icon_umap_dim 0",
    "fmow": f"{IMAGES} --model small_cnn",
    "poverty": "--target_resolution 32 32 --model small_cnn",
    "globalwheat": REAL["globalwheat"],
    "ogb-molpcba": "--model_kwargs emb_dim=32 num_layers=2",
    "civilcomments": "--max_token_length 16 --model_kwargs n_layers=1",
    "amazon": "--max_token_length 16 --model_kwargs n_layers=1",
}


def with_loops(datasets, also_in_wilds):
    """Parametrize `dataset` and `loop`: each data set in the built-in loop, and some in WILDS'."""
    theirs = [pytest.param(name, "wilds", marks=pytest.mark.upstream) for name in also_in_wilds]
    cases = [(name, "builtin") for name in datasets] + theirs
    return pytest.mark.parametrize(("dataset", "loop"), cases, indirect=["loop"])


def summary(folder="logs"):
    return json.loads(Path(folder, "summary.json").read_text())


def checkpoint(folder="logs", epoch="last"):
    (path,) = Path(folder).glob(f"*epoch?{epoch}_model.pth")
    return torch.load(path, weights_only=True)


def weights(folder="run"):
    return load_file(Path(folder, "model.safetensors"))


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def interrupt(cli, *flags, epoch=1, after=3, adapting=True):
    """Press Ctrl-C in a run, after so many losses of this epoch.

    Only losses that read the new data count, so that a baseline or a teacher finishes first.
    Without `adapting`, only the others count.
    """
    forward, counter = Objective.forward, itertools.count()

    def interrupted(objective, heads, source, target=None, **when):
        is_counted = when["epoch"] == epoch and (target is not None) == adapting
        if is_counted and next(counter) == after:
            raise KeyboardInterrupt
        return forward(objective, heads, source, target, **when)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Objective, "forward", interrupted)
        outcome = cli(*flags, "--checkpoint_minutes 0")
    assert outcome.status == 130, outcome.err
    return outcome


def small_detector(n_outputs, **_):
    """A Faster R-CNN that learns the miniature's bright boxes in seconds."""
    widths = [(3, 8), (8, 16), (16, 16)]
    body = nn.Sequential(*(x for a, b in widths for x in (nn.Conv2d(a, b, 3, 2, 1), nn.ReLU())))

    class Pyramid(nn.Sequential):
        out_channels = 16

        def forward(self, images):
            return {"0": super().forward(images)}

    return FasterRCNN(
        Pyramid(body, nn.Conv2d(16, 16, 3, padding=1)),
        min_size=64,
        max_size=64,
        image_mean=[0.0] * 3,
        image_std=[1.0] * 3,
        rpn_anchor_generator=AnchorGenerator(((12, 16),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        box_head=TwoMLPHead(16 * 4 * 4, 64),
        box_predictor=FastRCNNPredictor(64, n_outputs),
        box_batch_size_per_image=64,
        box_nms_thresh=0.3,
    )

"""Writes and restores checkpoints, in the same format in both loops."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wilds_icon.errors import UserError
from wilds_icon.models.weights import FORMAT, export_weights, load_weights, read_checkpoint
from wilds_icon.training.files import replacing
from wilds_icon.training.learner import Learner


def write_checkpoint(
    path: Path, weights: Mapping[str, Tensor], epoch: int, best: float, **more: Any
) -> None:
    """Write WILDS' three keys and ours. A partial file never replaces a whole one."""
    content = {"algorithm": weights, "epoch": epoch, "best_val_metric": float(best)}
    with replacing(path) as aside:
        torch.save({"format": FORMAT, **content, **more}, aside)


def save_training(
    path: Path,
    learner: Learner,
    optimizer: Optimizer,
    scheduler: LRScheduler | None,
    epoch: int,
    best: float,
) -> None:
    """`algorithm` gets the plain classifier, as WILDS' ERM saves it, and `icon` all the rest."""
    network = learner.network
    weights = export_weights(learner.config.model, network.backbone, network.heads.classifier)
    state = {
        "heads": network.heads.state_dict(),
        "objective": learner.objective.state_dict(),
        "pseudo_labels": learner.pseudo_labels,
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler and scheduler.state_dict(),
    }
    write_checkpoint(path, weights, epoch, best, icon=state)


def restore_training(
    path: Path, learner: Learner, optimizer: Optimizer, scheduler: LRScheduler | None
) -> tuple[int, float]:
    """Load a checkpoint, and return its epoch and best metric. Evaluation takes only weights."""
    checkpoint, network = read_checkpoint(path), learner.network
    load_weights(path, learner.config.model, network.backbone, network.heads.classifier)
    if not learner.config.eval_only:
        if "icon" not in checkpoint:
            raise UserError(f"{path} holds only weights, which is too little for --resume.")
        state = checkpoint["icon"]
        network.heads.load_state_dict(state["heads"])
        learner.objective.load_state_dict(state["objective"])
        learner.pseudo_labels = state["pseudo_labels"]
        optimizer.load_state_dict(state["optimizer"])
        if scheduler is not None:
            scheduler.load_state_dict(state["scheduler"])
    return checkpoint["epoch"], checkpoint["best_val_metric"]

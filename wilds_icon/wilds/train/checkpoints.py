"""The checkpoints of `train`, in the same format in both loops. See docs/reference.md."""

import copy
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wilds_icon.errors import UserError
from wilds_icon.method.alignment import Aligner
from wilds_icon.models.lora import has_adapters, merged
from wilds_icon.models.network import Network
from wilds_icon.runs.checkpoints import read_checkpoint, save_checkpoint
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.models.weights import classifier_shape, export_weights, load_weights
from wilds_icon.wilds.settings.train import TrainConfig


class Restored(NamedTuple):
    """The last whole epoch (-1: none), the best metric, and S's outputs in the epoch after it."""

    epoch: int
    best: float | None
    outputs: Any = None


def write_checkpoint(
    path: Path, weights: Mapping[str, Tensor], epoch: int, best: float | None, **more: Any
) -> None:
    """Write WILDS' three keys and ours."""
    metric = math.nan if best is None else float(best)
    content = {"algorithm": weights, "epoch": epoch, "best_val_metric": metric, **more}
    save_checkpoint(path, content, keep_previous=path.name.endswith("last_model.pth"))


def save_training(
    path: Path,
    config: TrainConfig,
    learner: Learner,
    optimizer: Optimizer,
    scheduler: LRScheduler | None,
    epoch: int,
    best: float | None,
    outputs: Any = None,
) -> None:
    """Save the plain classifier as `algorithm`, as WILDS' ERM does, and all the rest as `icon`.

    Any alignment and any LoRA adapters are folded into that classifier. `epoch` is the last whole
    one. With `outputs`, the learner is part of the way through the next.
    """
    network, classifier = learner.network, copy.deepcopy(learner.network.heads.classifier)
    if isinstance(network.aligner, Aligner):
        network.aligner.alignment.fold_into(classifier)
    weights = export_weights(config.model, merged(network.backbone), classifier)
    state = {
        "heads": network.heads.state_dict(),
        "aligner": network.aligner.state_dict(),
        "objective": learner.objective.state_dict(),
        "pseudo_labels": learner.pseudo_labels,
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler and scheduler.state_dict(),
    }
    if has_adapters(network.backbone):
        state["backbone"] = network.backbone.state_dict()
    if outputs is not None:
        state["progress"] = learner.progress() | {"outputs": outputs}
    write_checkpoint(path, weights, epoch, best, icon=state)


def restore_training(
    path: Path,
    config: TrainConfig,
    learner: Learner,
    optimizer: Optimizer,
    scheduler: LRScheduler | None,
) -> Restored:
    """Load a checkpoint. Evaluation takes only its weights."""
    checkpoint, network, outputs = read_checkpoint(path), learner.network, None
    epoch, best = epoch_and_best(checkpoint, config)
    if config.eval_only:
        load_weights(path, config.model, network.backbone, network.heads.classifier)
    else:
        if "icon" not in checkpoint:
            raise UserError(f"{path} holds only weights, which is too little for --resume.")
        state = checkpoint["icon"]
        load_trained(path, config, network, state)
        learner.objective.load_state_dict(state["objective"])
        learner.pseudo_labels = state["pseudo_labels"]
        optimizer.load_state_dict(state["optimizer"])
        if scheduler is not None:
            scheduler.load_state_dict(state["scheduler"])
        if progress := state.get("progress"):
            learner.continue_epoch(epoch + 1, progress)
            outputs = progress["outputs"]
    return Restored(epoch, best, outputs)


def load_trained(
    path: Path, config: TrainConfig, network: Network, state: Mapping[str, Any]
) -> None:
    """Load the network as it trains, from a checkpoint whose `icon` is `state`."""
    if "backbone" in state:
        network.backbone.load_state_dict(state["backbone"])
    else:
        load_weights(path, config.model, network.backbone, network.heads.classifier)
    load_heads(network, state)


def load_heads(network: Network, state: Mapping[str, Any]) -> None:
    """Load the heads as they train, with the alignment apart, from a checkpoint's `icon`."""
    network.heads.load_state_dict(state["heads"])
    network.aligner.load_state_dict(state.get("aligner", {}))


def epoch_and_best(checkpoint: Mapping[str, Any], config: TrainConfig) -> tuple[int, float | None]:
    """A checkpoint's last whole epoch, and the best score so far. Bare weights count as epoch 0."""
    epoch, best = checkpoint.get("epoch", 0), checkpoint.get("best_val_metric")
    return epoch, None if epoch < 0 or best is None else comparable(best, config)


def require_classifier(path: str | Path, config: TrainConfig, network: Network) -> None:
    """Refuse to evaluate a file that would leave the classifier at its random start."""
    if classifier_shape(path, config.model, network.backbone) is None:
        raise UserError(
            f"{path} holds a backbone with no classifier, so there is nothing to evaluate. Leave "
            f"out --eval_only to train from it, or name a trained run with --log_dir."
        )


def position(path: Path) -> tuple[int, int]:
    """The epoch that a checkpoint resumes in and, if that has begun, the run's steps so far."""
    checkpoint = read_checkpoint(path)
    return checkpoint["epoch"] + 1, checkpoint.get("icon", {}).get("progress", {}).get("steps", 0)


logger = logging.getLogger(__name__)


def comparable(score: SupportsFloat, config: TrainConfig) -> float:
    """A score on `val`, or the worst possible one if it is not finite.

    Nothing compares as better than a NaN, so a first epoch that had one would stay the best.
    """
    worst = math.inf if config.val_metric_decreasing else -math.inf
    return float(score) if math.isfinite(score) else worst


def epoch_score(score: SupportsFloat, config: TrainConfig, epoch: int) -> float:
    """Return an epoch's score as `comparable` does, and warn if it is not finite."""
    if not math.isfinite(score):
        logger.warning(
            "Warning: %s on `val` is %s in epoch %d. Any epoch with a finite one counts as better.",
            config.val_metric, float(score), epoch,
        )  # fmt: skip
    return comparable(score, config)

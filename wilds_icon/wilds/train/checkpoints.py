"""Saves and loads what a `train` run keeps of its model: checkpoints and prediction files.

Both loops use the same formats, which WILDS' own tools read. docs/reference.md describes them.
"""

import copy
import io
import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wilds_icon.config.reading import ReadOptions
from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError
from wilds_icon.method.alignment import Aligner
from wilds_icon.models.loading import rebuild_backbone
from wilds_icon.models.lora import has_adapters, merged
from wilds_icon.models.model import Model
from wilds_icon.models.network import Network
from wilds_icon.models.preprocessing import tokenizer_json
from wilds_icon.models.text import DISTILBERT, TextBackbone
from wilds_icon.runs.checkpoints import read_checkpoint, save_checkpoint
from wilds_icon.runtime.files import replacing
from wilds_icon.training.learner import Learner
from wilds_icon.wilds.models.backbones import building, load_hub_backbone, normalisation_of
from wilds_icon.wilds.models.weights import classifier_shape, export_weights, load_weights
from wilds_icon.wilds.settings.limits import BUILTIN_MODELS
from wilds_icon.wilds.settings.resolve import dataset_recipes
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.folder import TrainFolder

logger = logging.getLogger(__name__)


class Restored(NamedTuple):
    """The last whole epoch (-1: none), the best score, and the next epoch's outputs so far."""

    epoch: int
    best: float | None
    outputs: Any = None


def save_in_wilds_format(
    path: Path, weights: Mapping[str, Tensor], epoch: int, best: float | None, **more: Any
) -> None:
    """Save a checkpoint with WILDS' three keys, and with `more` of our own."""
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
    save_in_wilds_format(path, weights, epoch, best, icon=state)


def restore_training(
    path: Path,
    config: TrainConfig,
    learner: Learner,
    optimizer: Optimizer,
    scheduler: LRScheduler | None,
) -> Restored:
    """Load a checkpoint into a learner and its optimiser. `--eval_only` takes only the weights."""
    checkpoint, network, outputs = read_checkpoint(path), learner.network, None
    epoch, best = epoch_and_best(checkpoint, config.val_metric_decreasing)
    if config.eval_only:
        load_weights(path, config.model, network.backbone, network.heads.classifier)
    else:
        if "icon" not in checkpoint:
            raise UserError(f"{path} holds only weights, which is too little for --resume.")
        state = checkpoint["icon"]
        load_trained(path, config.model, network, state)
        learner.objective.load_state_dict(state["objective"])
        learner.pseudo_labels = state["pseudo_labels"]
        optimizer.load_state_dict(state["optimizer"])
        if scheduler is not None:
            scheduler.load_state_dict(state["scheduler"])
        if progress := state.get("progress"):
            learner.continue_epoch(epoch + 1, progress)
            outputs = progress["outputs"]
    return Restored(epoch, best, outputs)


def load_trained(path: Path, model: str, network: Network, state: Mapping[str, Any]) -> None:
    """Load the network in the form in which it trains. `state` is the checkpoint's `icon`."""
    if "backbone" in state:
        network.backbone.load_state_dict(state["backbone"])
    else:
        load_weights(path, model, network.backbone, network.heads.classifier)
    load_heads(network, state)


def load_heads(network: Network, state: Mapping[str, Any]) -> None:
    """Load the heads and the aligner from a checkpoint's `icon`, where they are kept apart."""
    network.heads.load_state_dict(state["heads"])
    network.aligner.load_state_dict(state.get("aligner", {}))


def epoch_and_best(checkpoint: Mapping[str, Any], decreasing: bool) -> tuple[int, float | None]:
    """Return a checkpoint's last whole epoch and best score. Bare weights count as epoch 0."""
    epoch, best = checkpoint.get("epoch", 0), checkpoint.get("best_val_metric")
    return epoch, None if epoch < 0 or best is None else comparable(best, decreasing)


def require_classifier(path: str | Path, model: str, network: Network) -> None:
    """Refuse to evaluate a file that would leave the classifier at its random start."""
    if classifier_shape(path, model, network.backbone) is None:
        raise UserError(
            f"{path} holds a backbone with no classifier, so there is nothing to evaluate. Leave "
            f"out --eval_only to train from it, or name a trained run with --log_dir."
        )


def resume_position(path: Path) -> tuple[int, int]:
    """Return the epoch that a checkpoint resumes in and, if that has begun, the steps so far."""
    checkpoint = read_checkpoint(path)
    return checkpoint["epoch"] + 1, checkpoint.get("icon", {}).get("progress", {}).get("steps", 0)


def comparable(score: SupportsFloat, decreasing: bool) -> float:
    """Return a score on `val`, or the worst possible one if it is not finite.

    Nothing compares as better than a NaN, so a first epoch that had one would stay the best.
    """
    worst = math.inf if decreasing else -math.inf
    return float(score) if math.isfinite(score) else worst


def epoch_score(score: SupportsFloat, config: TrainConfig, epoch: int) -> float:
    """Return an epoch's score as `comparable` does, and warn if it is not finite."""
    if not math.isfinite(score):
        logger.warning(
            "Warning: %s on `val` is %s in epoch %d. Any epoch with a finite one counts as better.",
            config.val_metric, float(score), epoch,
        )  # fmt: skip
    return comparable(score, config.val_metric_decreasing)


def write_predictions(path: Path, predictions: Any) -> None:
    """Write predictions as WILDS does: a table with no header, or a list of each image's boxes."""
    with replacing(path) as aside:
        if path.suffix == ".pth":
            content = io.BytesIO()  # torch would hide why a write failed
            torch.save(predictions, content)
            aside.write_bytes(content.getbuffer())
        else:
            pd.DataFrame(predictions.numpy()).to_csv(aside, index=False, header=False)


def read_predictions(path: Path) -> Any:
    """Read a tensor (rows, columns), or a list with each image's boxes."""
    if path.suffix == ".pth":
        return torch.load(path, map_location="cpu", weights_only=True)
    return torch.tensor(pd.read_csv(path, header=None).to_numpy())


def load_trained_model(path: Path, flags: Mapping[str, Any]) -> Model:
    """Build a `Model` from the best checkpoint of the run in this folder, which had these flags."""
    config = TrainConfig.from_flags(flags)
    _require_known_inputs(config, path)
    checkpoint = TrainFolder(config, path).checkpoint("best")
    if not checkpoint.is_file():
        raise UserError(
            f"{path} has no {checkpoint.name}. The run must have finished an epoch, with "
            f"--save_best on."
        )
    if config.has_hub_model:
        backbone, description = load_hub_backbone(config, pretrained=False)
    else:
        description = _describe(config)
        backbone = rebuild_backbone(description)
    # WILDS' image models are stored bare, and here lie in a wrapper that normalises.
    stored = backbone.get_submodule("model" if description["library"] == "wilds" else "")
    n_classes, width = classifier_shape(checkpoint, config.model, stored) or (1, 1)
    head = nn.Linear(width, n_classes)
    load_weights(checkpoint, config.model, stored, head, classifier_required=True)
    if isinstance(backbone, TextBackbone):
        description["hidden_layer"] = backbone.pre_classifier is not None
    if description["input"] == "image":
        description["resize"] = description["crop"]
    description["classes"] = [str(number) for number in range(n_classes)]
    description["reading"] = ReadOptions().recorded_flags()
    return Model(backbone, nn.Identity(), head, description).eval()


def _require_known_inputs(config: TrainConfig, path: Path) -> None:
    """Refuse a run whose preprocessing or model an export cannot describe."""
    recipe, needs = dataset_recipes().get(config.dataset), None
    own = recipe.layers[0].values if recipe else {}
    if own.get("loss_function") != "cross_entropy":
        needs = "one of our data sets that have a class for each image or text"
    elif config.transform != own["transform"]:
        needs = f"--transform {own['transform']}"
    elif config.transform != "bert" and config.square_side is None:
        needs = "a square --target_resolution"
    elif not (config.has_hub_model or config.model in BUILTIN_MODELS):
        needs = "a model that the built-in loop has"
    if needs:
        raise UserError(
            f"`predict` and `export` need a run with {needs}, unlike {path}. `train --eval_only` "
            f"writes its predictions for the data set's own splits."
        )


def _describe(config: TrainConfig) -> Description:
    """Describe one of WILDS' own models, with no weights."""
    if config.model != DISTILBERT:
        arguments = config.model_kwargs | {"pretrained": False}
        arguments.pop("weights", None)
        own = {"library": "wilds", "architecture": config.model, "arguments": arguments}
        return (
            own
            | {"input": "image", "crop": config.square_side}
            | normalisation_of(config.transform)
        )
    from transformers import AutoConfig

    with building(DISTILBERT):
        settings = AutoConfig.from_pretrained(DISTILBERT, **config.model_kwargs)
        tokenizer, limit = tokenizer_json(DISTILBERT, config.max_token_length or 512)
    return {
        "library": "transformers",
        "config": json.loads(settings.to_json_string(use_diff=False)),
        "pooling": "first",
        "hidden_layer": False,
        "input": "text",
        "max_tokens": limit,
        "tokenizer": tokenizer,
    }

"""Brings what earlier releases stored up to date. No other module knows what they lacked."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

# The value that a run had in effect, if it is older than the flag and so does not record it.
ADDED_TO_EVERY_COMMAND: dict[str, Any] = {
    "align": False, "verdict": False, "freeze_backbone": False, "gradient_accumulation_steps": 1,
    "head_first_steps": 0, "layer_decay": 1.0, "lora_rank": 0, "backbone_lr_share": 1.0,
    "augment": None, "augment_kwargs": {}, "device_views": False,
    "icon_balanced": False, "icon_consistency_detached": True,
}  # fmt: skip
ADDED_TO_TRAIN: dict[str, Any] = {"schedule_epochs": None}
ADDED_TO_ADAPT: dict[str, Any] = {
    "task": "auto", "crop_share": 0.875, "stratify": False, "keep_head": False,
    "find_pixel_range": False, "find_ids": False, "merge_categories": False, "white_is_zero": False,
    "ensemble": False, "calibrate": False, "stack": False, "align_columns": [], "fall_back": True,
    "min_recall": [], "centre_share": 1.0,
}  # fmt: skip
# An older run does not record which flags its user gave. These had other defaults in some release,
# or defaults that depend on the machine or the data, so their values need not be the user's.
UNSETTLED_IN_ADAPT = ("recipe", "model", "use_names", "select", *ADDED_TO_ADAPT)
UNSETTLED_IN_TRAIN = (
    "lr", "optimizer", "optimizer_kwargs", "scheduler", "scheduler_kwargs", "unlabeled_batch_size",
    "additional_train_transform", "icon_threshold", "icon_same_ratio", "icon_different_ratio",
    "icon_both_views", "icon_soft_labels", "icon_clusters", "icon_topk", "icon_cluster_weight",
    "icon_cluster_backbone_epoch", "icon_consistency_weight", "icon_invariance_detached",
    "icon_eqinv_cluster_weight", "icon_eqinv_contrast_weight", "icon_eqinv_variance_weight",
    *ADDED_TO_TRAIN,
)  # fmt: skip


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json or a summary.json with all that this release writes.

    It also gains `defaults`: the flags whose values a resumed run keeps without being told them.
    """
    flags = stored["config"]
    command = stored.get("command") or (
        "train" if "source" not in flags else "classic" if "exp_name" in flags else "adapt"
    )
    is_train = command == "train"
    added = ADDED_TO_EVERY_COMMAND | (ADDED_TO_TRAIN if is_train else ADDED_TO_ADAPT)
    if flags.get("icon_umap_dim"):
        added["icon_umap_components"] = 0
    flags = added | flags
    if (given := stored.get("given")) is not None:
        defaults = flags.keys() - given
    else:
        unsettled = UNSETTLED_IN_TRAIN if is_train else UNSETTLED_IN_ADAPT
        defaults = {*unsettled, *ADDED_TO_EVERY_COMMAND, "icon_umap_components"}
    filled = {"given": None, "own_preprocessing": False, **stored}
    return filled | {"command": command, "config": flags, "defaults": defaults}


def upgrade_reading(description: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with which a saved model's data was read.

    An older model records few of them. The flags of its `run` then have the encoding and the
    decimal mark.
    """
    of_run = {name: run[name] for name in ("encoding", "decimal") if name in run}
    unrecorded = {"find_ids": False, "white_is_zero": False}
    unrecorded |= {"text_column": description.get("text_column", "text")}
    return of_run | unrecorded | description.get("reading", {})


def open_earlier_pickles() -> None:
    """Let `pickle` find the two classes that a fitted estimator holds and that have since moved."""
    from wilds_icon.config.reading import ReadOptions
    from wilds_icon.models.model import Model

    moved: dict[str, dict[str, type]] = {
        "results.classifier": {"Classifier": Model},
        "settings.reading": {"Reading": ReadOptions},
    }
    for name, classes in moved.items():
        module = sys.modules[f"wilds_icon.{name}"] = ModuleType(f"wilds_icon.{name}")
        vars(module).update(classes)

"""The teacher, which is `train`'s model of S alone: where it is, and how it is trained."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wilds_icon.errors import UserError
from wilds_icon.wilds.settings.limits import BUILTIN_MODELS
from wilds_icon.wilds.settings.recipes import dataset_recipes
from wilds_icon.wilds.settings.train import PLAIN_TUNING, TrainConfig, has_single_view
from wilds_icon.wilds.train.folder import TrainFolder

# The flags that the teacher takes over where the user gave them. All else is WILDS' default.
INHERITED = (
    "dataset", "loop", "wilds_dir", "device", "seed",
    "root_dir", "download", "version", "split_scheme", "dataset_kwargs", "frac",
    "model", "model_kwargs", "pretrained_model_path", "load_featurizer_only", "freeze_backbone",
    "transform", "target_resolution", "randaugment_n", "max_token_length",
    "batch_size", "loader_kwargs", "train_loader", "groupby_fields", "uniform_over_groups",
    "distinct_groups", "n_groups_per_batch",
    "resume", "overwrite", "progress_bar", "log_every",
)  # fmt: skip
OPTIMISER = ("optimizer", "optimizer_kwargs", "lr", "weight_decay")
OUR_LOOPS = ("precision", "compile", "checkpoint_minutes")


def trains_teacher(config: TrainConfig) -> bool:
    return config.needs_teacher and config.teacher_model_path is None


def teaches_in_builtin_loop(student: TrainConfig) -> bool:
    """Say whether the built-in loop trains the teacher.

    Where it can, it does so for WILDS' loop too, if WILDS' ERM cannot be tuned as the student is.
    """
    tuning = {name: getattr(student, name) for name in PLAIN_TUNING} | {"pass_batch_size": None}
    is_tuned = tuning != PLAIN_TUNING or student.recipe == "modern" or student.replaces_randaugment
    has_model = student.has_hub_model or student.model in BUILTIN_MODELS
    can_train = has_model and student.dataset in dataset_recipes()
    return student.loop == "builtin" or (is_tuned and can_train)


def teacher_flags(flags: Mapping[str, Any], student: TrainConfig) -> dict[str, Any]:
    """The flags of the teacher's run: ERM on the strong view, in LOG_DIR/teacher."""
    teacher = {name: flags[name] for name in INHERITED if name in flags}
    teacher |= {"algorithm": "ERM", "log_dir": str(Path(student.log_dir, "teacher"))}
    # A fork may have other defaults for these, which the recipe has overruled.
    teacher |= {"frac": student.frac, "train_loader": student.train_loader}
    if student.has_hub_model:  # WILDS has no size for it, and its rate may ruin pretrained weights
        teacher |= {name: flags[name] for name in OPTIMISER if name in flags}
        if student.target_resolution is not None:
            teacher["target_resolution"] = student.target_resolution
    if teacher.get("batch_size") == 1:  # with no T beside it, BatchNorm would see one sample
        del teacher["batch_size"]
    if student.additional_train_transform and not has_single_view(student.to_flags()):
        teacher["additional_train_transform"] = "randaugment"
    if student.teacher_n_epochs is not None:
        teacher["n_epochs"] = student.teacher_n_epochs
    if teaches_in_builtin_loop(student):  # WILDS' own ERM has none of these
        teacher |= {name: getattr(student, name) for name in OUR_LOOPS} | {"loop": "builtin"}
        teacher |= {name: flags[name] for name in PLAIN_TUNING if name in flags}
        if student.replaces_randaugment:
            teacher["additional_train_transform"] = student.additional_train_transform
        if student.has_graded_rates:  # whose shares are of the student's rate
            teacher |= {name: flags[name] for name in OPTIMISER if name in flags}
            teacher |= {"lr": student.lr, "optimizer": student.optimizer}
        if student.recipe == "modern":
            teacher["recipe"] = "modern"
    return teacher


def teacher_is_ready(teacher: TrainConfig) -> bool:
    """Whether an earlier launch finished this very teacher."""
    folder = TrainFolder(teacher)
    if not (folder.summary.exists() and folder.checkpoint("best").exists()):
        return False
    changes = folder.changes(ignored=("loop", "precision"))
    if changes and not teacher.overwrite:
        raise UserError(
            f"The teacher in {folder.path} had other settings: {changes}. Use it all the same "
            f"with --teacher_model_path {folder.path}, or train a new one with --overwrite."
        )
    return not changes


def with_given_teacher(config: TrainConfig) -> TrainConfig:
    """Find the file in a teacher's folder. ICON starts from it, unless it was given weights."""
    if not config.needs_teacher or config.teacher_model_path is None:
        return config
    path = config.teacher_model_path
    if Path(path).is_dir():
        path = str(TrainFolder(config, path).checkpoint("best"))
    start = config.pretrained_model_path
    if config.algorithm == "ICON" and start in (None, config.teacher_model_path):
        start = path
    return replace(config, teacher_model_path=path, pretrained_model_path=start)


def with_trained_teacher(student: TrainConfig, teacher: TrainConfig) -> TrainConfig:
    """Start the student from its teacher, into which any initial weights went."""
    path = str(TrainFolder(teacher).checkpoint("best"))
    return replace(
        student, teacher_model_path=path, pretrained_model_path=path, load_featurizer_only=False
    )


def evaluation_of_teacher(student: TrainConfig, log_dir: Path) -> TrainConfig:
    """The run that evaluates a student's given teacher on `val`, into an empty folder."""
    config = replace(
        student.without_wandb(),
        eval_only=True,
        trial=False,
        resume=False,
        log_dir=str(log_dir),
        pretrained_model_path=student.teacher_model_path,
        teacher_model_path=None,
        load_featurizer_only=False,
        evaluate_all_splits=False,
        eval_splits=("val",),
        save_pred=False,
    )
    return config if config.icon else replace(config, algorithm="ERM", unlabeled_split=None)

"""Checks a run's flags against what its loop can do. No flag is ignored in silence."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.config.tuning import AUGMENTATIONS, PAIR_FLAGS, check_baseline
from wilds_icon.errors import UserError, require_choice
from wilds_icon.method.config import IconConfig
from wilds_icon.wilds.settings.train import PLAIN_TUNING, SOURCE_VIEWS, TrainConfig

ALGORITHMS = ("ICON", "ERM", "FixMatch", "PseudoLabel", "NoisyStudent")
BUILTIN_MODELS = (
    "densenet121", "resnet18", "resnet34", "resnet50", "resnet101", "wideresnet50", "small_cnn",
    "texture_cnn", "resnet18_ms", "gin-virtual", "distilbert-base-uncased", "fasterrcnn",
)  # fmt: skip
# WILDS' other names, which only its own loop builds.
CHECKOUT_MODELS = ("bert-base-uncased", "code-gpt-py", "convnet", "logistic_regression")
BUILTIN_CHOICES = {
    "optimizer": ("SGD", "Adam", "AdamW"),
    "scheduler": (
        "FixMatchLR", "StepLR", "MultiStepLR", "ReduceLROnPlateau", "linear_schedule_with_warmup",
        "cosine_schedule_with_warmup",
    ),
}  # fmt: skip
# WILDS flags that may be given, but only with the value that the run has anyway.
FIXED_FOR_OBJECTIVE = (
    "transform", "loss_function", "loss_kwargs", "process_pseudolabels_function",
    "unlabeled_n_groups_per_batch",
)  # fmt: skip
FIXED_FOR_BUILTIN = ("algo_log_metric", "process_outputs_function")
# Values that a checkout's own algorithms cannot honour.
ONLY_FOR_OBJECTIVE: Mapping[str, tuple[Any, ...]] = {
    "precision": ("bf16",),
    "compile": (True,),
    "align": (True,),
    "verdict": (True,),
    "recipe": ("released", "robust", "modern"),
    "additional_train_transform": AUGMENTATIONS,
}
# The losses of the four kinds of task, under WILDS' names.
LOSSES = ("cross_entropy", "mse", "multitask_bce", "fasterrcnn_criterion")


def check_objective_run(flags: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse the flags that a run of our objective would not act on."""
    if flags.get("use_unlabeled_y"):
        raise UserError(
            "Only WILDS' own ERM can honour --use_unlabeled_y, which trains on the unlabelled "
            "data's true labels. Give --algorithm ERM and a checkout as --wilds_dir, or leave the "
            "flag out."
        )
    fixed = dict.fromkeys(FIXED_FOR_OBJECTIVE, f"{flags['algorithm']} on {flags['dataset']}")
    if defaults.get("transform") == "digits":
        fixed["randaugment_n"] = "The strong view of digits is not RandAugment, and"
    elif flags.get("loop") == "wilds" and flags.get("transform"):
        del fixed["transform"]  # the views are the checkout's own
    if flags.get("loop") != "wilds":
        fixed |= dict.fromkeys(FIXED_FOR_BUILTIN, "The built-in loop")
    for name, subject in fixed.items():
        if name in flags and (flags[name] or None) != defaults.get(name):
            raise UserError(f"{subject} cannot honour --{name} {flags[name]}. Leave the flag out.")
    if flags.get("train_loader", defaults["train_loader"]) == "standard":
        for name in ("n_groups_per_batch", "distinct_groups"):
            if name in flags:
                raise UserError(f"--{name} needs --train_loader group.")
    for name in ("loader_kwargs", "unlabeled_loader_kwargs"):
        if flags.get(name, {}).get("drop_last"):
            raise UserError(f"--{name} drop_last would leave rows without labels. Leave it out.")
        if not flags.get(name, {}).get("in_order", True):
            raise UserError(f"--{name} in_order would part rows from their labels. Leave it out.")
    if flags["algorithm"] != "ICON" and flags.get("recipe") in ("released", "robust"):
        raise UserError(f"--recipe chooses ICON's settings. Leave it out for {flags['algorithm']}.")


def check_task(checkout: Mapping[str, Any]) -> None:
    """Refuse a checkout's data set whose loss the objective would replace with another."""
    advice = f"ICON has no other losses. Choose the one that fits {checkout['dataset']}, if any."
    require_choice("loss_function", checkout["loss_function"], LOSSES, advice)


def check_checkout_algorithm(flags: Mapping[str, Any]) -> None:
    """Refuse our flags that mean nothing to one of the checkout's own algorithms."""
    for name, value in flags.items():
        if (
            name.startswith(("icon_", "schedule_epochs"))
            or value in ONLY_FOR_OBJECTIVE.get(name, ())
            or value != PLAIN_TUNING.get(name, value)
        ):
            raise UserError(
                f"The checkout's own {flags['algorithm']} cannot honour --{name} {value}. "
                f"Leave the flag out, or use --algorithm ICON or --loop builtin."
            )


def check_splits(flags: Mapping[str, Any], choices: Mapping[str, list[str]]) -> None:
    """Check the names of splits against a recipe's lists, which needs no data."""
    for name in ("split_scheme", "unlabeled_split"):
        if flags.get(name) is not None:
            require_choice(name, flags[name], choices[name])
    for split in flags.get("eval_splits", ()):
        require_choice("eval_splits", split, choices["eval_splits"])


def check_config(config: TrainConfig) -> None:
    """Check the resolved settings of a run of our objective."""
    icon = config.icon
    assert icon is not None
    if len(config.device) != 1:
        raise UserError(
            f"{config.algorithm} runs on one GPU in each process. Give --device one number, or "
            f"leave it out and launch several processes with torchrun."
        )
    if config.additional_train_transform:
        choices = [*SOURCE_VIEWS, *AUGMENTATIONS, "none"]
        require_choice("additional_train_transform", config.additional_train_transform, choices)
    elif not (icon.is_baseline or icon.single_view):
        raise UserError("ICON needs --additional_train_transform weak or randaugment.")
    for name in ("align", "verdict"):
        if getattr(config, name) and (config.algorithm != "ICON" or not icon.target_views):
            raise UserError(
                f"--{name} needs ICON, with a term that reads the new data. Give --{name} False."
            )
    if (
        config.needs_teacher
        and icon.needs_teacher
        and icon.relabel_from == "best"
        and not config.save_best
    ):
        raise UserError("--icon_relabel_from best needs the best checkpoint. Leave --save_best on.")
    check_baseline(config.algorithm, icon)
    _check_tuning(config, icon)
    if config.scheduler == "ReduceLROnPlateau" and config.scheduler_metric_name is None:
        raise UserError("--scheduler ReduceLROnPlateau needs --scheduler_metric_name.")
    if config.loop == "builtin":
        for name, valid in BUILTIN_CHOICES.items():
            if (value := getattr(config, name)) is not None:
                require_choice(name, value, valid)
        if not config.has_hub_model:
            advice = "That one needs WILDS' loop. Hugging Face's names have a slash."
            require_choice("model", config.model, BUILTIN_MODELS, advice)
            if (config.transform == "bert") != ("bert" in config.model):
                raise UserError(f"--model {config.model} cannot read {config.dataset}'s inputs.")


def _check_tuning(config: TrainConfig, icon: IconConfig) -> None:
    """Refuse ways of fine-tuning and augmenting that do not suit the data set."""
    if config.other.get("loss_function") != "cross_entropy":
        for name in ("head_first_steps", "lora_rank", "layer_decay", "backbone_lr_share"):
            if getattr(config, name) != PLAIN_TUNING[name]:
                raise UserError(
                    f"--{name} needs one class for each sample, which {config.dataset} does not "
                    f"have. Leave it out."
                )
    if icon.single_view or config.transform != "image_base":
        reason = "RGB images to classify, under --transform image_base"
        config.refuse_image_flags(reason)
        if config.replaces_randaugment:
            raise UserError(f"{config.additional_train_transform} needs {reason}. Leave it out.")
    if config.device_views and config.square_side is None:
        raise UserError("--device_views needs a square, such as --target_resolution 224 224.")
    if config.augment not in (None, config.augmentation):
        raise UserError(
            f"--additional_train_transform {config.additional_train_transform} and --augment "
            f"{config.augment} are two augmentations. Give --augment none."
        )
    augmented = (*icon.source_views, *(() if config.augment == "copy_paste" else icon.target_views))
    if config.augment and "strong" not in augmented:
        raise UserError(
            "--augment is part of the strong view, which this run does not read. Give "
            "--additional_train_transform randaugment, or --augment none."
        )
    if config.augmentation == "copy_paste" and config.dataset != "iwildcam":
        raise UserError("copy_paste needs iwildcam's cameras and empty frames. Leave it out.")
    if config.augmentation == "copy_paste" and "masks" not in config.augment_kwargs:
        raise UserError("copy_paste needs the animals' masks. Give --augment_kwargs masks=FOLDER.")


def check_model(config: TrainConfig) -> None:
    """Refuse a backbone that cannot be frozen, or a hub's that cannot take the data set."""
    if config.freeze_backbone and config.model == "fasterrcnn":
        raise UserError(
            "A detector has no backbone apart from its heads. Leave out --freeze_backbone."
        )
    if not config.has_hub_model or config.transform == "bert":
        return
    has_boxes = config.other.get("loss_function") == "fasterrcnn_criterion"
    if has_boxes or not (config.transform or "").startswith(("image_", "digits")):
        raise UserError(
            f"--model {config.model} is not one of WILDS' models, and those of timm and Hugging "
            f"Face classify only RGB images or texts. Leave it out for {config.dataset}."
        )
    if config.square_side is None:
        raise UserError(
            f"--model {config.model} needs a square, such as --target_resolution 224 224."
        )


def idle_flags(flags: Mapping[str, Any], config: TrainConfig) -> list[str]:
    """List the given flags that have no effect, since the part that reads them is off.

    They are no error, since WILDS' published commands and the authors' carry such flags.
    """
    idle: list[str] = []
    if not config.needs_teacher:
        idle += ["teacher_model_path"]
    if not (config.icon or config).needs_teacher:
        idle += ["soft_pseudolabels", "icon_soft_labels"]
        idle += ["icon_relabel_every", "icon_relabel_from", "icon_balanced"]
    if not config.needs_teacher or config.teacher_model_path is not None:
        idle += ["teacher_n_epochs"]
    if not config.needs_target:
        idle += [name for name in flags if name.startswith("unlabeled_")]
    if config.loop == "wilds" or not config.save_last:
        idle += ["checkpoint_minutes"]
    if config.augmentation is None:
        idle += ["augment_kwargs"]
    if config.freeze_backbone:
        idle += ["layer_decay", "backbone_lr_share"]
    if config.needs_teacher and config.algorithm == "ICON" and config.teacher_model_path:
        starts_elsewhere = config.pretrained_model_path not in (None, config.teacher_model_path)
        idle += [] if starts_elsewhere else ["head_first_steps"]
    if config.replaces_randaugment:
        idle += ["randaugment_n"]
    if config.scheduler in (None, "FixMatchLR"):
        idle += ["scheduler_kwargs"]
    if config.icon is not None and config.icon.single_view:
        idle += ["additional_train_transform", "randaugment_n"]
    if config.icon is not None:
        idle += ["target_resolution" if config.transform in (None, "bert") else "max_token_length"]
    if config.icon is not None and config.icon.is_baseline:
        idle += [name for name in flags if name.startswith(PAIR_FLAGS)]
    return [] if config.eval_only else [f"--{name}" for name in idle if flags.get(name)]

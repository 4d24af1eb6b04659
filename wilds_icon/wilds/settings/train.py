"""The settings of one `train` run. Each option is the flag of the same name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from wilds_icon.config.tuning import AUGMENTATIONS, UNTUNED, Tuning
from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig, View
from wilds_icon.options import check_options, option, options

# WILDS' names for settings of the method. Either spelling works.
ALIASES = {
    "self_training_lambda": "icon_self_training_weight",
    "self_training_threshold": "icon_threshold",
    "pseudolabel_T2": "icon_ramp",
    "soft_pseudolabels": "icon_soft_labels",
    "noisystudent_dropout_rate": "icon_dropout",
}
# The options that WILDS' own parser does not have, besides --icon_*.
OWN_FLAGS = (
    "recipe", "loop", "wilds_dir", "precision", "dry_run", "overwrite", "unlabeled_frac",
    "teacher_n_epochs", "compile", "checkpoint_minutes", "trial", "schedule_epochs",
    "align", "verdict", "freeze_backbone", "backbone_lr_share", *UNTUNED,
)  # fmt: skip
SOURCE_VIEWS: Mapping[str, View] = {"weak": "weak", "randaugment": "strong"}
# The flags for fine-tuning, which a teacher takes too, each with the value that switches it off.
PLAIN_TUNING = {**UNTUNED, "backbone_lr_share": 1.0}
# Models with a BatchNorm over single vectors, which cannot train on one sample.
NEED_TWO_SAMPLES = ("small_cnn", "gin-virtual")


def has_single_view(flags: Mapping[str, Any]) -> bool:
    """Say whether a run has no augmentation, as with texts, graphs and boxes."""
    return flags.get("transform") in (None, "bert") or flags.get("model") == "fasterrcnn"


def uses_objective(algorithm: str, loop: str) -> bool:
    """Say whether our objective trains this run, and not one of the checkout's own algorithms."""
    return algorithm == "ICON" or loop == "builtin"


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Tuning):
    """The resolved settings of a run. `resolve.py` builds them from flags.

    `icon` is None where one of a checkout's own algorithms trains. `other` holds the flags that
    only the checkout knows, and `given` names those that the user set.
    """

    icon: IconConfig | None = None
    other: Mapping[str, Any] = field(default_factory=dict)
    given: frozenset[str] = field(default=frozenset(), compare=False)

    dataset: str = option("digits, a WILDS data set, or a fork's own")
    algorithm: str = option("ICON, ERM, FixMatch, PseudoLabel, NoisyStudent or a checkout's own")
    recipe: Literal["paper", "released", "robust", "modern"] = option(
        "whose settings ICON takes", "paper"
    )
    loop: Literal["wilds", "builtin"] = option("default: wilds if there is a checkout", "builtin")
    wilds_dir: str | None = option("a WILDS checkout; default: WILDS_DIR, then this folder", None)
    precision: Literal["auto", "fp32", "bf16"] = option("auto: bf16 where it is native", "auto")
    compile: bool = option("run the backbone through torch.compile", False)
    device: tuple[int, ...] = option("the GPU's number", (0,), low=0)
    seed: int = option("seed of the weights, batches and views", 0, low=0, high=2**32 - 1)
    dry_run: bool = option("print the resolved settings as JSON, and stop", False)
    trial: bool = option("try every stage on a few batches, and forecast the run", False)

    root_dir: str = option("the folder that holds the data sets", "data")
    download: bool = option("download a data set that is missing", False)
    version: str | None = option("version of the labelled data", None)
    unlabeled_version: str | None = option("version of the unlabelled data", None)
    split_scheme: str = option("how the data is split", "official")
    dataset_kwargs: dict[str, Any] = option("arguments of the data set's class", {})
    unlabeled_split: str | None = option("the split that serves as the new data", None)
    frac: float = option("keep this share of every split", 1.0, low=0, high=1)
    unlabeled_frac: float = option("keep one fixed share of the new data", 1.0, low=0, high=1)

    batch_size: int = option("labelled samples in a batch", low=1)
    unlabeled_batch_size: int | None = option("unlabelled samples in a batch", None, low=1)
    gradient_accumulation_steps: int = option("batches whose gradients are summed", 1, low=1)
    loader_kwargs: dict[str, Any] = option("arguments of the labelled DataLoaders", {})
    unlabeled_loader_kwargs: dict[str, Any] = option("arguments of the unlabelled DataLoader", {})
    train_loader: Literal["standard", "group"] = option(
        "how labelled batches are drawn", "standard"
    )
    groupby_fields: tuple[str, ...] | None = option("metadata that defines the groups", None)
    uniform_over_groups: bool = option("draw each labelled group equally often", False)
    distinct_groups: bool | None = option("a batch's groups must differ", None)
    n_groups_per_batch: int | None = option("groups in a batch of the group loader", None, low=1)

    transform: str | None = option("the base transform", None)
    additional_train_transform: str | None = option(
        "the view that `source` reads: weak, randaugment (the strong view) or none. stain_jitter, "
        "tissue and copy_paste are the strong view, with these in RandAugment's place",
        None,
    )
    target_resolution: tuple[int, ...] | None = option("height and width", None, low=1)
    max_token_length: int | None = option("texts are cut to this many tokens", None, low=2)
    randaugment_n: int | None = option("RandAugment's operations for each image", None, low=1)

    model: str = option("one of WILDS' names, a timm or Hugging Face name, or a model's folder")
    freeze_backbone: bool = option("train only the classifier and ICON's heads", False)
    align: bool = option(
        "move the new data's features onto the labelled data's, allowing for class shares", False
    )
    verdict: bool = option(
        "start from a model of the labelled data alone, and say whether adapting helped", False
    )
    model_kwargs: dict[str, Any] = option("arguments of the backbone", {})
    pretrained_model_path: str | None = option("weights to start from, such as SwAV's", None)
    load_featurizer_only: bool = option("leave out those weights' classifier", False)
    teacher_model_path: str | None = option(
        "the model of the labelled data alone: a file or a run", None
    )
    teacher_n_epochs: int | None = option("epochs of a teacher that is trained here", None, low=1)

    n_epochs: int = option("passes over the labelled data", low=1)
    optimizer: str = option("SGD, Adam or AdamW")
    optimizer_kwargs: dict[str, Any] = option("arguments of the optimiser", {})
    lr: float = option("learning rate", low=0)
    backbone_lr_share: float = option("the backbone's rate, as a share of --lr", 1.0, low=0)
    weight_decay: float = option("weight decay", low=0)
    max_grad_norm: float | None = option("clip the gradient to this norm", None, low=0)
    scheduler: str | None = option("the learning rate's schedule", None)
    scheduler_kwargs: dict[str, Any] = option("arguments of the schedule", {})
    schedule_epochs: int | None = option(
        "the rate's schedule and the ramps are sized for at most so many epochs", None, low=1
    )
    scheduler_metric_split: Literal["train", "val"] = option("for ReduceLROnPlateau", "val")
    scheduler_metric_name: str | None = option("for ReduceLROnPlateau", None)

    val_metric: str = option("the metric on `val` that selects the epoch")
    val_metric_decreasing: bool = option("lower is better", False)
    evaluate_all_splits: bool = option("False: only `val` and --eval_splits", True)
    eval_splits: tuple[str, ...] = option("splits to evaluate besides `val`", ())
    eval_only: bool = option("evaluate the checkpoint in --log_dir", False)
    eval_epoch: int | None = option("with --eval_only: this epoch, not the best", None, low=0)

    log_dir: str = option("the run's folder", "./logs")
    resume: bool = option("continue the run in --log_dir", False)
    checkpoint_minutes: float = option("built-in loop: time between checkpoints", 3.0, low=0)
    overwrite: bool = option("replace the run in --log_dir", False)
    log_every: int = option("optimiser steps between rows of the log", 50, low=1)
    progress_bar: bool = option("default: on in a terminal", False)
    save_step: int | None = option("also keep every n-th epoch's files", None, low=1)
    save_best: bool = option("keep the best epoch's files", True)
    save_last: bool = option("keep the last epoch's files", True)
    save_pred: bool = option("write predictions", True)

    def __post_init__(self) -> None:
        check_options(self)
        self.check_tuning(freeze_backbone=self.freeze_backbone)
        if self.resume and self.overwrite:
            raise UserError("--resume keeps a run and --overwrite replaces it. Give only one.")
        if self.load_featurizer_only and self.pretrained_model_path is None:
            raise UserError("--load_featurizer_only needs --pretrained_model_path.")
        if self.target_resolution is not None and len(self.target_resolution) > 2:
            raise UserError("--target_resolution takes a height and a width.")
        if self.eval_epoch is not None and not self.eval_only:
            raise UserError("--eval_epoch needs --eval_only.")
        if self.trial and self.eval_only:
            raise UserError("--trial tries a run that trains. Leave out --eval_only.")
        if (self.icon is not None or self.needs_two_samples) and not self.eval_only:
            self._check_batches()

    @property
    def needs_two_samples(self) -> bool:
        """Whether some BatchNorm sees one value a sample, as a ResNet's does on tiny images."""
        tiny = bool(self.target_resolution and max(self.target_resolution) <= 32)
        return tiny or self.model in NEED_TWO_SAMPLES

    def _check_batches(self) -> None:
        # WILDS' own commands go down to one labelled sample, in a pass with unlabelled ones.
        icon, sizes = self.icon, {}
        shares = icon is not None and (
            icon.single_view or icon.source_views[0] in icon.target_views
        )
        if self.model in NEED_TWO_SAMPLES or not shares:
            sizes["batch_size"] = self.batch_size
        if self.needs_target:
            if self.unlabeled_split is None:
                raise UserError(f"{self.algorithm} needs unlabelled data: give --unlabeled_split.")
            sizes["unlabeled_batch_size"] = self.unlabeled_batch_size or 0
        for flag, size in sizes.items():
            if size < 2:
                raise UserError(
                    f"--{flag} {size} is too small: a batch of one has no pairs, and no "
                    f"statistics for BatchNorm. Use at least 2."
                )

    @property
    def needs_target(self) -> bool:
        """Whether the unlabelled data has to be opened."""
        if self.icon is None:
            return self.unlabeled_split is not None
        return bool(self.icon.target_views) and not self.eval_only

    @property
    def needs_teacher(self) -> bool:
        """Whether the run needs a model of the labelled data alone, to label or to compare."""
        if self.icon is None:
            return self.algorithm == "NoisyStudent"
        return (self.icon.needs_teacher or self.verdict) and not self.eval_only

    @property
    def has_hub_model(self) -> bool:
        """Whether `model` is timm's or Hugging Face's, and not one of WILDS' or a fork's."""
        return bool(self.other.get("hub_model"))

    @property
    def own_preprocessing(self) -> bool:
        """Whether such a model's inputs are prepared as its files say. Older runs' were not."""
        return "own_preprocessing" in self.other

    def preprocessing_as(self, run: Mapping[str, Any]) -> Self:
        """Return these settings, with inputs prepared as in the run that had those flags."""
        if "own_preprocessing" in run:
            return self
        return replace(
            self, other={k: x for k, x in self.other.items() if k != "own_preprocessing"}
        )

    @property
    def replaces_randaugment(self) -> bool:
        return self.additional_train_transform in AUGMENTATIONS

    @property
    def augmentation(self) -> str | None:
        """The name of the augmentation in the strong view, beside RandAugment or in its place."""
        return self.additional_train_transform if self.replaces_randaugment else self.augment

    @property
    def has_graded_rates(self) -> bool:
        """Whether parts of the network learn at different rates."""
        return self.backbone_lr_share != 1 or self.layer_decay != 1

    @property
    def square_side(self) -> int | None:
        """The side of the model's images, if `--target_resolution` makes them square."""
        height, *others = self.target_resolution or (None,)
        return height if others == [height] else None

    def without_wandb(self) -> Self:
        """Return these settings without Weights & Biases, for a run that is not kept."""
        if not self.other.get("use_wandb"):
            return self
        return replace(self, other={**self.other, "use_wandb": False})

    def to_flags(self) -> dict[str, Any]:
        """Return every setting under the name of its flag."""
        flags = {item.name: getattr(self, item.name) for item in options(self)} | dict(self.other)
        if self.icon is not None:
            flags |= self.icon.to_flags()
            flags |= {alias: flags[name] for alias, name in ALIASES.items()}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in flags.items()}

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """Build a config from what `to_flags` returns."""
        names = {item.name for item in options(cls)}
        typed: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in flags.items() if k in names
        }
        other = {k: v for k, v in flags.items() if k not in names and not k.startswith("icon_")}
        if not uses_objective(flags["algorithm"], flags.get("loop", "builtin")):
            return cls(other=other, **typed)
        added = flags.get("additional_train_transform") or ""
        view = "strong" if added in AUGMENTATIONS else SOURCE_VIEWS.get(added, "plain")
        other = {name: value for name, value in other.items() if name not in ALIASES}
        icon = IconConfig.from_flags(flags, view, has_single_view(flags))
        return cls(icon=icon, other=other, **typed)

"""The settings of `adapt`, `classic` and the estimators, in groups. This imports no torch.

Each option is the flag of `adapt` with the same name. `AdaptConfig` has every group, and a function
is declared to take the group that it reads.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from wilds_icon.config.reading import ReadOptions, as_options
from wilds_icon.config.tuning import Tuning, check_baseline
from wilds_icon.errors import UserError, suggestion
from wilds_icon.method.config import IconConfig
from wilds_icon.options import check_options, option, options

Selection = Literal["last", "source_val", "ami"]
FINE_TUNING_FLAGS = (
    "freeze_backbone", "backbone_lr_share", "layer_decay", "lora_rank", "head_first_steps",
    "compile",
)  # fmt: skip
TABLE_MODEL = "mlp"
CLASS_TERMS = ("entropy", "eqinv_contrast", "eqinv_variance")
BASELINE_FOLDER = "source_only"


def main_metric(task: str, *, per_class: bool) -> str:
    """Name the figure that a run reports."""
    of_classes = "recall-macro_all" if per_class else "acc_avg"
    return {"regression": "r2", "multilabel": "F1-macro_all"}.get(task, of_classes)


@dataclass(frozen=True, kw_only=True)
class PathOptions:
    """Where a run's data and its folder are. An estimator has neither."""

    more_sources: tuple[str, ...] = ()

    source: str | None = option(
        "your labelled data: class folders or a table, or several; none: adapt --model", None
    )
    target: str | None = option("the new data: a folder of images, or a table", None)
    target_labels: str | None = option("a table of ids and labels for some of the new data", None)
    log_dir: str | None = option("the run's folder", None)
    cache_dir: str | None = option("where frozen features are kept; default: the run", None)
    resume: bool = option("continue the run in --log_dir", False)
    overwrite: bool = option("replace the run in --log_dir", False)
    dry_run: bool = option("print the resolved settings as JSON, and stop", False)

    @property
    def sources(self) -> list[str]:
        return [] if self.source is None else [self.source, *self.more_sources]

    @property
    def folder(self) -> Path:
        assert self.log_dir is not None
        return Path(self.log_dir)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model that a run starts from.

    `module` is a model from Python, which stands in for `model`. `given` names the flags that the
    user set. `own_preprocessing` is off only for a resumed run that began without it.
    """

    module: Any = None
    has_default_model: bool = False
    own_preprocessing: bool = True
    given: frozenset[str] = frozenset()

    recipe: Literal["ensemble", "robust", "paper", "modern"] = option(
        "robust: a network alone; paper: Office-Home's objective; modern: careful fine-tuning"
    )
    model: str = option("a timm or Hugging Face name, a model's folder, or an earlier run")
    keep_head: bool = option("keep the head of a --model that knows these classes", True)
    model_classes: tuple[str, ...] = option("the names of that head's outputs, in order", ())
    pretrained: bool = option("False: start from random weights", True)
    image_size: int = option("the side of the crop that the model sees", 224, low=8, high=4096)
    crop_share: float = option(
        "the share of an image's sides that is seen; 1: all of it", 1.0, low=0.1, high=1
    )
    centre_share: float = option(
        "average an image's features with those of its centre, of this share; default if frozen: "
        "0.875",
        1.0,
        low=0.1,
        high=1,
    )
    max_token_length: int = option("texts are cut to this many tokens", 256, low=4)
    bottleneck_dim: int = option("features between the backbone and the heads; 0: none", low=0)


@dataclass(frozen=True, kw_only=True)
class FeatureOptions(Tuning):
    """How samples are loaded, and how the backbone turns them into features."""

    freeze_backbone: bool = option("compute features once, and train only what follows", False)
    strong_views: int = option(
        "with a frozen backbone: strong views of each image; default: 0 where none is needed",
        1,
        low=0,
    )
    center_crop: bool = option("False: crop labelled images at random, at any scale", True)
    precision: Literal["auto", "fp32", "bf16"] = option("auto: bf16 where it is native", "auto")
    compile: bool = option("run the backbone through torch.compile", False)
    workers: int | None = option("processes that load images; default: 0 on a CPU", None, low=0)
    progress_bar: bool = option("default: on in a terminal", False)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Tuning):
    """The optimiser and its schedule."""

    optimizer: Literal["adamw", "sgd", "sam"] = option("sam is adaptive SAM round SGD")
    lr: float = option("learning rate of the bottleneck and the heads", low=0)
    backbone_lr_share: float = option("the backbone's rate, as a share of --lr", low=0)
    lr_gamma: float | None = option(
        "the rate is lr (1 + gamma step)^-decay; default: 10 / steps", None, low=0
    )
    lr_decay: float = option("see --lr_gamma", 0.75, low=0)
    momentum: float = option("of sgd and sam", 0.9, low=0, high=1)
    weight_decay: float = option("weight decay", low=0)
    rho: float = option("the radius of sam", 0.5, low=0)


@dataclass(frozen=True, kw_only=True)
class LoopOptions:
    """What is trained, for how long, and how an epoch is chosen."""

    icon: IconConfig

    algorithm: Literal["ICON", "ERM", "FixMatch", "NoisyStudent"] = option(
        "ERM ignores the new data", "ICON"
    )
    n_epochs: int = option("the model is evaluated after each", low=1)
    steps_per_epoch: int | None = option("default: a pass over the larger data set", None, low=1)
    batch_size: int = option("labelled samples, and new ones, in a batch", low=2)
    gradient_accumulation_steps: int = option("batches whose gradients a step averages", 1, low=1)
    source_val: float = option("the share of labelled data that is held out", 0.1, low=0, high=0.5)
    stratify: bool = option("hold out the same share of each class", True)
    select: Selection = option("how the epoch is chosen; none reads the new data's labels", "ami")
    per_class_eval: bool = option("score by the mean of the classes' accuracies", False)
    seed: int = option("seed of the heads, batches and views", 0, low=0, high=2**32 - 1)
    log_every: int = option("steps between rows of terms.csv", 50, low=1)
    use_wandb: bool = option("also log to Weights & Biases", False)
    checkpoint_minutes: float = option("time between checkpoints", 3.0, low=0)


@dataclass(frozen=True, kw_only=True)
class ReviewOptions:
    """What is added to the trained network, and how the result is judged."""

    align: bool = option(
        "move the new data's features onto the labelled data's; in a table, these columns", False
    )
    align_columns: tuple[str, ...] = option("the same as --align COLUMN ...", ())
    align_gap: float = option(
        "tables: the distance between the means that other people cannot explain; 0: align all",
        0.0,
        low=0,
    )
    ensemble: bool = option("relabel the new data by a mixture and a graph, and learn that", False)
    stack: bool = option("tables: a logistic regression and boosted trees vote too", False)
    use_names: bool = option(
        "the ensemble reads the classes' names; default: off with a sentence encoder", True
    )
    class_names: str | None = option("a table with the columns class and words", None)
    estimate: bool = option("estimate the accuracy on the new data", True)
    calibrate: bool = option("scale the confidence to that estimate", False)
    unknown: bool = option("predict `unknown` for samples unlike any labelled one", False)
    min_recall: tuple[str, ...] = option("set a threshold that finds this share of a class", ())
    verdict: bool = option("also train without adapting, and judge whether adapting helped", False)
    fall_back: bool = option("where adapting seems to have hurt, give that model", True)

    @property
    def reviews(self) -> bool:
        """Whether anything follows training that reads the structure of the new data."""
        return self.ensemble or self.estimate or self.calibrate or self.unknown

    @property
    def wanted_recall(self) -> tuple[str, float] | None:
        """The class and the recall of `min_recall`. A recall of 0 asks for no threshold."""
        if not self.min_recall:
            return None
        name, _, share = self.min_recall[0].rpartition("=")
        is_share = re.fullmatch(r"0|0?\.\d+", share.strip())
        if len(self.min_recall) > 1 or not (name.strip() and is_share):
            raise UserError(
                f"--min_recall takes one class and a share below 1, as in ill=0.9 or "
                f'"very ill=0.99", not {" ".join(self.min_recall)}.'
            )
        return (name.strip(), float(share)) if float(share) else None


@dataclass(frozen=True, kw_only=True)
class AdaptConfig(
    ReviewOptions,
    LoopOptions,
    OptimizerOptions,
    FeatureOptions,
    ModelOptions,
    ReadOptions,
    PathOptions,
):
    """Every setting of a run.

    `input` names the modality. `classic` has its data set's name in `dataset`, and the authors'
    flags in `other`. With `is_resumed`, the defaults that depend on the data are already settled.
    """

    input: str = "image"
    dataset: str = "custom"
    other: Mapping[str, Any] = field(default_factory=dict)
    is_resumed: bool = False

    def __post_init__(self) -> None:
        check_options(self)
        self.check_reading()
        if self.recipe == "robust" and self.algorithm != "ICON":
            raise UserError(f"--recipe chooses ICON's settings. Leave it out for {self.algorithm}.")
        check_baseline(self.algorithm, self.icon)
        self.check_tuning(freeze_backbone=self.freeze_backbone)
        if self.input == "image" and self.freeze_backbone and not self.strong_views:
            self.refuse_image_flags("--strong_views of 1 or more")
            object.__setattr__(self, "icon", replace(self.icon, single_view=True))
        if self.icon.single_view:
            self.refuse_image_flags("images")
        if self.augment == "copy_paste":
            raise UserError("--augment copy_paste needs iwildcam's cameras, and so `train`.")
        if self.align_columns and not self.align:
            raise UserError("--align_columns needs --align.")
        if self.bottleneck_dim == 1:
            raise UserError("--bottleneck_dim must be at least 2, or 0 for no bottleneck.")
        if self.wanted_recall and not self.source_val:
            raise UserError("--min_recall needs some labelled data held out. Raise --source_val.")
        if not self.classifies:
            self._refuse_what_needs_classes()
        if self.resume and self.overwrite:
            raise UserError("--resume keeps a run and --overwrite replaces it. Give only one.")
        if self.select == "source_val" and not self.source_val:
            raise UserError(
                "--select source_val needs some labelled data held out. Raise --source_val."
            )

    def _refuse_what_needs_classes(self) -> None:
        terms = [f"--icon_{term}_weight" for term in self.icon.terms if term in CLASS_TERMS]
        flags = {
            "--select ami": self.select == "ami",
            "--unknown": self.unknown,
            "--min_recall": bool(self.min_recall),
            "--per_class_eval": self.per_class_eval,
            "--icon_balanced": self.icon.balanced,
            **dict.fromkeys(terms, True),
        }
        if given := [flag for flag, is_on in flags.items() if is_on]:
            raise UserError(f"{given[0]} needs one class for each sample, not --task {self.task}.")

    @property
    def classifies(self) -> bool:
        """Whether each sample has one class."""
        return self.task in ("auto", "classification")

    @property
    def command(self) -> str:
        return "adapt" if self.dataset == "custom" else "classic"

    @property
    def may_freeze(self) -> bool:
        """Whether the backbone is frozen if there is no GPU, as no flag asks for fine-tuning."""
        is_open = self.recipe == "ensemble" and self.pretrained and not self.freeze_backbone
        return is_open and self.given.isdisjoint(FINE_TUNING_FLAGS)

    @property
    def uses_names(self) -> bool:
        return self.ensemble and self.use_names and self.classifies and self.pretrained

    @property
    def input_paths(self) -> list[str]:
        """The paths of all the data that the run reads."""
        others = self.target, self.source_labels, self.target_labels, self.class_names
        return [*self.sources, *filter(None, others)]

    @property
    def metric(self) -> str:
        """The name of the figure that a run reports."""
        return main_metric(self.task, per_class=self.per_class_eval)

    @property
    def has_baseline(self) -> bool:
        """Whether a model that does not adapt comes first: for the verdict, or as the teacher."""
        return self.verdict or self.icon.needs_teacher

    def for_baseline(self) -> Self:
        """Return the settings of that model: the same run with ERM, in a folder within this one's.

        Nothing in the new data chooses its epoch.
        """
        modern = self.recipe == "modern"
        icon = IconConfig(
            weights={"source": self.icon.weights.get("source") or 1},
            source_view=self.icon.source_view,
            single_view=self.icon.single_view,
            dropout=self.icon.dropout,
            both_views=self.icon.both_views and (modern or self.augment is not None),
        )
        return replace(
            self,
            icon=icon,
            algorithm="ERM",
            recipe="modern" if modern else "paper",
            align=False,
            align_columns=(),
            verdict=False,
            select="last" if self.select == "ami" else self.select,
            ensemble=False,
            use_wandb=False,
            log_dir=self.log_dir and str(Path(self.log_dir, BASELINE_FOLDER)),
        )

    def to_flags(self) -> dict[str, Any]:
        own = {item.name: getattr(self, item.name) for item in options(self)}
        if self.more_sources:
            own["source"] = self.sources
        return own | self.icon.to_flags() | dict(self.other)

    @classmethod
    def from_flags(
        cls, flags: Mapping[str, Any], *, single_view: bool = False, **more: Any
    ) -> Self:
        names = {item.name for item in options(cls)}
        icon = IconConfig.from_flags(flags, "weak", single_view)
        known = [*names, *icon.to_flags()]
        if unknown := [name for name in flags if name not in known]:
            raise UserError(f"There is no setting {unknown[0]}.{suggestion(unknown[0], known)}")
        return cls(icon=icon, **as_options(cls, flags), **more)

"""The settings of `wilds-icon pretrain`."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from wilds_icon.errors import UserError, require_choice
from wilds_icon.options import check_options, option, options
from wilds_icon.wilds.settings.limits import BUILTIN_MODELS
from wilds_icon.wilds.settings.resolve import FOLDER, resolve
from wilds_icon.wilds.settings.train import TrainConfig

# The flags that mean what they mean to `train`, and have the same defaults.
SHARED = (
    "dataset", "root_dir", "download", "version", "unlabeled_version", "split_scheme",
    "dataset_kwargs", "unlabeled_split", "frac", "unlabeled_frac", "loader_kwargs", "model",
    "model_kwargs", "precision", "seed", "log_dir", "resume", "overwrite", "progress_bar",
    "dry_run",
)  # fmt: skip


def published_settings() -> dict[str, Any]:
    """Read WILDS' settings of SwAV, by data set."""
    return tomllib.loads((FOLDER / "swav.toml").read_text(encoding="utf-8"))


@dataclass(frozen=True, kw_only=True)
class SwavConfig:
    """`run` has the data, the model and the folder. Each option is the flag of the same name."""

    run: TrainConfig

    n_epochs: int = option("passes over the labelled and the unlabelled data", 400, low=1)
    batch_size: int = option("images in each process's batch", low=2)
    lr: float = option("LARS' learning rate, which falls to a thousandth", low=0)
    weight_decay: float = option("weight decay", 1e-6, low=0)
    prototypes: int = option("clusters that the crops must agree on", low=2)
    epsilon: float = option("smoothness of the assignments", 0.03, low=0.02)
    crop_counts: tuple[int, ...] = option("how many large and small crops", low=1)
    crop_sizes: tuple[int, ...] = option("their sizes in pixels", low=1)

    def __post_init__(self) -> None:
        check_options(self)
        if len(self.crop_counts) != len(self.crop_sizes) or len(self.crop_counts) > 2:
            raise UserError(
                "--crop_counts and --crop_sizes each take one number for the large crops, and "
                "either both or neither a second for the small ones."
            )
        if self.crop_counts[0] < 2:
            raise UserError("SwAV compares two large crops. Start --crop_counts with 2 or more.")

    def to_flags(self) -> dict[str, Any]:
        shared = self.run.to_flags()
        own = {item.name: getattr(self, item.name) for item in options(self)}
        return {name: shared[name] for name in SHARED} | own

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """Resolve the user's flags, which beat WILDS' settings for the data set."""
        published = published_settings()
        require_choice("dataset", flags["dataset"], published, "Only these have SwAV settings.")
        require_choice("model", flags.get("model", "small_cnn"), BUILTIN_MODELS)
        shared = {name: value for name, value in flags.items() if name in SHARED}
        own: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in (published[flags["dataset"]] | dict(flags)).items()
            if name not in SHARED
        }
        return cls(run=resolve(shared | {"algorithm": "ICON"}), **own)

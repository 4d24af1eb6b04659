"""How a pretrained backbone is fine-tuned and fed. Every command that trains has these flags."""

from dataclasses import dataclass
from typing import Any

from wilds_icon.errors import UserError, require_choice
from wilds_icon.method.config import IconConfig
from wilds_icon.options import option, options

AUGMENTATIONS = ("stain_jitter", "tissue", "copy_paste")


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Each option is the flag of the same name, and is off by default. See docs/reference.md."""

    head_first_steps: int = option("steps that train the heads before the backbone", 0, low=0)
    layer_decay: float = option("each block's rate, as a share of the next's", 1.0, low=0, high=1)
    lora_rank: int = option("train the backbone through LoRA of this rank; 0: whole", 0, low=0)
    augment: str | None = option(
        "added to the strong view: stain_jitter, tissue, copy_paste or package.module:function",
        None,
    )
    augment_kwargs: dict[str, Any] = option("arguments of that augmentation", {})
    device_views: bool = option("send each image once, and make its views on the device", False)
    pass_batch_size: int | None = option(
        "samples in a batch without gradients; default: more on a GPU", None, low=1
    )

    def check_tuning(self, *, freeze_backbone: bool) -> None:
        if self.augment is not None and ":" not in self.augment:
            advice = "A function of your own is given as package.module:function."
            require_choice("augment", self.augment, AUGMENTATIONS, advice)
        if self.lora_rank and freeze_backbone:
            raise UserError("--lora_rank trains the backbone. Leave out --freeze_backbone.")

    def refuse_image_flags(self, reason: str) -> None:
        """Refuse the flags that need images, in a run that cannot honour them for this reason."""
        for name in ("augment", "device_views"):
            if getattr(self, name):
                raise UserError(f"--{name} needs {reason}. Leave it out.")


# Each flag, with the value at which it changes nothing.
UNTUNED = {item.name: getattr(Tuning(), item.name) for item in options(Tuning)}


PAIR_FLAGS = (
    "icon_topk", "icon_umap", "icon_cluster", "icon_confident", "icon_same", "icon_different",
    "icon_entropy", "icon_eqinv", "icon_neighbour", "icon_warm_up",
)  # fmt: skip


def check_baseline(algorithm: str, icon: IconConfig) -> None:
    """Refuse a baseline that has been given another method's terms."""
    own = ("source",) if algorithm == "ERM" else ("source", "self_training")
    if algorithm != "ICON" and (foreign := [term for term in icon.terms if term not in own]):
        raise UserError(
            f"{algorithm} has no `{foreign[0]}` term. Leave out its weight, or use "
            f"--algorithm ICON."
        )

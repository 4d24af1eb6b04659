"""The flags of the authors' run_icon.py, as the settings of a run. This module imports no torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.config.recipes import Layer, command_recipe, merge, modern_layers
from wilds_icon.config.tuning import UNTUNED
from wilds_icon.errors import UserError, require_choice

# Each data set's domains, with the names that their folders and lists may have.
DOMAINS = {
    "OfficeHome": {"Ar": ["Art"], "Cl": ["Clipart"], "Pr": ["Product"], "Rw": ["Real_World"]},
    "Office31": {"A": ["amazon"], "D": ["dslr"], "W": ["webcam"]},
    "VisDA2017": {"Synthetic": ["train", "synthetic"], "Real": ["validation", "real"]},
}
# The authors' flags that have another name in `adapt`.
RENAMED = {
    "epochs": "n_epochs",
    "iters_per_epoch": "steps_per_epoch",
    "optim": "optimizer",
    "print_freq": "log_every",
    "temperature": "icon_entropy_temperature",
    "alpha": "icon_entropy_q",
    "threshold": "icon_threshold",
    "topk": "icon_topk",
    "back_cluster_start_epoch": "icon_cluster_backbone_epoch",
    "inv_start_epoch": "icon_invariance_start_epoch",
}
SAME = (
    "source", "target", "algorithm", "recipe", "batch_size", "lr", "lr_gamma", "lr_decay",
    "momentum", "weight_decay", "rho", "bottleneck_dim", "center_crop", "per_class_eval", "workers",
    "seed", "image_size", "pretrained", "source_val", "select", "precision", "freeze_backbone",
    "resume", "overwrite", "dry_run", "progress_bar", "compile", "checkpoint_minutes",
    "gradient_accumulation_steps", "backbone_lr_share", "align", "verdict", *UNTUNED,
)  # fmt: skip
PAPER_ONLY = (
    "w_st", "threshold", "w_transfer", "temperature", "alpha", "w_inv", "inv_start_epoch", "topk",
    "con_start_epoch", "con_mode", "back_cluster_start_epoch", "dim_reduction", "reduced_dim",
    "eqinv", "self_training",
)  # fmt: skip
# The paper's weights are torchvision's first, which timm keeps under this tag.
TORCHVISION = (
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnext50_32x4d",
    "wide_resnet50_2",
    "wide_resnet101_2",
)
# Where the paper's experiments differ from the defaults of `adapt`.
PRESET: dict[str, Any] = {
    "recipe": "paper",
    "crop_share": 0.875,
    "stratify": False,
    "keep_head": False,
    "fall_back": False,
    "find_pixel_range": False,
}
ALL_OF_VISDA = 250_000
CONFIDENT_PAIRS: Mapping[str, Mapping[str, Any]] = {
    "stats": {"icon_confident_pairs": "rank"},
    "sim": {
        "icon_confident_pairs": "cosine",
        "icon_same_ratio": 0.5 / 12,
        "icon_different_ratio": 5.5 / 12,
        "icon_same_bound": 0.92,
    },
}


def resolve_classic(given: Mapping[str, Any], kept: Mapping[str, Any] = {}) -> AdaptConfig:
    """Fill in the authors' flags from the data set's recipe, and translate them to ours.

    `kept` has the values with which a resumed run began, under the authors' names or ours.
    """
    dataset = given["data"]
    for name in ("source", "target"):
        if name not in given:
            raise UserError(f"Give --{name}, one of {', '.join(DOMAINS[dataset])}; or give --all.")
        require_choice(name, given[name], DOMAINS[dataset], f"These are {dataset}'s domains.")
    defaults = {
        "algorithm": "ICON",
        "log_root": "logs",
        "exp_name": f"{given['source']}2{given['target']}",
    }
    values = merge(layer.values for layer in classic_layers(given))
    objective = {name: values.pop(name) for name in list(values) if name.startswith("icon_")}
    authors_flags = {**defaults, **values, **given}
    authors_flags["dim_reduction"] = authors_flags["dim_reduction"] or "none"
    adapt_flags = PRESET | {name: authors_flags[name] for name in SAME if name in authors_flags}
    adapt_flags |= {new: authors_flags[old] for old, new in RENAMED.items()} | _terms(authors_flags)
    recipe, unread = given.get("recipe", "paper"), [name for name in PAPER_ONLY if name in given]
    if unread and recipe != "paper" and authors_flags["algorithm"] == "ICON":
        raise UserError(
            f"--recipe {recipe} has no use for --{unread[0].replace('_', '-')}. Leave it out."
        )
    if given.get("augment"):  # which is in the strong view alone
        objective["icon_both_views"] = True
    adapt_flags |= objective | {
        "model": authors_flags["arch"] + ".tv_in1k" * (authors_flags["arch"] in TORCHVISION),
        "log_dir": str(Path(authors_flags["log_root"], authors_flags["exp_name"])),
    }
    adapt_flags |= {k: x for k, x in kept.items() if k in adapt_flags or k not in authors_flags}
    authors_flags |= {k: x for k, x in kept.items() if k in authors_flags}
    try:
        return AdaptConfig.from_flags(
            adapt_flags, dataset=dataset, other=authors_flags, given=frozenset(given)
        )
    except UserError as error:
        raise UserError(_in_their_words(str(error))) from error


def classic_layers(given: Mapping[str, Any]) -> list[Layer]:
    """Return the layers that these flags choose, in order."""
    facts = {"algorithm": "ICON", **given, "command": "classic", "input": "image"}
    layers = command_recipe("classic").applying(facts)
    if facts.get("recipe") == "robust":
        layers += command_recipe("robust").applying(facts)
    return layers + (modern_layers(facts) if facts.get("recipe") == "modern" else [])


def _terms(flags: Mapping[str, Any]) -> dict[str, Any]:
    weights = {"source": 1.0}
    if flags["algorithm"] != "ERM":
        weights["self_training"] = flags["w_st"]
    if flags["algorithm"] == "ICON":
        weights |= dict.fromkeys(("cluster", "cluster_source", "consistency", "eqinv_cluster"), 1.0)
        weights |= dict.fromkeys(("eqinv_contrast", "eqinv_variance"), float(flags["eqinv"]))
        weights |= {
            "cluster_self_training": 0.5,
            "entropy": flags["w_transfer"],
            "invariance": flags["w_inv"],
        }
    taught = flags["algorithm"] == "NoisyStudent" or flags.get("self_training") == "noisy_student"
    return {
        "icon_self_training": "noisy_student" if taught else "fixmatch",
        "icon_relabel_every": int(flags["algorithm"] != "NoisyStudent"),
        **{f"icon_{term}_weight": weight for term, weight in weights.items()},
        **CONFIDENT_PAIRS[flags["con_mode"]],
        "icon_consistency_start_epoch": flags["con_start_epoch"],
        "icon_cluster_source_start_epoch": flags["con_start_epoch"],
        "icon_umap_samples": ALL_OF_VISDA,
        "icon_umap_dim": flags["reduced_dim"] if flags["dim_reduction"] == "umap" else 0,
    }


def _in_their_words(message: str) -> str:
    derived = {
        "w_st": "icon_self_training_weight",
        "w_transfer": "icon_entropy_weight",
        "w_inv": "icon_invariance_weight",
        "con_start_epoch": "icon_consistency_start_epoch",
        "reduced_dim": "icon_umap_dim",
    }
    for authors_name, adapt_name in (RENAMED | derived | {name: name for name in SAME}).items():
        message = re.sub(rf"--{adapt_name}\b", "--" + authors_name.replace("_", "-"), message)
    return message

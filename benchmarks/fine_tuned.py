"""Fine-tuning with `adapt` on real shifts, cut down to suit a CPU, for the docs' tables.

DATA is that of places_data.py. Finished runs are kept in WORK and
skipped, so several commands can share the work.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markdown_tables import show, with_mean

from wilds_icon.api import adapt
from wilds_icon.runtime.files import read_json

IMAGES_KEPT, TEXTS_KEPT = 400, 600  # at most, in each domain
COMMON = {"recipe": "modern", "batch_size": 16, "n_epochs": 2, "stratify": False}
IMAGES = {"model": "facebook/dinov2-small", "image_size": 70, "crop_share": 0.875}
TEXTS = {"model": "sentence-transformers/all-MiniLM-L6-v2", "max_token_length": 64}
PLACES = {
    **{name: f"wbc/{name}" for name in ("jiangxi", "cellavision")},
    **{name: f"office31/{name}/images" for name in ("amazon", "webcam")},
    **{name: f"aerial/{name}" for name in ("scale1", "scale3")},
    **{name: f"tissue/{name.replace('_', '/')}" for name in ("radboud_train", "utrecht_test")},
    **{name: f"reviews/{name}.csv.gz" for name in ("books", "kitchen")},
}
SHIFTS = (
    "jiangxi-cellavision", "cellavision-jiangxi", "amazon-webcam", "webcam-amazon",
    "scale1-scale3", "books-kitchen", "radboud_train-utrecht_test",
)  # fmt: skip
PAPER_TERMS = {
    "icon_cluster_weight": 1.0,
    "icon_cluster_source_weight": 1.0,
    "icon_consistency_weight": 1.0,
    "icon_invariance_weight": 0.1,
    "icon_self_training_weight": 0.5,
}
ALONE = {"verdict": False}  # with no model of S alone
ENSEMBLE = {"recipe": "ensemble", "freeze_backbone": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "ensemble, no head first": ENSEMBLE | {"head_first_steps": 0},
    "ensemble, head first": ENSEMBLE | {"head_first_steps": 500},
    "ensemble, frozen": ENSEMBLE | {"freeze_backbone": True},
    "ensemble, stain jitter": ENSEMBLE | {"head_first_steps": 500, "augment": "stain_jitter"},
    "stain jitter": {"augment": "stain_jitter"},
    "no align": ALONE | {"align": False},
    "no neighbours": ALONE | {"icon_neighbours_weight": 1e-9},
    "no head first": ALONE | {"head_first_steps": 0},
    "the paper's terms too": ALONE | PAPER_TERMS,
    "LoRA": ALONE | {"lora_rank": 8},
}


def domain(name: str, data: Path, work: Path) -> Path:
    """Return a part of a domain: its shortest texts, or links to a fixed sample of its images."""
    whole, part = data / PLACES[name], work / "domains" / name
    part.parent.mkdir(parents=True, exist_ok=True)
    if whole.is_file():
        part = part.with_suffix(".csv")
        if not part.exists():
            table = pd.read_csv(whole)
            table.loc[table.text.str.len().nsmallest(TEXTS_KEPT).index].to_csv(part, index=False)
    elif not part.exists():
        paths = sorted(whole.glob("*/*"))
        for row in np.random.default_rng(0).permutation(len(paths))[:IMAGES_KEPT]:
            link = part / paths[row].relative_to(whole)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(paths[row].resolve())
    return part


def scores(data: Path, work: Path, shift: str, variant: str, seed: int) -> dict[str, float]:
    """Return accuracies on T, in percent, at the epochs that were chosen without T's labels.

    ERM is the run's own model of S alone, and "given" is the model that its verdict left.
    """
    run = work / "runs" / shift / f"{variant}_{seed}"
    if not (run / "summary.json").exists():
        source, target = (domain(name, data, work) for name in shift.split("-"))
        flags = COMMON | (TEXTS if source.is_file() else IMAGES) | VARIANTS[variant]
        adapt(source, target, run, seed=seed, resume=True, **flags)
        for weights in [*run.rglob("*.pth"), *run.rglob("*.safetensors")]:
            weights.unlink()
    summary = read_json(run / "summary.json")
    models = {"ICON": summary}
    if "verdict" in summary:
        models = {"ERM": summary["source_only"], "ICON": summary["adapted"], "given": summary}
    found = {name: 100 * it["metrics"]["target"]["acc_avg"] for name, it in models.items()}
    if "estimate" in summary:
        found |= {
            f"estimate, {x}": 100 * summary["estimate"][x] for x in ("accuracy", "low", "high")
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--shifts", nargs="+", choices=SHIFTS, default=SHIFTS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    rows = [
        (shift, f"{variant}: {model}", seed, accuracy)
        for shift, variant, seed in product(given.shifts, given.variants, given.seeds)
        for model, accuracy in scores(given.data, given.work, shift, variant, seed).items()
    ]
    table = pd.DataFrame(rows, columns=["shift", "column", "seed", "T"])
    show("On T", with_mean(table.pivot_table("T", "shift", "column", sort=False)))
    show("Each seed", table.pivot_table("T", "shift", ["column", "seed"], sort=False))


if __name__ == "__main__":
    main()

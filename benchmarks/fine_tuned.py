"""The tables of docs/modern.md: `adapt --recipe modern` on real shifts, cut down to suit a CPU.

DATA is that of shifts.py, with aerial/SCALE/CLASS/IMAGE too. Finished runs are kept in WORK and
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
from wilds_icon.storage.files import read_json

SAMPLES = 400  # at most, in each domain
COMMON = {"recipe": "modern", "batch_size": 16, "n_epochs": 2, "verdict": False}
IMAGES = {"model": "facebook/dinov2-small", "image_size": 70}
TEXTS = {"model": "sentence-transformers/all-MiniLM-L6-v2", "max_token_length": 64}
PLACES = {
    **{name: f"wbc/{name}" for name in ("jiangxi", "cellavision")},
    **{name: f"office31/{name}/images" for name in ("amazon", "webcam", "dslr")},
    **{f"scale{number}": f"aerial/scale{number}" for number in range(1, 5)},
    **{name: f"reviews/{name}.csv.gz" for name in ("books", "kitchen")},
}
SHIFTS = (
    "jiangxi-cellavision", "cellavision-jiangxi", "amazon-webcam", "webcam-amazon",
    "scale1-scale3", "scale4-scale1", "books-kitchen", "kitchen-books",
)  # fmt: skip
ERM = {"algorithm": "ERM"}
PAPER_TERMS = {
    "icon_cluster_weight": 1.0,
    "icon_cluster_source_weight": 1.0,
    "icon_consistency_weight": 1.0,
    "icon_invariance_weight": 0.1,
    "icon_self_training_weight": 0.5,
}
COLUMNS: dict[str, dict[str, Any]] = {
    "ERM": ERM,
    "ICON": {},
    "ERM, stain jitter": ERM | {"augment": "stain_jitter"},
    "ICON, stain jitter": {"augment": "stain_jitter"},
    "no align": {"align": False},
    "no neighbours": {"icon_neighbours_weight": 1e-9},
    "no head first": {"head_first_steps": 0},
    "the paper's terms too": PAPER_TERMS,
    "LoRA": {"lora_rank": 8},
}


def domain(name: str, data: Path, work: Path) -> Path:
    """Return one fixed sample of a domain: a table, or a folder of links."""
    whole, part = data / PLACES[name], work / "domains" / name
    part.parent.mkdir(parents=True, exist_ok=True)
    if whole.is_file():
        part = part.with_suffix(".csv")
        if not part.exists():
            pd.read_csv(whole).sample(SAMPLES, random_state=0).to_csv(part, index=False)
    elif not part.exists():
        paths = sorted(whole.glob("*/*"))
        for row in np.random.default_rng(0).permutation(len(paths))[:SAMPLES]:
            link = part / paths[row].relative_to(whole)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(paths[row].resolve())
    return part


def score(data: Path, work: Path, shift: str, column: str, seed: int) -> float:
    """Return the accuracy on T, in percent, at the epoch that was chosen without T's labels."""
    run = work / "runs" / shift / f"{column}_{seed}"
    if not (run / "summary.json").exists():
        source, target = (domain(name, data, work) for name in shift.split("-"))
        flags = COMMON | (TEXTS if source.is_file() else IMAGES) | COLUMNS[column]
        adapt(source, target, run, seed=seed, resume=True, **flags)
        for weights in [*run.glob("*.pth"), *run.glob("*.safetensors")]:
            weights.unlink()
    return 100 * read_json(run / "summary.json")["metrics"]["target"]["acc_avg"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--shifts", nargs="+", choices=SHIFTS, default=SHIFTS)
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=["ERM", "ICON"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    jobs = product(given.shifts, given.columns, given.seeds)
    scores = pd.DataFrame(
        [(*job, score(given.data, given.work, *job)) for job in jobs],
        columns=["shift", "column", "seed", "T"],
    )
    show("On T", with_mean(scores.pivot_table("T", "shift", "column", sort=False)))
    show("Each seed", scores.pivot_table("T", "shift", ["column", "seed"], sort=False))


if __name__ == "__main__":
    main()

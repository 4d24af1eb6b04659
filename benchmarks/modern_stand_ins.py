"""Scores `train --recipe modern` on camelyon17's stand-ins.

ERM goes on from the same teacher as ICON, for the same steps. Finished runs are kept in WORK and
skipped.
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
from markdown_tables import show, with_mean
from score_recipes import Runs
from stand_ins import STAND_INS

from wilds_icon.runs.folder import read_summary

FLAGS = (
    "--recipe modern --loop builtin --model resnet18.a1_in1k --target_resolution 32 32 "
    "--n_epochs 1 --augment none --batch_size 64 --unlabeled_batch_size 64 --resume "
    "--backbone_lr_share 0.3 "
    "--evaluate_all_splits False --eval_splits test --save_last False"
)
ICON = "--algorithm ICON --unlabeled_frac 0.005 --verdict False"
NOISY_STUDENT = (
    "--icon_self_training noisy_student --icon_self_training_weight 1 --icon_soft_labels True "
    "--icon_balanced True"
)
COLUMNS = {
    "ERM": "--algorithm ERM --head_first_steps 0",
    "ICON": ICON,
    "with Noisy Student": f"{ICON} {NOISY_STUDENT}",
}


def score(runs: Runs, name: str, column: str, seed: int) -> float:
    """Return the accuracy on `test`, in percent."""
    like, folder = STAND_INS[name].like, runs.work / "runs" / name / f"{column}_{seed}"
    teacher = runs.work / "teachers" / f"{like}_{seed}"
    if not (teacher / "summary.json").exists():
        runs.train(like, seed, teacher, "--algorithm", "ERM")
    if not (folder / "summary.json").exists():
        weights = next(teacher.glob("*best_model.pth"))
        start = ["--pretrained_model_path", weights, "--teacher_model_path", weights]
        runs.train(name, seed, folder, *COLUMNS[column].split(), *start)
    return 100 * read_summary(folder)["metrics"]["test"]["acc_avg"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="see stand_ins.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--stand_ins", nargs="+", default=["uci", "scale3-skewed"])
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=["ERM", "ICON"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    runs = Runs(given.data, given.work, FLAGS.split())
    rows = [
        (*job, score(runs, *job)) for job in product(given.stand_ins, given.columns, given.seeds)
    ]
    scores = pd.DataFrame(rows, columns=["shift", "column", "seed", "test"])
    show("On `test`", with_mean(scores.pivot_table("test", "shift", "column", sort=False)))
    show("Each seed", scores.pivot_table("test", "shift", ["column", "seed"], sort=False))


if __name__ == "__main__":
    main()

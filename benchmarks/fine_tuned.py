"""The fine-tuned table of docs/own-data-results.md: `adapt` on the blood cells, cut to suit a CPU.

Finished runs are kept in WORK and skipped.
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
from panel import show
from runs import METHODS, ROBUST

from wilds_icon.api import adapt

COLUMNS = METHODS | {"robust, no align": ROBUST | {"align": False}}
FLAGS = {"model": "resnet18.a1_in1k", "image_size": 64, "batch_size": 16, "n_epochs": 5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="see shifts.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    folders, rows = [arguments.data / "wbc" / name for name in ("jiangxi", "cellavision")], []
    for seed, column in product(arguments.seeds, COLUMNS):
        run = arguments.work / "fine_tuned" / f"{column}_{seed}"
        flags = FLAGS | COLUMNS[column] | {"seed": seed, "verdict": False, "resume": True}
        found = adapt(*folders, run, **flags)
        chosen, oracle = (it["metrics"]["target"]["acc_avg"] for it in (found, found["oracle"]))
        rows.append({"column": column, "chosen": 100 * chosen, "oracle": 100 * oracle})
    show("Accuracy", pd.DataFrame(rows).groupby("column", sort=False).mean())


if __name__ == "__main__":
    main()

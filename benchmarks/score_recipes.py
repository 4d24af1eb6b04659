"""Scores `train`'s default recipes on the stand-ins, for the tables of docs/stand-ins.md.

Finished runs are kept in WORK and skipped, so the command can be stopped and started again. Other
flags go on to `train`, such as --wilds_dir or --model: give each set of them a WORK of its own.
"""

import argparse
import sys
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from markdown_tables import show, with_mean
from stand_ins import STAND_INS, root_of

from wilds_icon.cli.main import main as wilds_icon
from wilds_icon.results.summary import metrics_by_epoch, read_summary
from wilds_icon.settings.former import as_words
from wilds_icon.settings.layers import former_values
from wilds_icon.settings.resolve import resolve

NO_WORKERS = ["--loader_kwargs", "num_workers=0", "--unlabeled_loader_kwargs", "num_workers=0"]
# What ERM takes from ICON's recipe, so that both have the same batches, views, rate and steps.
SHARED = (
    "batch_size", "gradient_accumulation_steps", "lr", "scheduler", "n_epochs",
    "uniform_over_groups", "additional_train_transform", "icon_both_views", "icon_dropout",
)  # fmt: skip


def without(*terms: str) -> list[str]:
    return as_words({f"icon_{term}_weight": 0 for term in terms})


ABLATIONS = {
    "Noisy Student": without("cluster", "consistency", "invariance"),
    "with cluster": without("consistency", "invariance"),
    "with consistency": without("invariance"),
    "no Noisy Student": ["--icon_self_training_weight", "1e-9"],  # the teacher is still the start
}
COLUMNS = ("teacher", "ERM", "ICON", "robust", "former", *ABLATIONS)


class Runs:
    def __init__(self, data: Path, work: Path, flags: list[str]) -> None:
        self.data, self.work, self.flags = data, work, flags

    def train(self, name: str, seed: int, folder: Path, *words: Any) -> None:
        stand_in, root = STAND_INS[name], root_of(name, self.data, self.work)
        command = ["train", "-d", stand_in.dataset, "--root_dir", root, "--log_dir", folder]
        command += ["--seed", seed, *NO_WORKERS, *words, *self.flags]
        with redirect_stdout(sys.stderr):
            if wilds_icon(list(map(str, command))):
                sys.exit(f"The run in {folder} failed.")

    def teacher(self, name: str, seed: int) -> Path:
        """The teacher that the default command would train. Like stand-ins share one."""
        stand_in = STAND_INS[name]
        folder = self.work / "teachers" / f"{stand_in.like}_{seed}"
        if not (folder / "summary.json").exists():
            flags = f"{stand_in.model} --n_epochs {stand_in.teacher_epochs} --resume"
            strong = "--algorithm ERM --additional_train_transform randaugment"
            self.train(stand_in.like, seed, folder, *strong.split(), *flags.split())
        return next(folder.glob("*best_model.pth"))

    def score(self, name: str, column: str, seed: int) -> float:
        """The data set's own metric on `test`, in percent, at the epoch that `val` selected."""
        stand_in, folder = STAND_INS[name], self.work / "runs" / name / f"{column}_{seed}"
        flags = {"algorithm": "ICON", "dataset": stand_in.dataset}
        recipe = resolve(flags)
        if column == "teacher":
            if not (folder / "test_eval.csv").exists():
                words = ["--algorithm", "ERM", "--eval_only", *stand_in.model.split()]
                words += ["--pretrained_model_path", self.teacher(name, seed)]
                self.train(name, seed, folder, *words)
            return 100 * metrics_by_epoch(folder / "test_eval.csv").popitem()[1][recipe.val_metric]

        if not (folder / "summary.json").exists():
            if column == "ERM":
                shared = as_words({flag: recipe.to_flags()[flag] for flag in SHARED})
                words = ["--algorithm", "ERM", *shared, "--groupby_fields", *recipe.groupby_fields]
            else:
                changes = ABLATIONS | {"ICON": [], "robust": ["--recipe", "robust"]}
                changes["former"] = as_words(former_values(flags))
                words = ["--algorithm", "ICON", *changes[column]]
            if recipe.needs_teacher:
                start = "--pretrained_model_path" if column == "ERM" else "--teacher_model_path"
                words += [start, self.teacher(name, seed)]
            words += ["--resume", *stand_in.model.split(), *stand_in.run.split()]
            self.train(name, seed, folder, *words)
        return 100 * read_summary(folder)["metrics"]["test"][recipe.val_metric]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, metavar="DATA", help="see stand_ins.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    camelyon17 = [name for name, it in STAND_INS.items() if it.dataset == "camelyon17"]
    parser.add_argument("--stand_ins", nargs="+", choices=STAND_INS, default=camelyon17)
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=["teacher", "ICON"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments, flags = parser.parse_known_args()
    runs = Runs(arguments.data, arguments.work, flags)
    jobs = product(arguments.stand_ins, arguments.columns, arguments.seeds)
    scores = pd.DataFrame(
        [(*job, runs.score(*job)) for job in jobs], columns=["shift", "column", "seed", "test"]
    )
    means = scores.pivot_table("test", "shift", "column", sort=False)
    show("On `test`", with_mean(means))
    show("Each seed", scores.pivot_table("test", "shift", ["column", "seed"], sort=False))


if __name__ == "__main__":
    main()

"""Scores `train`'s default recipes on the stand-ins, for the tables of docs/benchmarks.md.

Finished runs are kept in WORK and skipped, so the command can be stopped and started again. Other
flags go on to `train`, such as --wilds_dir or --model: give each set of them a WORK of its own.
"""

import argparse
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from joblib import Parallel, delayed
from markdown_tables import show, with_mean
from stand_ins import HOSPITALS, STAND_INS, root_of

from wilds_icon.cli.main import main as wilds_icon
from wilds_icon.options import as_words
from wilds_icon.runs.folder import metrics_by_epoch, read_summary
from wilds_icon.runtime.files import read_json
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.settings.train import TrainConfig

NO_WORKERS = ["--loader_kwargs", "num_workers=0", "--unlabeled_loader_kwargs", "num_workers=0"]
ONLY_VAL = ["--evaluate_all_splits", "False"]
# What a baseline takes from ICON's recipe, so that both have the same batches, views and steps.
SHARED = (
    "batch_size", "gradient_accumulation_steps", "optimizer", "lr", "scheduler", "n_epochs",
    "uniform_over_groups", "additional_train_transform", "icon_both_views", "icon_dropout",
)  # fmt: skip
SWAV = "--model texture_cnn --unlabeled_frac 0.005 --crop_counts 2 --crop_sizes 48 --n_epochs 20"


def without(*terms: str) -> list[str]:
    return as_words({f"icon_{term}_weight": 0 for term in terms})


# What each column adds to ICON's command.
VARIANTS = {
    "ICON": [],
    "robust": ["--recipe", "robust"],
    "SwAV with ICON": ["--recipe", "released"],
    "Noisy Student": without("cluster", "consistency", "invariance"),
    "with cluster": without("consistency", "invariance"),
    "with consistency": without("invariance"),
    "detached": ["--icon_consistency_detached", "True"],
    "labelled once": ["--icon_relabel_every", "0"],
    "no Noisy Student": ["--icon_self_training_weight", "1e-9"],  # the teacher is still the start
}
BASELINES = {"ERM": "ERM", "FixMatch": "FixMatch", "SwAV with ERM": "ERM"}
COLUMNS = ("teacher", *BASELINES, *VARIANTS)


def recipe_flags(name: str, column: str) -> dict[str, Any]:
    """The flags that choose the version of ICON's recipe which a column is built on."""
    flags = {"algorithm": "ICON", "dataset": STAND_INS[name].dataset}
    if "SwAV" in column:
        return flags | {"recipe": "released", "pretrained_model_path": "SWAV"}
    return flags | {"recipe": "robust"} if column == "robust" else flags


def recipe_of(name: str, column: str) -> TrainConfig:
    return resolve(recipe_flags(name, column))


def baseline_words(algorithm: str, recipe: TrainConfig) -> list[str]:
    names = SHARED if algorithm == "ERM" else (*SHARED, "unlabeled_batch_size")
    shared = as_words({flag: recipe.to_flags()[flag] for flag in names})
    return ["--algorithm", algorithm, *shared, "--groupby_fields", *recipe.groupby_fields]


class Runs:
    def __init__(self, data: Path, work: Path, flags: list[str]) -> None:
        self.data, self.work, self.flags = data, work, flags

    def train(self, name: str, seed: int, folder: Path, *words: Any) -> None:
        self._run(name, folder, "train", "--seed", seed, *NO_WORKERS, *words, *self.flags)

    def _run(self, name: str, folder: Path, *words: Any) -> None:
        root = root_of(name, self.data, self.work)
        command = [*words, "-d", STAND_INS[name].dataset, "--root_dir", root, "--log_dir", folder]
        with redirect_stdout(sys.stderr):
            if wilds_icon(list(map(str, command))):
                sys.exit(f"The run in {folder} failed.")

    def teacher(self, like: str, view: str, seed: int) -> Path:
        """The teacher that ICON's command would train with this strong view."""
        stand_in, folder = STAND_INS[like], self.work / "teachers" / f"{like}_{view}_{seed}"
        if not (folder / "summary.json").exists():
            flags = f"{stand_in.model} --algorithm ERM --n_epochs {stand_in.teacher_epochs}"
            words = *flags.split(), "--additional_train_transform", view, *ONLY_VAL, "--resume"
            self.train(like, seed, folder, *words)
        return next(folder.glob("*best_model.pth"))

    def swav(self) -> Path:
        """One backbone serves both hospitals, whose S and T together are the same tiles."""
        path = self.work / "swav" / "camelyon17_swav.pth"
        log = path.with_suffix(".csv")
        if not log.exists() or len(pd.read_csv(log)) < int(SWAV.split()[-1]):
            words = "pretrain", *SWAV.split(), *NO_WORKERS[:2], "--resume"
            self._run(HOSPITALS[0], path.parent, *words)
        return path

    def folder(self, name: str, column: str, seed: int) -> Path:
        return self.work / "runs" / name / f"{column}_{seed}"

    def score(self, name: str, column: str, seed: int) -> float:
        """The data set's own metric on `test`, in percent, at the epoch that `val` selected."""
        stand_in, folder = STAND_INS[name], self.folder(name, column, seed)
        recipe = recipe_of(name, column)
        teacher = stand_in.like, recipe.additional_train_transform, seed
        if column == "teacher":
            if not (folder / "test_eval.csv").exists():
                words = ["--algorithm", "ERM", "--eval_only", *stand_in.model.split()]
                words += ["--pretrained_model_path", self.teacher(*teacher)]
                self.train(name, seed, folder, *words)
            return 100 * metrics_by_epoch(folder / "test_eval.csv").popitem()[1][recipe.val_metric]

        if not (folder / "summary.json").exists():
            if column in BASELINES:
                words = baseline_words(BASELINES[column], recipe)
            else:
                words = ["--algorithm", "ICON", *VARIANTS[column]]
            if "SwAV" in column:
                words += ["--pretrained_model_path", self.swav(), "--load_featurizer_only"]
            elif recipe.needs_teacher:
                start = "--pretrained_model_path" if column in BASELINES else "--teacher_model_path"
                words += [start, self.teacher(*teacher)]
            words += ["--resume", *stand_in.model.split(), *stand_in.run.split()]
            self.train(name, seed, folder, *words)
        return 100 * read_summary(folder)["metrics"]["test"][recipe.val_metric]

    def prepare(self, jobs: Iterable[tuple[str, str, int]], parallel: Parallel) -> None:
        """Make what several runs share, so that runs at the same time do not each make it."""
        names, teachers, swav = set(), set(), []
        for name, column, seed in jobs:
            names.add(name)
            if "SwAV" in column:
                names.add(HOSPITALS[0])
                swav = [delayed(self.swav)()]
            elif (recipe := recipe_of(name, column)).needs_teacher:
                names.add(STAND_INS[name].like)
                teachers.add((STAND_INS[name].like, recipe.additional_train_transform, seed))
        parallel(delayed(root_of)(name, self.data, self.work) for name in names)
        parallel([*swav, *(delayed(self.teacher)(*teacher) for teacher in sorted(teachers))])

    def details(self, name: str, column: str, seed: int) -> dict[str, float]:
        """Each class's accuracy on `test`, and how often the pairs are right there, in percent."""
        folder = self.folder(name, column, seed)
        if column == "teacher":
            return {}
        by_class = read_json(folder / "evidence.json")["class_accuracy"]["test"]
        found = {f"class {number}": x for number, x in by_class.items()}
        found |= read_summary(folder).get("pairs_right", {})
        return {title: 100 * x for title, x in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, metavar="DATA", help="see stand_ins.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--stand_ins", nargs="+", choices=STAND_INS, default=HOSPITALS)
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=["teacher", "ICON"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="runs at the same time")
    parser.add_argument("--details", action="store_true", help="also score classes and pairs")
    arguments, flags = parser.parse_known_args()
    runs, parallel = Runs(arguments.data, arguments.work, flags), Parallel(arguments.jobs)
    jobs = list(product(arguments.stand_ins, arguments.columns, arguments.seeds))
    runs.prepare(jobs, parallel)
    scores = pd.DataFrame(jobs, columns=["shift", "column", "seed"])
    scores["test"] = parallel(delayed(runs.score)(*job) for job in jobs)
    means = scores.pivot_table("test", "shift", "column", sort=False)
    show("On `test`", with_mean(means))
    show("Each seed", scores.pivot_table("test", "shift", ["column", "seed"], sort=False))
    if arguments.details:
        details = pd.DataFrame([runs.details(*job) for job in jobs])
        show("Details", details.groupby([scores["shift"], scores["column"]], sort=False).mean())


if __name__ == "__main__":
    main()

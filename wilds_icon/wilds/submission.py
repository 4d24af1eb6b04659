"""Makes a leaderboard submission from finished sweeps.

`find_runs` finds the runs, `collect` checks them and scores every prediction file again, and
`write` copies the files and packs them. Torch is imported late, so a wrong folder is refused at
once.
"""

import filecmp
import math
import pickle
import re
import shutil
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from wilds_icon.errors import UserError, as_user_error
from wilds_icon.runs.folder import WEIGHTS, differences, read_summary
from wilds_icon.runtime.files import replacing
from wilds_icon.wilds.settings.resolve import dataset_recipes
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.folder import TrainFolder, name_on_disk

BEST_PREDICTIONS = "*_epoch[:_]best_pred.*"
TEST_DOMAIN = "unlabelled data from the test domain"
# What the official splits depend on, besides the fold.
OFFICIAL_KWARGS = ("seed", "use_ood_val")


def find_runs(folders: Iterable[Path]) -> dict[str, list[TrainFolder]]:
    """Find the finished runs in and below these folders, by data set. Teachers are left out."""
    summaries: set[Path] = set()
    for folder in folders:
        found = {path.resolve() for path in folder.rglob("summary.json")}
        if not found:
            raise UserError(f"There is no finished run in {folder}. Give a sweep's --log_dir.")
        teachers = {path for path in found if path.parent.name == "teacher"}
        summaries |= found - (teachers - {folder.resolve() / "summary.json"})
    if not summaries:
        raise UserError("Only teachers have finished. Run the sweep again, to the end.")
    runs: dict[str, list[TrainFolder]] = {}
    for path in sorted(summaries):
        config = _config_in(path)
        runs.setdefault(config.dataset, []).append(TrainFolder(config, path.parent))
    return runs


def _config_in(summary: Path) -> TrainConfig:
    with as_user_error(f"{summary} is damaged, or is not a summary of ours", KeyError):
        return TrainConfig.from_flags(read_summary(summary.parent)["config"])


def faults(dataset: str, runs: list[TrainFolder]) -> list[str]:
    """List what keeps these runs from being one leaderboard entry, without reading predictions."""
    recipe = dataset_recipes().get(dataset)
    if recipe is None or not recipe.leaderboard.metrics:
        return [f"{dataset} is not among the eight data sets whose leaderboard we know"]
    found = []
    for replicate in recipe.leaderboard.replicates:
        paths = [str(run.path) for run in runs if run.replicate == replicate]
        if not paths:
            found.append(f"{dataset} has no finished run for {replicate}")
        elif len(paths) > 1:
            found.append(f"{dataset} has {replicate} more than once, in {' and '.join(paths)}")
    first, *others = runs
    for run in others:
        if changes := differences(_common_flags(first.config), _common_flags(run.config)):
            found.append(f"{first.path} had other settings than {run.path}: {changes}")
    return found + _unofficial(first.config, recipe.layers[0].values.get("dataset_kwargs", {}))


def _common_flags(config: TrainConfig) -> dict[str, Any]:
    """Return the flags that all replicates must share: all but the seed or fold, and weights."""
    flags = config.to_flags() | {name: getattr(config, name) and "given" for name in WEIGHTS}
    flags["dataset_kwargs"] = {k: v for k, v in config.dataset_kwargs.items() if k != "fold"}
    return flags if "fold" in config.dataset_kwargs else flags | {"seed": None}


def _unofficial(config: TrainConfig, official: Mapping[str, Any]) -> list[str]:
    """List the flags with which a run departs from the official splits."""
    given = {"frac": (config.frac, 1), "split_scheme": (config.split_scheme, "official")}
    for key in official.keys() & OFFICIAL_KWARGS:
        value = config.dataset_kwargs.get(key, official[key])
        given[f"dataset_kwargs {key}"] = value, official[key]
    return [
        f"{config.dataset} ran with --{flag} {value}, and the leaderboard's splits need {wanted}"
        for flag, (value, wanted) in given.items()
        if value != wanted
    ]


@dataclass
class Entry:
    """Holds one data set's files, under the scorer's names, and each replicate's scores."""

    dataset: str
    algorithm: str
    files: dict[str, Path] = field(default_factory=dict)
    scores: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    marks: dict[str, str] = field(default_factory=dict)


def collect(
    runs_by_dataset: Mapping[str, list[TrainFolder]], root_dir: str | None = None
) -> list[Entry]:
    """Check and score the runs that `find_runs` found. One error names every fault."""
    entries, problems = [], []
    for dataset, runs in runs_by_dataset.items():
        recipe = dataset_recipes().get(dataset)
        official = [
            run for run in runs if recipe and run.replicate in recipe.leaderboard.replicates
        ]
        if found := faults(dataset, official or runs):
            problems += found
            continue
        entry = Entry(dataset, official[0].config.algorithm, marks=marks(official[0].config))
        opened: dict[str | None, Any] = {}
        for run in official:
            fold = run.config.dataset_kwargs.get("fold")
            if fold not in opened:
                opened[fold] = _open(run, root_dir)
            problems += _add(entry, run, opened[fold])
        entries.append(entry)
    if problems:
        raise UserError(f"This is not a whole submission: {'; '.join(problems)}.")
    return entries


def _open(run: TrainFolder, root_dir: str | None) -> Any:
    """Open a run's data set as WILDS' evaluate.py does."""
    from wilds_icon.wilds.data.datasets import open_dataset

    fold = {key: x for key, x in run.config.dataset_kwargs.items() if key == "fold"}
    root = Path(root_dir or run.config.root_dir).resolve()
    try:
        return open_dataset(
            run.config.dataset, None, False, {"root_dir": str(root), "download": False, **fold}
        )
    except UserError as error:
        raise UserError(
            f"The predictions are checked against {run.config.dataset}'s labels, which cannot be "
            f"read from {root}. Give --root_dir."
        ) from error


def _add(entry: Entry, run: TrainFolder, dataset: Any) -> list[str]:
    """Score one run's predictions into the entry, and return what is wrong with them."""
    problems = []
    for split in (split for split in dataset.split_dict if split != "train"):
        path = run.predictions(split, "best")
        try:
            metrics = _score(path, dataset.get_subset(split))
        except UserError as error:
            problems.append(str(error))
            continue
        selected_by = run.config.val_metric
        if split == "val" and not math.isfinite(metrics.get(selected_by, 0)):
            problems.append(
                f"{path} has no finite {selected_by}, so `val` did not select its epoch: train "
                f"{run.replicate} again"
            )
        name = f"{entry.dataset}_split:{split}_{run.replicate}_epoch:best_pred{path.suffix}"
        entry.files[name] = path
        for metric in dataset_recipes()[entry.dataset].leaderboard.metrics:
            entry.scores[split, metric].append(float(metrics[metric]))
    return problems


def _score(path: Path, subset: Any) -> dict[str, Any]:
    """Score a prediction file on its split, or raise with what is wrong with it."""
    from wilds_icon.wilds.data.training_data import truth_of
    from wilds_icon.wilds.train.checkpoints import read_predictions

    if not path.is_file():
        raise UserError(f"{path} is missing")
    labels, metadata = truth_of(subset)
    with as_user_error(
        f"{path} holds no predictions", RuntimeError, EOFError, pickle.UnpicklingError
    ):
        predictions = read_predictions(path)
    if len(predictions) != len(labels):
        raise UserError(f"{path} has {len(predictions)} rows, and the split {len(labels)}")
    if not isinstance(labels, list):  # as boxes are
        if predictions.numel() != labels.numel() or not predictions.isfinite().all():
            raise UserError(f"{path} needs {labels[0].numel()} finite numbers in each row")
        predictions = predictions.reshape(labels.shape)
    with as_user_error(f"WILDS cannot score {path}", KeyError, RuntimeError):
        return subset.eval(predictions, labels, metadata)[0]


def marks(config: TrainConfig) -> dict[str, str]:
    """Say for each of the leaderboard's marks whether it applies to a run, and why."""
    standard = dataset_recipes()[config.dataset].layers[0].values  # WILDS' own settings
    model = "no"
    if config.model != standard["model"]:
        model = f"yes: {config.model}, where WILDS has {standard['model']}"
    uses_test = config.needs_target and config.unlabeled_split == "test_unlabeled"
    return {
        "outside data": _outside_data(config, standard.get("model_kwargs", {})),
        "a non-standard model": model,
        TEST_DOMAIN: "yes: test_unlabeled" if uses_test else "no",
    }


def _outside_data(config: TrainConfig, standard_kwargs: dict[str, object]) -> str:
    """Say whether a run used outside data. WILDS' own pretrained weights do not count.

    Only the user knows what a file of weights was trained on.
    """
    found = []
    is_pretrained = config.model_kwargs.get("pretrained")
    if is_pretrained and (config.has_hub_model or not standard_kwargs.get("pretrained")):
        found.append(f"the pretrained weights of {config.model}")
    if config.augmentation == "copy_paste":
        found.append("the masks of copy_paste")
    if found:
        return f"yes: {' and '.join(found)}"
    teacher = config.teacher_model_path if config.needs_teacher else None
    if files := [Path(path).name for path in (config.pretrained_model_path, teacher) if path]:
        return f"only if {' or '.join(dict.fromkeys(files))} learnt from any"
    return "no"


def write(entries: list[Entry], out: Path, *, overwrite: bool = False) -> Path:
    """Write OUT/DATASET for each entry, and all of OUT's data sets as OUT.tar.gz.

    The archive has the leaderboard's names, also on Windows, where no file can have their colons.
    """
    archive = out.resolve().with_name(f"{out.resolve().name}.tar.gz")
    for entry in entries:
        files = {name_on_disk(name): path for name, path in entry.files.items()}
        for path in (out / entry.dataset).glob("*"):
            if path.name not in files:
                raise UserError(
                    f"{path} would mislead the scorer. Move it, or choose another --out."
                )
            if not (overwrite or filecmp.cmp(path, files[path.name], shallow=False)):
                raise UserError(f"{path} is of another sweep. Add --overwrite, or change --out.")
    if archive.exists() and not (overwrite or any(out.glob(f"*/{BEST_PREDICTIONS}"))):
        raise UserError(f"{archive} exists. Add --overwrite, or change --out.")
    for entry in entries:
        (out / entry.dataset).mkdir(parents=True, exist_ok=True)
        for name, path in entry.files.items():
            with replacing(out / entry.dataset / name_on_disk(name)) as aside:
                shutil.copyfile(path, aside)
    with replacing(archive) as aside, tarfile.open(aside, "w:gz") as tar:
        for dataset in dataset_recipes():
            for path in sorted((out / dataset).glob(BEST_PREDICTIONS)):
                official = re.sub(r"_(split|seed|fold|epoch)_", r"_\1:", path.name)
                tar.add(path, f"{dataset}/{official}")
    return archive


def describe(entry: Entry) -> str:
    """Write the means and standard deviations as the leaderboard does, beside the paper's."""
    import numpy as np

    board = dataset_recipes()[entry.dataset].leaderboard
    scale, digits = (100, 2) if board.percent else (1, 4)
    lines = [
        f"{entry.algorithm} on {entry.dataset}: mean (standard deviation) of "
        f"{len(board.replicates)} replicates{', in percent' * board.percent}"
    ]
    for (split, metric), values in entry.scores.items():
        mean, deviation = scale * fmean(values), scale * np.std(values, ddof=1)
        line = f"  {split:8} {metric:22} {mean:.{digits}f} ({deviation:.{digits}f})"
        if (split, metric) == ("test", board.metrics[0]):
            published = (
                f"{name} {score[0]} ({score[1]})" for name, score in board.published.items()
            )
            line += f"   the authors' figures: {', '.join(published)}"
        lines.append(line)
    if entry.marks:
        lines.append("The leaderboard's marks, to declare with it:")
    lines += [f"  {mark}: {answer}" for mark, answer in entry.marks.items()]
    return "\n".join(lines)

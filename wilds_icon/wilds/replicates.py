"""Finds a sweep's finished runs, and checks that they are whole and of one config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from wilds_icon.errors import UserError, as_user_error
from wilds_icon.runs.folder import WEIGHTS, differences, read_summary
from wilds_icon.wilds.settings.recipes import dataset_recipes
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.folder import TrainFolder

# What the official splits depend on, besides the fold.
OFFICIAL_KWARGS = ("seed", "use_ood_val")


def find_runs(folders: Iterable[Path]) -> dict[str, list[TrainFolder]]:
    """The finished runs in and below these folders, by data set. Teachers are not among them."""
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
    """What keeps these runs from being one leaderboard entry, short of reading predictions."""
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
    flags = config.to_flags() | {name: getattr(config, name) and "given" for name in WEIGHTS}
    flags["dataset_kwargs"] = {k: v for k, v in config.dataset_kwargs.items() if k != "fold"}
    return flags if "fold" in config.dataset_kwargs else flags | {"seed": None}


def _unofficial(config: TrainConfig, official: Mapping[str, Any]) -> list[str]:
    given = {"frac": (config.frac, 1), "split_scheme": (config.split_scheme, "official")}
    for key in official.keys() & OFFICIAL_KWARGS:
        given[f"dataset_kwargs {key}"] = (
            config.dataset_kwargs.get(key, official[key]),
            official[key],
        )
    return [
        f"{config.dataset} ran with --{flag} {value}, and the leaderboard's splits need {wanted}"
        for flag, (value, wanted) in given.items()
        if value != wanted
    ]

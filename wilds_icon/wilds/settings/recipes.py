"""The recipes of `train`: one for each data set, and presets for the algorithms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from wilds_icon.config.recipes import Layer, Recipe

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Leaderboard:
    """A data set's official replicates and metrics. The first metric ranks the entries.

    `published` has the paper's mean and standard deviation on `test`, for each algorithm.
    """

    seeds: Sequence[int] = (0, 1, 2)
    folds: Sequence[str] = ()
    metrics: Sequence[str] = ()
    published: Mapping[str, Sequence[float]] = field(default_factory=dict)
    percent: bool = True

    @property
    def replicates(self) -> list[str]:
        """As they stand in the names of files."""
        return [f"fold:{x}" for x in self.folds] or [f"seed:{x}" for x in self.seeds]


@dataclass(frozen=True)
class TrainRecipe(Recipe):
    """A recipe of `train`. Its layers may also depend on whether a run starts from SwAV."""

    leaderboard: Leaderboard = Leaderboard()

    def __post_init__(self) -> None:
        if isinstance(self.leaderboard, dict):  # as the file has it
            object.__setattr__(self, "leaderboard", Leaderboard(**self.leaderboard))

    def applying(self, flags: Mapping[str, Any]) -> list[Layer]:
        weights = flags.get("pretrained_model_path")
        # WILDS' Noisy Student commands name the teacher twice, to start the student from it.
        from_swav = weights is not None and weights != flags.get("teacher_model_path")
        return super().applying({**flags, "swav": from_swav})


@cache
def shared_recipe(name: str) -> TrainRecipe:
    """Read `algorithms`, `other_datasets` or `search`, which serve several data sets."""
    return TrainRecipe.read(FOLDER / f"{name}.toml")


@cache
def dataset_recipes() -> Mapping[str, TrainRecipe]:
    """Read the recipe of each data set that has one, by name."""
    paths = sorted((FOLDER / "datasets").glob("*.toml"))
    return {path.stem: TrainRecipe.read(path) for path in paths}

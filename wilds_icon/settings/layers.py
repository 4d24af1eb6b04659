"""Reads the recipe files. A recipe is a list of layers, of which later ones win."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from operator import or_
from pathlib import Path
from textwrap import fill
from typing import Any

FOLDER = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class Layer:
    """Values under their flags' names, where they come from, and when they apply."""

    values: Mapping[str, Any]
    source: str
    when: Mapping[str, list[Any]] = field(default_factory=dict)
    notice: str | None = None
    error: str | None = None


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
class Recipe:
    """`former` has the values that the layers had in earlier releases, where they differ."""

    about: str
    choices: Mapping[str, list[str]]
    layers: tuple[Layer, ...]
    leaderboard: Leaderboard = Leaderboard()
    former: tuple[Layer, ...] = ()

    def values(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        return merge(layer.values for layer in self.applying(flags))

    def applying(self, flags: Mapping[str, Any]) -> list[Layer]:
        """The layers whose conditions the user's flags meet."""
        return _applying(self.layers, flags)


def _applying(layers: Iterable[Layer], flags: Mapping[str, Any]) -> list[Layer]:
    weights = flags.get("pretrained_model_path")
    facts = {
        **flags,
        "recipe": flags.get("recipe", "paper"),
        # WILDS' Noisy Student commands name the teacher twice, to start the student from it.
        "swav": weights is not None and weights != flags.get("teacher_model_path"),
    }
    return [
        layer
        for layer in layers
        if all(facts.get(fact) in accepted for fact, accepted in layer.when.items())
    ]


def _layer(table: dict[str, Any]) -> Layer:
    head = {key: table.pop(key) for key in ("source", "when", "notice", "error") if key in table}
    return Layer({k: None if v == "none" else v for k, v in table.items()}, **head)


def _read(path: Path) -> Recipe:
    content = tomllib.loads(path.read_text(encoding="utf-8"))
    return Recipe(
        content.get("about", ""),
        content.get("choices", {}),
        tuple(map(_layer, content["layer"])),
        Leaderboard(**content.get("leaderboard", {})),
        tuple(map(_layer, content.get("former", []))),
    )


@cache
def algorithm_presets() -> Recipe:
    return _read(FOLDER / "algorithms.toml")


@cache
def command_recipe(command: str) -> Recipe:
    """The recipe of `adapt` or of `classic`, or the layers of `robust` or of `modern`."""
    return _read(FOLDER / f"{command}.toml")


def modern_layers(facts: Mapping[str, Any]) -> list[Layer]:
    """Return the layers of `--recipe modern`. ICON's objective starts from that of `robust`."""
    facts = {**facts, "lora": bool(facts.get("lora_rank"))}
    robust = command_recipe("robust").applying(facts) if facts["algorithm"] == "ICON" else []
    return robust + command_recipe("modern").applying(facts)


def describe_sources(layers: Iterable[Layer], given: Iterable[str]) -> str:
    """Say where each of a run's values comes from. `given` names the user's flags."""
    sources = {name: layer.source for layer in layers for name in layer.values}
    sources |= dict.fromkeys(given, "your flags")
    lines = ["The source of each value (any other is its flag's default):"]
    for source in sorted(set(sources.values())):
        names = ", ".join(sorted(name for name in sources if sources[name] == source))
        lines.append(fill(names, 100, initial_indent=f"  {source}: ", subsequent_indent="    "))
    return "\n".join(lines)


@cache
def other_datasets() -> Recipe:
    return _read(FOLDER / "other_datasets.toml")


@cache
def dataset_recipes() -> Mapping[str, Recipe]:
    """The recipe of each data set that has one, by name."""
    return {path.stem: _read(path) for path in sorted((FOLDER / "datasets").glob("*.toml"))}


def former_versions(flags: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each earlier version of the recipe that these flags choose, the latest first.

    A version has the values that differ from today's. Each `[[former]]` table holds what differed
    from the version after it.
    """
    recipe = dataset_recipes().get(flags["dataset"])
    layers = (*(recipe.former if recipe else ()), *command_recipe("robust").former)
    return list(accumulate((dict(layer.values) for layer in _applying(layers, flags)), or_))


def former_values(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the earliest version of the recipe that these flags choose, where it differs."""
    return merge(former_versions(flags)[-1:])


def merge(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Lay values over one another.

    Dictionaries merge key by key, as in WILDS. Choosing another optimiser or schedule drops the
    arguments that were meant for the one before.
    """
    merged: dict[str, Any] = {}
    for values in layers:
        for name in ("optimizer", "scheduler"):
            if name in values and values[name] != merged.get(name, values[name]):
                merged[f"{name}_kwargs"] = {}
        for name, value in values.items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
    return merged

"""Reads the recipe files. A recipe is a list of layers, of which later ones win."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from textwrap import fill
from typing import Any, Self


@dataclass(frozen=True)
class Layer:
    """Values under their flags' names, where they come from, and when they apply."""

    values: Mapping[str, Any]
    source: str
    when: Mapping[str, list[Any]] = field(default_factory=dict)
    notice: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Recipe:
    """One recipe file. `choices` lists the valid values of some flags."""

    layers: tuple[Layer, ...]
    about: str = ""
    choices: Mapping[str, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        content = tomllib.loads(path.read_text(encoding="utf-8"))
        return cls(tuple(map(_layer, content.pop("layer"))), **content)

    def values(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Merge the layers that apply to these flags."""
        return merge(layer.values for layer in self.applying(flags))

    def applying(self, flags: Mapping[str, Any]) -> list[Layer]:
        """Return the layers whose conditions these flags meet."""
        facts = {"recipe": "paper", **flags}
        return [
            layer
            for layer in self.layers
            if all(facts.get(fact) in accepted for fact, accepted in layer.when.items())
        ]


def _layer(table: dict[str, Any]) -> Layer:
    head = {key: table.pop(key) for key in ("source", "when", "notice", "error") if key in table}
    return Layer({k: None if v == "none" else v for k, v in table.items()}, **head)


@cache
def command_recipe(name: str) -> Recipe:
    """Read the recipe of `adapt` or of `classic`, or the layers of `robust` or of `modern`."""
    return Recipe.read(Path(__file__).with_name(f"{name}.toml"))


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

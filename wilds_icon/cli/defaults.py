"""The defaults that `--help` shows. They come from the recipes, as those of a run do."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.adapting.settings import resolve_adapt
from wilds_icon.config.classic import DOMAINS, resolve_classic
from wilds_icon.modalities import MODALITIES
from wilds_icon.wilds.settings.recipes import dataset_recipes
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.swav.config import SwavConfig, published_settings

# With more exceptions to its usual value than this, a default is said to depend on the data set.
MOST_EXCEPTIONS = 2


def describe_defaults(cases: Mapping[str, Mapping[str, Any]], *required: str) -> dict[str, str]:
    """Say each flag's default, from the resolved flags of each data set or kind of input."""
    described = {}
    for name in {name for flags in cases.values() for name in flags} - set(required):
        by_value: dict[str, list[str]] = {}
        for case, flags in cases.items():
            by_value.setdefault(as_typed(flags.get(name)), []).append(case)
        usual, *others = sorted(by_value, key=lambda value: -len(by_value[value]))
        exceptions = [f"{case}: {value}" for value in others for case in by_value[value]]
        brief = len(exceptions) <= MOST_EXCEPTIONS
        described[name] = "; ".join([usual, *exceptions]) if brief else "by data set"
    return described


def as_typed(value: Any) -> str:
    """A value as one would give it to its flag."""
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or "none"
    return "none" if value is None else str(value)


def train_defaults() -> dict[str, str]:
    cases = {name: resolve({"algorithm": "ICON", "dataset": name}) for name in dataset_recipes()}
    flags = {name: config.to_flags() for name, config in cases.items()}
    return describe_defaults(flags, "algorithm", "dataset")


def adapt_defaults() -> dict[str, str]:
    kinds = reversed(MODALITIES.values())
    flags = {f"{kind.name}s": resolve_adapt({}, kind).to_flags() for kind in kinds}
    return describe_defaults(flags, "source", "target", "log_dir")


def classic_defaults() -> dict[str, str]:
    flags = {}
    for name, domains in DOMAINS.items():
        source, target, *_ = domains
        flags[name] = resolve_classic({"data": name, "source": source, "target": target}).to_flags()
    return describe_defaults(flags, "source", "target", "data", "root")


def pretrain_defaults() -> dict[str, str]:
    flags = {name: SwavConfig.from_flags({"dataset": name}) for name in published_settings()}
    return describe_defaults({name: config.to_flags() for name, config in flags.items()}, "dataset")

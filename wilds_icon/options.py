"""Dataclass fields that double as command-line flags and check their own values."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, Field, field, fields
from typing import Any, Literal, get_args, get_origin

from wilds_icon.errors import UserError, require_choice


def option(
    description: str, default: Any = MISSING, *, low: float = -math.inf, high: float = math.inf
) -> Any:
    """Declare a field with its help text and, for numbers, its inclusive range."""
    metadata = {"help": description, "range": (low, high)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def options(config: Any) -> list[Field[Any]]:
    """The fields of a dataclass, or of an instance, that were declared with `option`."""
    return [item for item in fields(config) if "help" in item.metadata]


def require_range(flag: str, value: float, low: float, high: float = math.inf) -> None:
    """Refuse a number that is not finite or lies outside [low, high]."""
    if not math.isfinite(value):
        raise UserError(f"--{flag} must be a finite number, not {value}.")
    if not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise UserError(f"--{flag} must be {bounds}, not {value}.")


def check_options(config: Any, prefix: str = "") -> None:
    """Check each option against its range, or against the values of its `Literal` type."""
    for item in options(config):
        flag, value = prefix + item.name, getattr(config, item.name)
        if get_origin(item.type) is Literal:
            require_choice(flag, value, get_args(item.type))
        for element in value if isinstance(value, tuple) else (value,):
            if isinstance(element, int | float):
                require_range(flag, element, *item.metadata["range"])


def as_words(values: Mapping[str, Any]) -> list[str]:
    """Write the words of a command line that give these values."""
    words = []
    for name, value in values.items():
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words

"""The random search of `sweep --search`: the values that it tries, and those it chooses."""

import math
import random
from collections.abc import Collection, Mapping
from typing import Any

from wilds_icon.errors import UserError
from wilds_icon.wilds.settings.recipes import shared_recipe


def search_ranges(config: Mapping[str, Any], given: Collection[str]) -> dict[str, list[float]]:
    """Return the least and the greatest value of each flag. Those that were `given` stay fixed."""
    multiples = shared_recipe("search").values(config)
    if config.get("freeze_backbone"):
        multiples.pop("backbone_lr_share", None)
    if not multiples.keys() - set(given):
        flags = " and ".join(f"--{name}" for name in multiples)
        raise UserError(f"The search chooses {flags}, so there is nothing left to search.")
    return {
        name: [_rounded(config[name] * x) for x in ends]
        for name, ends in multiples.items()
        if name not in given
    }


def trial_values(
    config: Mapping[str, Any], ranges: Mapping[str, list[float]], number: int
) -> dict[str, float]:
    """Return one run's values, which are the same every time. The first has the recipe's own."""
    if number == 0:
        return {name: config[name] for name in ranges}
    draw = random.Random(number).random
    return {name: _rounded(low * (high / low) ** draw()) for name, (low, high) in ranges.items()}


def best_trial(scores: Mapping[str, float | None], *, decreasing: bool) -> str | None:
    """Name the trial with the best finite score, the earliest of equals, or None."""
    sign = -1 if decreasing else 1
    finite = {name: sign * x for name, x in scores.items() if x is not None and math.isfinite(x)}
    return max(finite, key=finite.__getitem__, default=None)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")

"""`wilds-icon recipes`: each value of each recipe, with its source."""

import json
from collections.abc import Mapping
from itertools import product
from typing import Any

from wilds_icon.config.recipes import command_recipe, merge
from wilds_icon.wilds.settings.recipes import dataset_recipes
from wilds_icon.wilds.settings.resolve import recipe_layers

LEGEND = (
    "Sources: paper (the ICON paper), released (its authors' commands and code), wilds (WILDS "
    "2.0's defaults), published (later papers, which the manual names), ours.\nA term "
    "with no weight here is off. A flag beats any of these values."
)


def print_recipes(dataset: str | None, algorithm: str) -> None:
    sections = [_section(name, algorithm) for name in ([dataset] if dataset else dataset_recipes())]
    print("\n\n".join([LEGEND, *sections]))


def _section(dataset: str, algorithm: str) -> str:
    """The default recipe in full, and then what each other case changes."""
    flags = {"dataset": dataset, "algorithm": algorithm}
    default = _rows(flags)
    recipe = dataset_recipes()[dataset]
    lines = [f"{dataset}: {recipe.about}", f"{algorithm}, by default:", *default]
    names = recipe.choices.get("recipe", ["paper", "released"])
    for name, weights in product(names, (None, "SWAV")):
        chosen = flags | {"recipe": name, "pretrained_model_path": weights}
        if changed := [row for row in _rows(chosen) if row not in default]:
            case = f"--recipe {name}" + f" --pretrained_model_path {weights}" * bool(weights)
            lines += [f"With {case}:", *changed]
    if dataset in command_recipe("modern").choices["dataset"]:
        changed = [row for row in _rows(flags | {"recipe": "modern"}) if row not in default]
        lines += ["With --recipe modern:", *changed]
    return "\n".join(lines)


def _rows(flags: Mapping[str, Any]) -> list[str]:
    layers = recipe_layers(flags)
    if errors := [f"  An error: {layer.error}" for layer in layers if layer.error]:
        return errors
    sources = {name: layer.source for layer in layers for name in layer.values}
    values = merge(layer.values for layer in layers)
    return [f"  {name:34} {sources[name]:9} {json.dumps(values[name])}" for name in sorted(sources)]

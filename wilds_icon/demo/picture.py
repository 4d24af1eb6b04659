"""Trains ERM and ICON on the toy, and draws them side by side."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from wilds_icon.demo.toy import Digits, domains, train
from wilds_icon.errors import writing

SHOWN = 10
COLOURS = {"S": "#9aa5b1", "T": "#d9480f"}


def draw(out: Path, seed: int) -> dict[str, float]:
    """Write the picture, and return each algorithm's accuracy on T."""
    source, target = domains(seed)
    named = {"S": source, "T": target}
    models = {"ERM": train(source, None, seed), "ICON": train(source, target.features, seed)}
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    top, bottom = figure.subplots(2, 2, height_ratios=[1, 4])
    for axes, (name, digits), dim in zip(top, named.items(), ("zeros", "ones"), strict=True):
        axes.imshow(torch.cat(list(digits.images[:SHOWN, 0]), dim=1), "gray", vmin=0, vmax=255)
        axes.set(title=f"{name}: the {dim} are dim", xticks=[], yticks=[])
    accuracies = {}
    for axes, (name, model) in zip(bottom, models.items(), strict=True):
        accuracies[name] = (model(target.features).argmax(1) == target.labels).float().mean().item()
        axes.set(title=f"{name}: {accuracies[name]:.1%} on T", xlabel="log-odds of a 1")
        _scatter(axes, model, named)
    bottom[0].set_ylabel("brightness")
    figure.legend(
        *bottom[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    with writing(out):
        figure.savefig(out, dpi=110)
    return accuracies


@torch.no_grad()
def _scatter(axes: Any, model: nn.Module, named: dict[str, Digits]) -> None:
    for name, digits in named.items():
        odds, brightness = model(digits.features).diff(dim=1)[:, 0], digits.images.amax((1, 2, 3))
        for digit, marker in enumerate("o|"):
            rows = digits.labels == digit
            style = {"marker": marker, "color": COLOURS[name], "fillstyle": "none", "markersize": 5}
            axes.plot(
                odds[rows], brightness[rows], linestyle="", label=f"{digit} in {name}", **style
            )
    axes.axvline(0, color="black", linewidth=1)

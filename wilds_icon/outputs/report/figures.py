"""Draws a report's pictures, as PNG data for an <img>. No text of the user's is drawn in them.

Each panel is a picture of its own, so that a narrow screen can stack them.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.manifold import TSNE

LABELLED_COLOUR, NEW_COLOUR, ALARM_COLOUR = "#8793a1", "#1c64d8", "#d9480f"
MAPPED = 400  # samples of each data set
NAMED_COLOURS = 10
Table = Mapping[str, Sequence[float]]


class Panel(NamedTuple):
    """One picture, in base64."""

    name: str
    png: str


def colour(number: int, count: int) -> str:
    """Return the colour of one of so many classes or settings."""
    if count <= NAMED_COLOURS:
        return to_hex(colormaps["tab10"](number))
    return to_hex(colormaps["turbo"](number / count))


def curves(settings: Sequence[Sequence[Table]], along: str, names: Sequence[str]) -> list[Panel]:
    """Draw each of these columns that any table has. The tables of a setting share a colour."""
    panels = []
    for name in names:
        lines = [
            (table, colour(number, len(settings)))
            for number, tables in enumerate(settings)
            for table in tables
            if np.isfinite(np.array(table.get(name, ()), float)).any()
        ]
        if not lines:
            continue
        figure, axes = _chart(along, (3, 1.9))
        for table, shade in lines:
            marker = "." if len(table[name]) < 30 else None
            axes.plot(table[along], table[name], color=shade, marker=marker)
        panels.append(Panel(name, _png(figure)))
    return panels


class Line(NamedTuple):
    """Values over a history's batches, with None for a gap, and perhaps a band around them."""

    values: Sequence[float | None]
    colour: str
    style: str = "-"
    low: Sequence[float | None] = ()
    high: Sequence[float | None] = ()


def over_time(
    lines: Sequence[Line], alarms: Sequence[bool], new_models: Sequence[int], *, percent: bool
) -> Panel:
    """Draw lines over the batches, numbered from 1. Alarms are shaded, and new models marked."""
    figure, axes = _chart("batch", (4.4, 2.4))
    along = np.arange(1, len(alarms) + 1)
    for place in along[np.array(alarms, bool)]:
        axes.axvspan(place - 0.5, place + 0.5, color=ALARM_COLOUR, alpha=0.13, linewidth=0)
    for place in new_models:
        axes.axvline(place + 0.5, color="black", linewidth=0.8, linestyle=":")
    for values, shade, style, *band in lines:
        marker = "" if style == "--" and len(along) > 1 else "."
        size = (9 if len(along) < 60 else 3) if style == "" else 5 * (len(along) < 60)
        how = {"linestyle": style, "marker": marker, "markersize": size}
        axes.plot(along, np.array(values, float), color=shade, **how)
        if band[0]:
            low, high = (np.array(x, float) for x in band)
            axes.bar(along, high - low, 1, low, color=shade, alpha=0.18, linewidth=0)
    axes.use_sticky_edges = False
    axes.set_xlim(0.5, len(along) + 0.5)
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        low, high = axes.get_ylim()
        axes.set_ylim(max(min(low, high - 0.2), -0.01), min(max(high, 0.2), 1.01))
    return Panel("", _png(figure))


def _chart(along: str, size: tuple[float, float]) -> tuple[Figure, Any]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(along, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.ticklabel_format(useOffset=False)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def domain_map(evidence: Mapping[str, Any]) -> list[Panel]:
    """Draw samples of both data sets on a plane: coloured by `domain`, and then by `class`."""
    points, first = np.array(evidence["points"], np.float32), evidence["source_points"]
    domains = np.arange(first), np.arange(first, len(points))
    rows = np.concatenate([np.random.default_rng(0).permutation(x)[:MAPPED] for x in domains])
    (x, y), is_new = _flattened(points[rows]).T, rows >= first
    count = len(evidence["source_counts"])
    colourings = {
        "domain": np.where(is_new, NEW_COLOUR, LABELLED_COLOUR),
        "class": np.array([colour(evidence["point_classes"][row], count) for row in rows]),
    }
    panels = []
    for name, colours in colourings.items():
        figure = Figure(figsize=(4.6, 3.2), layout="constrained")
        axes = figure.add_subplot()
        axes.set_axis_off()
        for shown, marker, width in ((~is_new, "o", 0), (is_new, "x", 0.8)):
            axes.scatter(x[shown], y[shown], 12, colours[shown], marker=marker, linewidths=width)
        panels.append(Panel(name, _png(figure)))
    return panels


def _flattened(points: np.ndarray) -> np.ndarray:
    """Lay out principal components by t-SNE. Where that cannot be done, keep the first two."""
    if len(points) < 10 or points.shape[1] < 2 or not np.ptp(points[:, 0]):
        return np.pad(points, ((0, 0), (0, 1)))[:, :2]
    perplexity = min(30, len(points) / 4)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(points)


def _png(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150, metadata={"Software": None})
    return base64.b64encode(file.getvalue()).decode()

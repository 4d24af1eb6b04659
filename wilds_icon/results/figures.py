"""A report's pictures, as PNG data for an <img>. No text of the user's is drawn in them."""

import base64
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLUMNS = 4
Table = Mapping[str, Sequence[float]]


def run_colour(number: int) -> str:
    return to_hex(colormaps["tab10"](number % 10))


def class_colour(number: int, count: int) -> str:
    return to_hex(colormaps["tab10"](number) if count <= 10 else colormaps["turbo"](number / count))


def curves(tables: Sequence[Table], along: str, names: Sequence[str]) -> str | None:
    """A panel for each of these columns that any table has, with a line for each table."""
    names = [name for name in names if any(name in table for table in tables)]
    if not names:
        return None
    rows = math.ceil(len(names) / COLUMNS)
    figure = Figure(figsize=(2.75 * COLUMNS, 1.9 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, COLUMNS, place)
        axes.set_title(name, fontsize=10)
        axes.set_xlabel(along, fontsize=8)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        for number, table in enumerate(tables):
            if name in table:
                marker = "." if len(table[name]) < 30 else None
                axes.plot(table[along], table[name], color=run_colour(number), marker=marker)
    return _png(figure)


def domain_map(evidence: Mapping[str, Any]) -> str:
    """S and T in one UMAP embedding: by domain on the left, and by class on the right."""
    x, y = _flattened(np.array(evidence["points"], dtype=np.float32)).T
    count = len(evidence["source_counts"])
    by_class = np.array([class_colour(number, count) for number in evidence["point_classes"]])
    source, target = slice(evidence["source_points"]), slice(evidence["source_points"], None)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, rows, marker, colour in (
        ("S", source, "o", "#9aa5b1"),
        ("T", target, "x", "#d9480f"),
    ):
        style: dict[str, Any] = {
            "marker": marker,
            "s": 12,
            "linewidths": 0.8 * (name == "T"),
            "alpha": 0.8,
        }
        left.scatter(x[rows], y[rows], color=colour, label=name, **style)
        right.scatter(x[rows], y[rows], c=by_class[rows], **style)
    left.legend(frameon=False, markerscale=2)
    for axes, title in ((left, "By domain"), (right, "By S's label and T's prediction")):
        axes.set(title=title, xticks=[], yticks=[])
    return _png(figure)


def _flattened(points: np.ndarray) -> np.ndarray:
    if len(points) < 10:  # too few for UMAP; these are the principal components
        return points[:, :2]
    from umap import UMAP

    with warnings.catch_warnings(action="ignore"):
        return UMAP(min_dist=0.4, random_state=0, n_jobs=1).fit_transform(points)


def _png(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130, metadata={"Software": None})
    return base64.b64encode(file.getvalue()).decode()

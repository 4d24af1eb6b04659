"""summary.json: a function of the metrics that either loop logged. It marks a run as finished."""

import math
from pathlib import Path
from typing import Any

from wilds_icon.training.files import read_rows, write_json
from wilds_icon.training.folder import RunFolder
from wilds_icon.training.versions import versions

Metrics = dict[str, float | None]


def write_summary(folder: RunFolder, splits: list[str]) -> dict[str, Any]:
    """Select the first epoch that is best on `val`, as WILDS does, and record it."""
    config = folder.config
    history = {split: metrics_by_epoch(folder.metrics(split)) for split in splits}
    scores = {epoch: metrics[config.val_metric] for epoch, metrics in history["val"].items()}
    finite = {epoch: score for epoch, score in scores.items() if score is not None}
    choose = min if config.val_metric_decreasing else max
    selected = choose(finite, key=finite.__getitem__, default=min(scores))
    summary = {
        "loop": config.loop,
        "algorithm": config.algorithm,
        "dataset": config.dataset,
        "seed": config.seed,
        "config": config.to_flags(),
        "versions": versions(),
        "selected_epoch": selected,
        "selected_by": f"val.{config.val_metric}",
        "metrics": _at(history, selected),
        "last_epoch": max(scores),
        "last_metrics": _at(history, max(scores)),
    }
    write_json(folder.summary, summary)
    return summary


def describe(summary: dict[str, Any]) -> str:
    """The result as a small table."""
    metric = summary["config"]["val_metric"]
    lines = [f"{summary['algorithm']} on {summary['dataset']}, {metric}:"]
    rows = {"selected": "metrics", "last": "last_metrics"}
    for title, key in rows.items():
        scores = {split: it.get(metric) for split, it in summary[key].items() if split != "train"}
        shown = "  ".join(f"{split} {x:.4f}" for split, x in scores.items() if x is not None)
        lines.append(f"  {title:8} epoch {summary[f'{title}_epoch']:2}  {shown}")
    return "\n".join(lines)


def metrics_by_epoch(path: Path) -> dict[int, Metrics]:
    """The content of a SPLIT_eval.csv, if there is one."""
    rows = read_rows(path) if path.exists() else []
    history: dict[int, Metrics] = {}
    for row in rows:  # a later row for the same epoch comes from --eval_only
        history.setdefault(int(row.pop("epoch")), {k: _number(v) for k, v in row.items()})
    return history


def _at(history: dict[str, dict[int, Metrics]], epoch: int) -> dict[str, Metrics]:
    return {split: epochs[epoch] for split, epochs in history.items() if epoch in epochs}


def _number(text: str) -> float | None:
    """JSON has no NaN, which WILDS gives for an empty group. Some of its metrics are tensors."""
    value = float(text.removeprefix("tensor(").split(",")[0].removesuffix(")") or "nan")
    return value if math.isfinite(value) else None

"""Finds the samples of a run's new data that are most worth labelling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wilds_icon.errors import RUN_ADVICE, UserError
from wilds_icon.judging.worth_labelling import worth_labelling
from wilds_icon.models.model import Model
from wilds_icon.options import require_range
from wilds_icon.outputs.predict import compute_outputs, read_for, reading_for, write_csv
from wilds_icon.runs.adapt_folder import stored_target
from wilds_icon.runs.folder import read_config, read_summary, stored_flags

MOST = 10_000
DISPUTED = 12  # so many labels settle which reading of a shift is right


class Suggestion(NamedTuple):
    """`text` is the sample itself, where it is one."""

    id: str | int
    text: str | None


def require_finished_adapt(run: Path) -> None:
    """Refuse a folder that holds no finished run of `adapt` or `classic`."""
    stored = read_config(run)
    if stored is None or stored["command"] == "train" or not (run / "summary.json").exists():
        raise UserError(f"{run} is not a finished run of `adapt`. {RUN_ADVICE}")


def suggest_samples(
    run: Path, model: Model, count: int, data: Any = None, *, progress_bar: bool = False
) -> list[Suggestion]:
    """Choose so many samples, or all if there are fewer. Those with a given label are left out.

    The rows on which the run's readings of the shift disagree come first.
    """
    require_range("n", count, 1, MOST)
    data = stored_target(run) if data is None else data
    reading = reading_for(model.description, {}, stored_flags(run))
    listing = read_for(model, data, reading)
    outputs = compute_outputs(model, listing, reading, features=True, progress_bar=progress_bar)
    summary = read_summary(run)
    given = set(summary.get("target_labels", ()))
    known = np.array([name in given for name in outputs.ids])
    assert outputs.features is not None
    rows = _disputed(summary, outputs.ids, known)[: min(count, DISPUTED)]
    known[rows] = True
    if len(rows) < count:
        features, scores, rest = outputs.features, outputs.scores, count - len(rows)
        rows += worth_labelling(features, scores, outputs.task, rest, known).tolist()
    has_texts = isinstance(listing.contents, list) and isinstance(listing.contents[0], str)
    return [Suggestion(listing.ids[i], listing.contents[i] if has_texts else None) for i in rows]


def _disputed(summary: dict[str, Any], ids: Sequence[str | int], known: np.ndarray) -> list[int]:
    """Find the rows on which the run's readings of the shift disagree, if this is its new data."""
    if len(ids) != summary.get("n_target"):
        return []
    rows = {name: row for row, name in enumerate(ids) if not known[row]}
    return list(
        dict.fromkeys(rows[x] for x in summary.get("shift", {}).get("disputed", ()) if x in rows)
    )


def write_suggestions(path: Path, suggestions: list[Suggestion], run: Path) -> None:
    """Write each id with an empty label. Texts stand beside them, to be read while labelling."""
    labels = (stored_flags(run) or {}).get("label_columns") or ["label"]
    has_texts = any(text is not None for _, text in suggestions)
    rows = ([name, *[""] * len(labels), *[text or ""] * has_texts] for name, text in suggestions)
    write_csv(path, ["id", *labels, *["text"] * has_texts], rows)

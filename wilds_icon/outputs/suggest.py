"""Finds the samples of a run's new data that are most worth labelling."""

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
    """Choose so many samples, or all if there are fewer. Those with a given label are left out."""
    require_range("n", count, 1, MOST)
    data = stored_target(run) if data is None else data
    reading = reading_for(model.description, {}, stored_flags(run))
    listing = read_for(model, data, reading)
    outputs = compute_outputs(model, listing, reading, features=True, progress_bar=progress_bar)
    given = set(read_summary(run).get("target_labels", ()))
    known = np.array([name in given for name in outputs.ids])
    assert outputs.features is not None
    rows = worth_labelling(outputs.features, outputs.scores, outputs.task, count, known).tolist()
    has_texts = isinstance(listing.contents, list) and isinstance(listing.contents[0], str)
    return [Suggestion(listing.ids[i], listing.contents[i] if has_texts else None) for i in rows]


def write_suggestions(path: Path, suggestions: list[Suggestion], run: Path) -> None:
    """Write each id with an empty label. Texts stand beside them, to be read while labelling."""
    labels = (stored_flags(run) or {}).get("label_columns") or ["label"]
    has_texts = any(text is not None for _, text in suggestions)
    rows = ([name, *[""] * len(labels), *[text or ""] * has_texts] for name, text in suggestions)
    write_csv(path, ["id", *labels, *["text"] * has_texts], rows)

"""Finds the samples of a run's new data that are most worth labelling."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wilds_icon.errors import RUN_ADVICE, UserError
from wilds_icon.judging.worth_labelling import worth_labelling
from wilds_icon.options import require_range
from wilds_icon.results.predict import write_csv
from wilds_icon.results.use_model import outputs_for
from wilds_icon.storage.adapt_folder import stored_target
from wilds_icon.storage.files import read_json
from wilds_icon.storage.folder import stored_flags

MOST = 10_000


class Suggestion(NamedTuple):
    """`text` is the sample itself, where it is one."""

    id: str | int
    text: str | None


def suggest_samples(
    run: Path, count: int, data: Any = None, module: Any = None, *, progress_bar: bool = False
) -> list[Suggestion]:
    """Choose so many samples, or all if there are fewer. Those with a given label are left out."""
    require_range("n", count, 1, MOST)
    flags = stored_flags(run) or {}
    if "source" not in flags or not (run / "summary.json").exists():
        raise UserError(f"{run} is not a finished run of `adapt`. {RUN_ADVICE}")
    data = stored_target(run) if data is None else data
    outputs, listing = outputs_for(
        run, data, {}, "auto", module, features=True, progress_bar=progress_bar
    )
    given = set(read_json(run / "summary.json").get("target_labels", ()))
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

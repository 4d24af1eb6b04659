"""Runs a saved model on a user's data, which is read as that of its run was."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wilds_icon.data.files.samples import Listing
from wilds_icon.data.listings import list_path
from wilds_icon.data.memory import is_place, list_object
from wilds_icon.errors import UserError, suggestion
from wilds_icon.options import options
from wilds_icon.results.classifier import Classifier, read_description
from wilds_icon.results.predict import Outputs, compute_outputs
from wilds_icon.results.trained_model import load_serving
from wilds_icon.settings.reading import Reading
from wilds_icon.storage.folder import stored_flags


def outputs_for(
    run: Path, data: Any, flags: Mapping[str, Any], domain: str, module: Any, **how: Any
) -> tuple[Outputs, Listing]:
    """Read `data` and run the model on it. `flags` of `Reading` replace those of the run."""
    model = load_serving(run, domain, module)
    reading, where = _reading(model, flags), str(data) if is_place(data) else "the new data"

    def attempt(reading: Reading) -> tuple[Outputs, Listing]:
        if is_place(data):
            listing = list_path(model.modality, Path(data), reading, labelled=False)
        else:
            listing = list_object(model.modality, data, reading, where, labelled=False)
        return compute_outputs(model, listing, reading, where=where, domain=domain, **how), listing

    # A file may lack the run's id column. The run's other flags only settle what is unclear.
    stored = stored_flags(run) or {}
    unclear = {k: stored[k] for k in ("encoding", "decimal") if k in stored and not flags.get(k)}
    no_ids = {} if flags.get("id_column") else {"id_column": None}
    changes: list[Any] = [{}, no_ids, unclear, no_ids | unclear]
    refusals = []
    for each in dict.fromkeys(replace(reading, **change) for change in changes):
        try:
            return attempt(each)
        except UserError as error:
            refusals.append(error)
    raise refusals[-1]


def marks_unknown(run: Path) -> bool:
    """Say whether a run was asked to predict `unknown`, and was able to."""
    return bool((stored_flags(run) or {}).get("unknown")) and "novelty" in read_description(run)


def _reading(model: Classifier, flags: Mapping[str, Any]) -> Reading:
    known = [item.name for item in options(Reading)]
    if unknown := [name for name in flags if name not in known]:
        raise TypeError(f"There is no option {unknown[0]}.{suggestion(unknown[0], known)}")
    about = model.description
    stored = {"text_column": about.get("text_column", "text"), **about.get("reading", {})}
    return Reading.from_values(stored | {k: x for k, x in flags.items() if x is not None})

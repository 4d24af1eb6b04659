"""Runs a saved model on a user's data, which is read as that of its run was."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from wilds_icon.data.files.opening import encoding_of
from wilds_icon.data.files.samples import Listing
from wilds_icon.data.listings import list_path
from wilds_icon.data.memory import is_place, list_object
from wilds_icon.data.modalities.base import Description
from wilds_icon.errors import suggestion
from wilds_icon.options import options
from wilds_icon.results.classifier import read_description
from wilds_icon.results.predict import Outputs, compute_outputs
from wilds_icon.results.trained_model import load_serving
from wilds_icon.settings.reading import UNRECORDED, Reading
from wilds_icon.storage.folder import stored_flags


def outputs_for(
    run: Path, data: Any, flags: Mapping[str, Any], domain: str, module: Any, **how: Any
) -> tuple[Outputs, Listing]:
    """Read `data` and run the model on it. `flags` of `Reading` replace those of the run."""
    model = load_serving(run, domain, module)
    reading = reading_for(model.description, flags, stored_flags(run))
    where = str(data) if is_place(data) else "the new data"
    if is_place(data):
        if "encoding" in reading.inherited:
            reading = replace(reading, encoding=encoding_of(Path(data), reading.encoding))
        listing = list_path(model.modality, Path(data), reading, labelled=False)
    else:
        listing = list_object(model.modality, data, reading, where, labelled=False)
    return compute_outputs(model, listing, reading, where=where, domain=domain, **how), listing


def marks_unknown(run: Path) -> bool:
    """Say whether a run was asked to predict `unknown`, and was able to."""
    return bool((stored_flags(run) or {}).get("unknown")) and "novelty" in read_description(run)


def reading_for(
    about: Description, flags: Mapping[str, Any], of_run: Mapping[str, Any] | None = None
) -> Reading:
    """Return the options that a model records, with `flags` in place of some.

    An older model records few. Its run's flags, `of_run`, have the encoding and the decimal mark.
    """
    known = [item.name for item in options(Reading)]
    if unknown := [name for name in flags if name not in known]:
        raise TypeError(f"There is no option {unknown[0]}.{suggestion(unknown[0], known)}")
    stored = {name: x for name, x in (of_run or {}).items() if name in ("encoding", "decimal")}
    stored |= {**UNRECORDED, "text_column": about.get("text_column", "text")}
    stored |= about.get("reading", {})
    if stored.get("decimal") == "auto":
        stored["decimal"] = about.get("decimal") or "auto"
    given = {name: value for name, value in flags.items() if value is not None}
    inherited = frozenset(stored.keys() - given.keys())
    return replace(Reading.from_values(stored | given), inherited=inherited)

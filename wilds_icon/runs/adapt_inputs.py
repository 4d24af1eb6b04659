"""Finds the data of an `adapt` run, at the user's paths or in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wilds_icon.data.given_labels import given_in, read_given
from wilds_icon.data.listings import joined, list_path
from wilds_icon.data.memory import is_place, list_object, modality_in
from wilds_icon.data.modalities import modality_named
from wilds_icon.data.modalities.base import Modality
from wilds_icon.data.own_data import Domains
from wilds_icon.errors import require_path
from wilds_icon.results.classifier import model_file, read_description
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.settings.reading import Reading
from wilds_icon.storage.earlier_runs import is_ours
from wilds_icon.storage.folder import stored_flags


def read_domains(config: AdaptConfig, objects: Mapping[str, Any]) -> Domains:
    """List S, T and the labels for T. `objects` stand in for the flags with their names."""
    modality, run = modality_named(config.input), Path(config.log_dir)
    sources: Sequence[Any] = [objects["source"]] if "source" in objects else config.sources
    new = objects.get("target", config.target)
    for path in filter(is_place, sources):
        require_path(path)

    if is_place(new):
        target = list_path(modality, Path(new), config, labelled=False, without=[run])
    else:
        target = list_object(modality, new, config, "the new data", labelled=False)
    known = {name for names in target.names for name in names}
    without = [run, Path(new)] if is_place(new) else [run]
    listings = [
        list_path(modality, Path(each), config, labelled=True, without=without, known=known)
        if is_place(each)
        else list_object(modality, each, config, "the labelled data", labelled=True)
        for each in sources
    ]
    places = [str(each) if is_place(each) else "the labelled data" for each in sources]

    given = None
    if "target_labels" in objects:
        given = given_in(objects["target_labels"], config)
    elif config.target_labels is not None:
        require_path(config.target_labels)
        given = read_given(Path(config.target_labels), config)
    names = " and ".join(places), str(new) if is_place(new) else "the new data"
    return Domains(modality, joined(listings, places), target, names, given)


def modality_of_object(source: Any, flags: Mapping[str, Any]) -> Modality:
    """Find the modality of labelled data in memory. A model that is named helps to tell it."""
    begun = stored_flags(Path(flags["log_dir"])) if flags.get("resume") else None
    model, takes = flags.get("model", (begun or {}).get("model")), None
    if model == modality_named("table").default_model:
        takes = "table"
    elif is_place(model):
        is_saved = is_ours(Path(model)) and model_file(Path(model)).is_file()
        takes = read_description(Path(model))["input"] if is_saved else "image"
    elif model is not None or "image_size" in flags:
        takes = "image"
    return modality_in(source, Reading.from_values(flags), takes)

"""Finds the data of an `adapt` run, at the user's paths or in memory. This imports no torch."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wilds_icon.data.files.samples import class_key
from wilds_icon.data.files.tables import read_table
from wilds_icon.data.given_labels import given_in, read_given
from wilds_icon.data.listings import joined, list_path
from wilds_icon.data.memory import is_place, list_object
from wilds_icon.data.modalities import modality_named
from wilds_icon.data.own_data import Domains
from wilds_icon.errors import require_path
from wilds_icon.settings.adapt import AdaptConfig

logger = logging.getLogger(__name__)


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
    if (
        given is not None
        and config.input == "text"
        and not config.id_column
        and _has_ids(new, config)
    ):
        logger.warning(
            "Warning: the ids in --target_labels are taken as row numbers from 0, as in "
            "predictions.csv and from `suggest`. If they are those of the new data's column id, "
            "add --id_column id."
        )
    names = " and ".join(places), str(new) if is_place(new) else "the new data"
    return Domains(modality, joined(listings, places), target, names, given)


def _has_ids(table: Any, config: AdaptConfig) -> bool:
    if is_place(table):
        table = read_table(Path(table), [config.text_column], config.encoding, peek=True)
    return "id" in (class_key(str(name)) for name in getattr(table, "columns", ()))

"""Lists the samples at a user's paths, whatever their modality."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from wilds_icon.data.files.folders import find_images, find_labelled_images
from wilds_icon.data.files.samples import Listing, listed
from wilds_icon.data.modalities import MODALITIES, is_table, modality_for
from wilds_icon.data.modalities.base import Modality
from wilds_icon.errors import UserError, require_path
from wilds_icon.settings.reading import Reading


def list_path(
    modality: Modality,
    path: Path,
    reading: Reading,
    *,
    labelled: bool,
    without: Sequence[Path] = (),
    known: Collection[str] = (),
) -> Listing:
    """List a folder's or a file's samples, which must be of this modality.

    Folders in `without` are passed over. `known` are the names of the new data's folders.
    """
    require_path(path)
    if is_table(path) and modality.name in ("text", "table"):
        found = modality  # its reader names any column that is missing
    else:
        found = modality_for(path, reading)
    if found is not modality:
        raise mismatch(modality, found, str(path))
    if is_table(path):
        from wilds_icon.data.files.table_listing import list_table

        kind: Any = modality.name
        return list_table(path, kind, reading, labelled=labelled)
    if labelled and (reading.group_column or reading.source_labels):
        raise UserError(f"--group_column and --source_labels need a table, and {path} is none.")
    if modality is not MODALITIES["image"] or not path.is_dir():
        columns = reading.text_column, reading.label_column
        return Listing.of(modality.read(path, *columns, labelled=labelled))
    if not labelled:
        return Listing.of(find_images(path, without))
    level = reading.class_level
    return Listing.of(find_labelled_images(path, level=level, without=without, known=known))


def mismatch(wanted: Modality, found: Modality, where: str) -> UserError:
    """Return the error for data that is not of the kind that the model takes."""
    return UserError(
        f"This model takes {wanted.form}, and {where} is {found.form}. The labelled and the new "
        f"data must be of one kind: for example, both be folders of images, or both tables of text."
    )


def joined(listings: Sequence[Listing], places: Sequence[str]) -> Listing:
    """Join the listings of several sources into one."""
    first = listings[0]
    if len(listings) == 1:
        return first
    if isinstance(first.contents, list):
        contents: Any = [content for listing in listings for content in listing.contents]
    else:
        contents = _joined_features([listing.contents for listing in listings], places)
    ids = [name for listing in listings for name in listing.ids]
    names = [row for listing in listings for row in listing.names]
    groups = [group for listing in listings for group in listing.groups or ()]
    return Listing(ids, contents, names, groups or None)


def _joined_features(tables: Sequence[Any], places: Sequence[str]) -> Any:
    import pandas as pd

    for table, place in zip(tables, places, strict=True):
        if differing := set(table.columns) ^ set(tables[0].columns):
            raise UserError(
                f"Only one of {places[0]} and {place} has the columns {listed(sorted(differing))}. "
                f"Name those that all have with --feature_columns."
            )
    return pd.concat(tables, ignore_index=True)

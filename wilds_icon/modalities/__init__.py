"""The kinds of input, one file each, and how a user's data finds its own. This loads no torch."""

from dataclasses import replace

from wilds_icon.data.modality import Modality
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing
from wilds_icon.errors import UserError, require_path
from wilds_icon.modalities.images import Images
from wilds_icon.modalities.tables import Tables
from wilds_icon.modalities.texts import Texts

# A later one is asked first. Tables claim whatever is left.
MODALITIES: dict[str, Modality] = {kind.name: kind for kind in (Tables(), Texts(), Images())}


def register_modality(modality: Modality) -> None:
    """Add a kind of input. It is asked before the others whether it recognises some data."""
    MODALITIES[modality.name] = modality


def modality_named(name: str) -> Modality:
    """Return the modality that a model or a run records."""
    if name not in MODALITIES:
        raise UserError(f"This model reads `{name}`. Call `register_modality` for that first.")
    return MODALITIES[name]


def find_modality(data: UserData) -> Modality:
    """Find the modality that claims a path or an object."""
    return next(kind for kind in reversed(MODALITIES.values()) if kind.claims(data))


def list_samples(modality: Modality, data: UserData, *, labelled: bool) -> Listing:
    """List a user's data, or refuse it if it is of another modality."""
    data = replace(data, series=modality.takes_series)
    if data.path is not None:
        require_path(data.path)
    is_readable = modality.reads_any_table and data.is_table
    if not is_readable and (found := find_modality(data)).name != modality.name:
        raise UserError(
            f"This model takes {modality.form}, and {data.name} is {found.form}. The labelled and "
            f"the new data must be of one kind: for example, both be folders of images, or both "
            f"tables of text."
        )
    return modality.list_samples(data, labelled=labelled)._replace(where=data.name)

"""The kinds of input that people's own data can be. Importing this loads no torch."""

from pathlib import Path

from wilds_icon.data.modalities.base import Modality
from wilds_icon.data.modalities.images import Images
from wilds_icon.data.modalities.tables import Tables
from wilds_icon.data.modalities.texts import Texts
from wilds_icon.errors import UserError
from wilds_icon.settings.reading import Reading

# A later one is asked first. Texts take any path, and explain one that is no table.
MODALITIES: dict[str, Modality] = {kind.name: kind for kind in (Tables(), Texts(), Images())}


def register_modality(modality: Modality) -> None:
    """Add a kind of input. It is asked before the others whether it recognises a path."""
    MODALITIES[modality.name] = modality


def modality_of(path: str | Path) -> Modality:
    return next(kind for kind in reversed(MODALITIES.values()) if kind.recognises(Path(path)))


def is_table(path: str | Path) -> bool:
    """Say whether a path is left to our reader of tables, as no other modality recognises it."""
    return type(modality_of(path)) is Texts


def modality_for(path: str | Path, reading: Reading) -> Modality:
    """Find the modality of a user's data. A table's depends on the flags and on its header."""
    if not is_table(path):
        return modality_of(path)
    if Path(path).is_file():
        from wilds_icon.data.files.table_listing import kind_of_table

        return MODALITIES[kind_of_table(Path(path), reading)]
    has_features = reading.feature_columns or Path(path).suffix.lower() in (".npy", ".npz")
    return MODALITIES["image" if reading.image_column else "table" if has_features else "text"]


def modality_named(name: str) -> Modality:
    if name not in MODALITIES:
        raise UserError(f"This model reads `{name}`. Call `register_modality` for that first.")
    return MODALITIES[name]

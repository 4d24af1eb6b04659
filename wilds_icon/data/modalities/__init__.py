"""The kinds of input that people's own data can be. Importing this loads no torch."""

from pathlib import Path

from wilds_icon.data.modalities.base import Modality
from wilds_icon.data.modalities.images import Images
from wilds_icon.data.modalities.texts import Texts
from wilds_icon.errors import UserError

# A later one is asked first. Texts take any path, and explain one that is no table.
MODALITIES: dict[str, Modality] = {modality.name: modality for modality in (Texts(), Images())}


def register_modality(modality: Modality) -> None:
    """Add a kind of input. It is asked before the others whether it recognises a path."""
    MODALITIES[modality.name] = modality


def modality_of(path: str | Path) -> Modality:
    return next(kind for kind in reversed(MODALITIES.values()) if kind.recognises(Path(path)))


def modality_named(name: str) -> Modality:
    if name not in MODALITIES:
        raise UserError(f"This model reads `{name}`. Call `register_modality` for that first.")
    return MODALITIES[name]

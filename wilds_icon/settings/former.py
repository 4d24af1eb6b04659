"""A run that began with a recipe's values of an earlier release keeps them."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.settings.layers import former_values, former_versions
from wilds_icon.settings.resolve import canonical


def kept_values(flags: Mapping[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """The former values that a stored run began with, unless the user now gives others.

    A setting that the run does not record is newer than the run, which had the former value.
    """
    if stored is None:
        return {}
    given, began = canonical(flags), former_values(flags) | unrecorded_umap(stored) | dict(stored)
    return {
        name: value
        for version in (*former_versions(flags), unrecorded_umap(stored))
        for name, value in version.items()
        if name not in given and began[name] == value
    }


def unrecorded_umap(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The kind of UMAP of a run that is older than `--icon_umap_components`: UMAP's own."""
    is_older = stored.get("icon_umap_dim") and "icon_umap_components" not in stored
    return {"icon_umap_components": 0} if is_older else {}


def as_words(values: Mapping[str, Any]) -> list[str]:
    """The words of a command line that give these values."""
    return [word for name, x in values.items() for word in (f"--{name}", str(x))]

"""Samples as a reader lists them, and the matching of their classes by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from wilds_icon.errors import UserError, listed

MAX_CLASSES = 10_000
UNKNOWN = -1


class Sample(NamedTuple):
    """One sample. Its `content` is, for example, a path or a text.

    `names` may hold its class, likeliest first.
    """

    id: str | int
    content: Any
    names: tuple[str, ...] = ()


class Listing(NamedTuple):
    """What a reader returns: samples in the user's order, with their labels still as text.

    `contents` has an entry for each sample; for a table of features it is a DataFrame. `names` has
    each sample's label, or nothing: the folders that may be its class, likeliest first; or its cell
    in the label column; or, with `label_columns`, its cell in each of those. Messages call the data
    `where`.
    """

    ids: list[str | int]
    contents: Any
    names: list[tuple[str, ...]]
    groups: list[str] | None = None
    where: str = "the data"

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Listing":
        ids, names = [x.id for x in samples], [x.names for x in samples]
        return cls(ids, [x.content for x in samples], names)

    @classmethod
    def joined(cls, listings: Sequence["Listing"]) -> "Listing":
        """Join the listings of several sources into one."""
        if len(listings) == 1:
            return listings[0]
        if isinstance(listings[0].contents, list):
            contents: Any = [content for listing in listings for content in listing.contents]
        else:
            contents = _joined_frames(listings)
        ids = [name for listing in listings for name in listing.ids]
        names = [row for listing in listings for row in listing.names]
        groups = [group for listing in listings for group in listing.groups or ()]
        return cls(ids, contents, names, groups or None, " and ".join(x.where for x in listings))


def _joined_frames(listings: Sequence[Listing]) -> Any:
    import pandas as pd

    first = listings[0]
    for other in listings:
        if differing := set(other.contents.columns) ^ set(first.contents.columns):
            raise UserError(
                f"Only one of {first.where} and {other.where} has the columns "
                f"{listed(sorted(differing))}. Name those that all have with --feature_columns."
            )
    return pd.concat([listing.contents for listing in listings], ignore_index=True)


def class_key(name: str) -> str:
    """Strip a name of what varies between files: case, `_` for a space, a last `.` or `.0`."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", " ".join(words))


def without_quote(text: str) -> str:
    """Take off the ' that our CSV files put before a text that looks like a formula."""
    return re.sub(r"^\s*'(?=\s*[-=+@]|[\t\r])", "", text)


def classes_of(samples: Sequence[Sample], where: Path | str, exact: bool = False) -> list[str]:
    """List the classes, each in its commonest spelling, in an order that no spelling changes.

    With `exact`, spellings that differ in more than outer spaces are different classes.
    """
    spellings = Counter(sample.names[0].strip() for sample in samples)
    by_key: dict[str, str] = {}
    for name in sorted(spellings, key=lambda name: (-spellings[name], name)):
        by_key.setdefault(name if exact else class_key(name), name)
    if len(by_key) < 2:
        found = f"only the class {listed(spellings)}" if spellings else "no labels"
        raise UserError(f"{where} has {found}. The labelled data needs at least two classes.")
    if len(by_key) > MAX_CLASSES:
        raise UserError(f"{where} has {len(by_key):,} classes, and the limit is {MAX_CLASSES:,}.")
    return [by_key[key] for key in sorted(by_key)]


def class_numbers(
    samples: Sequence[Sample], classes: Sequence[str], exact: bool = False
) -> list[int]:
    """Return each sample's place in `classes`, or UNKNOWN."""
    key_of = str.strip if exact else cache(class_key)
    numbers = {key_of(name): number for number, name in enumerate(classes)}
    keys = ([key_of(name) for name in sample.names] for sample in samples)
    return [next((numbers[key] for key in names if key in numbers), UNKNOWN) for names in keys]

"""`Sample` and `Listing`, which readers return, and the matching of classes by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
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
    a tuple for each sample, which is empty if it has no label. It holds the sample's cell in each
    label column, or the folders that may be its class, likeliest first. Messages call the data
    `where`.
    """

    ids: list[str | int]
    contents: Any
    names: list[tuple[str, ...]]
    groups: list[str] | None = None
    where: str = "the data"

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Listing":
        """Make a listing of samples that were read one by one."""
        ids, names = [x.id for x in samples], [x.names for x in samples]
        return cls(ids, [x.content for x in samples], names)

    def only(self, rows: Any) -> "Listing":
        """Return these of the samples."""

        def taken(values: Any) -> Any:
            return values.iloc[rows] if hasattr(values, "iloc") else [values[row] for row in rows]

        groups = self.groups and taken(self.groups)
        return Listing(taken(self.ids), taken(self.contents), taken(self.names), groups, self.where)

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
    """Normalise a name for matching: ignore case, `_` for a space, and a last `.` or `.0`."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", " ".join(words))


def without_quote(text: str) -> str:
    """Take off the ' that our CSV files put before a text that looks like a formula."""
    return re.sub(r"^\s*'(?=\s*[-=+@]|[\t\r])", "", text)


def classes_of(labels: Iterable[str], where: Path | str, exact: bool = False) -> list[str]:
    """List the classes, each in its commonest spelling, in an order that no spelling changes.

    With `exact`, spellings that differ in more than outer spaces are different classes.
    """
    spellings = Counter(label.strip() for label in labels)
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
    names: Iterable[tuple[str, ...]], classes: Sequence[str], exact: bool = False
) -> list[int]:
    """Number each sample by the first of its `names` that is among `classes`, or as UNKNOWN."""
    key_of = str.strip if exact else cache(class_key)
    numbers = {key_of(name): number for number, name in enumerate(classes)}
    keys = ([key_of(name) for name in row] for row in names)
    return [next((numbers[key] for key in row if key in numbers), UNKNOWN) for row in keys]

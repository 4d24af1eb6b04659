"""Samples as they come from any reader, and their classes, which are matched by name."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from wilds_icon.errors import UserError

MAX_CLASSES = 10_000
UNKNOWN = -1
SHOWN = 20


class Sample(NamedTuple):
    """`content` is, for example, an image's path or a text. `names` may hold its class, likeliest
    first.
    """

    id: str | int
    content: Any
    names: tuple[str, ...] = ()


class Listing(NamedTuple):
    """A domain's samples as they were read, in the user's order.

    `contents` has an entry for each sample; for a table of features it is a DataFrame. `names` has
    each sample's label as text, or nothing: the folders that may be its class, likeliest first; or
    its cell in the label column; or, with `label_columns`, its cell in each of those.
    """

    ids: list[str | int]
    contents: Any
    names: list[tuple[str, ...]]
    groups: list[str] | None = None

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Listing":
        ids, names = [x.id for x in samples], [x.names for x in samples]
        return cls(ids, [x.content for x in samples], names)


class Unlabelled(NamedTuple):
    """Contents in an order that depends on their content alone, with a hash of it all.

    So neither a layout nor a label can change what a run learns.
    """

    contents: Sequence[Any]
    digest: str

    @classmethod
    def of(cls, contents: Sequence[Any], digests: Iterable[bytes]) -> "Unlabelled":
        return cls(contents, hashlib.sha256(b"".join(digests)).hexdigest())


def class_key(name: str) -> str:
    """A name without what differs between domains: case, `_` for a space, a last `.` or `.0`."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", " ".join(words))


def without_quote(text: str) -> str:
    """Take off the ' that our CSV files put before a text that looks like a formula."""
    return re.sub(r"^\s*'(?=\s*[-=+@]|[\t\r])", "", text)


def classes_of(samples: Sequence[Sample], where: Path | str, exact: bool = False) -> list[str]:
    """S's classes, each in its commonest spelling, in an order that no spelling changes.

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
    """Each sample's place in `classes`, or UNKNOWN."""
    key_of = str.strip if exact else cache(class_key)
    numbers = {key_of(name): number for number, name in enumerate(classes)}
    keys = ([key_of(name) for name in sample.names] for sample in samples)
    return [next((numbers[key] for key in names if key in numbers), UNKNOWN) for names in keys]


def listed(items: Iterable[object]) -> str:
    """Join items for a message, and cut a long list short."""
    words = [str(item) for item in items]
    more = f" and {len(words) - SHOWN:,} more" if len(words) > SHOWN else ""
    return ", ".join(words[:SHOWN]) + more

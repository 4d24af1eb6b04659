"""Works out which level of folders holds the classes, and refuses to guess where it is unclear."""

import logging
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from wilds_icon.data.samples import class_key
from wilds_icon.errors import UserError, listed

Trail = tuple[str, ...]  # the folders on the way to an image
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
FILLER = r"(?:data)?sets?|data|images?|imgs?|splits?|folder|files"
SPLIT_WORD = re.compile(
    rf"({'|'.join(sorted(SPLITS))}|trainval|validate|evaluation|holdout|heldout|tests"
    rf"|pred|predict|prediction|unlabell?ed)(?:{FILLER})?"
)
logger = logging.getLogger(__name__)


def find_class_depth(folder: Path, trails: list[Trail], known: Collection[str]) -> int:
    """Count the wrappers above the class folders. Splits and sites in their place are refused.

    `known` has the names of the new data's folders.
    """
    depth = _wrapper_depth(trails)
    below: dict[str, list[Trail]] = defaultdict(list)
    for trail in trails:
        if len(trail) > depth:
            below[trail[depth]].append(trail[depth + 1 :])
    below = dict(sorted(below.items()))
    base = folder.joinpath(*trails[0][:depth])
    _refuse_splits(base, depth, below)
    _refuse_sites(base, depth, below, known)
    return depth


def _wrapper_depth(trails: list[Trail]) -> int:
    """Count the folders, such as `images/`, that hold all the images and have only subfolders."""
    depth, shortest = 0, min(map(len, trails))
    while depth + 1 < shortest and len({trail[depth] for trail in trails}) == 1:
        depth += 1
    return depth


def _subfolders(trails: list[Trail]) -> set[str]:
    """Name the folders below any wrappers, or none if more than stray images lie beside them."""
    nested = [trail for trail in trails if trail]
    if len(nested) < 0.9 * len(trails):
        return set()
    depth = _wrapper_depth(nested)
    return {trail[depth] for trail in nested}


def _inner_level(depth: int, below: dict[str, list[Trail]]) -> int | None:
    """Give the --class_level of the folders one step further down, if all have the same."""
    if not all(map(_subfolders, below.values())):
        return None
    wrappers = {_wrapper_depth([trail for trail in trails if trail]) for trails in below.values()}
    return depth + 2 + wrappers.pop() if len(wrappers) == 1 else None


def _splits_among(names: Collection[str]) -> list[str]:
    """Pick the names of splits: those that differ in a word such as train, and in little else.

    So seg_train and seg_test are splits, but train_station and test_tube are not.
    """
    if {name.lower() for name in names} <= SPLITS:
        return sorted(names)
    alike: dict[Trail, dict[str, Trail]] = defaultdict(dict)
    for name in names:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        words = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced))
        roles = tuple(match[1] for word in words if (match := SPLIT_WORD.fullmatch(word)))
        rest = (word for word in words if not re.fullmatch(f"{SPLIT_WORD.pattern}|{FILLER}", word))
        if roles:
            alike[tuple(rest)][name] = roles
    return sorted(name for group in alike.values() if len({*group.values()}) > 1 for name in group)


def _refuse_splits(base: Path, depth: int, below: dict[str, list[Trail]]) -> None:
    splits = _splits_among(below)
    with_classes = [name for name in splits if len(_subfolders(below[name])) > 1]
    if not splits or (len(splits) < len(below) and not with_classes):
        return
    message = f"{base} holds the splits {listed(splits)}, which are no classes. "
    if with_classes:
        message += f"Name those to learn from, one or more of: {_sources(base, with_classes)}. "
        if level := _inner_level(depth, below):
            message += f"To learn from them all, give --class_level {level}. "
    else:
        message += "Name a folder that has a folder for each class. "
    raise UserError(f"{message}If they really are classes, give --class_level {depth + 1}.")


def _refuse_sites(
    base: Path, depth: int, below: dict[str, list[Trail]], known: Collection[str]
) -> None:
    inner = [_subfolders(trails) for trails in below.values()]
    counts = Counter(key for names in inner for key in set(map(class_key, names)))
    recurring = {key for key, count in counts.items() if count > 1}
    largely = sum(counts[key] for key in recurring) > counts.total() / 2
    if not (all(inner) and len(recurring) > 1 and largely):
        return
    spellings = {class_key(name): name for name in sorted(set().union(*inner), reverse=True)}
    if len(_splits_among([spellings[key] for key in recurring])) == len(recurring):
        return
    seen = set(map(class_key, known))
    if len(seen & set(map(class_key, below))) > 1 and not seen & recurring:
        logger.info(
            "Note: the classes in %s are taken to be %s, as in the new data, and not the folders "
            "below those. --class_level chooses.",
            *(base, listed(below)),
        )
        return
    level = _inner_level(depth, below)
    raise UserError(
        f"{base} can be read in two ways. If the classes are {listed(below)}, give --class_level "
        f"{depth + 1}. If those are sites and the classes are {listed(sorted(spellings.values()))}"
        f", give {f'--class_level {level}' if level else _sources(base, below)}."
    )


def _sources(base: Path, names: Iterable[str]) -> str:
    return " ".join(f"--source {shlex.quote(str(base / name))}" for name in names)

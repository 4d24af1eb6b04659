"""Finds the images in a folder and the level of its class folders, and tells paths apart.

Where the level is unclear, the folder is refused with the flag to give. This loads no pandas.
"""

import logging
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from wilds_icon.data.samples import Sample, class_key
from wilds_icon.errors import UserError, listed

# Formats that Pillow cannot read are listed too, so that such files are reported, not skipped.
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif",
    ".jp2", ".ppm", ".pgm", ".heic", ".heif", ".dcm",
})  # fmt: skip
CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")
Folders = tuple[str, ...]  # the folders on the way to an image
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
FILLER = r"(?:data)?sets?|data|images?|imgs?|splits?|folder|files"
SPLIT_WORD = re.compile(
    rf"({'|'.join(sorted(SPLITS))}|trainval|validate|evaluation|holdout|heldout|tests"
    rf"|pred|predict|prediction|unlabell?ed)(?:{FILLER})?"
)
logger = logging.getLogger(__name__)


def is_path(data: Any) -> bool:
    """Say whether this is text or a path, and not data in memory."""
    return isinstance(data, str | PathLike)


def names_an_image(item: Any) -> bool:
    """Say whether this is a path with the suffix of an image."""
    return is_path(item) and Path(item).suffix.lower() in IMAGE_SUFFIXES


def suffix_of(path: Path) -> str:
    """Return the suffix that names a file's format: `.csv` for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def are_paths(data: Any) -> bool:
    """Say whether this is a list of folders or tables, and not one of samples."""
    return (
        isinstance(data, list | tuple)
        and len(data) > 0
        and all(is_path(each) and _is_folder_or_table(each) for each in data)
    )


def _is_folder_or_table(place: Any) -> bool:
    return not names_an_image(place) and (isinstance(place, PathLike) or _exists(place))


def _exists(text: str) -> bool:
    try:
        return bool(text.strip(". ")) and Path(text).exists()
    except (OSError, ValueError):  # too long for a path, so a text
        return False


def entries(folder: Path) -> list[Path]:
    """List a folder's content, without hidden files and what operating systems leave behind."""
    names = (name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    return [folder / name for name in sorted(names) if name.lower() not in CLUTTER]


def _files(
    folder: Path, without: Collection[Path], above: tuple[Path, ...] = (), omit: Path | None = None
) -> Iterator[tuple[Path, Path | None]]:
    """List the files below a folder, each with the path on its way that is in `without`, if any.

    Symbolic links are followed, except round in a circle.
    """
    inside = (*above, folder.resolve())
    for path in entries(folder):
        real = Path(os.path.realpath(path)) if path.is_symlink() else inside[-1] / path.name
        omitted = omit or (path if real in without else None)
        if not path.is_dir():
            yield path, omitted
        elif real not in inside:
            yield from _files(path, without, inside, omitted)


def find_images(folder: Path, without: Sequence[Path] = ()) -> list[Sample]:
    """List every image in and below a folder. Any folder on its path may be its class.

    The folders and files in `without` are left out where they lie strictly inside this one.
    """
    unwanted = {real for real in map(Path.resolve, without) if real not in folder.resolve().parents}
    samples, others, left_out = [], Counter[str](), Counter[Path]()
    for path, omitted in _files(folder, unwanted):
        is_image = path.suffix.lower() in IMAGE_SUFFIXES
        if omitted:
            left_out.update([omitted] * is_image)
        elif is_image:
            relative = path.relative_to(folder)
            samples.append(Sample(relative.as_posix(), path, relative.parts[:-1]))
        else:
            others[path.suffix or path.name] += 1
    passed_over = listed(f"{count} {suffix}" for suffix, count in others.most_common())
    if left_out and not samples:
        raise UserError(
            f"All the images in {folder} lie in {listed(left_out)}, which has another use in this "
            f"run. Give the labelled data, the new data and the run a folder each."
        )
    if not samples:
        raise UserError(
            f"There are no images in {folder}" + f", only {passed_over}" * bool(others) + "."
        )
    if left_out:
        logger.info(
            "Note: %s is read without %s (images: %d), which has another use in this run.",
            *(folder, listed(left_out), left_out.total()),
        )
    if others:
        logger.info("Note: these files in %s are not images: %s.", folder, passed_over)
    return samples


def find_labelled_images(
    folder: Path,
    *,
    level: int | None = None,
    without: Sequence[Path] = (),
    known: Collection[str] = (),
) -> list[Sample]:
    """Find the images in class folders, which may lie in a wrapper such as `images/`.

    `level` is 1 for FOLDER/CLASS and 2 for FOLDER/SITE/CLASS; without it, it is worked out.
    `known` has the names of the new data's folders, which can settle that.
    """
    samples = find_images(folder, without)
    parents = [sample.names for sample in samples]
    depth = _class_depth(folder, parents, known) if level is None else level - 1
    if loose := [sample.id for sample in samples if len(sample.names) <= depth]:
        example = folder.joinpath(*(depth * ["site"] if level else parents[0][:depth]), "cat/1.jpg")
        flag = f"With --class_level {level}, the" if level else "The"
        raise UserError(
            f"{flag} labelled data needs a folder for each class, as in {example}. These images "
            f"are in none: {listed(loose)}."
        )
    return [sample._replace(names=(sample.names[depth],)) for sample in samples]


def _class_depth(folder: Path, parents: list[Folders], known: Collection[str]) -> int:
    """Count the folders above the class folders. Refuse splits or sites that pass for classes.

    `parents` has the folders above each image. `known` has the names of the new data's folders.
    """
    depth = _wrapper_depth(parents)
    below: dict[str, list[Folders]] = defaultdict(list)
    for folders in parents:
        if len(folders) > depth:
            below[folders[depth]].append(folders[depth + 1 :])
    below = dict(sorted(below.items()))
    base = folder.joinpath(*parents[0][:depth])
    _refuse_splits(base, depth, below)
    _refuse_sites(base, depth, below, known)
    return depth


def _wrapper_depth(parents: list[Folders]) -> int:
    """Count the folders, such as `images/`, that hold all the images and have only subfolders."""
    depth, shortest = 0, min(map(len, parents))
    while depth + 1 < shortest and len({folders[depth] for folders in parents}) == 1:
        depth += 1
    return depth


def _subfolders(parents: list[Folders]) -> set[str]:
    """Name the subfolders below any wrappers, or none if over a tenth of the images have none."""
    nested = [folders for folders in parents if folders]
    if len(nested) < 0.9 * len(parents):
        return set()
    depth = _wrapper_depth(nested)
    return {folders[depth] for folders in nested}


def _inner_level(depth: int, below: dict[str, list[Folders]]) -> int | None:
    """Give the --class_level of the folders one step further down, if all have the same."""
    if not all(map(_subfolders, below.values())):
        return None
    wrappers = {
        _wrapper_depth([folders for folders in parents if folders]) for parents in below.values()
    }
    return depth + 2 + wrappers.pop() if len(wrappers) == 1 else None


def _splits_among(names: Collection[str]) -> list[str]:
    """Pick the names of splits: those that differ in a word such as train, and in little else.

    So seg_train and seg_test are splits, but train_station and test_tube are not.
    """
    if {name.lower() for name in names} <= SPLITS:
        return sorted(names)
    alike: dict[Folders, dict[str, Folders]] = defaultdict(dict)
    for name in names:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        words = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced))
        roles = tuple(match[1] for word in words if (match := SPLIT_WORD.fullmatch(word)))
        rest = (word for word in words if not re.fullmatch(f"{SPLIT_WORD.pattern}|{FILLER}", word))
        if roles:
            alike[tuple(rest)][name] = roles
    return sorted(name for group in alike.values() if len({*group.values()}) > 1 for name in group)


def _refuse_splits(base: Path, depth: int, below: dict[str, list[Folders]]) -> None:
    """Refuse folders such as train and test. `below` has the paths within each folder."""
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
    base: Path, depth: int, below: dict[str, list[Folders]], known: Collection[str]
) -> None:
    """Refuse folders that all have the same subfolders, since either may be the classes."""
    inner = [_subfolders(parents) for parents in below.values()]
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
            base,
            listed(below),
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

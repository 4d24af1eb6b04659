"""Finds the images in a folder, and the classes that its subfolders stand for."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from wilds_icon.data.readers.class_folders import find_class_depth
from wilds_icon.data.samples import Sample
from wilds_icon.errors import UserError, listed

# Formats that Pillow cannot read are listed too, so that such files are reported, not skipped.
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif",
    ".jp2", ".ppm", ".pgm", ".heic", ".heif", ".dcm",
})  # fmt: skip
CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")
logger = logging.getLogger(__name__)


def entries(folder: Path) -> list[Path]:
    """A folder's content, without hidden files and what systems leave behind."""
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
    trails = [sample.names for sample in samples]
    depth = find_class_depth(folder, trails, known) if level is None else level - 1
    if loose := [sample.id for sample in samples if len(sample.names) <= depth]:
        example = folder.joinpath(*(depth * ["site"] if level else trails[0][:depth]), "cat/1.jpg")
        flag = f"With --class_level {level}, the" if level else "The"
        raise UserError(
            f"{flag} labelled data needs a folder for each class, as in {example}. These images "
            f"are in none: {listed(loose)}."
        )
    return [sample._replace(names=(sample.names[depth],)) for sample in samples]


def is_path(data: Any) -> bool:
    return isinstance(data, str | PathLike)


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


def names_an_image(item: Any) -> bool:
    """Say whether this is a path with the suffix of an image."""
    return is_path(item) and Path(item).suffix.lower() in IMAGE_SUFFIXES

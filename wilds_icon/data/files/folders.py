"""Finds the images in a folder, and the classes that its subfolders stand for."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from wilds_icon.data.files.samples import Sample, listed
from wilds_icon.errors import UserError

# Formats that Pillow cannot read are listed too, so that such files are reported, not skipped.
IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif",
    ".jp2", ".ppm", ".pgm", ".heic", ".heif", ".dcm",
})  # fmt: skip
CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
logger = logging.getLogger(__name__)


def entries(folder: Path) -> list[Path]:
    """A folder's content, without hidden files and what systems leave behind."""
    names = (name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
    return [folder / name for name in sorted(names) if name.lower() not in CLUTTER]


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """List the files below a folder. Symbolic links are followed, except round in a circle."""
    inside = (*above, folder.resolve())
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in inside:
            yield from _files(path, inside)


def find_images(folder: Path) -> list[Sample]:
    """Every image in and below a folder. Any folder on its path may be its class."""
    samples, others = [], Counter[str]()
    for path in _files(folder):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            relative = path.relative_to(folder)
            samples.append(Sample(relative.as_posix(), path, relative.parts[:-1]))
        else:
            others[path.suffix or path.name] += 1
    passed_over = listed(f"{count} {suffix}" for suffix, count in others.most_common())
    if not samples:
        raise UserError(
            f"There are no images in {folder}" + f", only {passed_over}" * bool(others) + "."
        )
    if others:
        logger.info("Note: these files in %s are not images: %s.", folder, passed_over)
    return samples


def find_labelled_images(folder: Path) -> list[Sample]:
    """Find the images in class folders, which may lie in a wrapper such as `images/`."""
    samples, depth = find_images(folder), 0
    while len({sample.names[: depth + 1] for sample in samples}) == 1:
        if min(len(sample.names) for sample in samples) <= depth + 1:
            break
        depth += 1
    if loose := [sample.id for sample in samples if len(sample.names) <= depth]:
        raise UserError(
            f"S needs a folder for each class, as in {folder / 'cat' / '1.jpg'}. These images are "
            f"in none: {listed(loose)}."
        )
    found = sorted({sample.names[depth] for sample in samples})
    if {name.lower() for name in found} <= SPLITS:
        raise UserError(
            f"{folder} holds the splits {listed(found)}, which are no classes. Name the folder "
            f"that has a folder for each class, such as that of the training split."
        )
    return [sample._replace(names=(sample.names[depth],)) for sample in samples]

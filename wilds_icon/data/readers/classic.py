"""Finds a domain of Office-Home, VisDA-2017 or Office-31, in any of their usual layouts."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from wilds_icon.config.classic import DOMAINS
from wilds_icon.data.readers.folders import entries, find_images, find_labelled_images
from wilds_icon.data.samples import Sample, class_key
from wilds_icon.errors import UserError, as_user_error, listed

DEPTH = 3
logger = logging.getLogger(__name__)


def find_domain(root: Path, dataset: str, domain: str) -> list[Sample]:
    """List a domain's images: those of its list file if it has one, or else its folder's."""
    names = DOMAINS[dataset][domain]
    folders, lists = _look_for({_plain(name) for name in names}, root)
    if len(folders) > 1:
        raise UserError(f"{domain} is in both {folders[0]} and {folders[1]}. Give the right DIR.")
    folder = folders[0] if folders else None
    if lists:
        logger.info("%s: the images listed in %s.", domain, lists[0])
        return _read_list(lists[0], folder, root)
    if folder is None:
        raise missing_domain(root, dataset, domain)
    logger.info("%s: the images in %s.", domain, folder)
    return find_labelled_images(folder)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def missing_domain(root: Path, dataset: str, domain: str) -> UserError:
    """Make the error for a domain that cannot be found, which says where it should be."""
    name = DOMAINS[dataset][domain][0]
    return UserError(
        f"{dataset}'s domain {domain} is not in or just below {root.resolve()}. It is not "
        f"downloaded for you. The layouts are {name}/CLASS/*.jpg and "
        f"{name}/images/CLASS/*.jpg, in any case, with or without a list "
        f"image_list/{name}.txt, {name}_list.txt or {name}/image_list.txt."
    )


def _look_for(names: set[str], root: Path) -> tuple[list[Path], list[Path]]:
    """Find the domain's folders and list files, at the first level that has either."""
    level = [root] if root.is_dir() else []
    for _ in range(DEPTH):
        found = [path for folder in level for path in entries(folder)]
        level = [path for path in found if path.is_dir()]
        folders = list(
            {path.resolve(): path for path in level if _plain(path.name) in names}.values()
        )
        beside = [path for place in level if place.name == "image_list" for path in entries(place)]
        lists = [
            path
            for path in [*beside, *found]
            if path.suffix == ".txt" and _plain(path.stem).removesuffix("list") in names
        ]
        if folders:
            own = folders[0] / "image_list.txt"
            return folders, [*lists, *([own] if own.is_file() else [])]
        if lists:  # its images may lie deeper, or anywhere
            deeper = (path for place in level for path in entries(place))
            return [path for path in deeper if path.is_dir() and _plain(path.name) in names], lists
    return [], []


def _read_list(path: Path, folder: Path | None, root: Path) -> list[Sample]:
    """Read a list of images. An image's class is its folder, which the list's numbers check."""
    local = {
        _tail(Path(image.content)): Path(image.content)
        for image in (find_images(folder) if folder else ())
    }
    samples, missing, numbering = [], [], set()
    for entry, number in _lines(path):
        elsewhere = (base / entry for base in (root, path.parent, path.parent.parent))
        image = local.get(_tail(entry)) or next(filter(Path.is_file, elsewhere), None)
        if image is None:
            missing.append(entry)
            continue
        name = image.relative_to(folder) if folder and image.is_relative_to(folder) else entry
        samples.append(Sample(name.as_posix(), image, (image.parent.name,)))
        numbering.add((number, class_key(image.parent.name)))
    if missing:
        raise UserError(f"{path} lists images that are not in {folder or root}: {listed(missing)}.")
    if not samples:
        raise UserError(f"{path} lists no images.")
    if any(len(set(column)) != len(numbering) for column in zip(*numbering, strict=True)):
        raise UserError(
            f"The labels in {path} do not follow the images' folders, so classes cannot be matched "
            f"by name. Put each image in its class's folder."
        )
    return sorted(samples)


def _tail(path: Path | PurePosixPath) -> tuple[str, str]:
    """Return an image's class and file name, which are the same on any machine."""
    return class_key(path.parent.name), path.name


def _lines(path: Path) -> Iterator[tuple[PurePosixPath, int]]:
    with as_user_error(f"Cannot read {path}"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    for number, line in enumerate(lines, 1):
        if match := re.fullmatch(r"\s*(\S.*?)\s+(\d+)\s*", line):
            yield PurePosixPath(match[1].replace("\\", "/")), int(match[2])
        elif line.strip():
            raise UserError(f"Line {number} of {path} is not a path and a label: {line[:200]}")

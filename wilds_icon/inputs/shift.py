"""From samples to what training sees. T's labels are split off here, for scoring alone."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wilds_icon.errors import UserError, require_path
from wilds_icon.inputs.folders import IMAGE_SUFFIXES, find_images, find_labelled_images
from wilds_icon.inputs.images import check_images, file_digest
from wilds_icon.inputs.samples import (
    UNKNOWN,
    Sample,
    Unlabelled,
    class_numbers,
    classes_of,
    some,
)
from wilds_icon.inputs.tables import read_texts

logger = logging.getLogger(__name__)


class Shift(NamedTuple):
    """All that training sees. `labels` are S's, as places in `classes`."""

    classes: list[str]
    source: Unlabelled
    labels: np.ndarray
    target: Unlabelled

    @property
    def digest(self) -> str:
        contents = f"{self.source.digest} {self.target.digest}".encode()
        return hashlib.sha256(contents + self.labels.tobytes()).hexdigest()


class Answers(NamedTuple):
    """T's ids in the user's order, the row of `Shift.target` for each, and any labels, by row."""

    ids: list[str | int]
    rows: np.ndarray
    labels: np.ndarray


def read_samples(
    path: Path, text_column: str, label_column: str | None, *, labelled: bool
) -> list[Sample]:
    """A folder of images or a table of texts. One image will do where labels are not needed."""
    require_path(path)
    if path.is_dir():
        return find_labelled_images(path) if labelled else find_images(path)
    if path.suffix.lower() in IMAGE_SUFFIXES and not labelled:
        return [Sample(path.name, path)]
    return read_texts(path, text_column, label_column, labelled=labelled)


def require_readable(samples: Sequence[Sample]) -> None:
    paths = [sample.content for sample in samples if isinstance(sample.content, Path)]
    if faults := check_images(list(dict.fromkeys(paths))):
        raise UserError(f"These images cannot be read. Replace or remove: {'; '.join(faults)}.")


def arrange(samples: Sequence[Sample], ties: Sequence[int] = ()) -> tuple[Unlabelled, np.ndarray]:
    """The contents in their own order, and the sample that each row came from.

    Texts go by length first, so that a batch of neighbours needs little padding.
    """
    keys = [
        (0, file_digest(it))
        if isinstance(it, Path)
        else (len(it), hashlib.sha256(it.encode(errors="replace")).digest())
        for _, it, _ in samples
    ]
    order = sorted(range(len(samples)), key=lambda i: (keys[i], ties[i] if ties else 0))
    contents = Unlabelled.of([samples[i].content for i in order], (keys[i][1] for i in order))
    return contents, np.array(order)


def prepare(
    source: Sequence[Sample], target: Sequence[Sample], where: Path
) -> tuple[Shift, Answers]:
    """Check both domains, and match T's classes to S's. `where` names S in a message."""
    if isinstance(source[0].content, Path) != isinstance(target[0].content, Path):
        raise UserError("S and T must both be folders of images, or both tables of text.")
    classes = classes_of(source, where)
    require_readable([*source, *target])
    labels, answers = class_numbers(source, classes), np.array(class_numbers(target, classes))
    if 0 < (unknown := np.flatnonzero(answers == UNKNOWN)).size < len(target):
        names = sorted({"/".join(target[i].names) or "(none)" for i in unknown.tolist()})
        logger.info(
            "Note: %d samples of T are not scored, as S has no class: %s.",
            unknown.size,
            some(names),
        )
    (sources, source_order), (targets, order) = arrange(source, labels), arrange(target)
    shift = Shift(classes, sources, np.array(labels)[source_order], targets)
    return shift, Answers([sample.id for sample in target], order.argsort(), answers[order])

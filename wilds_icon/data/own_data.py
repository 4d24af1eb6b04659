"""Checks and orders the samples of a user's S and T. T's labels are split off here, for scoring."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wilds_icon.data.files.samples import (
    UNKNOWN,
    Sample,
    Unlabelled,
    class_numbers,
    classes_of,
    listed,
)
from wilds_icon.data.modalities import modality_of
from wilds_icon.data.modalities.base import Modality
from wilds_icon.errors import UserError, require_path

logger = logging.getLogger(__name__)


class OwnData(NamedTuple):
    """What a `Shift` is built from once the backbone is known. `labels` are places in `classes`."""

    modality: Modality
    classes: list[str]
    source: Unlabelled
    labels: np.ndarray
    target: Unlabelled

    @property
    def digest(self) -> str:
        contents = f"{self.source.digest} {self.target.digest}".encode()
        return hashlib.sha256(contents + self.labels.tobytes()).hexdigest()


class Answers(NamedTuple):
    """T's ids in the user's order, the row of `OwnData.target` for each, and any labels, by row."""

    ids: list[str | int]
    rows: np.ndarray
    labels: np.ndarray


def read_own_data(
    source: Path, target: Path, text_column: str, label_column: str
) -> tuple[OwnData, Answers]:
    """Read S and T from the user's paths, which must be of one kind."""
    samples = []
    for path, labelled in ((source, True), (target, False)):
        require_path(path)
        samples.append(modality_of(path).read(path, text_column, label_column, labelled=labelled))
    modality, other = modality_of(source), modality_of(target)
    if modality is not other:
        raise UserError(
            f"S is {modality.form}, and T is {other.form}. They must be of one kind: for example, "
            f"both be folders of images, or both tables of text."
        )
    return prepare(modality, samples[0], samples[1], source)


def arrange(
    modality: Modality, samples: Sequence[Sample], ties: Sequence[int] = ()
) -> tuple[Unlabelled, np.ndarray]:
    """Put the contents in the order of their fingerprints, and say which sample each row was."""
    keys = [modality.fingerprint(sample.content) for sample in samples]
    order = sorted(range(len(samples)), key=lambda i: (keys[i], ties[i] if ties else 0))
    contents = Unlabelled.of([samples[i].content for i in order], (keys[i][1] for i in order))
    return contents, np.array(order)


def prepare(
    modality: Modality, source: Sequence[Sample], target: Sequence[Sample], where: Path
) -> tuple[OwnData, Answers]:
    """Check both domains, and match T's classes to S's. `where` names S in a message."""
    classes = classes_of(source, where)
    modality.check([sample.content for sample in (*source, *target)])
    labels, answers = class_numbers(source, classes), np.array(class_numbers(target, classes))
    if 0 < (unknown := np.flatnonzero(answers == UNKNOWN)).size < len(target):
        names = listed(sorted({"/".join(target[i].names) or "(none)" for i in unknown.tolist()}))
        logger.info(
            "Note: %d samples of T are not scored, as S has no class: %s.", unknown.size, names
        )
    sources, source_order = arrange(modality, source, labels)
    targets, order = arrange(modality, target)
    data = OwnData(modality, classes, sources, np.array(labels)[source_order], targets)
    return data, Answers([sample.id for sample in target], order.argsort(), answers[order])

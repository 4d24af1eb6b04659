"""Checks and orders the samples of a user's S and T. T's labels are split off here, for scoring."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wilds_icon.data.files.samples import Listing, Sample, Unlabelled, class_key, listed
from wilds_icon.data.given_labels import encode_given
from wilds_icon.data.labels import Coding, find_coding, has_label, without
from wilds_icon.data.modalities.base import Description, Modality
from wilds_icon.errors import UserError
from wilds_icon.models.tables import needs_float64
from wilds_icon.settings.reading import Reading

logger = logging.getLogger(__name__)


class OwnData(NamedTuple):
    """What a `Shift` is built from once the backbone is known. data/labels.py explains `labels`.

    `description` is what the modality found out about the data, and is saved with the model.
    `groups` number S's rows. `given` has the labels that the user handed over for rows of T.
    """

    modality: Modality
    classes: list[str]
    source: Unlabelled
    labels: np.ndarray
    target: Unlabelled
    task: str = "classification"
    description: Description = {}  # noqa: RUF012
    groups: np.ndarray | None = None
    given: np.ndarray | None = None

    @property
    def digest(self) -> str:
        contents = f"{self.source.digest} {self.target.digest}".encode()
        arrays = (x for x in (self.labels, self.groups, self.given) if x is not None)
        stored = (x.astype(np.float32) if x.dtype.kind == "f" else x for x in arrays)
        return hashlib.sha256(contents + b"".join(x.tobytes() for x in stored)).hexdigest()


class Answers(NamedTuple):
    """T's ids in the user's order, the row of `OwnData.target` for each, and any labels, by row."""

    ids: list[str | int]
    rows: np.ndarray
    labels: np.ndarray


class Domains(NamedTuple):
    """S and T as they were read, what messages call them, and the labels handed over for T."""

    modality: Modality
    source: Listing
    target: Listing
    places: tuple[str, str]
    given: Listing | None = None


def arrange(
    modality: Modality, contents: Sequence[Any], ties: np.ndarray | None = None
) -> tuple[Unlabelled, np.ndarray, list[bytes]]:
    """Put the contents in the order of their fingerprints.

    Return them, which sample each row was, and each row's hash. `ties` order equal contents.
    """
    keys = [modality.fingerprint(content) for content in contents]
    later = [0] * len(keys) if ties is None else ties.tolist()
    order = sorted(range(len(keys)), key=lambda i: (keys[i], later[i]))
    hashes = [keys[i][1] for i in order]
    return Unlabelled.of([contents[i] for i in order], hashes), np.array(order, int), hashes


def prepare(
    modality: Modality, source: Sequence[Sample], target: Sequence[Sample], where: Path
) -> tuple[OwnData, Answers]:
    """Check samples that have a class each, and match T's classes to S's. `where` names S."""
    domains = Domains(modality, Listing.of(source), Listing.of(target), (str(where), "T"))
    return prepare_domains(domains, Reading(task="classification"))


def prepare_domains(
    domains: Domains, reading: Reading, stored: Description | None = None
) -> tuple[OwnData, Answers]:
    """Check both domains, and encode their labels. `stored` describes the user's own model."""
    coding = find_coding(domains.source.names, reading, domains.places[0])
    labels = coding.encode(domains.source.names, domains.places[0])
    given = None if domains.given is None else encode_given(domains.given, domains.target, coding)
    answers = _answers(coding, domains.target, domains.places[1])
    return prepare_encoded(domains, coding, labels, answers, given, stored)


def prepare_encoded(
    domains: Domains,
    coding: Coding,
    labels: np.ndarray,
    answers: np.ndarray,
    given: np.ndarray | None,
    stored: Description | None = None,
) -> tuple[OwnData, Answers]:
    """Convert, check and order both domains, whose labels are already arrays."""
    modality, reading = domains.modality, coding.reading
    if coding.task == "regression" and not needs_float64(labels):
        labels, answers = labels.astype(np.float32), answers.astype(np.float32)
        given = None if given is None else given.astype(np.float32)
    kept = _labelled_rows(labels, domains.places[0])
    if reading.group_column and domains.source.groups is None:
        raise UserError(
            f"{domains.places[0]} has no column {reading.group_column}, for the groups."
        )
    raw = [domains.source.contents, domains.target.contents]
    if modality.name == "table":
        raw[0] = _without_the_labels(raw[0], coding, labels)
    description = modality.survey(raw[0], raw[1], reading, domains.places[0], stored or {})
    source, target = (
        modality.convert(contents, description, reading, domain, place)
        for contents, domain, place in zip(raw, ("source", "target"), domains.places, strict=True)
    )
    source, labels = [source[row] for row in kept.tolist()], labels[kept]
    _check(modality, source, target)
    sources, source_order, source_hashes = arrange(modality, source, np.nan_to_num(labels))
    targets, order, hashes = arrange(modality, target)
    _note_shared(source_hashes, hashes)

    groups, answers = None, answers[order]
    if domains.source.groups is not None:
        groups = _group_numbers([domains.source.groups[row] for row in kept[source_order]])
    if given is not None:
        given = given[order]
        taught = {hashes[row] for row in np.flatnonzero(has_label(given))}
        answers = without(answers, np.array([key in taught for key in hashes]))
    description = json.loads(json.dumps(description))
    data = OwnData(modality, coding.classes, sources, labels[source_order], targets, coding.task)
    data = data._replace(description=description, groups=groups, given=given)
    return data, Answers(domains.target.ids, order.argsort(), answers)


def _without_the_labels(features: Any, coding: Coding, labels: np.ndarray) -> Any:
    """Leave out a column that only repeats S's labels, or T's would reach the model through it."""
    from wilds_icon.data.files.cells import texts_of

    def repeats(column: Any, rows: np.ndarray) -> bool:
        cells = texts_of(column.iloc[rows])
        if coding.task == "classification":
            return all(map(_same_name, cells, (coding.classes[x] for x in labels[rows])))
        try:
            numbers = np.array(cells, labels.dtype)
        except ValueError:
            return False
        return bool((numbers[:, None] == labels[rows].reshape(len(rows), -1)).all(0).any())

    rows = np.flatnonzero(has_label(labels))
    copies = [name for name, x in features.items() if repeats(x, rows[:5]) and repeats(x, rows)]
    if not copies or len(copies) == features.shape[1]:
        return features
    logger.info("Note: the column %s repeats the labels, so it is no feature.", listed(copies))
    return features.drop(columns=copies)


def _same_name(first: str, second: str) -> bool:
    return class_key(first) == class_key(second)


def _check(modality: Modality, *domains: Sequence[Any]) -> None:
    """Check each domain's contents, and name what is wrong with both in one message."""
    faults = []
    for contents in domains:
        try:
            modality.check(contents)
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(" ".join(dict.fromkeys(faults)))


def _labelled_rows(labels: np.ndarray, where: str) -> np.ndarray:
    kept = np.flatnonzero(has_label(labels))
    if len(kept) < 2:
        raise UserError(f"{where} has {len(kept)} samples with a label, and needs at least two.")
    if missing := len(labels) - len(kept):
        logger.info("Note: %d samples of %s have no label, and are left out.", missing, where)
    return kept


def _answers(coding: Coding, target: Listing, where: str) -> np.ndarray:
    """Encode the labels that lie in T, which only score. Those that cannot are pointed out."""
    try:
        answers = coding.encode(target.names, where)
    except UserError as error:
        logger.info("Note: the new data is not scored. %s", error)
        return coding.encode([()] * len(target.names), where)
    unknown = np.flatnonzero(~has_label(answers)).tolist()
    names = sorted({"/".join(target.names[row]) or "(none)" for row in unknown})
    if coding.task != "classification" or not unknown:
        return answers
    if len(unknown) < len(answers):
        logger.info(
            "Note: %d samples of T are not scored, as S has no class: %s.",
            len(unknown), listed(names),
        )  # fmt: skip
    elif any(target.names):
        logger.info(
            "Note: the new data is not scored, as none of its labels or folders (%s) is a class of "
            "the labelled data (%s). If they mean the same, give them the same names.",
            listed(names), listed(coding.classes),
        )  # fmt: skip
    return answers


def _note_shared(source: Sequence[bytes], target: Sequence[bytes]) -> None:
    labelled = set(source)
    if shared := sum(key in labelled for key in target):
        logger.info(
            "Note: %d of the %d new samples are also in the labelled data, with the same content. "
            "That flatters any score on the new data.",
            shared, len(target),
        )  # fmt: skip


def _group_numbers(names: Sequence[str]) -> np.ndarray:
    """Number the groups as they first appear. A row without a group is one of its own."""
    numbers: dict[str | int, int] = {}
    keys = (name.strip() or row for row, name in enumerate(names))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

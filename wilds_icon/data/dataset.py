"""`Dataset`: a user's samples, checked and put in order, with their modality and their task.

Labels that merely lie in the new data never enter a `Dataset`. `hidden_labels` returns them apart,
for scoring.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from wilds_icon.data.labels import LabelEncoder, has_label, needs_float64, without_labels
from wilds_icon.data.modality import Description, Modality
from wilds_icon.data.samples import Listing
from wilds_icon.errors import UserError, listed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Samples in an order that depends on their content alone, so no layout changes a result.

    `ids` are in the user's order, and `rows` has the row of each. All else is in the order of the
    rows. `description` is what the modality found out about the data, and is saved with the model.
    data/labels.py explains `labels`; those of new data are only the ones that the user handed over.

    `features` are the frozen backbone's, (views, rows, width), if they are known already. With
    `is_drawn`, the rows are made up from a summary, and stand in for the labelled data.
    """

    modality: Modality
    task: str
    classes: list[str]
    description: Description
    ids: list[str | int]
    rows: np.ndarray
    contents: Sequence[Any]
    hashes: list[bytes] = field(repr=False)
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    features: Any = field(default=None, repr=False)
    is_drawn: bool = False

    @classmethod
    def arranged(
        cls,
        modality: Modality,
        task: str,
        classes: list[str],
        description: Description,
        ids: list[str | int],
        contents: Sequence[Any],
        ties: np.ndarray | None = None,
    ) -> Self:
        """Sort converted contents by their fingerprints. `ties` order those that are equal."""
        keys = [modality.fingerprint(content) for content in contents]
        later = [0] * len(keys) if ties is None else ties.tolist()
        order = sorted(range(len(keys)), key=lambda i: (keys[i], later[i]))
        in_order, hashes = [contents[i] for i in order], [keys[i][1] for i in order]
        rows = np.array(order, int).argsort()
        return cls(modality, task, classes, description, ids, rows, in_order, hashes)

    def __len__(self) -> int:
        return len(self.contents)

    @property
    def digest(self) -> str:
        """A hash of all the contents."""
        return hashlib.sha256(b"".join(self.hashes)).hexdigest()

    @property
    def known_labels(self) -> np.ndarray:
        """The labels of data that has them."""
        assert self.labels is not None
        return self.labels

    def in_row_order(self, values: np.ndarray) -> np.ndarray:
        """Sort an array that is in the user's order as the rows are."""
        return values[self.rows.argsort()]


def build_datasets(
    modality: Modality,
    encoder: LabelEncoder,
    labelled: Listing,
    labels: np.ndarray,
    new: Listing | None,
    given: np.ndarray | None,
    earlier: Description,
) -> tuple[Dataset, Dataset | None]:
    """Convert, check and order the labelled data and any new data.

    `given` has the labels that the user handed over for the new data. `earlier` describes the model
    that the run starts from, if that is one of ours.
    """
    options, where = encoder.options, labelled.where
    if encoder.task == "regression" and not needs_float64(labels):
        labels = labels.astype(np.float32)
    kept = _labelled_rows(labels, where)
    if options.group_column and labelled.groups is None:
        raise UserError(f"{where} has no column {options.group_column}, for the groups.")
    raw = modality.without_leaks(labelled.contents, labels, encoder)
    found = modality.survey(raw, raw if new is None else new.contents, options, where, earlier)
    converted = modality.convert(raw, found, options, "source", where)
    contents, labels = [converted[row] for row in kept.tolist()], labels[kept]
    others = [modality.convert(new.contents, found, options, "target", new.where)] if new else []
    _check(modality, contents, *others)

    about = modality, encoder.task, encoder.classes, json.loads(json.dumps(found))
    ids = [labelled.ids[row] for row in kept.tolist()]
    first = Dataset.arranged(*about, ids, contents, ties=np.nan_to_num(labels))
    first = replace(first, labels=first.in_row_order(labels))
    if labelled.groups is not None:
        groups = [labelled.groups[row] for row in first.in_row_order(kept)]
        first = replace(first, groups=_group_numbers(groups))
    if new is None:
        return first, None
    second = Dataset.arranged(*about, new.ids, others[0])
    _note_shared(first.hashes, second.hashes)
    if given is not None:
        second = replace(second, labels=second.in_row_order(given.astype(labels.dtype)))
    return first, second


def hidden_labels(listing: Listing, encoder: LabelEncoder, new: Dataset, kind: Any) -> np.ndarray:
    """Encode the labels that lie in the new data, by row and as this `kind`. They only score.

    A sample whose label was handed over has none here, and nor have its copies.
    """
    labels = new.in_row_order(_encoded(listing, encoder).astype(kind))
    if new.labels is None:
        return labels
    taught = {new.hashes[row] for row in np.flatnonzero(has_label(new.labels))}
    return without_labels(labels, np.array([key in taught for key in new.hashes]))


def digest_of_both(labelled: Dataset, new: Dataset) -> str:
    """Hash all that a run learns from. A stored run knows its data by this."""
    arrays = (x for x in (labelled.labels, labelled.groups, new.labels) if x is not None)
    stored = (x.astype(np.float32) if x.dtype.kind == "f" else x for x in arrays)
    contents = f"{labelled.digest} {new.digest}".encode()
    return hashlib.sha256(contents + b"".join(x.tobytes() for x in stored)).hexdigest()


def digest_with_model(new: Dataset, weights: np.ndarray) -> str:
    """Hash what a run without labelled data learns from: the new data, and a model's weights."""
    arrays = (x.tobytes() for x in (weights, new.labels) if x is not None)
    return hashlib.sha256(new.digest.encode() + b"".join(arrays)).hexdigest()


def _check(modality: Modality, *domains: Sequence[Any]) -> None:
    """Check each data set's contents, and name what is wrong with all in one message."""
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


def _encoded(new: Listing, encoder: LabelEncoder) -> np.ndarray:
    """Encode the new data's labels, and point out those that cannot be scored."""
    try:
        labels = encoder.encode(new.names, new.where)
    except UserError as error:
        logger.info("Note: the new data is not scored. %s", error)
        return encoder.encode([()] * len(new.names), new.where)
    unknown = np.flatnonzero(~has_label(labels)).tolist()
    names = sorted({"/".join(new.names[row]) or "(none)" for row in unknown})
    if encoder.task != "classification" or not unknown:
        return labels
    if len(unknown) < len(labels):
        logger.info(
            "Note: %d new samples are not scored, as your labelled data has no class: %s.",
            len(unknown), listed(names),
        )  # fmt: skip
    elif any(new.names):
        logger.info(
            "Note: the new data is not scored, as none of its labels or folders (%s) is a class of "
            "the labelled data (%s). If they mean the same, give them the same names.",
            listed(names), listed(encoder.classes),
        )  # fmt: skip
    return labels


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

"""Chooses the rows of S that training leaves alone. Every class keeps a sample to train on."""

import logging

import numpy as np

logger = logging.getLogger(__name__)


def hold_out(
    classes: np.ndarray, share: float, seed: int, *, stratify: bool, groups: np.ndarray | None
) -> np.ndarray:
    """Return about this share of the rows, sorted. Rows of one group stay together."""
    rng, wanted = np.random.default_rng(seed), int(np.ceil(share * len(classes)))
    wanted = min(wanted, len(classes) - 2)  # BatchNorm needs two samples
    if groups is not None:
        return _whole_groups(classes, groups, wanted, rng)
    order = rng.permutation(len(classes))
    spare = np.delete(order, np.unique(classes[order], return_index=True)[1])
    if stratify:
        # The n-th sample of a class of size m comes at about n / m, so each class keeps pace.
        spare = spare[np.argsort(classes[spare], kind="stable")]
        own, counts = classes[spare], np.bincount(classes)
        ranks = np.arange(len(spare)) - np.searchsorted(own, own)
        spare = spare[np.argsort((ranks + rng.random(len(counts))[own]) / counts[own])]
    return np.sort(spare[:wanted])


def _whole_groups(
    classes: np.ndarray, groups: np.ndarray, wanted: int, rng: np.random.Generator
) -> np.ndarray:
    """Take groups at random while each brings the count nearer. If none does, take the smallest."""
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    left, taken = np.bincount(classes), list[int]()

    def can_go(rows: np.ndarray) -> bool:
        own, counts = np.unique(classes[rows], return_counts=True)
        return bool((counts < left[own]).all()) and len(taken) + len(rows) <= len(classes) - 2

    for number in rng.permutation(len(members)):
        rows = members[number]
        if len(rows) < 2 * (wanted - len(taken)) and can_go(rows):
            np.subtract.at(left, classes[rows], 1)
            taken += rows.tolist()
    if wanted and not taken:
        taken = min((rows.tolist() for rows in members if can_go(rows)), key=len, default=[])
        if not taken:
            logger.info("Note: nothing is held out, as each group holds the whole of some class.")
    return np.sort(np.array(taken, int))

"""The shifts on which `adapt` is measured: two places, and perhaps a change that we make to them.

Whole data sets are held out. No default and no rule was chosen on those.
"""

from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import hard_tables
import numpy as np
import pandas as pd
from places_data import (
    ADMISSIONS,
    BATCHES,
    DATA_SETS,
    HOSPITALS,
    LANGUAGES,
    SCALES,
    Place,
    load_place,
)
from sklearn.feature_selection import f_classif

Pair = tuple[Place, Place]
HELD_OUT_DATA = ("aerial", "tissue", "instruments", "diabetes", "electricity")


def _shuffled(place: Place) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(place.labels))


def imbalanced(old: Place, new: Place) -> Pair:
    """The new data's classes shrink evenly, in a random order, from the whole of one to a tenth."""
    counts = np.bincount(new.labels)
    present = np.random.default_rng(0).permutation(np.flatnonzero(counts))
    sizes = np.geomspace(1, 0.1, len(present)) * counts[present].min()
    rows = _shuffled(new)
    kept = [rows[new.labels[rows] == c][: round(n)] for c, n in zip(present, sizes, strict=True)]
    return old, new.only(np.sort(np.concatenate(kept)))


def mostly_positive(old: Place, new: Place) -> Pair:
    """The new data keeps a tenth of its first class."""
    is_kept = np.random.default_rng(0).random(len(new.labels)) < 0.1
    return old, new.only((new.labels != 0) | is_kept)


def missing(old: Place, new: Place) -> Pair:
    """The new data lacks every other class."""
    return old, new.only(new.labels % 2 == 0)


def small(old: Place, new: Place) -> Pair:
    return old, new.only(np.sort(_shuffled(new)[:150]))


def halves(old: Place, _: Place) -> Pair:
    """No shift: random halves of one place."""
    rows = _shuffled(old)
    return old.only(np.sort(rows[::2])), old.only(np.sort(rows[1::2]))


def high_or_low(*pair: Place) -> Pair:
    old, new = (it._replace(labels=it.labels // 5, names=None) for it in pair)
    return old, new


def odd_or_even(*pair: Place) -> Pair:
    old, new = (it._replace(labels=it.labels % 2, names=None) for it in pair)
    return old, new


def four_stars_up(old: Place, new: Place) -> Pair:
    """Reviews with stars become negative or positive. Those with three are left out."""
    new = new.only(new.labels != 2)
    return old, new._replace(labels=(new.labels > 2).astype(int))


def lopsided(old: Place, new: Place) -> Pair:
    """Only the shares shift: halves of one place, whose classes are up to 10 to 1 in the second."""
    pair = halves(old, new)
    return imbalanced(*(high_or_low(*pair) if old.labels.max() == 9 else pair))


def _telling_columns(place: Place) -> list[str]:
    """List a table's columns of many different numbers, those that tell most of the label first."""
    numbers = place.features.select_dtypes("number")
    numbers = numbers.loc[:, (numbers.nunique() > 12) & (numbers.notna().mean() > 0.9)]
    strength = f_classif(numbers.fillna(numbers.median()), place.labels)[0]
    return numbers.columns[np.argsort(-strength)].tolist()


def _split(place: Place, rank: int, *, upwards: bool) -> Pair:
    """Other people: the two places lie on the two sides of a column's median."""
    column = place.features[_telling_columns(place)[rank]]
    is_new = (column > column.median()).to_numpy() == upwards
    return place.only(~is_new), place.only(is_new)


def split_1(old: Place, _: Place) -> Pair:
    return _split(old, 0, upwards=True)


def split_2(old: Place, _: Place) -> Pair:
    return _split(old, 1, upwards=False)


def split_3(old: Place, _: Place) -> Pair:
    return _split(old, 2, upwards=True)


def tilted(old: Place, _: Place) -> Pair:
    """Other people, who overlap with the old: a row is likelier to be new if a column is high."""
    rank = old.features[_telling_columns(old)[0]].rank(pct=True).fillna(0.5).to_numpy()
    is_new = np.random.default_rng(0).random(len(rank)) < 0.05 + 0.9 * rank
    return old.only(~is_new), old.only(is_new)


def _in_other_units(place: Place, factors: list[float]) -> Pair:
    old, new = halves(place, place)
    columns = zip(_telling_columns(place), factors, strict=False)
    changed = new.features.assign(**{name: new.features[name] * x for name, x in columns})
    return old, new._replace(features=changed)


def one_unit(old: Place, _: Place) -> Pair:
    return _in_other_units(old, [2.54])


def three_units(old: Place, _: Place) -> Pair:
    return _in_other_units(old, [0.001, 18.0, 0.4536])


def _drifted(place: Place, rows: slice) -> Pair:
    """Another instrument: in these new rows, each column of numbers has its own gain and offset."""
    old, new = halves(place, place)
    rng, table = np.random.default_rng(0), new.features.copy()
    for name in _telling_columns(place):
        cells, gain, offset = table[name].to_numpy(float, copy=True), *rng.uniform(0.5, 1.5, 2)
        cells[rows] = cells[rows] * (1 + gain / 2) + offset * old.features[name].std()
        table[name] = cells
    return old, new._replace(features=table)


def drifted(old: Place, _: Place) -> Pair:
    return _drifted(old, slice(None))


def mixed(old: Place, _: Place) -> Pair:
    """Half of the new rows are from the old instrument, and half from another."""
    return _drifted(old, slice(None, None, 2))


class Shift(NamedTuple):
    """Two places and a change to them, or the name of one of the hard tables."""

    source: str
    target: str = ""
    change: Callable[[Place, Place], Pair] | None = None

    @property
    def name(self) -> str:
        return "-".join(filter(None, [*self[:2], self.change and self.change.__name__]))

    @property
    def data_set(self) -> str:
        return DATA_SETS.get(self.target.partition("@")[0], "hard tables")

    @property
    def is_held_out(self) -> bool:
        return self.data_set in HELD_OUT_DATA


def _made_from(place: str) -> list[Shift]:
    changes = halves, lopsided, split_1, split_2, split_3, tilted, one_unit, three_units
    return [Shift(place, place, change) for change in (*changes, drifted, mixed)]


IMAGES_AND_TEXTS = [
    Shift("amazon", "webcam"),
    Shift("webcam", "amazon"),
    Shift("amazon", "dslr", missing),
    Shift("dslr", "amazon", imbalanced),
    Shift("amazon", "amazon", halves),
    Shift("jiangxi", "cellavision"),
    Shift("cellavision", "jiangxi"),
    Shift("books", "kitchen"),
    Shift("kitchen", "books"),
    Shift("kitchen", "books", imbalanced),
    Shift("books", "kitchen", mostly_positive),
    Shift("kitchen", "books", mostly_positive),
    Shift("books", "books", halves),
    Shift("books", "books", lopsided),
    Shift("kitchen", "kitchen", lopsided),
    Shift("mnist", "uci"),
    Shift("mnist", "uci", high_or_low),
    Shift("mnist", "usps", imbalanced),
    Shift("mnist", "mnistm"),
    Shift("usps", "mnist", small),
    Shift("usps", "uci", missing),
    Shift("usps", "mnist", odd_or_even),
    Shift("uci", "usps"),
    Shift("mnist", "mnist", halves),
    Shift("mnist", "mnist", lopsided),
    *(Shift("english", language) for language in LANGUAGES[1:]),
    *(Shift("scale1", scale) for scale in SCALES[1:]),
    Shift("scale4", "scale1"),
    Shift("scale2", "scale4", imbalanced),
    Shift("scale3", "scale1", missing),
    Shift("scale2", "scale2", halves),
    Shift("radboud_train", "utrecht_test"),
    Shift("utrecht_train", "radboud_test"),
    Shift("instruments_early", "instruments_late"),
    Shift("kitchen", "instruments_late", four_stars_up),
]
REAL_TABLES = [
    *(Shift("batch1", later) for later in BATCHES[1:]),
    *(Shift(*pair) for pair in permutations(HOSPITALS, 2)),
    *(Shift(*pair) for pair in permutations(["white", "red"])),
    *(Shift("emergency_room", other) for other in ADMISSIONS[1:]),
    Shift("first_year", "month_14"),
    Shift("first_year", "month_26"),
    Shift("month_14", "month_26"),
]
MADE_TABLES = [
    shift
    for place in ("white", "cancer", "batch3", "hungary", "referral", "month_26")
    for shift in _made_from(place)
]
HARD_TABLES = [
    Shift(name)
    for name in (
        "older_patients", "age_with_an_offset", "age_in_months", "stronger_wine", "two_places",
        "rare_class", "one_class", "empty_columns", "renamed_categories", "row_numbers",
    )
]  # fmt: skip
SHIFTS = [*IMAGES_AND_TEXTS, *REAL_TABLES, *MADE_TABLES, *HARD_TABLES]
# With an image-text backbone, which is slow.
JOINT = [
    Shift(f"{source}@joint", f"{target}@joint")
    for pair in (("amazon", "webcam"), ("scale1", "scale3"))
    for source, target in permutations(pair)
]


def load(shift: Shift, data: Path, work: Path, seed: int = 0) -> Pair:
    """Return a shift's two places. Only a hard table depends on the seed."""
    if not shift.target:
        make = getattr(hard_tables, shift.source)
        tables = make(seed, data) if shift.source == "stronger_wine" else make(seed)
        classes = pd.Index(np.unique(tables[0]["label"]))
        old, new = (Place(x.drop(columns="label"), classes.get_indexer(x["label"])) for x in tables)
        return old, new
    pair = (load_place(name, data, work) for name in shift[:2])
    old, new = shift.change(*pair) if shift.change else pair
    # The classes are numbered as the labelled data has them, and the new data has no others.
    classes = pd.Index(np.unique(old.labels))
    old, new = (x._replace(labels=classes.get_indexer(x.labels)) for x in (old, new))
    return old, new.only(new.labels >= 0)

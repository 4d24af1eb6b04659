"""Streams of batches that pass a finished model: other places, and changes that we make to its own.

Each model learns from 60% of its place, and the rest is streamed. The models are kept in
WORK/monitor: empty that after a change to training or to the summaries.
"""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from places_data import DATA_SETS, Place, load_place
from runs import result_of
from shifts import HELD_OUT_DATA, Pair, _telling_columns, split_1, split_2, split_3

from wilds_icon.errors import DataWarning
from wilds_icon.modalities import modality_named
from wilds_icon.models.model import Model, read_description
from wilds_icon.outputs.predict import reading_for
from wilds_icon.runtime.files import replacing

TRAINED_SHARE, SIZES = 0.6, (150, 400)


class Stream(NamedTuple):
    """The model has learnt `source`, and may have been adapted to `target`.

    With a `split`, it has learnt only one side of a column's median, and then meets the other.
    """

    source: str
    target: str = ""
    split: Callable[[Place, Place], Pair] | None = None

    @property
    def name(self) -> str:
        return "-".join(filter(None, [*self[:2], self.split and self.split.__name__]))

    @property
    def data_set(self) -> str:
        return DATA_SETS[self.source]

    @property
    def is_held_out(self) -> bool:
        return self.data_set in HELD_OUT_DATA


STREAMS = [
    *map(Stream, ["batch1", "batch2", "batch3", "white", "red", "hungary", "cancer"]),
    *map(Stream, ["amazon", "webcam", "jiangxi", "mnist", "usps", "uci", "books", "kitchen"]),
    Stream("english"),
    Stream("batch1", "batch2"),
    Stream("batch2", "batch3"),
    Stream("white", "red"),
    Stream("mnist", "usps"),
    Stream("webcam", "amazon"),
    Stream("english", "swahili"),
    *map(Stream, ["emergency_room", "referral", "first_year", "month_26", "instruments_early"]),
    *map(Stream, ["scale1", "scale2", "scale4", "radboud_train", "utrecht_train"]),
    Stream("scale1", "scale3"),
    Stream("radboud_train", "utrecht_train"),
    *(
        Stream(place, split=split)
        for place in ("white", "red", "cancer", "batch3", "referral", "month_26")
        for split in (split_1, split_2, split_3)
    ),
]


class Batch(NamedTuple):
    """`cells` are a table's encoded rows. `features` are what the model's backbone gives."""

    kind: str
    features: torch.Tensor
    cells: np.ndarray | None
    labels: np.ndarray


class Streamer:
    """Trains a stream's model once, and makes its batches."""

    def __init__(self, stream: Stream, data: Path, work: Path) -> None:
        self.stream = stream
        names = [name for name, data_set in DATA_SETS.items() if data_set == stream.data_set]
        self.places = {name: load_place(name, data, work) for name in names}
        if stream.split:
            whole = self.places[stream.source]
            self.places = dict(
                zip([stream.source, "beyond"], stream.split(whole, whole), strict=True)
            )
        classes = pd.Index(np.unique(self.places[stream.source].labels))
        for name, place in self.places.items():
            labels = classes.get_indexer(place.labels)
            self.places[name] = place._replace(labels=labels).only(labels >= 0)
        seen = []
        for name in filter(None, stream[:2]):
            place = self.places[name]
            rows = np.random.default_rng(0).permutation(len(place.labels))
            first, rest = np.split(rows, [int(TRAINED_SHARE * len(rows))])
            seen.append(place.only(np.sort(first)))
            self.places[name] = place.only(np.sort(rest))
        path = work / "monitor" / f"{stream.name}.safetensors"
        if not path.exists():
            flags = {} if stream.target else {"algorithm": "ERM"}
            model = result_of((seen[0], seen[-1]), flags)[0].chosen.model
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as aside:
                model.save(aside)
        self.modality = modality_named(read_description(path)["input"])
        self.model = Model.load(path, self.modality)
        self.own = self.places[stream.target or stream.source]

    def batch(self, kind: str, place: Place) -> Batch:
        if not place.is_table:
            return Batch(kind, place.features[0], None, place.labels)
        about = self.model.description
        unseen = [x["name"] for x in about["columns"] if x.get("missing") == 1]  # in diabetes
        place = place._replace(features=place.features.assign(**dict.fromkeys(unseen, np.nan)))
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            rows = self.modality.convert(
                place.features, about, reading_for(about, {}), "target", ""
            )
        cells = np.stack(rows)
        return Batch(kind, self.model[0](torch.from_numpy(cells)), cells, place.labels)

    def batches(self, seed: int) -> Iterator[Batch]:
        rng = np.random.default_rng(seed)
        for size in SIZES:
            for kind, place in self._changes(rng, size):
                if len(place.labels) >= 50:
                    yield self.batch(kind, place)

    def _changes(self, rng: np.random.Generator, size: int) -> Iterator[tuple[str, Place]]:
        own = self.own

        def drawn(place: Place, count: int = size) -> Place:
            return place.only(rng.permutation(len(place.labels))[:count])

        if self.stream.split:
            yield "people unlike any labelled", drawn(self.places["beyond"])
            return
        for _ in range(3):
            yield "no change", drawn(own)
        for least in (0.3, 0.1):
            kept = rng.permutation(np.geomspace(1, least, own.labels.max() + 1))
            yield "other shares", drawn(own.only(rng.random(len(own.labels)) < kept[own.labels]))
        for name, other in self.places.items():
            if other is not own:
                kind = "the old place" if name == self.stream.source else "another place"
                yield kind, drawn(other)
                if kind == "another place":
                    count = min(size // 2, len(own.labels), len(other.labels))
                    yield "half from another place", _joined(drawn(own, count), drawn(other, count))
        if not own.is_table:
            return
        telling = _telling_columns(own)
        for name in (telling[0], rng.choice(telling)):
            rank = own.features[name].rank(pct=True, ascending=rng.random() < 0.5).fillna(0.5)
            yield "other people", drawn(own.only(rng.random(len(rank)) < rank.to_numpy() ** 2))
        for kind, change in FAULTS.items():
            for names in (telling[:1], telling[-1:], rng.choice(telling, 3), telling):
                place, strength = drawn(own), rng.uniform(0.2, 1)
                changed = {x: change(place.features[x].astype(float), strength, rng) for x in names}
                yield kind, place._replace(features=place.features.assign(**changed))


FAULTS = {
    "another unit": lambda cells, _, rng: cells * rng.choice([0.001, 0.4536, 2.54, 18.0]),
    "a gain and an offset": lambda cells, strength, rng: (
        cells * (1 + strength * rng.uniform(-0.3, 0.5)) + strength * rng.normal() * cells.std()
    ),
    "noise": lambda cells, strength, rng: (
        cells + 1.5 * strength * cells.std() * rng.normal(size=len(cells))
    ),
    "empty cells": lambda cells, strength, rng: cells.mask(rng.random(len(cells)) < 2 * strength),
}


def _joined(first: Place, second: Place) -> Place:
    both = [first.features, second.features]
    features = pd.concat(both) if first.is_table else torch.cat(both, dim=1)
    return Place(features, np.concatenate([first.labels, second.labels]))

"""`History`: the folder in which `monitor` keeps what it knows of each batch.

Each batch is one file in batches/, which is replaced whole or not at all. history.csv and the page
are written from those files, so a kill loses at most the work on the batch in hand.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from wilds_icon.errors import UserError, as_user_error
from wilds_icon.runtime.files import read_json, replacing, write_json

TABLE, PAGE, STATE = "history.csv", "history.html", "history.json"
BATCHES, TO_LABEL = "batches", "to_label"
DISTINCT = 0.8  # with fewer different rows, a row's content does not say which batch it is from
Record = dict[str, Any]


class Rows(NamedTuple):
    """What is kept of each row of a batch, so that late labels can score it. None is a sample.

    `keys` and `id_keys` are as in `Batch`, and `decided` has the model's answers.
    """

    keys: np.ndarray
    id_keys: np.ndarray
    scores: np.ndarray
    decided: np.ndarray
    labels: np.ndarray


class History:
    """`records` has each batch's findings by its number, and `state` what concerns them all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, Record()
        if (folder / STATE).exists():
            self.state = read_json(folder / STATE)
        taken = [name for name in (STATE, TABLE, PAGE, BATCHES) if (folder / name).exists()]
        if taken and "models" not in self.state:
            raise UserError(f"{folder / taken[0]} is not from `monitor`. Choose another --out.")
        numbers = sorted(int(x.stem) for x in (folder / BATCHES).glob("[0-9]*.safetensors"))
        self.records: dict[int, Record] = {x: self.read(x, "record") for x in numbers}

    def save_state(self) -> None:
        write_json(self.folder / STATE, self.state)

    def in_order(self) -> list[Record]:
        """List the batches: periods by their time, and then the others as they were given."""
        return sorted(self.records.values(), key=lambda x: (x.get("first", np.inf), x["number"]))

    def read(self, number: int, part: str) -> Any:
        """Read a batch's "record", its "samples" for the page, or one field of its `Rows`."""
        path = self._file(number)
        cause = f"{path} is damaged. Remove it, and give its batch again"
        with as_user_error(cause, SafetensorError, KeyError):
            file: Any = safe_open(path, "np")
            with file:
                if part in Rows._fields:
                    return file.get_tensor(part)
                return json.loads((file.metadata() or {})[part])

    def rows(self, number: int) -> Rows:
        return Rows(*(self.read(number, name) for name in Rows._fields))

    def store(self, record: Record, rows: Rows, samples: list[Record]) -> None:
        """Add a batch, or replace the one with the record's number."""
        arrays = {name: np.ascontiguousarray(x) for name, x in rows._asdict().items()}
        metadata = {"record": json.dumps(record), "samples": json.dumps(samples)}
        (self.folder / BATCHES).mkdir(exist_ok=True)
        with replacing(self._file(record["number"])) as aside:
            aside.write_bytes(save(arrays, metadata))
        self.records[record["number"]] = json.loads(metadata["record"])

    def remove(self, number: int) -> None:
        self._file(number).unlink()
        del self.records[number]

    def find(
        self, record: Mapping[str, Any], keys: np.ndarray, id_keys: np.ndarray, *, is_likely: bool
    ) -> np.ndarray:
        """Return the row that each of these samples has in a stored batch, or -1.

        Ids tell equal samples apart. Without them, a batch of few different samples would hold
        almost any, so it counts only if it `is_likely` to be theirs on other grounds.
        """
        number, found = record["number"], np.full(len(keys), -1)
        own = self.read(number, "keys")
        if not pd.Series(own).isin(keys).any():
            return found
        if is_likely or record["distinct"] > DISTINCT * record["rows"]:
            found = _places(keys, own)
        if len(id_keys) and len(own_ids := self.read(number, "id_keys")):
            with_ids = _places(keys ^ id_keys, own ^ own_ids)
            return with_ids if 2 * (with_ids >= 0).sum() >= (found >= 0).sum() else found
        return found

    def find_by_id(self, record: Mapping[str, Any], id_keys: np.ndarray) -> np.ndarray:
        """Return the row that each id has in a stored batch, or -1 unless both have it once."""
        own = pd.Series(self.read(record["number"], "id_keys")).drop_duplicates(keep=False)
        rows = pd.Series(own.index, own.to_numpy()).reindex(id_keys, fill_value=-1).to_numpy()
        return np.where(pd.Series(id_keys).duplicated(keep=False), -1, rows)

    def _file(self, number: int) -> Path:
        return self.folder / BATCHES / f"{number:05d}.safetensors"


def digest_of(keys: np.ndarray) -> str:
    """Hash a batch's samples, in whatever order they are."""
    return hashlib.sha256(np.sort(keys).tobytes()).hexdigest()


def numbered(keys: np.ndarray) -> np.ndarray:
    """Make equal keys differ, by adding 0 to the first, 1 to the second and so on."""
    return keys + pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64)


def unused(name: str, taken: Iterable[str]) -> str:
    """Return the name or, if it is taken, the first free one of NAME (2), NAME (3) and so on."""
    taken = set(taken)
    return next(x for x in chain([name], (f"{name} ({n})" for n in count(2))) if x not in taken)


def _places(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    return pd.Index(numbered(among)).get_indexer(numbered(keys))

"""`watch`: adds what the user gives to a history, as new batches or as labels for earlier ones."""

import hashlib
import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from wilds_icon.config.reading import PERIODS, ReadOptions
from wilds_icon.data.labels import decisions, has_label, strata
from wilds_icon.data.readers.cells import column_positions
from wilds_icon.data.readers.folders import is_path, names_an_image
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.errors import UserError, listed, require_choice
from wilds_icon.judging.alarm import Checker, known_places, measured_error
from wilds_icon.judging.data_summary import summarise_columns, summarise_features
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.models.model import Model
from wilds_icon.outputs.monitor import views
from wilds_icon.outputs.monitor.batches import (
    ROW_KEY,
    Batch,
    LateLabels,
    Timing,
    keys_of_ids,
    read_batches,
    read_late_labels,
)
from wilds_icon.outputs.monitor.history import (
    BATCHES,
    TO_LABEL,
    History,
    Record,
    Rows,
    digest_of,
    numbered,
    unused,
)
from wilds_icon.outputs.predict import CheckedSample, Outputs, apply_model, write_csv
from wilds_icon.runs.folder import require_folder
from wilds_icon.runs.lock import locked

ROWS_TO_LABEL = 50
Named = tuple[str | None, Any]
logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """`rows` are history.csv's. `lines` say what this call changed, and `faults` what it refused.

    `alarm` is set by an alarm that no earlier call has reported, or by the last batch given.
    """

    rows: list[dict[str, Any]]
    lines: list[str]
    alarm: bool
    faults: list[str]

    def raise_faults(self) -> None:
        if self.faults:
            raise UserError(" ".join(self.faults))


def watch(
    model: Model, run: str, given: Sequence[Named], out: Path, reading: ReadOptions, timing: Timing
) -> Outcome:
    """Check each batch with the model of this `run`, and write the history in `out`."""
    if timing.every is not None:
        require_choice("every", timing.every, PERIODS)
    require_folder(out, "out")
    faults = []
    with locked(out):
        history = History(out)
        watcher = Watcher(model, run, history, reading, timing, [x for _, x in given])
        for name, data in given:
            try:
                watcher.take(name, data)
            except UserError as error:
                faults.append(str(error))
        if not history.records:
            return Outcome([], [], False, faults)
        entries = views.entries_of(history)
        views.write_views(history, entries)
        alarms = {x.record["number"]: x.record["digest"] for x in entries if x.alarm}
        reported = history.state.get("reported", ())
        is_new = any(digest not in reported for digest in alarms.values())
        history.state["reported"] = list(alarms.values())
        history.save_state()
        for leftover in (out / BATCHES).glob(".*.partial"):  # a killed call's
            leftover.unlink()
    rows = [views.table_row(entry, history) for entry in entries]
    lines = views.closing_lines(history, entries, watcher.changed, watcher.last)
    return Outcome(rows, lines, is_new or watcher.last in alarms, faults)


def named_batches(batches: Any) -> list[Named]:
    """List the batches, with any names that the user gave them."""
    if isinstance(batches, list | Mapping) and not batches:
        raise UserError("There is no batch to monitor. Give at least one.")
    if isinstance(batches, Mapping):
        return [(str(name), data) for name, data in batches.items()]
    if not isinstance(batches, list) or not all(map(_is_a_batch, batches)):
        return [(None, batches)]
    if all(map(is_path, batches)) and [*map(str, batches)] == sorted(map(str, batches)):
        # A pattern such as week*.csv lists week10 before week2.
        batches = sorted(batches, key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(20), str(x)))
    return [(None, data) for data in batches]


def _is_a_batch(item: Any) -> bool:
    """Tell a batch from a sample, such as a text or an image's path."""
    if not is_path(item):
        first = item[0] if isinstance(item, tuple) and len(item) == 2 else item
        return hasattr(first, "columns") or getattr(first, "ndim", 0) in (2, 4)
    is_table = re.search(r"(?i)\.(csv|tsv|xlsx|jsonl?|parquet|np[yz])(\.gz)?$", str(item))
    is_short = len(str(item)) < 256 and not names_an_image(item)
    return isinstance(item, Path) or bool(is_table) or (is_short and Path(item).exists())


class Watcher:
    """Adds to a history. `changed` has the numbers of the batches that it has added or changed."""

    def __init__(
        self,
        model: Model,
        run: str,
        history: History,
        reading: ReadOptions,
        timing: Timing,
        given: list[Any],
    ) -> None:
        self.model, self.history, self.reading, self.timing = model, history, reading, timing
        self.paths = {Path(x).resolve() for x in given if is_path(x)}
        self.paths |= {Path(x["origin"]) for x in history.records.values()}
        self.changed: set[int] = set()
        self.last: int | None = None
        self.run, self.digest = run, _digest_of_model(model)
        self.checker: Checker | None = None
        self._check_history()

    def _check_history(self) -> None:
        """Refuse a model, or periods, that cannot continue this history."""
        model, state, folder = self.model, self.history.state, self.history.folder
        columns = [[x["name"], x.get("categories")] for x in model.description.get("columns", ())]
        kind = {"input": model.description["input"], "task": model.task, "classes": model.classes}
        for key, value in (kind | {"columns": columns}).items():
            if state.setdefault(key, value) != value:
                raise UserError(
                    f"{self.run} differs in its {key} from the model whose history is in {folder}. "
                    f"Choose another --out."
                )
        if state.setdefault("models", {}) and self.digest not in state["models"]:
            logger.info(
                "Note: %s is new to this history, and checks only the batches that are new. To "
                "check earlier ones with it, choose another --out.", self.run,
            )  # fmt: skip
        earlier, every = Timing(*state.get("timing", ())), self.timing.every
        if not (self.timing.time_column or earlier.time_column) and any(self.timing):
            raise UserError("--every and --time_format need a --time_column.")
        if earlier.time_column and every and every != (earlier.every or "month"):
            raise UserError(
                f"The history in {folder} has a batch for every {earlier.every or 'month'}. For "
                f"--every {every}, choose another --out."
            )

    def take(self, name: str | None, given: Any) -> None:
        """Add one of the things that the user gave."""
        where = str(given) if is_path(given) else name or "the batch"
        origin = str(Path(given).resolve()) if is_path(given) else name or ""
        timing = self._timing_for(given)
        about = self.model, given, where, self.reading, timing
        if late := read_late_labels(*about):
            self._add_late_labels(late, where)
            return
        name = name or (self._short_name(Path(origin)) if origin else "batch")
        small, taken = [], 0
        for batch in read_batches(*about):
            if batch.period:
                self.history.state["timing"] = list(timing)
            rest = self._add(batch, batch.period.name if batch.period else name, origin)
            taken += rest is not batch
            if rest is not None:
                small.append(f"{batch.period.name if batch.period else name} ({len(rest.data)})")
        need = f"A batch needs {LEAST_SAMPLES} rows to be checked"
        if not taken and timing.time_column:
            raise UserError(f"{need}, and no period of {where} has. Choose a longer --every.")
        if not taken:
            raise UserError(f"{need}, and {where} has {len(batch.data)}. Join it with the next.")
        if small:
            logger.info(
                "Warning: %s. In %s, these have too few new ones: %s.", need, where, listed(small)
            )

    def _timing_for(self, given: Any) -> Timing:
        """Fill in the flags that were left out from the history's, if the table has its column."""
        own, earlier = self.timing, Timing(*self.history.state.get("timing", ()))
        if not own.time_column and earlier.time_column:
            data = UserData(given, self.reading)
            first = data.first_rows if data.is_table else None
            if first is None or not column_positions(first.columns.tolist(), earlier.time_column):
                return Timing()
        return Timing(*(x or y for x, y in zip(own, earlier, strict=True)))

    def _short_name(self, path: Path) -> str:
        """Name a batch by its file, with as many folders as set it apart from the others."""
        others = [other.parts for other in self.paths - {path}]
        ends = (path.parts[-count:] for count in range(1, len(path.parts) + 1))
        own = next((x for x in ends if all(y[-len(x) :] != x for y in others)), path.parts)
        return Path(*own).as_posix()

    def _add(self, batch: Batch, name: str, origin: str) -> Batch | None:
        """Add a batch, or its labels. Return any new rows that are too few to be checked."""
        history, period, keys, id_keys = self.history, batch.period, batch.keys, batch.id_keys
        known = [x for x in history.in_order() if not period or x.get("period") == period.name]
        digest = digest_of(keys)
        same = [x for x in known if x["digest"] == digest]
        if same and not period and same[0]["origin"] != origin and not batch.has_labels:
            logger.info(
                "Note: %s has the same rows as %s, and adds nothing.", name, same[0]["name"]
            )

        def is_likely(record: Record) -> bool:
            if period:
                return period.first <= record["last"] and record["first"] <= period.last
            return bool(origin) and record["origin"] == origin and "period" not in record

        def places_in(record: Record) -> np.ndarray:
            return history.find(record, keys, id_keys, is_likely=bool(same) or is_likely(record))

        def is_outgrown(record: Record, places: np.ndarray) -> bool:
            """Say whether the batch is a later version of this one."""
            has_most = 2 * (places >= 0).sum() > record["rows"]
            if not period:
                return is_likely(record) and has_most
            covers = period.first <= record["first"] and record["last"] <= period.last
            return covers and (has_most or record["origin"] == origin)

        found, is_old = [], np.zeros(len(keys), bool)
        for record in same or reversed(known):
            if same or is_likely(record) or (batch.has_labels and not period):
                places = np.where(is_old, -1, places_in(record))
                if (places >= 0).any() or is_likely(record):
                    found.append((record, places))
                    is_old |= places >= 0
        outgrown = [] if is_old.all() else [x for x in found if is_outgrown(*x)]
        if not outgrown and 2 * is_old.sum() >= len(keys):
            for record, places in found:
                self._label(record, places, batch.labels)
            if is_old.all():
                return None
            batch = batch.only(np.flatnonzero(~is_old))
        if len(batch.data) < LEAST_SAMPLES:
            return batch
        labels = self._with_earlier_labels(batch, name, outgrown)
        earlier = [record for record, _ in outgrown]
        self._check(replace(batch, labels=labels), name, origin, earlier[-1] if earlier else None)
        for record in earlier[:-1]:
            history.remove(record["number"])
        return None

    def _with_earlier_labels(
        self, batch: Batch, name: str, outgrown: Sequence[tuple[Record, np.ndarray]]
    ) -> np.ndarray:
        """Add the labels of the batches that this one replaces. A mended row is known by its id."""
        labels, before = batch.labels.copy(), 0
        for record, places in outgrown:
            stored = self.history.read(record["number"], "labels")
            if len(batch.id_keys):
                places = np.where(
                    places >= 0, places, self.history.find_by_id(record, batch.id_keys)
                )
            lacking = (places >= 0) & ~has_label(labels)
            labels[lacking] = stored[places[lacking]]
            before += int(has_label(stored).sum())
        if (lost := before - int(has_label(labels).sum())) > 0:
            logger.info(
                "Warning: %s loses %d labels, as their rows have changed or gone, and no id finds "
                "them. Give them again, with the rows as they are now.", name, lost,
            )  # fmt: skip
        return labels

    def _check(self, batch: Batch, name: str, origin: str, earlier: Record | None) -> None:
        """Run the model on a batch, and store the findings, in place of any `earlier` ones."""
        history, data, keys, model = self.history, batch.data, batch.keys, self.model
        outputs, sample, _ = apply_model(model, data, progress_bar=sys.stderr.isatty())
        check = self._checker(outputs, sample, data.rows, name).check(sample.features, sample.cells)
        earlier, decided = earlier or {}, outputs.decisions()
        record = {
            "number": earlier.get("number", max(history.records, default=0) + 1),
            "name": earlier.get("name")
            or unused(name, (x["name"] for x in history.records.values())),
            "origin": origin,
            "model": self.digest,
            "digest": digest_of(keys),
            "rows": len(keys),
            "distinct": len(pd.unique(keys)),
            "check": check._asdict(),
            "shares": (
                np.bincount(decided, minlength=len(model.classes)) / len(keys)
                if model.task == "classification"
                else np.atleast_1d(decided.mean(0, dtype=float))
            ).tolist(),
        }
        if period := batch.period:
            record |= {"period": period.name, "first": period.first, "last": period.last}
        record["to_label"] = self._ask_for_labels(record, batch, earlier.get("to_label"))
        users_rows, samples = data.rows.argsort(), []
        for row in sample.rows[check.furthest] if data.modality.shows_examples else ():
            shown = data.modality.show(data.contents[row], model.description)
            samples.append(shown | {"id": data.ids[users_rows[row]]})
        record["furthest"] = [each["id"] for each in samples]
        rows = Rows(keys, batch.id_keys, outputs.scores, decided, batch.labels)
        self._store(record, rows, samples)

    def _checker(
        self, outputs: Outputs, sample: CheckedSample, rows: np.ndarray, name: str
    ) -> Checker:
        """Enter the model in the history. For one without summaries, this first batch stands in."""
        model, models = self.model, self.history.state["models"]
        if self.digest not in models:
            entry: Record = {"name": unused(self.run, (x["name"] for x in models.values()))}
            entry["threshold"] = model.description.get("threshold")
            if not known_places(model):
                answers = decisions(outputs.scores[rows.argsort()[sample.rows]], model.task)
                entry["first_batch"] = _summary_of(sample, answers, outputs, model, name)
            models[self.digest] = entry
            self.history.save_state()
        if self.checker is None:
            self.checker = Checker(model, models[self.digest].get("first_batch"))
        return self.checker

    def _ask_for_labels(
        self, record: Record, batch: Batch, earlier: Record | None
    ) -> Record | None:
        """Write some random rows to label. A file that the user has changed is left as it is."""
        data, folder = batch.data, self.history.folder
        safe = re.sub(r"[^\w-]+", "_", record["name"].removesuffix(".csv"))[-50:]
        name = earlier["file"] if earlier else f"{TO_LABEL}/{record['number']}_{safe}.csv"
        path = folder / name
        if path.exists() and _digest_of_file(path) != (earlier or {}).get("digest"):
            return earlier or {"file": name}
        if has_label(batch.labels).all():
            return earlier
        keys = numbered(batch.keys)
        order = np.random.default_rng(0).permutation(len(keys))[:ROWS_TO_LABEL]
        labels = self.reading.label_columns or ["label"]

        def cells(row: int) -> list[Any]:
            content = data.contents[data.rows[row]]
            if not isinstance(content, str | Path):
                content = data.modality.show(content, data.description).get("text", "")
            return [
                data.ids[row],
                *[""] * len(labels),
                content,
                f"b{record['number']}-{keys[row]:x}",
            ]

        path.parent.mkdir(exist_ok=True)
        write_csv(path, ["id", *labels, "sample", ROW_KEY], map(cells, np.sort(order)))
        return {"file": name, "digest": _digest_of_file(path)}

    def _add_late_labels(self, late: LateLabels, where: str) -> None:
        """Find the rows that these labels are for, and refuse all if one's row is in doubt."""
        if not late.names:
            logger.info("Note: no label is filled in in %s.", where)
            return
        history, found, counts = self.history, [], np.zeros(len(late.names), int)
        ids = keys_of_ids(late.names)
        for number, record in history.records.items():
            if late.by_key:
                start = f"b{number}-"
                pairs = (re.fullmatch(f"{start}([0-9a-f]{{1,16}})", x) for x in late.names)
                wanted = np.array([int(x[1], 16) if x else 0 for x in pairs], np.uint64)
                own = numbered(history.read(number, "keys")) if wanted.any() else wanted[:0]
            else:
                wanted, own = ids, history.read(number, "id_keys")
            rows = pd.Series(np.arange(len(own))).groupby(own).agg(["first", "size"])
            rows = rows.reindex(wanted)
            counts += rows["size"].fillna(0).to_numpy(int)
            found.append((record, rows["first"].fillna(-1).to_numpy(int)))
        names, fix = np.array(late.names), "Give the labels with all the columns of their rows."
        if (counts > 1).any():
            raise UserError(
                f"Several rows of the history have these ids of {where}: "
                f"{listed(names[counts > 1])}. {fix}"
            )
        if not counts.any():
            raise UserError(
                f"{where} has only labels, and none of its ids is in the history. {fix}"
            )
        if not counts.all():
            logger.info(
                "Warning: these ids of %s are not in the history: %s.",
                where,
                listed(names[counts == 0]),
            )
        for record, places in found:
            self._label(record, places, late.labels)

    def _label(self, record: Record, places: np.ndarray, labels: np.ndarray) -> None:
        """Give a stored batch these labels, at these of its rows. An empty label erases none."""
        if not (places >= 0).any():
            return
        number = self.last = record["number"]
        given = (places >= 0) & has_label(labels)
        if given.any():
            rows = self.history.rows(number)
            merged = rows.labels.copy()
            merged[places[given]] = labels[given]
            if merged.ndim > 1:
                merged = np.where(np.isnan(merged), rows.labels, merged)
            if not np.array_equal(merged, rows.labels, equal_nan=True):
                samples = self.history.read(number, "samples")
                self._store(record, rows._replace(labels=merged), samples)

    def _store(self, record: Record, rows: Rows, samples: list[Record]) -> None:
        """Score a batch on the labels that it has, and keep it."""
        task, classes = self.model.task, self.model.classes
        scores = Outputs([], task, classes, rows.scores, decided=rows.decided).measure(rows.labels)
        error = measured_error(decisions(rows.scores, task), rows.labels, task)
        self.history.store(record | {"scores": scores, "measured": error}, rows, samples)
        self.last = record["number"]
        self.changed.add(record["number"])


def _summary_of(
    sample: CheckedSample, answers: np.ndarray, outputs: Outputs, model: Model, name: str
) -> Record:
    """Summarise a batch by the model's own answers, as a run does its new data."""
    classes = torch.from_numpy(strata(answers, model.task))
    count = len(model.classes) if model.task == "classification" else int(classes.max()) + 1
    summary = summarise_features(sample.features, classes, count)
    if summary is None:
        raise UserError(f"Nearly all rows of {name} are the same. Begin with a usual batch.")
    if sample.cells is not None:
        summary["columns"] = summarise_columns(sample.cells, model.description["columns"])
    steps = np.quantile(outputs.scores.max(1), np.linspace(0.01, 0.99, 50))
    return summary | {"expected": {"confidence": steps.tolist()}}


def _digest_of_model(model: Model) -> str:
    """Tell models apart by their heads, and by what their descriptions add to an answer."""
    added = [model.description.get(key) for key in ("threshold", "gate", "router", "network_share")]
    digest = hashlib.sha256(json.dumps(added, sort_keys=True).encode())
    for weight in model[2].state_dict().values():
        digest.update(weight.cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _digest_of_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]

"""Estimates what a model has lost on a batch, and says whether that calls for an alarm.

An error is the share of wrong answers, or a regression's root mean squared error.
docs/monitor.md has the method, and `benchmarks/alarms.py` fits the weights.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wilds_icon.data.column_shift import LOST_SHARE
from wilds_icon.data.labels import decisions, has_label
from wilds_icon.judging.data_summary import DataSummary
from wilds_icon.judging.drift import Place, Shift
from wilds_icon.judging.estimate import NINE_IN_TEN
from wilds_icon.judging.scoring import share_range
from wilds_icon.judging.shares import LEAST_KEPT
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.models.model import Model

CHECKED_ROWS, LEAST_LABELS = 2000, 10
NOTABLE, NOTABLE_RMSE = 0.05, 0.25  # a loss of accuracy, and a share by which the RMSE grows
PEOPLE_WEIGHT = 0.25  # of the signs that other people would give as well
LEAST_REACH, MOST_REACH, WIDEST = 0.01, 0.25, 0.65  # of a range around an accuracy
FEW_COLUMNS, TRIED_COLUMNS, SHOWN_SAMPLES = 3, 8, 6
SLIGHT_DRIFT = 0.1
Cause = Literal["none", "columns", "people", "place"]


class Signs(NamedTuple):
    """What can be seen of a classifier on a batch, without labels. Each is 0 at the place itself.

    `disputed` is how much more often than there the Gaussian classifier, reading the aligned batch,
    contradicts it. `swayed` is the share of its answers that such a shift changes in made-up rows.
    `unsure` is the fall of its confidence, and `far` the gap, times its lead over guessing.
    """

    disputed: float
    swayed: float
    unsure: float
    far: float


# A wide backbone's real rows are always more disputed than made-up ones.
WEIGHTS = {"table": Signs(0.49, 0.19, 0.28, 0), "backbone": Signs(0, 0, 0.58, 0.39)}
REACH = {"table": (0.75, 1.3), "backbone": (0.6, 0.6)}  # below a loss and above, as shares of it


class Range(NamedTuple):
    """An error, and a range that is meant to hold the true one 9 times in 10."""

    value: float
    low: float
    high: float

    @classmethod
    def of_share(cls, share: float, rows: int) -> "Range":
        return cls(share, *share_range(round(share * rows), rows))

    def plus(self, other: "Range") -> "Range":
        """Add another, whose doubt is independent of this one's."""
        value = self.value + other.value
        below = math.hypot(self.value - self.low, other.value - other.low)
        above = math.hypot(self.high - self.value, other.high - other.value)
        return Range(value, value - below, value + above)


class Check(NamedTuple):
    """What a batch's inputs say. `place` is the nearest: "source", "target" or an earlier one.

    The model was `expected` to make an error there, if that is known, and `loss` estimates how much
    more it makes on the `rows` that were read. `columns` are those that have moved, and
    `to_mend` the few that cost most. `furthest` are the rows that lie furthest from the place.
    """

    place: str
    drift: float
    expected: Range | None
    loss: Range
    rows: int
    alarm: bool
    cause: Cause
    columns: list[dict[str, Any]]
    to_mend: list[str]
    furthest: list[int]

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "Check":
        """Read one that has been stored as JSON."""
        ranges = {key: record[key] and Range(*record[key]) for key in ("expected", "loss")}
        return cls(**{**record, **ranges})

    def error(self, task: str, n_classes: int) -> Range | None:
        """Estimate the batch's error, or return None where there is no ground for a number."""
        if self.expected is None:
            return None
        found = self.expected.plus(self.loss)
        if task == "regression":
            luck = NINE_IN_TEN * found.value / math.sqrt(2 * self.rows)
            found = found.plus(Range(0, -luck, luck))
            return found._replace(low=max(found.low, 0))
        by_guessing = 1 - 1 / n_classes if task == "classification" else 0.5
        if (excess := found.value - max(by_guessing, self.expected.value)) > 0:
            found = Range(found.value - excess, found.low - excess, found.high)
        share = min(max(found.value, 1 / self.rows), 0.5)
        luck = NINE_IN_TEN * math.sqrt(share * (1 - share) / self.rows)
        found = Range(*np.clip(found.plus(Range(0, -luck, luck)), 0, 1).tolist())
        return found if found.high - found.low < WIDEST else None


def notable_loss(error: float, task: str) -> float:
    """Return by how much an error must grow to matter. Of several labels, most are easy."""
    if task == "regression":
        return NOTABLE_RMSE * error
    return float(np.clip(error / 2, 0.01, NOTABLE)) if task == "multilabel" else NOTABLE


def checked_rows(count: int) -> np.ndarray:
    """Choose the rows of a batch that a check reads."""
    return np.sort(np.random.default_rng(0).permutation(count)[:CHECKED_ROWS])


def known_places(model: Model) -> dict[str, tuple[Mapping[str, Any], Model]]:
    """Return the places that a model is meant for, the newest first.

    Each has its summary, and the model as it is set for that place.
    """
    *earlier, latest = model.places()
    named = {"target": latest} | {f"place {n}": x for n, x in reversed([*enumerate(earlier)])}
    found, source = {}, model.description.get("summaries", {}).get("source")
    for name, place in named.items():
        summary = place.description.get("summaries", {}).get("target", {})
        if "expected" in summary and not _has_failed(summary, source, model.task):
            found[name] = summary, place.for_domain("target")
    if source:
        found["source"] = source, model.for_domain("source")
    return found


def _has_failed(place: Mapping[str, Any], source: Mapping[str, Any] | None, task: str) -> bool:
    """Say whether a run ended with no estimate, and nearly all of its new data in one class."""
    if task != "classification" or not source or place["expected"]["error"]:
        return False
    top = np.argmax(place["shares"])
    return 1 - place["shares"][top] < LEAST_KEPT * (1 - source["shares"][top])


class Checker:
    """Checks batches against a model's places or, if it knows none, a `first_batch`'s summary."""

    def __init__(self, model: Model, first_batch: Mapping[str, Any] | None = None) -> None:
        known = {"target": (first_batch, model)} if first_batch else known_places(model)
        self.models = {name: own for name, (_, own) in known.items()}
        self.model, columns = model, model.description.get("columns", ())
        self.by_column = bool(columns) and "library" not in model.description
        self.places = {
            name: Place(DataSummary.read(record), columns if self.by_column else ())
            for name, (record, _) in known.items()
        }
        self.kind = "table" if self.by_column else "backbone"

    @torch.no_grad()
    def check(self, features: Tensor, cells: np.ndarray | None = None) -> Check:
        """Check some rows' features. A table's `cells` say which of its columns have moved."""
        parts = self.parts(features.float(), cells)
        shares = np.array([len(shift.features) for _, shift, _ in parts]) / len(features)
        name, main, rows = parts[0]
        expected = [expected_error(shift.place.summary, self.model.task) for _, shift, _ in parts]
        losses = [self._loss(x, shift, y) for (x, shift, _), y in zip(parts, expected, strict=True)]
        loss = Range(*(shares @ losses).tolist())
        usual = Range(*(shares @ np.array(expected)).tolist()) if all(expected) else None
        alarm = loss.value > notable_loss(self._scale(main.place, usual), self.model.task)
        cause, to_mend = self._cause(main, alarm)
        return Check(
            name,
            float(shares @ [shift.drift for _, shift, _ in parts]),
            usual,
            loss,
            len(features),
            alarm,
            cause,
            [_described(main, at, gap) for at, gap in main.column_gaps.items()],
            [main.place.columns[at]["name"] for at in to_mend],
            rows[
                main.place.distances(main.features).argsort(descending=True)[:SHOWN_SAMPLES]
            ].tolist(),
        )

    def parts(self, features: Tensor, cells: np.ndarray | None) -> list[tuple[str, Shift, Tensor]]:
        """Compare a batch with the nearest place. One that mixes two is split, the larger first.

        Each part has its place's name, its shift, and its rows.
        """

        def part(name: str, rows: Tensor) -> tuple[str, Shift, Tensor]:
            own = None if cells is None else cells[rows.numpy()]
            return name, Shift(self.places[name], features[rows], own), rows

        wholes = [part(name, torch.arange(len(features))) for name in self.places]
        nearest = min(wholes, key=lambda each: each[1].drift)
        if len(wholes) == 1 or nearest[1].drift < SLIGHT_DRIFT:
            return [nearest]
        distances = torch.stack([x.distances(features) for x in self.places.values()])
        counts, two = distances.argmin(0).bincount(minlength=len(wholes)).topk(2)
        if counts.min() < LEAST_SAMPLES / 2:
            return [nearest]
        homes = two[distances[two].argmin(0)]
        split = [part(wholes[at][0], (homes == at).nonzero()[:, 0]) for at in two.tolist()]
        drift = sum(shift.drift * len(rows) for _, shift, rows in split) / len(features)
        is_mixed = drift < nearest[1].drift / 2
        return sorted(split, key=lambda each: -len(each[2])) if is_mixed else [nearest]

    @torch.no_grad()
    def signs(self, name: str, shift: Shift) -> Signs:
        """Gather the signs of a classifier's loss."""
        place, summary, own = shift.place, shift.place.summary, self.models[name]
        at_home, answers = _answers(own, place.rows), _answers(self.model, shift.features)

        def contradicted(features: Tensor, classes: Tensor) -> Tensor:
            return 1 - place.logits(features).softmax(1).gather(1, classes[:, None])[:, 0]

        disputed = contradicted(shift.alignment()(shift.features), answers).mean()
        disputed -= contradicted(place.rows, at_home).mean()
        swayed = shift.weights @ (_answers(self.model, shift.moved_rows()) != at_home).float()
        asked, unsure = own if summary.held_out else self.model, 0.0  # as the summary did
        sure = asked.scores(asked.head(shift.features).outputs).amax(1)
        if usual := (summary.held_out or summary.expected or {}).get("confidence"):
            count = (summary.held_out or {}).get("rows", summary.rows)
            by_chance = np.std(usual) * math.sqrt(1 / count + 1 / len(sure))
            unsure = float(np.mean(usual) - sure.mean().item() - by_chance)
        lead = 1 - self._scale(place, expected_error(summary, "classification")) - self._chance
        signs = float(disputed), float(swayed), unsure, min(shift.gap, 1) * lead
        return Signs(*(max(sign, 0) for sign in signs))

    def _loss(self, name: str, shift: Shift, expected: Range | None) -> Range:
        """Estimate by how much the error has grown. The range spans what cannot be told apart."""
        if self.model.task != "classification":
            return self._loss_without_classes(shift, self._scale(shift.place, expected))
        signs, (below, above) = self.signs(name, shift), REACH[self.kind]
        loss, most = (loss_of(x, WEIGHTS[self.kind]) for x in (as_read(signs, shift), signs))
        low = -most / 2 if shift.may_be_people else loss - min(below * loss, MOST_REACH)
        return Range(loss, low - LEAST_REACH, most + min(above * most, MOST_REACH) + LEAST_REACH)

    def _loss_without_classes(self, shift: Shift, usual: float) -> Range:
        """Count as wrong what the shift does to the answers for made-up rows.

        As in `adapt`, a table's column counts only if it seems to be measured differently. The
        range reaches as far as if all did.
        """
        sure = shift.measured if self.by_column else None
        loss, most = (self._sway(shift, shift.moved_rows(only)) for only in (sure, None))
        if self.model.task == "regression":
            loss, most = (math.hypot(usual, x) - usual for x in (loss, most))
        return Range(loss, loss / 3, 1.5 * max(loss, most))

    def _sway(self, shift: Shift, moved: Tensor) -> float:
        """Say how far the answers for made-up rows change if they are `moved` so."""
        before, after = (_answers(self.model, x) for x in (shift.place.rows, moved))
        if self.model.task == "regression":
            return float((shift.weights @ (after - before).float().square()).sqrt())
        return float(shift.weights @ (after != before).float().view(len(moved), -1).mean(1))

    def _scale(self, place: Place, expected: Range | None) -> float:
        """Return the expected error or, where none is known, a guess by which to weigh a loss."""
        if expected:
            return expected.value
        if self.model.task == "regression":
            return float(_answers(self.model, place.rows).std()) / 2
        return (1 - self._chance) / 4

    @property
    def _chance(self) -> float:
        return 1 / len(self.model.classes) if self.model.task == "classification" else 0.5

    def _cause(self, shift: Shift, alarm: bool) -> tuple[Cause, list[int]]:
        """Name the kind of shift and, for an alarm, any few columns that are to blame."""
        moved = list(shift.column_gaps)
        lost = [at for at in moved if shift.lost[at] > LOST_SHARE]
        if not lost and shift.may_be_people:
            return "people", []
        if not moved and shift.drift < SLIGHT_DRIFT:
            return "none", []
        few = lost or next((x for x in (shift.measured, moved) if 0 < len(x) <= FEW_COLUMNS), [])
        if not (alarm and few) or len(few) > TRIED_COLUMNS:
            return "columns" if few else "place", few * alarm
        costs = [self._sway(shift, shift.moved_in(at)) for at in few]
        return "columns", [at for at, x in zip(few, costs, strict=True) if x >= max(costs) / 5]


def loss_of(signs: Any, weights: Sequence[float]) -> Any:
    """Turn signs into a loss of accuracy. Strong ones count for more than their sum."""
    total = np.dot(signs, weights)
    return total * (1 + total)


def as_read(signs: Signs, shift: Shift) -> Signs:
    """Discount the signs that come from aligning, if the shift may be one of people."""
    if not shift.may_be_people:
        return signs
    return Signs(*(PEOPLE_WEIGHT * x for x in signs))._replace(unsure=signs.unsure)


def expected_error(summary: DataSummary, task: str) -> Range | None:
    """Return a model's error at a place: as measured on held-out rows, or as its run estimated."""
    if not summary.held_out:
        error = (summary.expected or {}).get("error")
        return error and Range(*error)
    return error_of(summary.held_out["metrics"], summary.held_out["rows"], task)


def error_of(metrics: Mapping[str, float], rows: int, task: str) -> Range:
    """Turn the `metrics` on so many rows into an error."""
    if task != "regression":
        return Range.of_share(1 - metrics["acc_avg"], rows)
    reach = math.exp(NINE_IN_TEN / math.sqrt(rows))
    return Range(metrics["rmse"], metrics["rmse"] / reach, metrics["rmse"] * reach)


def measured_error(answers: np.ndarray, labels: np.ndarray, task: str) -> Range | None:
    """Return the error on the rows that have a label, or None if they are too few to go by."""
    known = has_label(labels)
    answers, labels, rows = answers[known], labels[known], int(known.sum())
    if rows < LEAST_LABELS:
        return None
    if task == "classification":
        return Range.of_share(float((answers != labels).mean()), rows)
    squares = np.nanmean(np.square(answers - labels.astype(float)).reshape(rows, -1), axis=1)
    reach = NINE_IN_TEN * squares.std(ddof=1) / math.sqrt(rows)
    found = np.clip(squares.mean() + np.array([0, -reach, reach]), 0, None)
    return Range(*(np.sqrt(found) if task == "regression" else found).tolist())


def alarm_by_labels(measured: Range, expected: Range, task: str) -> bool | None:
    """Say whether labels show a notable loss, or that there is none. None leaves it open."""
    loss = measured.plus(Range(-expected.value, -expected.high, -expected.low))
    notable = notable_loss(expected.value, task)
    if loss.value > notable and loss.low > 0:
        return True
    return False if measured.high < expected.value + notable else None


def _answers(model: Model, features: Tensor) -> Tensor:
    """Give the likeliest answers, which the summaries describe, whatever a threshold says."""
    return decisions(model.scores(model.head(features).outputs), model.task)


def _described(shift: Shift, at: int, gap: float) -> dict[str, Any]:
    """Describe a column that has moved: the share of cells that it `lost`, and its `medians`."""
    assert shift.cells is not None
    found = {"name": shift.place.columns[at]["name"], "gap": gap, "lost": float(shift.lost[at])}
    records: Sequence[Any] = shift.place.summary.columns or ()
    known = shift.cells[~np.isnan(shift.cells[:, at]), at]
    if "quantiles" not in records[at]:
        return found
    both = records[at]["quantiles"], known
    return found | {"medians": [float(np.median(x)) for x in both] if all(map(len, both)) else None}

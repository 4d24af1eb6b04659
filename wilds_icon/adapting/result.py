"""`Result`: a run's finished models, each with its outputs on the run's data, and the verdict."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wilds_icon.adapting.columns import ColumnReading
from wilds_icon.data.batches import GivenLabels
from wilds_icon.judging.estimate import Estimate
from wilds_icon.judging.places import fit_gate
from wilds_icon.judging.rule import Signs
from wilds_icon.judging.scoring import class_scores, metrics
from wilds_icon.judging.verdict import Comparison, Verdict
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.models.model import HeadOutputs, Model
from wilds_icon.models.stack import Stack
from wilds_icon.training.stacking import best_share

ROWS_AT_ONCE = 1024
NOTABLE_DROP = 0.03
PICTURED_ROWS = 1000
NOTABLE_LOSS = 0.05  # of the importance of a table's columns
HARMLESS = (
    0.01  # the share of labelled rows' predictions that the setting for the new place may change
)


class BackboneFeatures(NamedTuple):
    """The features of all the new data, of the held-out rows, and of those that a report shows."""

    target: Tensor
    held_out: Tensor
    held_out_labels: np.ndarray
    pictured: Tensor


class Candidate(NamedTuple):
    """A finished model, on the CPU, and its outputs. The user's own classifier has no `epoch`.

    For the new data, `scores` has its probabilities or numbers, `predictions` its labels,
    `by_epoch` each epoch's labels, and `features` what its last layer reads. `pictured` has those
    features for some labelled rows.
    `held_out` has its metrics on the held-out rows when it is told that they are from the old
    place, and `as_saved` when it is not.
    """

    model: Model
    epoch: int | None
    by_epoch: list[Tensor]
    samples: BackboneFeatures
    scores: Tensor
    predictions: Tensor
    held_out_predictions: np.ndarray
    held_out: dict[str, float]
    as_saved: dict[str, float]
    pictured: Tensor
    features: Tensor
    novelty: Tensor | None
    estimate: Estimate | None = None

    @classmethod
    def of(
        cls, model: Model, epoch: int | None, by_epoch: list[Tensor], samples: BackboneFeatures
    ) -> "Candidate":
        """Apply a finished model to the samples' features."""
        new, old = head_of(model, samples.target), model.for_domain("source")

        def on_held_out(each: Model) -> np.ndarray:
            return each.decisions(head_of(each, samples.held_out)).numpy()

        told = on_held_out(old)
        held_out, as_saved = (
            metrics(each, samples.held_out_labels, model.task)
            for each in (told, on_held_out(model))
        )
        pictured = head_of(old, samples.pictured).embedded
        novelty = model.novelty(new) if "novelty" in model.description else None
        found = model.scores(new.outputs), model.decisions(new), told, held_out, as_saved
        return cls(model, epoch, by_epoch, samples, *found, pictured, new.embedded, novelty)

    def with_model(self, model: Model) -> "Candidate":
        """Return the same for a changed model, with this one's estimate."""
        return self.of(model, self.epoch, self.by_epoch, self.samples)._replace(
            estimate=self.estimate
        )

    def held_out_scores(self, *, with_threshold: bool = True) -> dict[str, Any]:
        """Score a classifier, class by class, on the held-out rows as rows of the old place."""
        old, samples = self.model.for_domain("source"), self.samples
        probabilities = old.scores(head_of(old, samples.held_out).outputs)
        predictions = self.held_out_predictions if with_threshold else None
        return class_scores(probabilities, samples.held_out_labels, old.classes, predictions)


class Findings(NamedTuple):
    """What a run says of the new data, and of the model that the user gets.

    `shift` is what it takes the shift to be, and `columns` what moved in a table. `no_estimate`
    says why there is none. `error` is the estimate for a task without classes. `disputed` are the
    new rows whose labels would best tell the readings apart. `signs` are what the rule read of each
    model, and `rivals` that model's accuracy under the other readings. `given_scores` are on the
    labels that the user gave, each from a run that had not learnt it. `comparison` can judge
    any other model's classes for the `compared_rows`.
    """

    shift: Literal["none", "shares", "people", "instrument", "other"] = "other"
    columns: ColumnReading | None = None
    no_estimate: str | None = None
    error: dict[str, Any] | None = None
    accept: Sequence[dict[str, float]] = ()
    disputed: Sequence[int] = ()
    has_new_classes: bool = False
    signs: Mapping[str, Signs] = {}
    rivals: Mapping[str, Sequence[float]] = {}
    given_scores: Mapping[str, Any] = {}
    comparison: Comparison | None = None
    compared_rows: np.ndarray | None = None


class Result(NamedTuple):
    """What `adapt` returns. With `falls_back`, the user gets the baseline."""

    adapted: Candidate
    baseline: Candidate | None = None
    verdict: Verdict | None = None
    falls_back: bool = False
    findings: Findings = Findings()

    @property
    def chosen(self) -> Candidate:
        """The model that the user gets."""
        return self.baseline if self.baseline and self.falls_back else self.adapted

    def with_chosen(self, candidate: Candidate) -> "Result":
        """Return this result with another version of the model that the user gets."""
        if self.falls_back:
            return self._replace(baseline=candidate)
        return self._replace(adapted=candidate)

    def class_scores(self) -> dict[str, Any]:
        """Return a classifier's scores on the held-out rows, and on any labels that were given."""
        if self.chosen.model.task != "classification":
            return {}
        found = {"source_val": self.chosen.held_out_scores(), "given": self.findings.given_scores}
        return {split: scores for split, scores in found.items() if scores}


def loses_the_old_place(told: float, untold: float) -> bool:
    """Say whether a model scores notably less on held-out rows when it is not told their place."""
    return told - untold > NOTABLE_DROP


@torch.no_grad()
def head_of(model: Model, features: Tensor) -> HeadOutputs:
    """Apply what follows a model's backbone to any number of rows."""
    parts = map(model.head, features.split(ROWS_AT_ONCE))
    return HeadOutputs(*map(torch.cat, zip(*parts, strict=True)))


def with_stack(
    model: Model,
    stack: Stack | None,
    samples: BackboneFeatures,
    adapting: float,
    given: GivenLabels | None,
    share: float | None = None,
) -> Model:
    """Give a table's model this stack, or none. Held-out rows decide the network's `share`.

    In the new place, the share `adapting` of the stack's vote goes to the network. All of it does
    if the `given` labels, which only the network has learnt, show that the stack fails there.
    """
    about = {key: x for key, x in model.description.items() if key != "network_share"}
    model, rows = model.changed(about, stack=None), samples.held_out
    if stack is None:
        return model
    alone = model.changed(about | {"network_share": {"source": 0, "target": 0}}, stack=stack)
    if share is None:
        own, network = (head_of(x.for_domain("source"), rows).outputs for x in (alone, model))
        share = best_share(own.numpy(), network.numpy(), samples.held_out_labels)
    if given is not None:
        features = samples.target[given.rows]
        fails = _too_often_wrong(head_of(alone, features).outputs, given.labels)
        adapting = 1.0 if fails or stack.lost(features).mean() > NOTABLE_LOSS else adapting
        about = about | {"learnt_gaps": True}
    shares = {"source": share, "target": share + adapting * (1 - share)}
    return model.changed(about | {"network_share": shares}, stack=stack)


def _too_often_wrong(logits: Tensor, labels: Tensor) -> bool:
    """Say whether there are more mistakes than the confidence allows for, beyond chance."""
    confidence, classes = logits.softmax(1).max(1)
    excess = (classes != labels).sum() - (1 - confidence).sum()
    return bool(excess > 2 * (confidence * (1 - confidence)).sum().sqrt())


def with_gate(
    model: Model, old: Tensor, new: Tensor, *, calibrates: bool, is_partial: bool
) -> Model:
    """Teach a model to tell rows like the `old` from rows like the `new`, where that matters.

    With `is_partial`, the rest of the new data is like the old.
    """
    about, shares = model.description, model.description.get("network_share")
    alignment = about.get("alignment") or {"scale": [], "offset": []}
    aligns = any(alignment["offset"]) or any(x != 1 for x in alignment["scale"])
    differs = shares["source"] != shares["target"] if shares else calibrates
    if min(len(old), len(new)) < LEAST_SAMPLES or not (aligns or differs):
        return model
    # Without a bottleneck the model is a library's own, and stays so if that serves both places.
    if isinstance(model[1], nn.Identity) and model.task == "classification" and not shares:
        first, second = (head_of(x, old).outputs for x in (model, model.for_domain("source")))
        if (first.argmax(1) != second.argmax(1)).float().mean() <= HARMLESS:
            return model
    return model.changed(about | {"gate": fit_gate(old, new) | {"is_partial": is_partial}})


def pictured_rows(count: int) -> np.ndarray:
    """Choose the rows of a data set that the report's picture shows."""
    return np.sort(np.random.default_rng(0).permutation(count)[:PICTURED_ROWS])

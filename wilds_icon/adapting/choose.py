"""Chooses between a run's classifiers, and says how good the chosen one is."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wilds_icon.adapting.columns import DECISIVE, ColumnReading
from wilds_icon.adapting.refine import Refiner
from wilds_icon.adapting.result import Candidate, Findings, Result, head_of, pictured_rows
from wilds_icon.adapting.trainer import SampledFeatures
from wilds_icon.config.adapt import ReviewOptions
from wilds_icon.data.batches import GivenLabels
from wilds_icon.judging.data_summary import stored_temperature, temperature
from wilds_icon.judging.estimate import (
    TOO_FAR,
    Estimate,
    acceptance,
    estimate_from_labels,
    estimate_without_labels,
)
from wilds_icon.judging.novelty import NOTABLE, UNFAMILIAR, as_linear, novelty
from wilds_icon.judging.places import PartialAlignment, can_tell_apart
from wilds_icon.judging.reference import Reading, RidgeReference, likeliest_shares
from wilds_icon.judging.rule import Signs, fitted_rule, forecast_accuracy
from wilds_icon.judging.verdict import CANNOT_TELL, Comparison, class_shares
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.method.ensemble import sharpening
from wilds_icon.method.space import FeatureSpace
from wilds_icon.models.model import Model, chance_of_new

CALIBRATED_ROWS, MOST_CONFIDENT = 20_000, 0.99
DISPUTED_SHARE, DISPUTED_ROWS = 0.05, 50
AMONG_THE_OLD, ALIKE = 0.8, 0.9  # overlaps: of rows among the labelled data, and of no shift
EVENED_OUT = 0.1  # the share of the new data that aligning takes from its commonest classes
WHY_NOT_ADAPTED = {
    "none": "The new data is like your labelled data, so there is nothing to adapt to.",
    "people": "No column seems to be measured differently, so the run keeps to what it learnt.",
}


class Chooser:
    """Holds the readings of the shift that still stand, as references' logits for some new rows."""

    def __init__(
        self,
        options: ReviewOptions,
        refiner: Refiner,
        baseline: Candidate | None,
        columns: ColumnReading | None,
        *,
        is_frozen: bool,
    ) -> None:
        assert refiner.ridge is not None
        self.options, self.refiner, self.is_frozen = options, refiner, is_frozen
        self.baseline, self.columns = baseline, columns
        found, ridge, placement = refiner.start, refiner.ridge, refiner.placement
        self.rows, self.prior = found.rows, class_shares(ridge.space)
        if baseline is not None and not is_frozen:
            found = self._features_of(baseline)  # which suit the task, and owe the new data nothing
            placement = PartialAlignment.of(*found[:3], columns.moves if columns else None)
            ridge = self._ridge(found, placement)
        self.found = found
        # The user's own classifier has not learnt the labelled data, and may never have learnt.
        is_ours = baseline is not None and (baseline.epoch is not None or refiner.data.is_drawn)
        self.trained = baseline if is_ours else None
        self.shift = self._kind_of_shift()
        reading, rivals = self._reading(ridge, placement), []
        if columns is not None and columns.rival is not None:
            other = PartialAlignment.of(*found[:3], columns.rival)
            rivals.append(self._reading(self._ridge(found, other), other))
        elif columns is None and (rival := self._other_shares(reading)):
            rivals.append(rival)
        self.share_logits = None
        if self.shift == "shares":
            self.share_logits = (
                likeliest_shares(reading.logits[-1], self.prior) / self.prior
            ).log()
            reading = reading.shifted(self.share_logits)
        self.comparison = Comparison(ridge, reading, rivals)
        # What always answering the commonest class would get on the new data.
        logits = ridge.logits if self.share_logits is None else ridge.logits + self.share_logits
        self.commonest = float(logits.softmax(1).mean(0).max())

    def choose(self, adapted: Candidate) -> Result:
        """Compare the adapted model with the baseline, and estimate the accuracy of each."""
        options, baseline, comparison = self.options, self.baseline, self.comparison
        if (trained := self.trained) and self.share_logits is not None and options.ensemble:
            model = trained.model.for_shares(self.share_logits / self._temperature(trained))
            adapted = trained.with_model(model)
        before = None if baseline is None else self.classes(baseline)
        signs = {"adapted": comparison.signs(self.classes(adapted), before)}
        rivals = {"adapted": self._rivals(adapted)}
        adapted = adapted._replace(estimate=self._estimate(signs["adapted"], rivals["adapted"]))
        verdict, falls_back = None, False
        if baseline is not None and before is not None:
            signs["baseline"], rivals["baseline"] = comparison.signs(before), self._rivals(baseline)
            estimate = self._estimate(signs["baseline"], rivals["baseline"])
            baseline = baseline._replace(estimate=estimate)
            if options.verdict:
                verdict = comparison.verdict(
                    before, self.classes(adapted), is_frozen=self.is_frozen
                )
                if verdict.outcome == "helped" and self._is_too_far(signs["adapted"]):
                    verdict = verdict._replace(outcome="unclear", reason=CANNOT_TELL)
                reason = WHY_NOT_ADAPTED.get(self.shift)
                is_needless = bool(reason and trained and options.ensemble)
                if reason and is_needless:
                    verdict = verdict._replace(outcome="unclear", reason=reason)
                falls_back = options.fall_back and (is_needless or verdict.outcome == "hurt")
        findings = Findings(self.shift, self.columns, disputed=self._disputed())
        findings = findings._replace(signs=signs, rivals=rivals)
        findings = findings._replace(comparison=comparison, compared_rows=self.rows)
        return Result(adapted, baseline, verdict, falls_back, findings)

    def finish(self, result: Result) -> Result:
        """Give the chosen model its confidence and its novelty, and say what can be accepted."""
        options, chosen, findings = self.options, result.chosen, result.findings
        model = chosen.model
        if options.calibrate and not result.falls_back and "share_logits" not in model.description:
            model = self._calibrated(chosen, findings.signs["adapted"])
        if options.ensemble or options.unknown:
            scores, has_new_classes = self._novelty()
            model = with_novelty(model, chosen.samples.target[self.rows], scores)
            findings = findings._replace(has_new_classes=has_new_classes)
        chosen = chosen if model is chosen.model else chosen.with_model(model)
        if chosen.estimate is not None:
            classes, readings = (
                self.classes(chosen),
                (self.comparison.reading, *self.comparison.rivals),
            )
            chances = torch.stack([x.chances(classes) for x in readings]).amin(0).numpy()
            confidence = chosen.scores[self.rows].amax(1).numpy()
            findings = findings._replace(
                accept=acceptance(confidence, chances, chosen.estimate.low)
            )
        elif options.estimate:
            findings = findings._replace(no_estimate=TOO_FAR)
        return result.with_chosen(chosen)._replace(findings=findings)

    def checked_by_labels(
        self, candidate: Candidate, given: GivenLabels, unseen: Tensor
    ) -> Estimate:
        """Estimate an accuracy from given labels. `unseen` has classes found without each label."""
        classes, at = self.classes(candidate).clone(), np.isin(self.rows, given.rows)
        sampled = np.isin(given.rows, self.rows)
        classes[torch.from_numpy(at)] = unseen[torch.from_numpy(sampled)]
        chances = self.comparison.reading.chances(classes).numpy()
        right = (unseen == given.labels).numpy()[sampled]
        return estimate_from_labels(right, chances[at], chances.mean(), self.commonest)

    def classes(self, candidate: Candidate) -> Tensor:
        """Return a model's classes for the sampled new rows."""
        return candidate.predictions[self.rows]

    def _features_of(self, baseline: Candidate) -> SampledFeatures:
        data = self.refiner.data
        labels = data.classes[pictured_rows(len(data.source))]
        samples = baseline.samples
        return SampledFeatures(
            samples.pictured[None], labels, samples.target[None, self.rows], self.rows
        )

    def _ridge(self, found: SampledFeatures, placement: PartialAlignment) -> RidgeReference:
        return RidgeReference(self.refiner.space_of(found, placement(found.target)))

    def _reading(
        self, ridge: RidgeReference, placement: PartialAlignment, trust: float = 1
    ) -> Reading:
        """Ask the ridge classifier and any baseline about the new rows, aligned in this way.

        The shares that they predict are believed as far as the data mingles, times `trust`.
        """
        logits = [ridge.logits]
        if (baseline := self.trained) is not None:
            outputs = head_of(baseline.model, placement(self.found.target)[0]).outputs
            logits.append(outputs * self._temperature(baseline))
        if self.refiner.data.is_drawn:  # drawn classes lie too far apart to calibrate anything
            sureness = float(logits[-1].softmax(1).amax(1).mean())
            logits[0] = logits[0] * sharpening(logits[0], sureness)
        # In a table, other people move the predicted shares as well, and need no correction.
        trust *= ridge.space.overlap if self.columns is None else 0
        return Reading(logits).in_its_own_shares(self.prior, trust)

    def _other_shares(self, aligned: Reading) -> Reading | None:
        """Return the reading that lopsided predictions are right, if it stands.

        A shift can push a model towards one class, and aligning then mends that. But that class
        may also have become commoner, and aligning then takes it away.
        """
        found = self.found
        as_it_is = PartialAlignment.of(*found[:3], torch.tensor(False))
        ridge = self._ridge(found, as_it_is)
        reading = self._reading(ridge, as_it_is, trust=0)
        own, other = ((x.shares - self.prior).abs().sum() / 2 for x in (aligned, reading))
        is_wider = ridge.spreads_wider and not self.refiner.data.is_drawn  # those spread too little
        if other < own + EVENED_OUT or is_wider or not ridge.is_as_sure:
            return None
        reading = reading.in_its_own_shares(self.prior, 1)
        if (given := self.refiner.hints.given) is not None:
            ours, its = (x.chances(given.clamp_min(0))[given >= 0] for x in (aligned, reading))
            if (ours.log() - its.log()).sum() > DECISIVE:
                return None
        return reading

    def _temperature(self, baseline: Candidate) -> float:
        """Find the factor that calibrates the baseline's logits on the held-out rows."""
        if self.refiner.data.is_drawn:
            return stored_temperature(baseline.model.description)
        logits = head_of(baseline.model, baseline.samples.held_out).outputs
        return temperature(logits, torch.from_numpy(baseline.samples.held_out_labels))

    def _kind_of_shift(self) -> Any:
        columns, refiner = self.columns, self.refiner
        assert refiner.ridge is not None
        if columns is not None and columns.aligned:
            return "instrument"
        if columns is not None and columns.only_shares:
            return "shares"
        old, new = refiner.start.source[0], refiner.start.target[0]
        is_alike = refiner.ridge.space.overlap > ALIKE and not refiner.ridge.shares_differ
        if is_alike and refiner.hints.given is None and not can_tell_apart(old, new):
            return "none"
        return "other" if columns is None else "people"

    def _is_too_far(self, signs: Signs) -> bool:
        """Say whether only the references speak for a gain, and they cannot give a number."""
        rule = fitted_rule()
        return self.columns is None and forecast_accuracy(signs, rule).doubt > rule["most_doubt"]

    def _rivals(self, candidate: Candidate) -> list[float]:
        return [x.agreement(self.classes(candidate)) for x in self.comparison.rivals]

    def _estimate(self, signs: Signs, rivals: list[float]) -> Estimate | None:
        if not (self.options.estimate or self.options.calibrate):
            return None
        taught = 0.0 if self.refiner.hints.given is None else self.refiner.given_weight
        found = estimate_without_labels(signs, rivals, fitted_rule(), taught)
        return found and Estimate.of(found.accuracy, found.low, found.high, self.commonest)

    def _disputed(self) -> list[int]:
        """Draw rows from the surer half of those to which two readings give different classes."""
        columns, comparison = self.columns, self.comparison
        if comparison.rivals:
            other = comparison.rivals[0].probabilities
        elif columns is not None and columns.aligned and self.baseline is not None:
            other = self.baseline.scores[self.rows]
        else:
            return []
        (sure, classes), (other_sure, others) = (
            comparison.reading.probabilities.max(1),
            other.max(1),
        )
        differ = (classes != others).nonzero()[:, 0]
        if len(differ) < DISPUTED_SHARE * len(classes):
            return []
        surest = differ[(sure * other_sure)[differ].argsort(descending=True, stable=True)]
        half = surest[: max(len(surest) // 2, DISPUTED_ROWS)].numpy()
        return self.rows[np.random.default_rng(0).permutation(half)[:DISPUTED_ROWS]].tolist()

    def _calibrated(self, candidate: Candidate, signs: Signs) -> Model:
        """Scale a model's logits for the new place, so that its mean confidence is its estimate.

        Where there is none, it is on the low side of what the rule expects.
        """
        model, features = candidate.model, candidate.samples.target
        features = features[:: -(-len(features) // CALIBRATED_ROWS)]
        if gate := model.description.get("gate"):
            is_new = chance_of_new(features, gate)[:, 0] > 0.5
            features = features[is_new] if is_new.any() else features
        logits = head_of(model.for_domain("target"), features).outputs
        expected, doubt = forecast_accuracy(signs, fitted_rule())
        wanted = expected - doubt if candidate.estimate is None else candidate.estimate.accuracy
        wanted = min(max(wanted, 1.05 / logits.shape[1]), MOST_CONFIDENT)
        return model.sharpened(sharpening(logits, wanted) ** self.refiner.ensemble_weight)

    def _novelty(self) -> tuple[Tensor, bool]:
        """Score how unfamiliar the new rows are, and say whether that points to new classes."""
        refiner = self.refiner
        assert refiner.ridge is not None
        space, (source, labels, target, _) = refiner.ridge.space, refiner.start
        # Rows that were aligned apart from the rest may be another place, or another class.
        if not refiner.placement.moved.all() and space.overlap < AMONG_THE_OLD:
            space = FeatureSpace.of(source, labels, target, space.n_classes)
        scores = novelty(space)
        familiar = scores <= UNFAMILIAR
        if 1 - familiar.float().mean() <= NOTABLE or self.columns is None:
            return scores, bool(1 - familiar.float().mean() > NOTABLE)
        # In a table, other people look unfamiliar too. But then even the rest is unlike the old.
        rest = replace(space, target=space.target[familiar], jitter=space.jitter[familiar])
        return scores, int(familiar.sum()) >= LEAST_SAMPLES and rest.overlap > AMONG_THE_OLD


def with_novelty(model: Model, features: Tensor, scores: Tensor) -> Model:
    """Let a model score any sample's novelty, about as the rows with these features were scored."""
    head = head_of(model, features)
    weights, bias = as_linear(torch.cat([head.features, head.embedded], 1), scores)
    record = {"novelty": {"weights": weights.tolist(), "bias": bias}}
    return model.changed(model.description | record)

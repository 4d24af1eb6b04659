"""Adapts a finished model to new data, without the labelled data that it learnt from.

Rows drawn from its summary stand in for that data in `adapt`. A model without a summary has only
its head to go by. The result is one more place of the model, beside those that it has seen.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from wilds_icon.adapting.adapt import adapt
from wilds_icon.adapting.choose import with_novelty
from wilds_icon.adapting.head_only import REASONS, adapt_head, checked_by_labels
from wilds_icon.adapting.result import BackboneFeatures, Candidate, Findings, Result, head_of
from wilds_icon.adapting.stand_ins import no_stand_ins, settled_columns, stand_ins
from wilds_icon.adapting.starting_model import StartingModel
from wilds_icon.adapting.summaries import expected_of, summarise_new_data
from wilds_icon.adapting.threshold import NOT_ESTIMATED, carried_threshold
from wilds_icon.adapting.training_data import with_features
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.dataset import Dataset
from wilds_icon.judging.data_summary import DataSummary
from wilds_icon.judging.estimate import TOO_FAR, estimate_without_labels
from wilds_icon.judging.places import can_tell_apart, fit_router, outline
from wilds_icon.judging.rule import fitted_rule
from wilds_icon.judging.verdict import TOLERATED_LOSS, Verdict
from wilds_icon.method.alignment import LEAST_SAMPLES, sampled_rows
from wilds_icon.models.model import Model

MOST_PLACES = 25
MISROUTED = 0.05  # the share of a place's answers that other places may change
NO_GROUND = "The model has no summary of its labelled data, so nothing says how right it is."
SEEN = "The new data is like a place that the model is adapted to already."
GOES_BACK = "So it is answered as the model did before it was adapted to other places."

logger = logging.getLogger(__name__)


def adapt_again(
    model: Model, new: Dataset, config: AdaptConfig, cache: Path | None = None
) -> tuple[Result, Dataset]:
    """Return the result, whose baseline is the model as it came, and the rows that stood in."""
    new = with_features(config, model, new, cache)
    places = _places_of(model.cpu().eval())
    about = model.description
    # The summary of a module's features does not say how a table's columns vary together.
    if "source" not in about.get("summaries", {}) or {"columns", "library"} <= about.keys():
        labelled = no_stand_ins(new)
        result = _from_the_head(places, new)
    else:
        result, labelled = _from_the_summary(places, new, config)
    return _as_one_more_place(model, places, result, labelled, new, config), labelled


def _places_of(model: Model) -> list[Model]:
    """List a model's places, each with its own summary. The first is that of the labelled data."""
    places, summaries = model.places(), model.description.get("summaries", {})
    if len(places) == 1 and "source" in summaries:
        is_adapted = "target" in model.description.get("outlines", {})  # as a baseline is not
        places = [model.for_domain(name) for name in ("source", "target")[: 1 + is_adapted]]
    first, *others = places
    # Other class shares are not another place, and are found anew each time.
    others = [x for x in others if _summary_of(x) and "share_logits" not in x.description]
    return [_with_summaries(first, "source"), *(_with_summaries(x, "target") for x in others)]


def _with_summaries(model: Model, place: str) -> Model:
    kept = {name: x for name, x in model.description.get("summaries", {}).items() if name == place}
    return model.changed(model.description | {"summaries": kept})


def _summary_of(place: Model) -> DataSummary | None:
    return DataSummary.of(place.description, "target")


def _is_taught(place: Model) -> bool:
    """Say whether the user gave labels for this place."""
    return bool(place.description["summaries"].get("target", {}).get("n_given"))


def _from_the_summary(
    places: Sequence[Model], new: Dataset, config: AdaptConfig
) -> tuple[Result, Dataset]:
    """Start from the labelled data's layers, or those of the last place that had labels."""
    logger.info("Rows drawn from the model's summary stand in for its labelled data.")
    taught = next(filter(_is_taught, reversed(places)), None)
    start, labelled = places[0], stand_ins(places[0], new, config.seed)
    about = start.description
    if taught is not None:
        start = taught.for_domain("source")
        about = start.description | {"summaries": about["summaries"]}
        if shares := taught.description.get("network_share"):  # only the network learnt the labels
            about["network_share"] = dict.fromkeys(shares, shares["target"])
        if not config.align_columns and config.align:
            config = replace(config, align_columns=settled_columns(taught, labelled, new))
    start = start.changed({key: x for key, x in about.items() if key != "threshold"})
    config = replace(config, fall_back=config.fall_back and new.labels is None)
    return adapt(StartingModel(start, True), labelled, new, config), labelled


def _from_the_head(places: Sequence[Model], new: Dataset) -> Result:
    """Start from the first place or, to keep what given labels taught, the last that had some."""
    start = next(filter(_is_taught, reversed(places)), places[0]).for_domain("target")
    (adapted, outcome), features = adapt_head(start, new), new.features[0]
    samples = BackboneFeatures(features, features[:0], np.zeros(0, int), features[:0])
    verdict, findings = Verdict("unclear", REASONS[outcome], 0, {}), Findings(no_estimate=NO_GROUND)
    before, after = (Candidate.of(x, None, [], samples) for x in (start, adapted))
    if checked := checked_by_labels(start, new):
        after, findings = after._replace(estimate=checked[0]), Findings(given_scores=checked[1])
    return Result(after, before, verdict, outcome not in ("regrouped", "taught"), findings)


def _as_one_more_place(
    model: Model,
    places: list[Model],
    inner: Result,
    labelled: Dataset,
    new: Dataset,
    config: AdaptConfig,
) -> Result:
    """Join what the run made to the model's places, and compare that with the model as it came.

    The `inner` result compares it only with the layers that the run started from.
    """
    findings, verdict, samples = inner.findings, inner.verdict, inner.adapted.samples
    assert verdict is not None
    rows, comparison = findings.compared_rows, findings.comparison
    before = Candidate.of(model, None, [], samples)
    # Where adapting is of no use, those layers may still do better than another place's.
    goes_back = inner.falls_back and _changed(before, inner.chosen) > TOLERATED_LOSS
    is_old_place = new.labels is None and findings.shift in ("none", "shares")
    made = inner.chosen if goes_back else inner.adapted
    joined = _joined(model, places, made, labelled, new, is_old_place=is_old_place)
    after, falls_back = Candidate.of(joined, None, [], samples), inner.falls_back and not goes_back

    if comparison is not None and not falls_back:
        classes = (x.scores[rows].argmax(1) for x in (before, after))
        verdict = comparison.verdict(*classes, is_frozen=True)
        falls_back = verdict.outcome == "hurt"
    elif goes_back:
        verdict = verdict._replace(reason=f"{verdict.reason} {GOES_BACK}")
    if len(new) < LEAST_SAMPLES or (comparison is None and len(labelled)):
        falls_back = True
    elif not falls_back and new.labels is None and _has_seen(places, before):
        verdict, falls_back = verdict._replace(outcome="unclear", reason=SEEN), True
    # The references know nothing of labels that were given, and cannot overrule them.
    falls_back = falls_back and config.fall_back and new.labels is None
    verdict = verdict._replace(changed=_changed(before, after))
    result = Result(after, before, verdict, falls_back, findings)
    if comparison is None:  # then only given labels can have made an estimate
        result = result._replace(adapted=after._replace(estimate=inner.adapted.estimate))
    else:
        result = _with_findings(result, inner, config)
    if own := result.adapted.model.description["summaries"].get("target"):
        own["expected"] = expected_of(result.adapted, None)
    return result


def _changed(first: Candidate, second: Candidate) -> float:
    return float((first.scores.argmax(1) != second.scores.argmax(1)).float().mean())


def _has_seen(places: Sequence[Model], as_it_came: Candidate) -> bool:
    """Say whether the new data is like a place that the model has seen, and is answered as such."""
    rows = sampled_rows(np.zeros(len(as_it_came.scores)))
    features, classes = as_it_came.samples.target[rows], as_it_came.scores[rows].argmax(1)
    return any(
        (head_of(place, features).outputs.argmax(1) != classes).float().mean() <= MISROUTED
        and not can_tell_apart(summary.draw()[0], features)
        for place in reversed(places)
        if (summary := _summary_of(place)) and summary.rows >= LEAST_SAMPLES
    )


def _joined(
    model: Model,
    places: list[Model],
    made: Candidate,
    labelled: Dataset,
    new: Dataset,
    *,
    is_old_place: bool,
) -> Model:
    """Add a place to a model's. If it `is_old_place`, it answers for the labelled data's too."""
    if len(places) >= MOST_PLACES:
        untaught = (x for x in places[1:] if not _is_taught(x))
        oldest = next(untaught, places[1])
        places = [x for x in places if x is not oldest]
    own = summarise_new_data(made, new, labelled)
    summaries = places[0].description["summaries"] | ({"target": own} if own else {})
    outlines = dict(model.description.get("outlines", {}))
    if found := outline(made.samples.target):
        outlines |= {f"place_{len(outlines)}": outlines["target"]} if "target" in outlines else {}
        outlines["target"] = found
    latest = made.model.for_domain("target")
    about = latest.description | {"summaries": summaries, "outlines": outlines}
    latest = carried_threshold(places[0], latest.changed(about), labelled)

    nothing = made.samples.target[:0]
    known = [DataSummary.of(places[0].description), *map(_summary_of, [*places[1:], latest])]
    # Only drawn rows, or the router would learn to tell those from real ones.
    rows = [nothing if x is None else x.draw(seed=n)[0] for n, x in enumerate(known)]
    if is_old_place:
        rows[0], rows[-1] = nothing, torch.cat([rows[0], rows[-1]])
    return latest.after(places, fit_router(rows)).eval()


def _with_findings(result: Result, inner: Result, config: AdaptConfig) -> Result:
    """Carry over the estimates and the novelty, from the models that `adapt` compared."""
    findings = result.findings
    comparison, rows = findings.comparison, findings.compared_rows
    assert comparison is not None
    assert result.baseline is not None

    def estimated(candidate: Candidate, own: Candidate | None) -> Candidate:
        classes = candidate.predictions
        if not (config.estimate and classes.equal(candidate.scores.argmax(1))):  # by a threshold
            return candidate
        if own is not None and _changed(candidate, own) <= TOLERATED_LOSS:
            return candidate._replace(estimate=own.estimate)
        signs, rivals = comparison.signs(classes[rows]), comparison.rivals
        under_rivals = [x.agreement(classes[rows]) for x in rivals]
        found = estimate_without_labels(signs, under_rivals, fitted_rule())
        return candidate._replace(estimate=found)

    result = result._replace(
        adapted=estimated(result.adapted, inner.adapted),
        baseline=estimated(result.baseline, inner.baseline),
    )
    chosen = result.chosen
    if (novelty := inner.chosen.novelty) is not None:
        chosen = chosen.with_model(
            with_novelty(chosen.model, chosen.samples.target[rows], novelty[rows])
        )
    departure = (chosen.scores - inner.chosen.scores).abs().amax(1).mean()
    if chosen.estimate is None or departure > TOLERATED_LOSS:
        findings = findings._replace(accept=())
    reason = TOO_FAR if chosen.predictions.equal(chosen.scores.argmax(1)) else NOT_ESTIMATED
    reason_given = reason if config.estimate and chosen.estimate is None else None
    return result.with_chosen(chosen)._replace(findings=findings._replace(no_estimate=reason_given))

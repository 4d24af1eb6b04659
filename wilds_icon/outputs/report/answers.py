"""Answers the report's first two questions: how good is the model, and did adapting help?

What labels of the new data measure comes before any estimate or verdict.
"""

import math
from collections import Counter
from statistics import fmean
from typing import Literal, NamedTuple

from scipy.stats import binomtest

from wilds_icon.judging.estimate import NEAR_CHANCE, NINE_IN_TEN
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.outputs.report import words
from wilds_icon.outputs.report.runs import Run, Setting

Tone = Literal["plain", "good", "warning"]
LEAST_CHANGE = 0.005  # of a score
FEW_CHANGED = 0.05  # of the predictions
FINDINGS = {
    "helped": ("Probably yes", "suggest that adapting helped"),
    "hurt": ("Probably not", "suggest that adapting hurt"),
    "unclear": ("Cannot tell", "do not settle whether adapting helped"),
}


class Answer(NamedTuple):
    """A few words, the sentences that explain them, and any that the reader must not miss."""

    headline: str
    sentences: list[str]
    warnings: list[str]
    tone: Tone = "plain"


def how_good(setting: Setting) -> Answer:
    """Say how good the model that the user gets is on the new data."""
    if setting.measured:
        headline, sentences = _measured(setting)
    elif setting.values("estimate"):
        headline = f"About {_estimate(setting, 'accuracy'):.0%} right"
        sentences = [
            f"Probably {_estimated_range(setting)}. This is an estimate, not a measurement. Its "
            f"range is meant to hold the true accuracy in 9 of 10 runs."
        ]
        if len(setting.runs) > 1:
            each = words.score(setting.values("estimate", "accuracy"))
            sentences.append(f"Over the seeds, the estimate is {each}.")
    else:
        headline, sentences = "Not known", [_why_unknown(setting)]
    warnings = [*filter(None, [_guessing(setting), _unfamiliar(setting)])]
    return Answer(headline, sentences, warnings, "warning" if warnings else "plain")


def did_it_help(setting: Setting) -> Answer:
    """Compare the adapted model with the baseline. Only a model clear of chance gets green."""
    run = setting.first
    if setting.changes:
        answer = _measured_change(setting)
    elif setting.values("verdict"):
        answer = _judged_change(setting)
    elif run.config["algorithm"] == "ERM":
        return Answer("Not tried", ["This is a baseline (ERM), which does not adapt."], [])
    else:
        return Answer("Not known", ["The run recorded no baseline to compare with."], [])
    if fallen := sum(each.fell_back for each in setting.runs):
        where = f"In {fallen} of the runs, you" if fallen < len(setting.runs) else "You"
        answer.warnings.append(f"{where} get {words.baseline_name(run)}, and not the adapted one.")
    if answer.tone == "good" and not _beats_guessing(setting):
        return answer._replace(tone="plain")
    return answer


def estimate_is_refuted(setting: Setting) -> bool:
    """Say whether the measured accuracy lies outside the estimate's range."""
    measured = setting.values("metrics", "target", "acc_avg")
    if not (measured and setting.values("estimate")):
        return False
    return not _estimate(setting, "low") <= fmean(measured) <= _estimate(setting, "high")


def measured_gain(setting: Setting) -> float:
    """Return the mean measured change, with the sign that makes more better."""
    return fmean(setting.changes) * (-1 if setting.first.config.get("val_metric_decreasing") else 1)


def _measured(setting: Setting) -> tuple[str, list[str]]:
    run, metric = setting.first, setting.first.metric
    shown, name = words.score(setting.measured, metric), words.metric_name(metric)
    headline = f"{shown} right" if metric == "acc_avg" else f"{shown} ({name})"
    sentences = [f"Measured on {_labels(run)}."]
    if (count := run.get("n_scored")) and (others := run.get("n_target") - count):
        sentences.append(
            f"The other {others:,} samples have no label that the model knows, or one that it was "
            f"trained on."
        )
    if reach := _sampling_range(setting):
        sentences.append(f"On more data like this, expect {reach[0]:.0%} to {reach[1]:.0%}.")
    if errors := setting.values("metrics", "target", "mae"):
        root = fmean(setting.values("metrics", "target", "rmse"))
        sentences.append(
            f"A prediction is off by {words.amount(fmean(errors))} on average (root mean square: "
            f"{words.amount(root)}). R² is 1 for a perfect model, and 0 for always naming the mean."
        )
    if setting.values("estimate"):
        sentences.append(
            f"Without these labels, the estimate of accuracy was "
            f"{_estimate(setting, 'accuracy'):.0%}, {_estimated_range(setting)}."
            + " It was wrong: trust the measurement."
            * estimate_is_refuted(setting)
        )
    return headline, sentences


def _labels(run: Run) -> str:
    if run.is_train:
        count = sum(run.evidence.get("label_counts", ()))
        return "the data set's test split" + f", which has {count:,} labels" * bool(count)
    if count := run.get("n_scored"):
        return f"{count:,} label{'s' * (count > 1)} of the new data"
    return "the new data's labels, whose number the run did not record"


def _why_unknown(setting: Setting) -> str:
    run = setting.first
    if not run.is_train:
        return (
            "The new data has no labels to measure on, and the run made no estimate. A score on "
            "your labelled data says little about it."
        )
    if not (scores := setting.scores("val")):
        return "The run has no score on the test split, nor on the validation split."
    return (
        f"The run has no score on the test split. On the validation split, which chose the epoch, "
        f"its {words.metric_name(run.metric)} is {words.score(scores, run.metric)}."
    )


def _estimate(setting: Setting, key: str) -> float:
    return fmean(setting.values("estimate", key))


def _estimated_range(setting: Setting) -> str:
    return f"between {_estimate(setting, 'low'):.0%} and {_estimate(setting, 'high'):.0%}"


def _sampling_range(setting: Setting) -> tuple[float, float] | None:
    """Return Wilson's 90% interval of a measured accuracy, if its number of labels is known."""
    run = setting.first
    count = run.get("n_scored") or sum(run.evidence.get("label_counts", ()))
    is_accuracy = run.metric == "acc_avg" and run.task == "classification"
    if not (count and setting.measured and is_accuracy):
        return None
    low, high = binomtest(round(count * fmean(setting.measured)), count).proportion_ci(
        0.9, "wilson"
    )
    return low, high


def _guessing(setting: Setting) -> str | None:
    """Warn of a model that may be no better than one that ignores its input."""
    run = setting.first
    if not setting.measured:
        doubted = any(setting.values("estimate", "near_chance"))
        return "That may be little better than guessing." if doubted else None
    measured = fmean(setting.measured)
    if run.metric == "r2" and measured < NEAR_CHANCE:
        return (
            f"That is {'worse' if measured < 0 else 'little better'} than always naming the mean."
        )
    if not _has_known_chance(run):
        return None
    low, _ = _sampling_range(setting) or (measured, measured)
    chance = 1 / len(run.evidence["classes"])
    if low < chance + NEAR_CHANCE * (1 - chance):
        return f"That may be little better than guessing, which gets {chance:.0%}."
    counts = run.evidence.get("label_counts")
    if counts and run.metric == "acc_avg" and low <= (commonest := max(counts) / sum(counts)):
        return f"Always naming the commonest class would be {commonest:.0%} right."
    return None


def _has_known_chance(run: Run) -> bool:
    is_accuracy = run.metric in ("acc_avg", "recall-macro_all")
    return run.metric == "r2" or (run.task == "classification" and is_accuracy)


def _beats_guessing(setting: Setting) -> bool:
    is_known = _has_known_chance(setting.first) if setting.measured else setting.values("estimate")
    return bool(is_known) and not how_good(setting).warnings


def _unfamiliar(setting: Setting) -> str | None:
    if not (any(setting.values("unfamiliar", "notable")) and setting.first.may_have_new_classes):
        return None
    return (
        f"{fmean(setting.values('unfamiliar', 'share')):.0%} of the new data looks like nothing in "
        f"your labelled data, and may be of other classes. This figure does not allow for that."
    )


def _measured_change(setting: Setting) -> Answer:
    run, metric, gain = setting.first, setting.first.metric, measured_gain(setting)
    before, after = (words.score(scores, metric) for scores in setting.before_and_after or ())
    where = "the validation split, which also chose the epoch" if run.is_train else _labels(run)
    sentences = [
        f"Measured on {where}, {words.metric_name(metric)} is {after} after adapting, against "
        f"{before} for {words.baseline_name(run)}."
    ]
    tone: Tone = "warning" if gain <= -LEAST_CHANGE else "plain"
    if abs(gain) < LEAST_CHANGE:
        word = "Hardly"
    elif doubt := _doubt_about_change(setting):
        word = "Perhaps" if gain > 0 else "Probably not"
        sentences.append(doubt)
    else:
        word, tone = ("Yes", "good") if gain > 0 else ("No", tone)
    if outcomes := setting.values("verdict", "outcome"):
        opposed = abs(gain) >= LEAST_CHANGE and ("hurt" if gain > 0 else "helped") in outcomes
        if any(setting.values("verdict", "checks")):
            sentences.append(_findings(outcomes) + " Trust the measurement." * opposed)
    return Answer(f"{word}: {words.change(setting.changes, metric)}", sentences, [], tone)


def _doubt_about_change(setting: Setting) -> str | None:
    run, changes = setting.first, setting.changes
    if min(changes) < 0 < max(changes):
        return "Some runs gained and others lost."
    if run.is_train:
        return None
    count = run.get("n_scored") or sum(run.evidence["target_counts"])  # at most
    # Only the samples on which two classifiers differ add to the variance of their difference.
    noise = math.sqrt(fmean(setting.values("verdict", "changed")) / count)
    if count < LEAST_SAMPLES or abs(fmean(changes)) < NINE_IN_TEN * noise:
        return "On this many labels, a change of that size can be luck."
    return None


def _judged_change(setting: Setting) -> Answer:
    run, outcomes = setting.first, setting.values("verdict", "outcome")
    if not any(setting.values("verdict", "checks")):
        return Answer("Cannot tell", [_why_unchecked(run)], [])
    outcome = outcomes[0] if len(set(outcomes)) == 1 else "unclear"
    changed = words.score(setting.values("verdict", "changed"))
    extent = f"It changed {changed} of the predictions of {words.baseline_name(run)}."
    if outcome == "unclear" and max(setting.values("verdict", "changed")) <= FEW_CHANGED:
        return Answer("It changed little", [extent], [])
    tones: dict[str, Tone] = {"helped": "good", "hurt": "warning", "unclear": "plain"}
    return Answer(FINDINGS[outcome][0], [_findings(outcomes), extent], [], tones[outcome])


def _findings(outcomes: list[str]) -> str:
    counts = Counter(outcomes).most_common()
    if len(counts) == 1:
        return f"The checks that need no labels {FINDINGS[outcomes[0]][1]}."
    found = ", ".join(f"{count} {outcome}" for outcome, count in counts)
    return f"The checks that need no labels judge the runs differently: {found}."


def _why_unchecked(run: Run) -> str:
    if run.is_train and not run.config["save_best"]:
        return "The checks that need no labels read the best checkpoint, which was not saved."
    if run.task != "classification":
        return "Without labels of the new data, only a model with one class a sample is judged."
    return f"The checks that need no labels take at least {LEAST_SAMPLES} samples on each side."

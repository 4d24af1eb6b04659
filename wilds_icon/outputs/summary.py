"""The summary of an `adapt` or `classic` run, as JSON and in words."""

import shlex
from itertools import compress
from typing import Any

import numpy as np

from wilds_icon.adapting.result import Candidate, Findings, Result, loses_the_old_place
from wilds_icon.adapting.threshold import describe_threshold
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.labels import has_label
from wilds_icon.errors import listed
from wilds_icon.judging.estimate import estimate_from_labels
from wilds_icon.judging.novelty import UNFAMILIAR
from wilds_icon.judging.scoring import chosen_epoch, class_accuracies, class_scores, metrics
from wilds_icon.outputs.score_lines import run_positive, score_lines, threshold_lines
from wilds_icon.runs.adapt_folder import AdaptFolder

NAMED_COLUMNS = 3
NEAR_GUESSING = " That may be little better than guessing the commonest class."
METRIC_NAMES = {
    "acc_avg": "accuracy",
    "recall-macro_all": "the mean of the classes' accuracies",
    "r2": "R squared",
    "F1-macro_all": "the mean of the labels' F1",
}


def _scores(config: AdaptConfig, candidate: Candidate, hidden: np.ndarray) -> dict[str, Any]:
    """Score the chosen epoch and, if the new data has labels, the one that those would choose."""
    task = candidate.model.task
    splits = {
        "source_val": candidate.held_out,
        "target": metrics(candidate.predictions, hidden, task),
    }
    found: dict[str, Any] = {
        "selected_epoch": candidate.epoch,
        "selected_by": config.select,
        "metrics": {split: scored for split, scored in splits.items() if scored},
    }
    if candidate.estimate is not None:
        found["estimate"] = candidate.estimate._asdict()
    if candidate.as_saved:
        found["saved_model"] = {"source_val": candidate.as_saved}
    if splits["target"] and candidate.by_epoch:
        epochs = [metrics(predictions, hidden, task) for predictions in candidate.by_epoch]
        best = chosen_epoch(epochs, config.metric)
        found["oracle"] = {"epoch": best, "metrics": {"target": epochs[best]}}
    return found


def summarise(
    folder: AdaptFolder, result: Result, new: Dataset, hidden: np.ndarray
) -> dict[str, Any]:
    """Return the content of summary.json. `hidden` has the new data's labels, if it has any."""
    config, chosen = folder.config, result.chosen
    summary = {
        **folder.summary_head("builtin", config.dataset, "timm"),
        "task": new.task,
        "classes": new.classes,
        **_scores(config, chosen, hidden),
        "n_target": len(new),
        "n_scored": int(has_label(hidden).sum()),
        "class_accuracy": _by_class(chosen, hidden) if new.task == "classification" else {},
    }
    summary |= _findings(result, new)
    if new.task == "classification":
        on_new = class_scores(chosen.scores, hidden, new.classes, chosen.predictions)
        summary["scores"] = result.class_scores() | ({"target": on_new} if on_new else {})
    if threshold := describe_threshold(chosen):
        summary["threshold"] = threshold
    if new.task == "classification" and 0 < summary["n_scored"] < len(new):
        known, predictions = has_label(hidden), chosen.predictions.numpy()
        right = (predictions == hidden)[known]
        confidence = chosen.scores.numpy()[range(len(new)), predictions]
        measured = estimate_from_labels(right, confidence[known], confidence.mean(), 0)
        summary["measured"] = {x: getattr(measured, x) for x in ("accuracy", "low", "high")}
    if new.labels is not None:
        summary["target_labels"] = list(compress(new.ids, has_label(new.labels)[new.rows]))
    if result.baseline is not None and result.verdict is not None:
        plain = folder.baseline().config
        summary["source_only"] = _scores(plain, result.baseline, hidden)
        summary["adapted"] = _scores(config, result.adapted, hidden)
        summary["verdict"] = result.verdict._asdict() | {
            "model": "source_only" if result.falls_back else "adapted",
            "baseline": "own" if result.baseline.epoch is None else "ERM",
        }
        if result.falls_back:
            summary |= {"selected_by": plain.select, "algorithm": "ERM"}
    return summary


def _findings(result: Result, new: Dataset) -> dict[str, Any]:
    """Return what the run found without labels, under its keys in the summary."""
    findings, novelty = result.findings, result.chosen.novelty
    found: dict[str, Any] = {
        "accept": list(findings.accept),
        "error_estimate": findings.error,
        "no_estimate": findings.no_estimate,
    }
    if novelty is not None:
        share = float((novelty > UNFAMILIAR).float().mean())
        found["unfamiliar"] = {"share": share, "notable": findings.has_new_classes}
    if (columns := findings.columns) is not None or findings.shift != "other" or findings.disputed:
        ids = dict(zip(new.rows.tolist(), new.ids, strict=True))
        found["shift"] = {
            "kind": findings.shift,
            "aligned": list(columns.aligned) if columns else [],
            "unknown": list(columns.unknown[:NAMED_COLUMNS]) if columns else [],
            "disputed": [ids[row] for row in findings.disputed],
            "advice": advice_on(findings, is_adapted=not result.falls_back),
        }
    return {key: value for key, value in found.items() if value}


def advice_on(findings: Findings, *, is_adapted: bool) -> list[str]:
    """Say what has moved, and what the user can do about it."""
    columns, lines = findings.columns, []
    if findings.shift == "shares":
        lines.append("Only the classes' shares seem to have changed.")
    if columns is None and findings.disputed and "baseline" in findings.signs:
        lines.append(
            "The model of your labelled data finds the classes in other shares than they had. If "
            "they really are, it is right. If the shift only makes it seem so, the adapted model "
            "is. A dozen labels from `wilds-icon suggest` can settle it."
        )
    if is_adapted and columns is not None and (names := columns.aligned):
        shown = listed(f"`{name}`" for name in names[:NAMED_COLUMNS])
        more = f" and {len(names) - NAMED_COLUMNS} more" * (len(names) > NAMED_COLUMNS)
        lines.append(f"Taken to be measured differently, and aligned: {shown}{more}.")
    is_open = columns is not None and columns.rival is not None
    if columns is not None and is_open and (findings.disputed or findings.error):
        moved = columns.unknown[:NAMED_COLUMNS]
        changes = [
            f"`{x['name']}` is {float(f'{abs(gap):.2g}'):g} {'higher' if gap > 0 else 'lower'}"
            for x in moved
            for gap in [x["new"] - x["labelled"]]
        ]
        flags = shlex.join(x["name"] for x in moved)
        lines.append(
            f"In the new data, {', '.join(changes)}. If the new rows really differ so, this model "
            f"is right. If {'they are' if len(moved) > 1 else 'it is'} measured differently, give "
            f"`--align {flags}`. A dozen labels from `wilds-icon suggest` can settle it."
        )
    return lines


def _by_class(candidate: Candidate, hidden: np.ndarray) -> dict[str, dict[str, float]]:
    splits = {
        "source_val": (candidate.held_out_predictions, candidate.samples.held_out_labels),
        "target": (candidate.predictions, hidden),
    }
    return {
        split: {candidate.model.classes[label]: accuracy for label, accuracy in by_class.items()}
        for split, pair in splits.items()
        if (by_class := class_accuracies(*pair))
    }


def describe(config: AdaptConfig, summary: dict[str, Any]) -> str:
    """Put the result in words: the chosen epoch's figure, the oracle's, and the verdict."""

    def line(title: str, epoch: int | None, found: dict[str, Any], by: str) -> str:
        shown = "  ".join(f"{split} {scored[config.metric]:.4f}" for split, scored in found.items())
        return f"  {shown}" if epoch is None else f"  {title} epoch {epoch:2}  {shown}  (by {by})"

    def lines_of(name: str, result: dict[str, Any], *, refined: bool = False) -> list[str]:
        if result["selected_epoch"] is None and not result["metrics"]:
            return []
        by = result.get("selected_by", summary["selected_by"]) + ", and then the ensemble" * refined
        chosen = line("chosen", result["selected_epoch"], result["metrics"], by)
        lines = [f"{name}, {METRIC_NAMES[config.metric]}:", chosen]
        if (oracle := result.get("oracle")) and not refined:  # it knows only the epochs before
            lines.append(
                line("oracle", oracle["epoch"], oracle["metrics"], "the new data's own labels")
            )
        return lines

    folder, verdict = AdaptFolder(config), summary.get("verdict")
    baseline = _baseline_name(config, verdict or {})
    lines = lines_of(baseline[0].upper() + baseline[1:], summary["source_only"]) if verdict else []
    adapted = summary.get("adapted", summary)
    lines += lines_of(config.algorithm, adapted, refined=config.ensemble and "estimate" in adapted)
    if config.per_class_eval:
        by_class = summary["class_accuracy"].get("target", {})
        lines += [f"    {name:24}{x:.4f}" for name, x in by_class.items()]
    if "saved_model" in summary:
        told, untold = (summary[x]["source_val"][config.metric] for x in ("metrics", "saved_model"))
        if loses_the_old_place(told, untold):
            lines.append(
                f"Unless it is told the place, the saved model scores {untold:.4f} on source_val. "
                f"For data from the old place, use `predict --domain source`."
            )
    if verdict:
        lines.append(f"Verdict, without the new data's labels: {verdict['reason']}")
    if verdict and verdict["model"] == "source_only":
        given = baseline if verdict.get("baseline") == "own" else f"the model of {baseline}"
        lines.append(f"You get {given}. The adapted one is {folder.adapted}.")
    lines.append(f"The new data's predictions are in {folder.predictions}.")
    return "\n".join([*lines, *_closing_lines(config, summary, baseline)])


def _closing_lines(config: AdaptConfig, summary: dict[str, Any], baseline: str) -> list[str]:
    """Say how good the model is. Where the new data has labels, the last line is their score."""
    scores, positive = summary.get("scores", {}), run_positive(summary)

    def scored(split: str, opening: str) -> list[str]:
        found = scores.get(split)
        return score_lines(opening.format(f"{found['rows']:,}"), found, positive) if found else []

    lines = scored("source_val", "On {} held-out rows of your labelled data")
    lines += threshold_lines(summary) + list(summary.get("shift", {}).get("advice", ()))
    if summary.get("unfamiliar", {}).get("notable"):
        lines.append(
            f"Warning: {summary['unfamiliar']['share']:.0%} of the new data looks like nothing in "
            f"the labelled data, and may be of other classes, or far shifted. The report shows "
            f"these samples, and --unknown marks them. The estimate does not allow for them."
        )
    if estimate := summary.get("estimate"):
        lines.append(
            f"On the new data the model is about {estimate['accuracy']:.0%} right, probably "
            f"between {100 * estimate['low']:.0f} and {100 * estimate['high']:.0f}."
            + NEAR_GUESSING * estimate["near_chance"]
            + f" Checking {estimate['labels_to_halve']} random samples would halve that range."
        )
    if error := summary.get("error_estimate"):
        value, low, high = (error[x] for x in ("value", "low", "high"))
        lines.append(
            f"On the new data the root mean squared error is about {value:.3g}, probably between "
            f"{low:.3g} and {high:.3g}."
            if error["metric"] == "rmse"
            else f"On the new data about {value:.0%} of the answers for single labels are wrong, "
            f"probably between {100 * low:.0f} and {100 * high:.0f}."
        )
    if reason := summary.get("no_estimate"):
        advice = " Forty random labels would give one." * (scores.keys() <= {"source_val"})
        lines.append(f"There is no estimate. {reason}{advice}")
    lines += scored("given", "On the {} labels that you gave, each by a run that lacked it")
    lines += scored("target", "On the new data's {} labels")
    if measured := summary.get("measured"):
        lines.append(
            f"If the new data's {summary['n_scored']} labels were drawn at random, the model is "
            f"{measured['accuracy']:.0%} right on all of it, probably between "
            f"{100 * measured['low']:.0f} and {100 * measured['high']:.0f}."
        )
    if "target" in summary.get("adapted", {}).get("metrics", {}):
        before, after = (
            summary[name]["metrics"]["target"][config.metric] for name in ("source_only", "adapted")
        )
        count = f"{summary['n_scored']} " if "n_scored" in summary else ""  # an older run has none
        lines.append(
            f"Measured on the new data's {count}labels, adapting changed "
            f"{METRIC_NAMES[config.metric]} by {100 * (after - before):+.1f} points: from "
            f"{100 * before:.1f} for {baseline} to {100 * after:.1f}."
        )
    return lines


def _baseline_name(config: AdaptConfig, verdict: dict[str, Any]) -> str:
    if verdict.get("baseline") == "own":
        return "your model as it came"
    return "your labelled data" + (" and the given labels" if config.target_labels else " alone")

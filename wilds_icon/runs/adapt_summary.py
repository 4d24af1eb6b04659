"""The summary of an `adapt` or `classic` run, as JSON and in words."""

from typing import Any

from wilds_icon.data.labels import has_label
from wilds_icon.data.own_data import Answers
from wilds_icon.judging.estimate import acceptance
from wilds_icon.judging.novelty import NOTABLE, UNFAMILIAR
from wilds_icon.judging.places import NOTABLE_DROP
from wilds_icon.judging.scoring import class_accuracies, metrics
from wilds_icon.judging.selection import chosen_epoch
from wilds_icon.judging.verdict import Verdict
from wilds_icon.results.summary import summary_head
from wilds_icon.runs.outcome import Outcome
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder

METRIC_NAMES = {
    "acc_avg": "accuracy",
    "recall-macro_all": "the mean of the classes' accuracies",
    "r2": "R squared",
    "F1-macro_all": "the mean of the labels' F1",
}


def _splits(outcome: Outcome, answers: Answers) -> dict[str, tuple[Any, Any]]:
    return {"source_val": outcome.held_out, "target": (outcome.predictions, answers.labels)}


def scores(config: AdaptConfig, outcome: Outcome, answers: Answers) -> dict[str, Any]:
    """Score the epoch that was chosen without T's labels, and the oracle's if T has labels."""
    splits = _splits(outcome, answers).items()
    found: dict[str, Any] = {
        "selected_epoch": outcome.epoch,
        "selected_by": config.select,
        "metrics": {split: scored for split, pair in splits if (scored := metrics(*pair))},
    }
    if outcome.estimate is not None:
        found["estimate"] = outcome.estimate._asdict()
    if as_saved := metrics(*outcome.as_saved):
        found["saved_model"] = {"source_val": as_saved}
    if "target" in found["metrics"] and outcome.by_epoch:
        epochs = [metrics(predictions, answers.labels) for predictions in outcome.by_epoch]
        best = chosen_epoch(epochs, config.metric)
        found["oracle"] = {"epoch": best, "metrics": {"target": epochs[best]}}
    return found


def judged_scores(
    config: AdaptConfig,
    plain_config: AdaptConfig,
    plain: Outcome,
    adapted: Outcome,
    verdict: Verdict,
    answers: Answers,
    falls_back: bool,
) -> dict[str, Any]:
    """Return what a verdict adds to the summary."""
    own = plain.epoch is None
    return {
        "source_only": scores(plain_config, plain, answers),
        "adapted": scores(config, adapted, answers),
        "verdict": verdict._asdict()
        | {
            "model": "source_only" if falls_back else "adapted",
            "baseline": "own" if own else "ERM",
        },
        "selected_by": (plain_config if falls_back else config).select,
        "algorithm": "ERM" if falls_back else config.algorithm,
    }


def summarise(config: AdaptConfig, outcome: Outcome, answers: Answers) -> dict[str, Any]:
    classes, more = outcome.model.classes, dict[str, Any]()
    if "calibration" in outcome.model.description:
        more["accept"] = acceptance(outcome.scores.amax(1).numpy())
    if outcome.novelty is not None:
        share = float((outcome.novelty > UNFAMILIAR).float().mean())
        more["unfamiliar"] = {"share": share, "notable": share > NOTABLE}
    return {
        **summary_head("builtin", config, "timm"),
        "task": outcome.model.task,
        "classes": classes,
        **scores(config, outcome, answers),
        "n_target": len(answers.ids),
        "n_scored": int(has_label(answers.labels).sum()),
        **more,
        "class_accuracy": {
            split: {classes[label]: accuracy for label, accuracy in by_class.items()}
            for split, pair in _splits(outcome, answers).items()
            if (by_class := class_accuracies(*pair))
        },
    }


def describe(config: AdaptConfig, summary: dict[str, Any]) -> str:
    """Put the result in words: the chosen epoch's figure, the oracle's, and the verdict."""

    def line(title: str, epoch: int | None, found: dict[str, Any], by: str) -> str:
        shown = "  ".join(f"{split} {scored[config.metric]:.4f}" for split, scored in found.items())
        return f"  {shown}" if epoch is None else f"  {title} epoch {epoch:2}  {shown}  (by {by})"

    def lines_of(name: str, result: dict[str, Any], *, refined: bool = False) -> list[str]:
        by = result.get("selected_by", summary["selected_by"]) + ", and then the ensemble" * refined
        chosen = line("chosen", result["selected_epoch"], result["metrics"], by)
        lines = [f"{name}, {METRIC_NAMES[config.metric]}:", chosen]
        if (oracle := result.get("oracle")) and not refined:  # it knows only the epochs before
            lines.append(line("oracle", oracle["epoch"], oracle["metrics"], "T's own labels"))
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
        if told - untold > NOTABLE_DROP:
            lines.append(
                f"Unless it is told the place, the saved model scores {untold:.4f} on source_val. "
                f"For data from the old place, use `predict --domain source`."
            )
    if verdict:
        lines.append(f"Verdict, without T's labels: {verdict['reason']}")
    if verdict and verdict["model"] == "source_only":
        given = baseline if verdict.get("baseline") == "own" else f"the model of {baseline}"
        lines.append(f"You get {given}. The adapted one is {folder.adapted}.")
    lines.append(f"T's predictions are in {folder.predictions}.")
    return "\n".join([*lines, *_closing_lines(config, summary, baseline)])


def _closing_lines(config: AdaptConfig, summary: dict[str, Any], baseline: str) -> list[str]:
    """Say how good the model is. Where T has labels, the last line is what they measure."""
    lines = []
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
            + " That may be little better than guessing." * estimate["near_chance"]
            + f" Checking {estimate['labels_to_halve']} random samples would halve that range."
        )
    if "target" in summary.get("adapted", {}).get("metrics", {}):
        before, after = (
            summary[name]["metrics"]["target"][config.metric] for name in ("source_only", "adapted")
        )
        lines.append(
            f"Measured on the new data's {summary['n_scored']} labels, adapting changed "
            f"{METRIC_NAMES[config.metric]} by {100 * (after - before):+.1f} points: from "
            f"{100 * before:.1f} for {baseline} to {100 * after:.1f}."
        )
    return lines


def _baseline_name(config: AdaptConfig, verdict: dict[str, Any]) -> str:
    if verdict.get("baseline") == "own":
        return "your model as it came"
    return "S alone" if config.target_labels is None else "S and the given labels"

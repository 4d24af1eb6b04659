"""The summary of an `adapt` or `classic` run, as JSON and in words."""

from typing import Any

from wilds_icon.adapting.config import AdaptConfig
from wilds_icon.adapting.folder import AdaptFolder
from wilds_icon.adapting.scoring import class_accuracies, metrics
from wilds_icon.adapting.selection import chosen_epoch
from wilds_icon.adapting.stage import Outcome
from wilds_icon.inputs.shift import Answers, Shift
from wilds_icon.training.versions import versions


def _splits(outcome: Outcome, answers: Answers) -> dict[str, tuple[Any, Any]]:
    return {
        "source_val": outcome.held_out,
        "target": (outcome.probabilities.argmax(1), answers.labels),
    }


def scores(config: AdaptConfig, outcome: Outcome, answers: Answers) -> dict[str, Any]:
    """`metrics` are those of the epoch that was chosen without T's labels."""
    splits = _splits(outcome, answers).items()
    found: dict[str, Any] = {
        "selected_epoch": outcome.epoch,
        "metrics": {split: scored for split, it in splits if (scored := metrics(*it))},
    }
    if "target" in found["metrics"]:
        epochs = [metrics(predictions, answers.labels) for predictions in outcome.by_epoch]
        best = chosen_epoch(epochs, config.metric)
        found["oracle"] = {"epoch": best, "metrics": {"target": epochs[best]}}
    return found


def summarise(
    config: AdaptConfig, outcome: Outcome, shift: Shift, answers: Answers
) -> dict[str, Any]:
    return {
        "loop": "builtin",
        "algorithm": config.algorithm,
        "dataset": config.dataset,
        "seed": config.seed,
        "config": config.to_flags(),
        "versions": versions("timm"),
        "classes": shift.classes,
        "selected_by": config.select,
        **scores(config, outcome, answers),
        "class_accuracy": {
            split: {shift.classes[label]: accuracy for label, accuracy in by_class.items()}
            for split, it in _splits(outcome, answers).items()
            if (by_class := class_accuracies(*it))
        },
    }


def describe(config: AdaptConfig, summary: dict[str, Any]) -> str:
    """The honest figure with the oracle's beside it, and the verdict."""

    def line(title: str, epoch: int, found: dict[str, Any], by: str) -> str:
        shown = "  ".join(f"{split} {it[config.metric]:.4f}" for split, it in found.items())
        return f"  {title} epoch {epoch:2}  {shown}  (by {by})"

    def lines_of(name: str, result: dict[str, Any]) -> list[str]:
        title = "the mean of the classes' accuracies" if config.per_class_eval else "accuracy"
        chosen = line("chosen", result["selected_epoch"], result["metrics"], summary["selected_by"])
        if oracle := result.get("oracle"):
            best = line("oracle", oracle["epoch"], oracle["metrics"], "T's own labels")
            return [f"{name}, {title}:", chosen, best]
        return [f"{name}, {title}:", chosen]

    folder, verdict = AdaptFolder(config), summary.get("verdict")
    lines = lines_of("S alone", summary["source_only"]) if verdict else []
    lines += lines_of(config.algorithm, summary.get("adapted", summary))
    if config.per_class_eval:
        by_class = summary["class_accuracy"].get("target", {})
        lines += [f"    {name:24}{x:.4f}" for name, x in by_class.items()]
    if verdict:
        lines.append(f"Verdict, without T's labels: {verdict['reason']}")
    if verdict and verdict["model"] == "source_only":
        lines.append(f"You get the model of S alone. The adapted one is {folder.adapted}.")
    return "\n".join([*lines, f"T's predictions are in {folder.predictions}."])

"""The summary of an `adapt` or `classic` run, as JSON and in words."""

from typing import Any, NamedTuple

from torch import Tensor

from wilds_icon.data.own_data import Answers
from wilds_icon.judging.scoring import class_accuracies, metrics
from wilds_icon.judging.selection import chosen_epoch
from wilds_icon.results.classifier import Classifier
from wilds_icon.results.summary import summary_head
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder


class Outcome(NamedTuple):
    """The model of the chosen epoch, on the CPU, and its outputs. `by_epoch` has T's classes."""

    model: Classifier
    epoch: int
    by_epoch: list[Tensor]
    probabilities: Tensor
    held_out: tuple[Any, Any]
    evidence: dict[str, Any]


def _splits(outcome: Outcome, answers: Answers) -> dict[str, tuple[Any, Any]]:
    return {
        "source_val": outcome.held_out,
        "target": (outcome.probabilities.argmax(1), answers.labels),
    }


def scores(config: AdaptConfig, outcome: Outcome, answers: Answers) -> dict[str, Any]:
    """Score the epoch that was chosen without T's labels, and the oracle's if T has labels."""
    splits = _splits(outcome, answers).items()
    found: dict[str, Any] = {
        "selected_epoch": outcome.epoch,
        "metrics": {split: scored for split, pair in splits if (scored := metrics(*pair))},
    }
    if "target" in found["metrics"]:
        epochs = [metrics(predictions, answers.labels) for predictions in outcome.by_epoch]
        best = chosen_epoch(epochs, config.metric)
        found["oracle"] = {"epoch": best, "metrics": {"target": epochs[best]}}
    return found


def summarise(config: AdaptConfig, outcome: Outcome, answers: Answers) -> dict[str, Any]:
    classes = outcome.model.description["classes"]
    return {
        **summary_head("builtin", config, "timm"),
        "classes": classes,
        "selected_by": config.select,
        **scores(config, outcome, answers),
        "class_accuracy": {
            split: {classes[label]: accuracy for label, accuracy in by_class.items()}
            for split, pair in _splits(outcome, answers).items()
            if (by_class := class_accuracies(*pair))
        },
    }


def describe(config: AdaptConfig, summary: dict[str, Any]) -> str:
    """Put the result in words: the chosen epoch's figure, the oracle's, and the verdict."""

    def line(title: str, epoch: int, found: dict[str, Any], by: str) -> str:
        shown = "  ".join(f"{split} {scored[config.metric]:.4f}" for split, scored in found.items())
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

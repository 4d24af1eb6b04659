"""Scores the model of a finished `classic` run on a labelled domain, and writes nothing."""

from typing import Any

from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.labels import LabelEncoder
from wilds_icon.data.samples import UNKNOWN, Listing
from wilds_icon.errors import UserError, listed
from wilds_icon.judging.scoring import class_accuracies, metrics
from wilds_icon.outputs.predict import compute_outputs, reading_for
from wilds_icon.runtime import processes
from wilds_icon.saved_models import open_model


def evaluate_run(config: AdaptConfig, summary: dict[str, Any], target: Listing) -> dict[str, Any]:
    """Classify the target domain with the run's saved model, and return the scores.

    The result has the keys of a summary. Its `config` is that with which the run was trained.
    """
    processes.connect()
    model = open_model(config.folder)
    classes, reading = model.classes, reading_for(model.description, {})
    labels = LabelEncoder("classification", classes, reading).encode(target.names, target.where)
    if (labels == UNKNOWN).all():
        raise UserError(
            f"{config.target} has none of the classes of the run in {config.log_dir}, which are: "
            f"{listed(classes)}."
        )
    how: Any = {"workers": config.workers, "progress_bar": config.progress_bar}
    predicted = compute_outputs(model, target, reading, **how).scores.argmax(1)
    by_class = {classes[label]: x for label, x in class_accuracies(predicted, labels).items()}
    return {
        **{key: summary[key] for key in ("algorithm", "config", "selected_epoch", "selected_by")},
        "metrics": {"target": metrics(predicted, labels, "classification")},
        "class_accuracy": {"target": by_class},
    }


def describe_evaluation(config: AdaptConfig, result: dict[str, Any]) -> str:
    """Say which model was scored, and how well it did."""
    trained = result["config"]
    title = "The mean of the classes' accuracies" if config.per_class_eval else "Accuracy"
    lines = [
        f"{config.log_dir}: {result['algorithm']} from {trained['source']} to {trained['target']}, "
        f"epoch {result['selected_epoch']} (chosen by {result['selected_by']}).",
        f"{title} on {config.target}: {result['metrics']['target'][config.metric]:.4f}",
    ]
    if config.per_class_eval:
        lines += [f"    {name:24}{x:.4f}" for name, x in result["class_accuracy"]["target"].items()]
    return "\n".join(lines)

"""Scores the model of a finished `classic` run on a labelled domain, and writes nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from wilds_icon import processes
from wilds_icon.data.files.samples import UNKNOWN, Listing, Sample, class_numbers, listed
from wilds_icon.errors import UserError
from wilds_icon.judging.scoring import class_accuracies, metrics
from wilds_icon.results.classifier import Classifier
from wilds_icon.results.predict import compute_outputs
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.storage.files import read_json


def finished_summary(config: AdaptConfig) -> dict[str, Any]:
    """Read the summary of the run that the config names. A run that has none is refused."""
    folder = AdaptFolder(config)
    if folder.summary.exists():
        return read_json(folder.summary)
    if folder.checkpoint.exists():
        raise UserError(
            f"The run in {folder.path} has not finished. Continue it with --resume, without "
            f"--phase."
        )
    raise UserError(
        f"There is no finished run in {folder.path}. Train one without --phase, or name its "
        f"folder with --log-root and --exp-name."
    )


def evaluate_run(config: AdaptConfig, read_target: Callable[[], list[Sample]]) -> dict[str, Any]:
    """Classify the target domain with the run's saved model, and return the scores.

    The result has the keys of a summary. Its `config` is that with which the run was trained.
    """
    summary = finished_summary(config)
    processes.connect()
    model, samples = Classifier.load(AdaptFolder(config).path), read_target()
    classes = model.description["classes"]
    labels = np.array(class_numbers(samples, classes))
    if (labels == UNKNOWN).all():
        raise UserError(
            f"{config.target} has none of the classes of the run in {config.log_dir}, which are: "
            f"{listed(classes)}."
        )
    how: Any = {"workers": config.workers, "progress_bar": config.progress_bar}
    predicted = compute_outputs(model, Listing.of(samples), **how).scores.argmax(1)
    by_class = {classes[label]: x for label, x in class_accuracies(predicted, labels).items()}
    return {
        **{key: summary[key] for key in ("algorithm", "config", "selected_epoch", "selected_by")},
        "metrics": {"target": metrics(predicted, labels)},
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

"""An `adapt` or `classic` run from start to end: every check, the epochs, and the files."""

import hashlib
import json
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from wilds_icon.adapting import evidence
from wilds_icon.adapting.assembly import build_classifier, build_trainer
from wilds_icon.adapting.config import AdaptConfig
from wilds_icon.adapting.folder import AdaptFolder
from wilds_icon.adapting.predictions import named, write_predictions
from wilds_icon.adapting.scoring import class_accuracies, metrics
from wilds_icon.adapting.selection import chosen_epoch
from wilds_icon.adapting.trainer import Trainer
from wilds_icon.errors import DivergedError
from wilds_icon.inputs.samples import Sample, some
from wilds_icon.inputs.shift import Answers, Shift, prepare, read_samples
from wilds_icon.training.files import replacing, write_json, write_rows
from wilds_icon.training.hardware import require_one_process
from wilds_icon.training.versions import versions

logger = logging.getLogger(__name__)


def adapt_files(config: AdaptConfig) -> dict[str, Any]:
    """Adapt between the folders or tables that the config names."""
    read = partial(read_samples, text_column=config.text_column, label_column=config.label_column)
    return run(
        config,
        lambda: (
            read(Path(config.source), labelled=True),
            read(Path(config.target), labelled=False),
        ),
    )


def run(
    config: AdaptConfig, read: Callable[[], tuple[list[Sample], list[Sample]]]
) -> dict[str, Any]:
    """Adapt from the S to the T that `read` gives, and return the summary.

    Nothing is written or removed until the folder, the data and the model have been checked.
    """
    require_one_process()
    folder = AdaptFolder(config)
    folder.check()
    if config.resume and folder.summary.exists():
        logger.info("The run in %s has finished.", folder.path)
        return json.loads(folder.summary.read_bytes())
    shift, answers = prepare(*read(), Path(config.source))
    logger.info(
        "S has %d samples and T %d. The %d classes are: %s.",
        len(shift.labels), len(answers.ids), len(shift.classes), some(shift.classes),
    )  # fmt: skip
    model = build_classifier(config, shift)
    data = hashlib.sha256(
        f"{shift.source.digest} {shift.target.digest}".encode() + shift.labels.tobytes()
    ).hexdigest()
    state = folder.begin(data)
    trainer = build_trainer(config, shift, model, folder.cache)
    if state is not None:
        trainer.load_state_dict(state)
        logger.info("Resuming from epoch %d.", len(trainer.history))
    elif config.resume:
        logger.info("There is nothing to resume in %s, so the run starts.", folder.path)
    logger.info("%s: %d steps on %s.", config.algorithm, trainer.n_steps, trainer.network.device)
    try:
        for epoch in trainer.epochs():
            folder.save(trainer.state_dict(), data)
            rows = _epoch_rows(config, trainer, answers)
            write_rows(folder.epochs, rows)
            figures = {"loss": trainer.monitor.latest["objective"], **rows[epoch]}
            shown = (f"{name} {x:.3f}" for name, x in figures.items() if name != "epoch")
            logger.info("Epoch %2d  %s", epoch, "  ".join(shown))
    except DivergedError as error:
        raise DivergedError(f"{error} Try a lower --lr.") from error

    write_rows(folder.epochs, _epoch_rows(config, trainer, answers))
    trainer.network.load_state_dict(trainer.best)
    with replacing(folder.model) as aside:
        model.save(aside)
    _write_predictions(folder, trainer, shift, answers)
    summary = _summary(config, trainer, shift, answers)
    write_json(folder.summary, summary)
    return json.loads(folder.summary.read_bytes())


def _epoch_rows(config: AdaptConfig, trainer: Trainer, answers: Answers) -> list[dict[str, float]]:
    rows = [{"epoch": epoch, **scores} for epoch, scores in enumerate(trainer.history)]
    for row, predictions in zip(rows, trainer.predictions, strict=True):
        if scored := metrics(predictions, answers.labels):
            row["target"] = scored[config.metric]
    return rows


def _write_predictions(
    folder: AdaptFolder, trainer: Trainer, shift: Shift, answers: Answers
) -> None:
    features, probabilities = trainer.outputs(trainer.steps.target)
    write_predictions(
        folder.predictions, named(answers.ids, answers.rows, probabilities, shift.classes)
    )
    source_features, _ = trainer.outputs(
        trainer.steps.source, evidence.some_rows(len(shift.labels))
    )
    write_json(
        folder.evidence, evidence.gather(shift, answers, source_features, features, probabilities)
    )


def _summary(
    config: AdaptConfig, trainer: Trainer, shift: Shift, answers: Answers
) -> dict[str, Any]:
    """`metrics` are those of the epoch that was chosen without T's labels."""
    selected = chosen_epoch(trainer.history, config.select)
    splits = {"target": (trainer.predictions[selected], answers.labels)}
    if len(held_out := trainer.held_out):
        guesses = trainer.outputs(trainer.steps.source, held_out)[1].argmax(1)
        splits = {"source_val": (guesses, shift.labels[held_out]), **splits}
    summary: dict[str, Any] = {
        "loop": "builtin",
        "algorithm": config.algorithm,
        "dataset": config.dataset,
        "seed": config.seed,
        "config": config.to_flags(),
        "versions": versions("timm"),
        "classes": shift.classes,
        "selected_epoch": selected,
        "selected_by": config.select,
        "metrics": {split: found for split, it in splits.items() if (found := metrics(*it))},
        "class_accuracy": {
            split: {shift.classes[label]: accuracy for label, accuracy in by_class.items()}
            for split, it in splits.items()
            if (by_class := class_accuracies(*it))
        },
    }
    if "target" in summary["metrics"]:
        scored = [metrics(predictions, answers.labels) for predictions in trainer.predictions]
        best = chosen_epoch(scored, config.metric)
        summary["oracle"] = {"epoch": best, "metrics": {"target": scored[best]}}
    return summary


def describe(config: AdaptConfig, summary: dict[str, Any]) -> str:
    """The honest figure, with the oracle's beside it."""

    def scores(found: dict[str, Any]) -> str:
        return "  ".join(f"{split} {it[config.metric]:.4f}" for split, it in found.items())

    title = "the mean of the classes' accuracies" if config.per_class_eval else "accuracy"
    lines = [
        f"{config.algorithm}, {title}:",
        f"  chosen epoch {summary['selected_epoch']:2}  {scores(summary['metrics'])}  "
        f"(by {summary['selected_by']})",
    ]
    if oracle := summary.get("oracle"):
        lines.append(
            f"  oracle epoch {oracle['epoch']:2}  {scores(oracle['metrics'])}  (by T's own labels)"
        )
    if config.per_class_eval:
        lines += [
            f"    {name:24}{x:.4f}"
            for name, x in summary["class_accuracy"].get("target", {}).items()
        ]
    return "\n".join([*lines, f"T's predictions are in {AdaptFolder(config).predictions}."])

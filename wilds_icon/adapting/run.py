"""An `adapt` or `classic` run from start to end: every check, the models, and the files."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from wilds_icon import processes
from wilds_icon.adapting.assembly import build_classifier, domain_inputs
from wilds_icon.adapting.config import AdaptConfig
from wilds_icon.adapting.folder import AdaptFolder
from wilds_icon.adapting.predictions import named, write_predictions
from wilds_icon.adapting.stage import Outcome, starting_features, train_stage
from wilds_icon.adapting.summary import scores, summarise
from wilds_icon.adapting.verdict import Start, judge
from wilds_icon.inputs.samples import Sample, some
from wilds_icon.inputs.shift import Answers, Shift, prepare, read_samples
from wilds_icon.training.files import read_json, replacing, write_json
from wilds_icon.training.folder import stored_flags
from wilds_icon.training.lock import locked
from wilds_icon.training.saving import previous, recover

Reader = Callable[[], tuple[list[Sample], list[Sample]]]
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


def run(config: AdaptConfig, read: Reader) -> dict[str, Any]:
    """Adapt from the S to the T that `read` gives, and return the summary."""
    processes.connect()
    folder = AdaptFolder(config)
    with locked(folder.path):
        _run(folder, read)
        return read_json(folder.summary)


def _run(folder: AdaptFolder, read: Reader) -> None:
    """Nothing is written or removed until the folder, the data and the model have been checked."""
    config, plain_folder = folder.config, folder.source_only()
    folders = [folder, plain_folder] if config.verdict else [folder]
    for each in folders:
        if config.resume and not folder.summary.exists():
            processes.on_main(partial(recover, each.checkpoint))
        each.check()
    shift, answers = prepare(*read(), Path(config.source))
    for each in folders:
        each.check_data(shift.digest)
    if config.resume and folder.summary.exists():
        logger.info("The run in %s has finished.", folder.path)
        return
    logger.info(
        "S has %d samples and T %d. The %d classes are: %s.",
        len(shift.labels), len(answers.ids), len(shift.classes), some(shift.classes),
    )  # fmt: skip
    with processes.main_first():
        model = build_classifier(config, shift)

    if config.overwrite and stored_flags(plain_folder.path) is not None:
        processes.on_main(plain_folder.clear)
    for each in folders:
        processes.on_main(partial(each.begin, shift.digest))
    inputs = (
        domain_inputs(config, model, shift.source, folder.cache, centred=config.center_crop),
        domain_inputs(config, model, shift.target, folder.cache),
    )
    if not config.verdict:
        outcome = train_stage(folder, model, shift, inputs, answers)
        processes.on_main(lambda: _write(folder, outcome, shift, answers))
        return
    start = starting_features(config, model, shift, inputs)
    logger.info("First a model of S alone, to compare with.")
    plain = train_stage(plain_folder, copy.deepcopy(model), shift, inputs, answers)
    adapted = train_stage(folder, model, shift, inputs, answers)
    processes.on_main(lambda: _write(plain_folder, plain, shift, answers))
    processes.on_main(lambda: _write_judged(folder, plain, adapted, start, shift, answers))


def _write_judged(
    folder: AdaptFolder,
    plain: Outcome,
    adapted: Outcome,
    start: Start,
    shift: Shift,
    answers: Answers,
) -> None:
    config = folder.config
    verdict = judge(plain.probabilities.argmax(1), adapted.probabilities.argmax(1), start)
    given = "source_only" if verdict.outcome == "hurt" and config.fall_back else "adapted"
    if given == "source_only":
        with replacing(folder.adapted) as aside:
            adapted.model.save(aside)
    outcomes = {"source_only": plain, "adapted": adapted}
    more: dict[str, Any] = {
        name: scores(config, outcome, answers) for name, outcome in outcomes.items()
    }
    more["verdict"] = verdict._asdict() | {"model": given}
    more["algorithm"] = "ERM" if given == "source_only" else config.algorithm
    _write(folder, outcomes[given], shift, answers, **more)


def _write(
    folder: AdaptFolder, outcome: Outcome, shift: Shift, answers: Answers, **more: Any
) -> None:
    with replacing(folder.model) as aside:
        outcome.model.save(aside)
    predictions = named(answers.ids, answers.rows, outcome.probabilities, shift.classes)
    write_predictions(folder.predictions, predictions)
    write_json(folder.evidence, outcome.evidence)
    write_json(folder.summary, summarise(folder.config, outcome, shift, answers) | more)
    previous(folder.checkpoint).unlink(missing_ok=True)

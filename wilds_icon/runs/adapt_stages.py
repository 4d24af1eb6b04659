"""An `adapt` or `classic` run from start to end: every check, the models, and the files."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress
from typing import Any

from wilds_icon import processes
from wilds_icon.data.files.samples import listed
from wilds_icon.data.labels import has_label
from wilds_icon.data.own_data import Answers, OwnData, prepare_domains
from wilds_icon.results.predict import Outputs, write_predictions
from wilds_icon.results.trained_model import stored_description
from wilds_icon.runs.adapt_defaults import suited_to
from wilds_icon.runs.adapt_inputs import read_domains
from wilds_icon.runs.adapt_model import build_classifier
from wilds_icon.runs.adapt_summary import judged_scores, summarise
from wilds_icon.runs.adapt_training import Trained, train_models
from wilds_icon.runs.class_names import name_embeddings
from wilds_icon.runs.evidence import evidence_of
from wilds_icon.runs.outcome import Outcome
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.storage.files import read_json, replacing, write_json
from wilds_icon.storage.folder import stored_flags
from wilds_icon.storage.lock import locked
from wilds_icon.storage.saving import previous, recover
from wilds_icon.training.tracking import require_tracker

Reader = Callable[[], tuple[OwnData, Answers]]
logger = logging.getLogger(__name__)


def adapt_files(config: AdaptConfig, objects: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Adapt between the folders or tables that the config names, or `objects` in their place."""

    def read() -> tuple[OwnData, Answers]:
        domains = read_domains(config, objects or {})
        return prepare_domains(domains, config, stored_description(config))

    return run(config, read)


def run(config: AdaptConfig, read: Reader) -> dict[str, Any]:
    """Adapt from the S to the T that `read` gives, and return the summary."""
    processes.connect()
    folder = AdaptFolder(config)
    with locked(folder.path):
        _run(config, read)
        return read_json(folder.summary)


def _run(config: AdaptConfig, read: Reader) -> None:
    """Nothing is written or removed until the folder, the data and the model have been checked."""
    for each in (AdaptFolder(config), AdaptFolder(config.source_only())):
        each.spare_inputs()
    folders = _folders(config)
    for each in folders:
        if config.resume and not folders[0].summary.exists():
            processes.on_main(partial(recover, each.checkpoint))
        each.check()
    data, answers = read()
    config = suited_to(config, data)
    folders = _folders(config)
    folder, plain_folder = folders[0], folders[0].source_only()
    for each in folders:
        each.check_data(data.digest)
    if config.resume and folder.summary.exists():
        logger.info("The run in %s has finished.", folder.path)
        return
    outputs = "classes are" if config.classifies else "outputs are"
    logger.info(
        "S has %d samples and T %d. The %d %s: %s.",
        len(data.labels), len(answers.ids), len(data.classes), outputs, listed(data.classes),
    )  # fmt: skip
    require_tracker(config.to_flags())
    with processes.main_first():
        model = build_classifier(config, data)
        names = name_embeddings(config, model)

    if config.overwrite and stored_flags(plain_folder.path) is not None:
        processes.on_main(plain_folder.clear)
    for each in folders:
        processes.on_main(partial(each.begin, data.digest))
    trained = train_models(config, model, data, answers, folder, names)
    processes.on_main(lambda: _write_all(folder, plain_folder, trained, data, answers))


def _folders(config: AdaptConfig) -> list[AdaptFolder]:
    folder = AdaptFolder(config)
    return [folder, folder.source_only()] if config.trains_source_only else [folder]


def _write_all(
    folder: AdaptFolder,
    plain_folder: AdaptFolder,
    trained: Trained,
    data: OwnData,
    answers: Answers,
) -> None:
    config, (adapted, plain, verdict) = folder.config, trained
    more: dict[str, Any] = {}
    if plain is not None:
        _write(plain_folder, plain, data, answers)
    if plain is not None and verdict is not None:
        configs, falls_back = (config, plain_folder.config), trained.falls_back(config)
        more = judged_scores(*configs, plain, adapted, verdict, answers, falls_back)
    if data.given is not None:
        taught = has_label(data.given)[answers.rows]
        more["target_labels"] = list(compress(answers.ids, taught))
    if trained.falls_back(config):
        with replacing(folder.adapted) as aside:
            adapted.model.save(aside)
    _write(folder, trained.chosen(config), data, answers, **more)


def _write(
    folder: AdaptFolder, outcome: Outcome, data: OwnData, answers: Answers, **more: Any
) -> None:
    model = outcome.model
    with replacing(folder.model) as aside:
        model.save(aside)
    outputs = Outputs(answers.ids, model.task, model.classes, outcome.scores[answers.rows].numpy())
    if folder.config.unknown and outcome.novelty is not None:
        outputs = outputs._replace(novelty=outcome.novelty[answers.rows].numpy())
    write_predictions(folder.predictions, outputs)
    write_json(folder.evidence, evidence_of(outcome, data, answers))
    write_json(folder.summary, summarise(folder.config, outcome, answers) | more)
    previous(folder.checkpoint).unlink(missing_ok=True)

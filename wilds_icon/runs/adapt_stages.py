"""An `adapt` or `classic` run from start to end: every check, the models, and the files."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from wilds_icon import processes
from wilds_icon.data.files.samples import listed
from wilds_icon.data.own_data import Answers, OwnData, read_own_data
from wilds_icon.data.shift import TARGET, Shift
from wilds_icon.errors import DivergedError
from wilds_icon.judging.scoring import metrics
from wilds_icon.judging.verdict import Start, judge
from wilds_icon.method.alignment import Aligner
from wilds_icon.models.lora import merge_adapters
from wilds_icon.results.classifier import Classifier
from wilds_icon.results.predict import named, write_predictions
from wilds_icon.runs.adapt_assembly import build_classifier, build_learner, build_shift, build_split
from wilds_icon.runs.adapt_store import AdaptStore
from wilds_icon.runs.adapt_summary import Outcome, scores, summarise
from wilds_icon.runs.evidence import gather_evidence, pictured_rows, starting_features
from wilds_icon.settings.adapt import AdaptConfig
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.storage.files import read_json, replacing, write_json
from wilds_icon.storage.folder import stored_flags
from wilds_icon.storage.lock import locked
from wilds_icon.storage.saving import previous, recover
from wilds_icon.training.fit import fit
from wilds_icon.training.passes import classify_all
from wilds_icon.training.tracking import require_tracker

Reader = Callable[[], tuple[OwnData, Answers]]
logger = logging.getLogger(__name__)


def adapt_files(config: AdaptConfig) -> dict[str, Any]:
    """Adapt between the folders or tables that the config names."""
    places = Path(config.source), Path(config.target)
    return run(config, partial(read_own_data, *places, config.text_column, config.label_column))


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
    folders = [folder, plain_folder] if config.trains_source_only else [folder]
    for each in folders:
        if config.resume and not folder.summary.exists():
            processes.on_main(partial(recover, each.checkpoint))
        each.check()
    data, answers = read()
    for each in folders:
        each.check_data(data.digest)
    if config.resume and folder.summary.exists():
        logger.info("The run in %s has finished.", folder.path)
        return
    logger.info(
        "S has %d samples and T %d. The %d classes are: %s.",
        len(data.labels), len(answers.ids), len(data.classes), listed(data.classes),
    )  # fmt: skip
    require_tracker(config.to_flags())
    with processes.main_first():
        model = build_classifier(config, data)

    if config.overwrite and stored_flags(plain_folder.path) is not None:
        processes.on_main(plain_folder.clear)
    for each in folders:
        processes.on_main(partial(each.begin, data.digest))
    source = build_split(config, model, data.source, folder.cache, centred=config.center_crop)
    target = build_split(config, model, data.target, folder.cache)
    shift = build_shift(config, source, data.labels, target)
    if not config.trains_source_only:
        outcome = Stage(folder, model, shift, answers).train(data)
        processes.on_main(lambda: _write(folder, outcome, answers))
        return
    logger.info("First a model of S alone.")
    stage = Stage(plain_folder, copy.deepcopy(model), shift, answers)
    start = starting_features(stage.learner) if config.verdict else None
    plain, teacher = stage.train(data), stage.learner.network
    stage = Stage(folder, model, shift, answers)
    stage.learner.teacher = partial(teacher.to, stage.learner.device)
    adapted = stage.train(data)
    processes.on_main(lambda: _write(plain_folder, plain, answers))
    if start is None:
        processes.on_main(lambda: _write(folder, adapted, answers))
    else:
        processes.on_main(lambda: _write_judged(folder, plain, adapted, start, answers))


class Stage:
    """Trains one model of a run. T's `answers` only score each epoch for the log."""

    def __init__(
        self, folder: AdaptFolder, model: Classifier, shift: Shift, answers: Answers
    ) -> None:
        self.folder, self.model, self.shift, self.answers = folder, model, shift, answers
        self.learner, self.alignment = build_learner(folder.config, model, shift)

    def train(self, data: OwnData) -> Outcome:
        store = AdaptStore(self.folder, self.learner, self._score)
        try:
            fit(self.learner, store.optimization, store, self.folder.config.checkpoint_minutes)
        except DivergedError as error:
            raise DivergedError(f"{error} Try a lower --lr.") from error

        store.load_best()
        merge_adapters(self.learner.network.backbone)
        network, source, held_out = (
            self.learner.network,
            self.shift.source,
            store.held_out_classes(),
        )
        pictured, _ = classify_all(network, source, pictured_rows(len(source)), aligned=False)
        # From here on the bottleneck takes T's features as the backbone gives them, and not S's.
        if isinstance(network.aligner, Aligner):
            self.alignment, network.aligner = network.aligner.alignment, nn.Identity()
        if self.alignment is not None:
            self.alignment.fold_into(network.bottleneck.get_submodule("0"))
        features, probabilities = classify_all(network, self.shift.domain(TARGET), aligned=False)
        ids = dict(zip(self.answers.rows.tolist(), self.answers.ids, strict=True))

        def describe_row(row: int) -> dict[str, Any]:
            return {"id": ids[row], **data.modality.preview(data.target.contents[row])}

        evidence = gather_evidence(
            data.classes, data.labels, pictured, features, probabilities, describe_row
        )
        return Outcome(
            self.model.cpu(),
            store.chosen_epoch,
            store.predictions,
            probabilities,
            held_out,
            evidence,
        )

    def _score(self, predictions: Tensor) -> dict[str, float]:
        scored = metrics(predictions, self.answers.labels)
        return {"target": scored[self.folder.config.metric]} if scored else {}


def _write_judged(
    folder: AdaptFolder, plain: Outcome, adapted: Outcome, start: Start, answers: Answers
) -> None:
    config = folder.config
    verdict = judge(plain.probabilities.argmax(1), adapted.probabilities.argmax(1), start)
    given = "source_only" if verdict.outcome == "hurt" and config.fall_back else "adapted"
    if given == "source_only":
        with replacing(folder.adapted) as aside:
            adapted.model.save(aside)
    outcomes = {"source_only": plain, "adapted": adapted}
    more: dict[str, Any] = {name: scores(config, x, answers) for name, x in outcomes.items()}
    more["verdict"] = verdict._asdict() | {"model": given}
    more["algorithm"] = "ERM" if given == "source_only" else config.algorithm
    _write(folder, outcomes[given], answers, **more)


def _write(folder: AdaptFolder, outcome: Outcome, answers: Answers, **more: Any) -> None:
    with replacing(folder.model) as aside:
        outcome.model.save(aside)
    classes = outcome.model.description["classes"]
    predictions = named(answers.ids, answers.rows, outcome.probabilities, classes)
    write_predictions(folder.predictions, predictions)
    write_json(folder.evidence, outcome.evidence)
    write_json(folder.summary, summarise(folder.config, outcome, answers) | more)
    previous(folder.checkpoint).unlink(missing_ok=True)

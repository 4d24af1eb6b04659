"""A run of `adapt` or `classic` from start to end: read, adapt, and write the run's folder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from wilds_icon.adapting.adapt import adapt
from wilds_icon.adapting.again import adapt_again
from wilds_icon.adapting.result import Result
from wilds_icon.adapting.settings import with_defaults_for
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.dataset import (
    Dataset,
    build_datasets,
    digest_of_both,
    digest_with_model,
    hidden_labels,
)
from wilds_icon.data.given_labels import encode_given, list_given
from wilds_icon.data.labels import LabelEncoder, find_encoder
from wilds_icon.data.readers.folders import is_path
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.data.samples import Listing
from wilds_icon.errors import listed, require_path
from wilds_icon.judging.scoring import metrics
from wilds_icon.modalities import list_samples, modality_named
from wilds_icon.models.model import Model
from wilds_icon.outputs.evidence import evidence_of
from wilds_icon.outputs.predict import (
    Outputs,
    dataset_for,
    read_for,
    reading_for,
    write_predictions,
)
from wilds_icon.outputs.summary import summarise
from wilds_icon.runs.adapt_folder import AdaptFolder
from wilds_icon.runs.checkpoints import previous_checkpoint
from wilds_icon.runs.folder import stored_flags
from wilds_icon.runs.lock import locked
from wilds_icon.runtime import processes
from wilds_icon.runtime.files import read_json, replacing, write_json
from wilds_icon.saved_models import earlier_description, open_as_it_came, open_starting_model
from wilds_icon.training.log import require_tracker

logger = logging.getLogger(__name__)


class Listings(NamedTuple):
    """The labelled data, the new data, and any labels that the user handed over for it."""

    labelled: Listing
    new: Listing
    given: Listing | None = None


def run(config: AdaptConfig, read: Callable[[], Listings]) -> dict[str, Any]:
    """Adapt between the data that `read` lists, and return the run's summary.

    Nothing is written or removed until the folder, the data and the model have been checked.
    """
    processes.connect()
    with locked(config.folder):
        AdaptFolder(config).check()
        labelled, new, hidden = datasets_from(config, read())
        config = with_defaults_for(config, labelled, new)
        folder, digest = AdaptFolder(config), digest_of_both(labelled, new)
        folder.check_data(digest)
        if config.resume and folder.summary.exists():
            logger.info("The run in %s has finished.", folder.path)
            return read_json(folder.summary)
        _introduce(labelled, new)
        require_tracker(config.to_flags())
        with processes.main_first():
            start = open_starting_model(config, labelled)
        processes.on_main(partial(folder.begin, digest))
        score = partial(_score_for_the_log, hidden, new.task, config.metric)
        result = adapt(start, labelled, new, config, folder, score)
        processes.on_main(partial(_write, folder, result, labelled, new, hidden))
        return read_json(folder.summary)


def run_again(
    config: AdaptConfig, data: Any, given: Any = None, module: nn.Module | None = None
) -> dict[str, Any]:
    """Do what `run` does with only `--model` and the new data, which may be a path."""
    processes.connect()
    with locked(config.folder):
        folder = AdaptFolder(config)
        folder.check()
        with processes.main_first():
            model = open_as_it_came(config, data, module)
        model, new, hidden = _new_data_for(model, config, data, given)
        digest = digest_with_model(new, model[2].state_dict()["weight"].numpy())
        folder.check_data(digest)
        if config.resume and folder.summary.exists():
            logger.info("The run in %s has finished.", folder.path)
            return read_json(folder.summary)
        logger.info("The new data has %d samples. The classes: %s.", len(new), listed(new.classes))
        processes.on_main(partial(folder.begin, digest))
        result, labelled = adapt_again(model, new, config, folder.cache)
        processes.on_main(partial(_write, folder, result, labelled, new, hidden))
        return read_json(folder.summary)


def _new_data_for(
    model: Model, config: AdaptConfig, data: Any, given: Any
) -> tuple[Model, Dataset, np.ndarray]:
    """Read the new data as `predict` would. The model that is returned records how."""
    flags = {name: x for name, x in config.recorded_flags().items() if name in config.given}
    reading = reading_for(model.description, flags, stored_flags(Path(config.model)))
    model = model.changed(model.description | {"reading": reading.recorded_flags()})
    listing = read_for(model, data, reading, without=[config.folder])
    new = dataset_for(model, listing, reading, "auto")
    encoder = LabelEncoder(model.task, model.classes, reading)
    if given is not None:
        labels = encode_given(list_given(given, reading), listing, encoder)
        new = replace(new, labels=new.in_row_order(labels))
    return model, new, hidden_labels(listing, encoder, new, int)


def read_data(config: AdaptConfig, sources: Sequence[Any], new: Any, given: Any = None) -> Listings:
    """List the user's data. Each source, the new data and the `given` labels may be a path."""
    modality, without = modality_named(config.input), [config.folder]
    for path in filter(is_path, sources):
        require_path(path)
    unlabelled = UserData(new, config, without=without)
    second = list_samples(modality, unlabelled, labelled=False)
    without = [*without, *filter(None, [unlabelled.path])]
    known = {name for names in second.names for name in names}
    first = [
        list_samples(
            modality,
            UserData(each, config, "the labelled data", without=without, known_classes=known),
            labelled=True,
        )
        for each in sources
    ]
    return Listings(
        Listing.joined(first), second, None if given is None else list_given(given, config)
    )


def datasets_from(config: AdaptConfig, listings: Listings) -> tuple[Dataset, Dataset, np.ndarray]:
    """Encode the labels and build both data sets. The new data's own labels are returned apart."""
    first, second, handed_over = listings
    encoder = find_encoder(first.names, config, first.where)
    labels = encoder.encode(first.names, first.where)
    given = None if handed_over is None else encode_given(handed_over, second, encoder)
    modality, earlier = modality_named(config.input), earlier_description(config)
    labelled, new = build_datasets(modality, encoder, first, labels, second, given, earlier)
    assert new is not None
    return labelled, new, hidden_labels(second, encoder, new, labelled.known_labels.dtype)


def _introduce(labelled: Dataset, new: Dataset) -> None:
    outputs = "classes" if labelled.task == "classification" else "outputs"
    logger.info(
        "Your labelled data has %d samples, and the new data %d. The %d %s are: %s.",
        len(labelled), len(new), len(labelled.classes), outputs, listed(labelled.classes),
    )  # fmt: skip


def _score_for_the_log(
    hidden: np.ndarray, task: str, metric: str, predictions: Tensor
) -> dict[str, float]:
    scored = metrics(predictions, hidden, task)
    return {"target": scored[metric]} if scored else {}


def _write(
    folder: AdaptFolder, result: Result, labelled: Dataset, new: Dataset, hidden: np.ndarray
) -> None:
    """Write the baseline's folder, and then the run's. The summary marks each as finished."""
    if result.baseline is not None:
        _write(folder.baseline(), Result(result.baseline), labelled, new, hidden)
    chosen = result.chosen
    if result.falls_back:
        with replacing(folder.adapted) as aside:
            result.adapted.model.save(aside)
    with replacing(folder.model) as aside:
        chosen.model.save(aside)
    outputs = Outputs(new.ids, new.task, new.classes, chosen.scores[new.rows].numpy())
    if threshold := chosen.model.description.get("threshold"):
        decided = chosen.predictions.numpy()[new.rows]
        outputs = outputs._replace(threshold=threshold, decided=decided)
    if folder.config.unknown and chosen.novelty is not None:
        outputs = outputs._replace(novelty=chosen.novelty[new.rows].numpy())
    write_predictions(folder.predictions, outputs)
    write_json(folder.evidence, evidence_of(chosen, labelled, new, hidden))
    write_json(folder.summary, summarise(folder, result, new, hidden))
    previous_checkpoint(folder.checkpoint).unlink(missing_ok=True)

"""Opens the model of any command's run, an exported file, or a foreign classifier."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from wilds_icon.adapting.settings import modality_without_labelled, needs_classes, resolve_adapt
from wilds_icon.adapting.starting_model import StartingModel, foreign_classifier, starting_model
from wilds_icon.config.adapt import BASELINE_FOLDER, AdaptConfig
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.modality import Description
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.errors import RUN_ADVICE, UserError, require_choice, require_path
from wilds_icon.judging.alarm import error_of, known_places
from wilds_icon.method.alignment import LEAST_SAMPLES
from wilds_icon.modalities import list_samples, modality_named
from wilds_icon.models.model import Model, model_file, read_description
from wilds_icon.runs.earlier_runs import earlier_run, is_built_in, names_a_library_model
from wilds_icon.runs.folder import read_config, read_summary, stored_flags

logger = logging.getLogger(__name__)


def open_model(path: Path, module: nn.Module | None = None) -> Model:
    """Open a model in evaluation mode. One that began as a Python `module` needs that again."""
    stored = read_config(path)
    if stored is not None and stored["command"] == "train":
        from wilds_icon.wilds.train.checkpoints import load_trained_model

        return load_trained_model(path, stored["config"])
    return Model.load(model_file(path), modality_named(read_description(path)["input"]), module)


def open_for_domain(path: Path, domain: str, module: nn.Module | None = None) -> Model:
    """Open a model for data from the "source" or the "target", or with "auto" from either."""
    require_choice("domain", domain, ("auto", "target", "source"))
    model, flags = open_model(path, module), stored_flags(path) or {"align": True}
    if domain == "source":  # what the run expected in the new place no longer holds
        model.description.get("summaries", {}).get("target", {}).pop("expected", None)
    if domain != "source" or "alignment" in model.places()[0].description or not flags.get("align"):
        return model.for_domain(domain)
    if (path / BASELINE_FOLDER).is_dir():
        logger.info(
            "Note: %s does not record its alignment, so its source_only model is used.", path
        )
        return open_model(path / BASELINE_FOLDER)
    raise UserError(
        f"{path} does not record its alignment, so it cannot be set for the old place. Only the "
        f"models of a current `adapt` can. Leave out --domain, or adapt again."
    )


def expect_as_measured(model: Model, run: Path) -> None:
    """Let a check expect what the run's new data scored by its own labels, and not the estimate."""
    if not (run / "summary.json").is_file() or "target" not in known_places(model):
        return
    summary = read_summary(run)
    if summary["config"]["source"] is None and summary["verdict"]["model"] == "source_only":
        return  # the model is as it came, so its latest place is another run's new data
    metrics, rows = summary["metrics"].get("target"), summary.get("n_scored", 0)
    if metrics and rows >= LEAST_SAMPLES and "threshold" not in model.description:
        place = model.description["summaries"]["target"]
        place["expected"]["error"] = error_of(metrics, rows, model.task)


def open_foreign(model: Any, data: Any, flags: Mapping[str, Any]) -> Model:
    """Open a library's classifier or a module, for this data. `flags` are those of `adapt`."""
    if isinstance(model, Path) and not model.exists():  # a name, as the command line gives it
        model = model.as_posix()
    flags = {name: x for name, x in flags.items() if x is not None} | {"model": model}
    config = resolve_adapt(flags, modality_without_labelled(data, flags))
    return _foreign(config, data)


def open_as_it_came(config: AdaptConfig, new: Any, module: nn.Module | None = None) -> Model:
    """Open `--model` whole, to adapt it to this data without labelled data.

    A run that began with a Python `module` needs that again.
    """
    path = earlier_run(config, config.log_dir)
    is_name = path is None and config.module is None and not names_a_library_model(config.model)
    if is_name and not is_built_in(config.model):
        require_path(config.model, f"{RUN_ADVICE} Or name a classifier, as in OWNER/NAME.")
    model = _foreign(config, new) if path is None else open_model(path, module)
    if model.task != "classification":
        raise needs_classes(model.task)
    return model


def _foreign(config: AdaptConfig, data: Any) -> Model:
    without = [config.folder] if config.log_dir else []
    given = UserData(data, config, without=without)
    return foreign_classifier(
        config, list_samples(modality_named(config.input), given, labelled=False)
    )


def earlier_description(config: AdaptConfig) -> Description:
    """Return the description of `--model`, if `adapt` wrote it."""
    path = earlier_run(config, config.log_dir)
    return read_description(path) if path and model_file(path).is_file() else {}


def open_starting_model(config: AdaptConfig, labelled: Dataset) -> StartingModel:
    """Build the model that a run starts from, which may be an earlier run's."""
    path = earlier_run(config, config.log_dir)
    return starting_model(config, labelled, None if path is None else open_model(path))

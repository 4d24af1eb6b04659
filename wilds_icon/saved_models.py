"""Opens the model of any command's run, or an exported file."""

import logging
from pathlib import Path

from torch import nn

from wilds_icon.adapting.starting_model import StartingModel, starting_model
from wilds_icon.config.adapt import BASELINE_FOLDER, AdaptConfig
from wilds_icon.data.dataset import Dataset
from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError, require_choice
from wilds_icon.modalities import modality_named
from wilds_icon.models.model import Model, model_file, read_description
from wilds_icon.runs.earlier_runs import earlier_run
from wilds_icon.runs.folder import read_config, stored_flags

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
    if domain != "source" or "alignment" in model.description or not flags.get("align"):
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


def earlier_description(config: AdaptConfig) -> Description:
    """Return the description of `--model`, if `adapt` wrote it."""
    path = earlier_run(config, config.log_dir)
    return read_description(path) if path and model_file(path).is_file() else {}


def open_starting_model(config: AdaptConfig, labelled: Dataset) -> StartingModel:
    """Build the model that a run starts from, which may be an earlier run's."""
    path = earlier_run(config, config.log_dir)
    return starting_model(config, labelled, None if path is None else open_model(path))

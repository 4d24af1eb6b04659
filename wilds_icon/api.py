"""`adapt`, `predict` and new kinds of input, from Python. Mistakes raise `errors.UserError`.

Progress goes to the logger `wilds_icon`, at the level INFO. Each function leaves the caller's
random generators and cuDNN flags as they were.
"""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

from wilds_icon.data.files.samples import Sample
from wilds_icon.data.inputs import RawInputs
from wilds_icon.data.modalities import modality_of, register_modality
from wilds_icon.data.modalities.base import Modality
from wilds_icon.errors import UserError, require_path
from wilds_icon.results.predict import Prediction, predict_samples
from wilds_icon.results.trained_model import load_classifier
from wilds_icon.runs.adapt_settings import resolve_adapt
from wilds_icon.runs.adapt_stages import adapt_files
from wilds_icon.seeds import keeping_random_state

__all__ = ["Modality", "Prediction", "RawInputs", "Sample", "adapt", "predict", "register_modality"]

Place = str | PathLike[str]


def adapt(source: Place, target: Place, log_dir: Place, **settings: Any) -> dict[str, Any]:
    """Adapt from a labelled folder or table to an unlabelled one, and return the run's summary.

    `settings` are the flags of `wilds-icon adapt`, as in `freeze_backbone=True`. With
    `dry_run=True`, nothing trains and the resolved settings are returned.
    """
    flags = {"source": source, "target": target, "log_dir": log_dir, **settings}
    config = resolve_adapt(
        {k: fspath(v) if isinstance(v, PathLike) else v for k, v in flags.items()}
    )
    if config.dry_run:
        return config.to_flags()
    with keeping_random_state():
        return adapt_files(config)


@keeping_random_state()
def predict(
    run: Place,
    data: Place,
    *,
    text_column: str | None = None,
    workers: int | None = None,
    progress_bar: bool = False,
) -> list[Prediction]:
    """Classify a folder of images or a table of texts, with a run or its safetensors file."""
    model = load_classifier(Path(run))
    column = text_column or model.description.get("text_column", "text")
    data = Path(data)
    require_path(data)
    samples = modality_of(data).read(data, column, None, labelled=False)
    if modality_of(data) is not model.modality:
        raise UserError(f"This model takes {model.modality.form}.")
    return predict_samples(model, samples, workers=workers, progress_bar=progress_bar)

"""`adapt`, `predict`, `suggest` and new kinds of input, from Python.

Mistakes raise `errors.UserError`. Progress goes to the logger `wilds_icon`, at the level INFO. Each
function leaves the caller's random generators and cuDNN flags as they were.
"""

from os import PathLike
from pathlib import Path
from typing import Any

from wilds_icon.data.files.samples import Sample
from wilds_icon.data.inputs import RawInputs
from wilds_icon.data.memory import are_places, is_place, named_label_columns
from wilds_icon.data.modalities import register_modality
from wilds_icon.data.modalities.base import Modality
from wilds_icon.results.predict import Outputs, Prediction
from wilds_icon.results.suggest import suggest_samples
from wilds_icon.results.use_model import marks_unknown, outputs_for
from wilds_icon.runs.adapt_inputs import modality_of_object
from wilds_icon.runs.adapt_settings import resolve_objects
from wilds_icon.runs.adapt_stages import adapt_files
from wilds_icon.seeds import keeping_random_state
from wilds_icon.training.hardware import usual_torch

__all__ = [
    "Modality", "Outputs", "Prediction", "RawInputs", "Sample", "adapt", "outputs", "predict",
    "register_modality", "suggest",
]  # fmt: skip

Place = str | PathLike[str]
IN_MEMORY = "(in memory)"


def adapt(source: Any, target: Any, log_dir: Place, **settings: Any) -> dict[str, Any]:
    """Adapt from labelled data to unlabelled data, and return the run's summary.

    Each is a path, a DataFrame, an array, a list of texts, of images or of their paths, or a torch
    or Hugging Face data set. A `source` that holds no labels is given as a pair, (X, y), and
    several as a list of paths.

    `settings` are the flags of `wilds-icon adapt`, as in `freeze_backbone=True`. `model` may also
    be an `nn.Module`, and `target_labels` a mapping from ids to labels. With `dry_run=True`,
    nothing trains and the resolved settings are returned.
    """
    flags = {"source": source, "target": target, "log_dir": log_dir, **settings}
    if settings.get("task") == "multilabel":
        flags.setdefault("label_columns", named_label_columns(source))
    labels = settings.get("target_labels")
    in_memory = {
        "source": not (is_place(source) or are_places(source)),
        "target": not is_place(target),
        "target_labels": labels is not None and not is_place(labels),
    }
    objects = {name: flags[name] for name, is_object in in_memory.items() if is_object}
    with keeping_random_state(), usual_torch():
        modality = modality_of_object(source, flags) if "source" in objects else None
        config = resolve_objects(flags | dict.fromkeys(objects, IN_MEMORY), modality)
        return config.to_flags() if config.dry_run else adapt_files(config, objects)


@keeping_random_state()
@usual_torch()
def outputs(
    run: Place,
    data: Any,
    *,
    domain: str = "auto",
    features: bool = False,
    unknown: bool | None = None,
    model: Any = None,
    workers: int | None = None,
    progress_bar: bool = False,
    **reading: Any,
) -> Outputs:
    """Return a run's probabilities, or its numbers, as an array. `features` adds the embeddings.

    `run` may also be a run's safetensors file, and `data` is anything that `adapt` takes. The model
    tells which place each sample is from, unless `domain` says "source" or "target". A run that
    began with an `nn.Module` needs it again as `model`. `reading` are flags such as `text_column`.
    `unknown` marks unfamiliar samples; its default is the run's.
    """
    if unknown is None:
        unknown = domain != "source" and marks_unknown(Path(run))
    how = {
        "features": features,
        "unknown": unknown,
        "workers": workers,
        "progress_bar": progress_bar,
    }
    return outputs_for(Path(run), data, reading, domain, model, **how)[0]


def predict(run: Place, data: Any, **options: Any) -> list[Prediction]:
    """Return each sample's id, prediction and confidence. The options are those of `outputs`."""
    return outputs(run, data, **options).predictions()


@keeping_random_state()
@usual_torch()
def suggest(run: Place, n: int = 30, data: Any = None, *, model: Any = None) -> list[str | int]:
    """Return the ids of the `n` samples that are most worth labelling.

    They are from the run's own new data, unless you give that again as `data`.
    """
    return [sample.id for sample in suggest_samples(Path(run), n, data, model)]

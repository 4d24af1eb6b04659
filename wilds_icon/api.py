"""`adapt`, `predict`, `monitor`, `suggest` and new kinds of input, from Python.

Mistakes raise `errors.UserError`. Progress goes to the logger `wilds_icon`, at the level INFO. Each
function leaves the caller's random generators and cuDNN flags as they were.
"""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch import nn

from wilds_icon import pipeline
from wilds_icon.adapting.settings import (
    modality_of,
    modality_without_labelled,
    resolve_adapt,
    without_labelled_data,
)
from wilds_icon.data.inputs import RawInputs
from wilds_icon.data.modality import Modality
from wilds_icon.data.readers.folders import are_paths, is_path
from wilds_icon.data.readers.memory import named_label_columns
from wilds_icon.data.samples import Sample
from wilds_icon.modalities import register_modality
from wilds_icon.outputs.monitor.batches import Timing
from wilds_icon.outputs.monitor.watch import Outcome, named_batches, watch
from wilds_icon.outputs.predict import (
    Outputs,
    Prediction,
    compute_outputs,
    measured_on,
    read_for,
    reading_for,
)
from wilds_icon.outputs.suggest import require_finished_adapt, suggest_samples
from wilds_icon.runs.adapt_folder import learnt_ids
from wilds_icon.runs.earlier_runs import names_a_library_model
from wilds_icon.runs.folder import stored_flags
from wilds_icon.runtime.devices import default_torch_settings
from wilds_icon.runtime.seeds import keeping_random_state
from wilds_icon.saved_models import expect_as_measured, open_for_domain, open_foreign, open_model

__all__ = [
    "Modality", "Outputs", "Prediction", "RawInputs", "Sample", "adapt", "monitor", "outputs",
    "predict", "register_modality", "suggest",
]  # fmt: skip

Place = str | PathLike[str]
IN_MEMORY = "(in memory)"  # what config.json records in place of a path
FOREIGN_FLAGS = ("model_classes", "image_size", "crop_share", "max_token_length")


def adapt(source: Any, target: Any, log_dir: Place, **settings: Any) -> dict[str, Any]:
    """Adapt from labelled data to unlabelled data, and return the run's summary.

    Each is a path, a DataFrame, an array, a list of texts, of images or of their paths, or a torch
    or Hugging Face data set. A `source` that holds no labels is given as a pair, (X, y), and
    several as a list of paths.

    `settings` are the flags of `wilds-icon adapt`, as in `freeze_backbone=True`. `model` may also
    be an `nn.Module`, and `target_labels` a mapping from ids to labels. With `dry_run=True`,
    nothing trains and the resolved settings are returned.

    With None as the `source`, `model` is a finished run or a classifier, which is adapted without
    its labelled data. A run that began with an `nn.Module` then needs that again as `module`.
    """
    module = settings.pop("module", None) if source is None else None
    flags = {"source": source, "target": target, "log_dir": log_dir, **settings}
    flags = without_labelled_data(flags) if source is None else flags
    if settings.get("task") == "multilabel":
        flags.setdefault("label_columns", named_label_columns(source))
    sources = list(dict.fromkeys(map(fspath, source))) if are_paths(source) else [source]
    given = settings.get("target_labels")
    for name, data in (("source", sources[0]), ("target", target), ("target_labels", given)):
        if data is not None and not is_path(data):
            flags[name] = IN_MEMORY
    with keeping_random_state(), default_torch_settings():
        if source is None:
            config = resolve_adapt(flags, modality_without_labelled(target, flags))
        else:
            config = resolve_adapt(flags, modality_of(sources[0], flags))
        if config.dry_run:
            return config.to_flags()
        if source is None:
            return pipeline.run_again(config, target, given, module)
        return pipeline.run(config, lambda: pipeline.read_data(config, sources, target, given))


@keeping_random_state()
@default_torch_settings()
def outputs(
    run: Place | nn.Module,
    data: Any,
    *,
    domain: str = "auto",
    features: bool = False,
    unknown: bool | None = None,
    check: bool = False,
    model: Any = None,
    workers: int | None = None,
    progress_bar: bool = False,
    **reading: Any,
) -> Outputs:
    """Return a run's probabilities, or its numbers, as an array. `features` adds the embeddings.

    `run` may also be a run's safetensors file, and `data` is anything that `adapt` takes. The model
    tells which place each sample is from, unless `domain` says "source" or "target". A run that
    began with an `nn.Module` needs it again as `model`. `reading` are flags such as `text_column`.
    `unknown` marks unfamiliar samples; its default is the run's. Labels in the data change no
    prediction, and give the scores in `measured`. `check` adds what `monitor` would find.

    `run` may also be a timm or transformers classifier, or an `nn.Module`. Then `reading` may have
    `model_classes` and the flags that size its inputs.
    """
    if not isinstance(run, nn.Module) and not names_a_library_model(run):
        opened, flags = open_for_domain(Path(run), domain, model), stored_flags(Path(run)) or {}
        learnt = learnt_ids(Path(run), data)
        if check:
            expect_as_measured(opened, Path(run))
    else:
        opened, flags, learnt = open_foreign(run, data, reading), {}, set()
        reading = {name: x for name, x in reading.items() if name not in FOREIGN_FLAGS}
    if unknown is None:
        unknown = bool(flags.get("unknown")) and "novelty" in opened.description
    options = reading_for(opened.description, reading, flags)
    listing = read_for(opened, data, options)
    found = compute_outputs(
        opened,
        listing,
        options,
        domain=domain,
        features=features,
        unknown=unknown,
        check=check,
        workers=workers,
        progress_bar=progress_bar,
    )
    return found._replace(measured=measured_on(found, opened, listing, options, learnt))


def predict(run: Place | nn.Module, data: Any, **options: Any) -> list[Prediction]:
    """Return each sample's id, prediction and confidence. The options are those of `outputs`."""
    return outputs(run, data, **options).predictions()


def monitor(
    run: Place | nn.Module, batches: Any, out: Place, **options: Any
) -> list[dict[str, Any]]:
    """Check batches of new data, add them to the history in `out`, and return all of its rows.

    `batches` is one batch, a list of them, or a mapping from their names. Each is anything that
    `predict` takes. The `options` are the flags of `wilds-icon monitor`, and `model` as in
    `outputs`. A batch that cannot be checked raises its error once the others are in the history.
    """
    outcome = monitoring(run, batches, out, **options)
    outcome.raise_faults()
    return outcome.rows


@keeping_random_state()
@default_torch_settings()
def monitoring(
    run: Place | nn.Module, batches: Any, out: Place, *, model: Any = None, **reading: Any
) -> Outcome:
    """Do what `monitor` does, and return all that the command prints."""
    given, timing = named_batches(batches), Timing(*(reading.pop(x, None) for x in Timing._fields))
    if not isinstance(run, nn.Module) and not names_a_library_model(run):
        opened, flags = open_model(Path(run), model), stored_flags(Path(run))
        expect_as_measured(opened, Path(run))
    else:
        opened, flags = open_foreign(run, given[0][1], reading), {}
        reading = {name: x for name, x in reading.items() if name not in FOREIGN_FLAGS}
    name = type(run).__name__ if isinstance(run, nn.Module) else fspath(run)
    return watch(
        opened, name, given, Path(out), reading_for(opened.description, reading, flags), timing
    )


@keeping_random_state()
@default_torch_settings()
def suggest(run: Place, n: int = 30, data: Any = None, *, model: Any = None) -> list[str | int]:
    """Return the ids of the `n` samples that are most worth labelling.

    They are from the run's own new data, unless you give that again as `data`.
    """
    require_finished_adapt(Path(run))
    return [each.id for each in suggest_samples(Path(run), open_model(Path(run), model), n, data)]

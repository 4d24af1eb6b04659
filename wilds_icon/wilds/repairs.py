"""Repairs WILDS at run time. Each repair's comment says when it applies, and why.

WILDS 2.0 dates from 2021 and does not start on today's torch, transformers and pandas. Nothing here
changes a file, or a result that WILDS gave on the libraries of its day.
"""

import copy
import importlib
import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from PIL import ImageFile
from torch import Tensor

from wilds_icon.data.workers import WORKER_SET_UP
from wilds_icon.errors import UserError
from wilds_icon.runs.checkpoints import numpy_scalars_allowed, read_checkpoint, weights_in
from wilds_icon.runtime.overrides import patched

IGNORED_WARNINGS = (
    "`torch.jit.script`", "The parameter 'pretrained'", "Arguments other than a",
    "It is not recommended to directly access", "Minimum metadata value for CombinatorialGrouper",
    "Using 'backbone_name' and 'weights' as positional", "compatibility_layout was not set",
)  # fmt: skip

# The `wilds` package, which both loops use.


@cache
def repair_wilds_package() -> None:
    """Import `wilds` and repair it. This comes before any other import of it."""
    WORKER_SET_UP.add(repair_wilds_package)
    # Always: on import, wilds and ogb ask PyPI for their latest versions through `outdated`.
    sys.modules["outdated"] = None  # type: ignore[assignment]
    # Always: advice for the authors of WILDS and its libraries, on which users cannot act.
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    from wilds.common.metrics import all_metrics

    # Without torch-scatter, which has no wheels on PyPI. A fake module would mislead PyG.
    if find_spec("torch_scatter") is None:
        for name, module in list(sys.modules.items()):
            if name.startswith("wilds.") and hasattr(module, "avg_over_groups"):
                vars(module)["avg_over_groups"] = _avg_over_groups

    # Always: the worst group is sought among those whose metric is not NaN, and there may be none,
    # as for the correlation of constant predictions.
    for name in ("minimum", "maximum"):
        if extreme := getattr(all_metrics, name, None):
            vars(all_metrics)[name] = partial(_nan_if_all_are, extreme)

    # Always: it deep-copies predictions, which torch refuses while they carry gradients.
    if mask := getattr(all_metrics, "_mask_pseudolabels_detection", None):
        all_metrics._mask_pseudolabels_detection = partial(_mask_detached, mask)


def _avg_over_groups(v: Tensor, g: Tensor, n_groups: int) -> tuple[Tensor, Tensor]:
    counts = torch.bincount(g, minlength=n_groups).float()
    return v.new_zeros(n_groups).index_add(0, g, v) / counts.clamp_min(1), counts


def _nan_if_all_are(extreme: Any, numbers: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(numbers, Tensor) and numbers.numel() and numbers.isnan().all():
        return numbers.min()
    return extreme(numbers, *args, **kwargs)


def _mask_detached(mask: Any, preds: list[dict[str, Any]], confidence_threshold: float) -> Any:
    return mask(_detached(preds), confidence_threshold)


def _detached(value: Any) -> Any:
    if isinstance(value, list):
        return [_detached(item) for item in value]
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    return value.detach() if isinstance(value, Tensor) else value


@contextmanager
def repaired_dataset(name: str) -> Iterator[None]:
    """Apply the repairs that are needed only while one data set's constructor runs."""
    import pandas as pd

    with ExitStack() as repairs, warnings.catch_warnings():
        # pandas 3 hands out read-only arrays, and WILDS makes tensors of them that it only reads.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if name == "fmow":
            # pandas 2 infers one format, and only some timestamps have fractional seconds.
            parse = partial(pd.to_datetime, format="ISO8601")
            repairs.enter_context(patched(pd, to_datetime=parse))
        elif name == "civilcomments":
            # pandas 3 reads `split` as strings, and WILDS then writes numbers into it.
            repairs.enter_context(pd.option_context("future.infer_string", False))
        elif name == "ogb-molpcba":
            repairs.enter_context(_repaired_graphs())
        elif name == "globalwheat":
            # Always, and for good: some of its files are cut short. WILDS' loop does the same.
            ImageFile.LOAD_TRUNCATED_IMAGES = True
        yield


def repair_eval(dataset: Any) -> None:
    """Let a data set's `eval` ignore arguments that a fork added to only some data sets."""
    from wilds.datasets.wilds_dataset import WILDSSubset

    taken = inspect.signature(dataset.eval).parameters
    added = list(inspect.signature(WILDSSubset.eval).parameters)[4:]
    if unknown := [name for name in added if name not in taken and "kwargs" not in taken]:
        dataset.eval = partial(_call_without, dataset.eval, unknown)


def _call_without(function: Any, names: list[str], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{key: value for key, value in kwargs.items() if key not in names})


@contextmanager
def _repaired_graphs() -> Iterator[None]:
    from torch_geometric.data.data import Data, DataEdgeAttr, DataTensorAttr
    from torch_geometric.data.storage import GlobalStorage
    from torch_geometric.loader.dataloader import Collater

    # torch 2.6 loads only allowed classes, and OGB's cache holds these.
    graphs: list[Any] = [Data, DataEdgeAttr, DataTensorAttr, GlobalStorage]
    with torch.serialization.safe_globals(graphs), numpy_scalars_allowed():
        # Where PyG's Collater takes a data set first, which it does not need for graphs.
        if "dataset" in inspect.signature(Collater).parameters:
            for name in ("ogbmolpcba_dataset", "unlabeled.ogbmolpcba_unlabeled_dataset"):
                module = importlib.import_module(f"wilds.datasets.{name}")
                vars(module)["PyGCollater"] = partial(Collater, None)
        yield


# A checkout's examples/ folder, which only the WILDS loop uses.


@cache
def repair_examples() -> None:
    """Repair the modules of the checkout on `sys.path`. This comes before `import run_expt`."""
    repair_wilds_package()
    import transformers

    # Where transformers has dropped its AdamW. These were its defaults. transformers may replace
    # its own module at any later import, so the one user is imported at once.
    if not hasattr(transformers, "AdamW"):
        transformers.AdamW = partial(torch.optim.AdamW, eps=1e-6, weight_decay=0.0)
    importlib.import_module("optimizer")

    # Where torchvision has dropped the module that WILDS' Faster R-CNN imports.
    if find_spec("torchvision.models.utils") is None:
        stand_in = sys.modules["torchvision.models.utils"] = ModuleType("torchvision.models.utils")
        vars(stand_in)["load_state_dict_from_url"] = torch.hub.load_state_dict_from_url

    import utils
    from models import initializer

    # Always: closing the log, even by garbage collection, also closes standard output.
    utils.Logger.close = _close_only_the_file
    # Always: from_pretrained no longer takes a state dict beside a name.
    if build := getattr(initializer, "initialize_bert_based_model", None):
        initializer.initialize_bert_based_model = partial(_build_then_load, build)
    # Always: the box loss assumes 512 proposals an image, and small images give fewer.
    if hasattr(initializer, "initialize_fasterrcnn_model"):
        from models.detection import fasterrcnn

        fasterrcnn.fastrcnn_loss = partial(_loss_by_image, fasterrcnn.fastrcnn_loss)


def _close_only_the_file(logger: Any) -> None:
    if logger.file is not None:
        logger.file.close()


def _build_then_load(build: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """Build one of the checkout's BERT models, and then load `--pretrained_model_path` into it."""
    bare = copy.copy(config)
    bare.pretrained_model_path = None
    model = build(bare, *args, **kwargs)
    if path := config.pretrained_model_path:
        stored = weights_in(read_checkpoint(path))

        # A masked language model's file has the encoder, under this prefix, and another head.
        def bare_key(key: str) -> str:
            return key.removeprefix("model.").removeprefix(f"{model.base_model_prefix}.")

        weights = {bare_key(k): v for k, v in stored.items()}
        needed = [key for key in model.base_model.state_dict() if not key.startswith("pooler.")]
        if missing := [key for key in needed if key not in weights]:
            raise UserError(f"{path} does not fit {config.model}. Missing: {', '.join(missing)}.")
        own = model.state_dict()
        model.load_state_dict({key: weights.get(bare_key(key), own[key]) for key in own})
    return model


def _loss_by_image(
    loss: Any, logits: Tensor, boxes: Tensor, labels: list[Tensor], targets: list[Tensor]
) -> tuple[Tensor, ...]:
    counts = [len(image_labels) for image_labels in labels]
    images = zip(logits.split(counts), boxes.split(counts), labels, targets, strict=True)
    losses = [loss(logit, box, [label], [target]) for logit, box, label, target in images]
    return tuple(torch.cat(kind) for kind in zip(*losses, strict=True))

"""The features of a frozen backbone, which are computed once and kept on disk."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from wilds_icon import processes
from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.data.shift import Split
from wilds_icon.errors import as_user_error
from wilds_icon.models.network import infer
from wilds_icon.storage.files import replacing
from wilds_icon.training.passes import apply_to_all

logger = logging.getLogger(__name__)


def frozen_inputs(
    backbone: nn.Module,
    split: Split,
    strong_views: int,
    cache: Path | None,
    key: Any,
    *,
    bfloat16: bool,
    progress_bar: bool,
) -> FrozenInputs:
    """Compute a split's features, unless the cache has those of the same weights and `key`.

    The plain view is always in float32, so that a run, `predict` and an export agree.
    """
    path = cache and cache / _file_name(backbone, [key, strong_views, bfloat16 and strong_views])
    cached = None
    with suppress(FileNotFoundError, SafetensorError):  # a crash may have left it cut short
        cached = load_file(path)["features"] if path else None
    if all(processes.collect(cached is not None)) and cached is not None:
        return FrozenInputs(cached)

    def features_of(plain: Tensor, *strong: Tensor) -> Tensor:
        views = [infer(backbone, plain), *(infer(backbone, x, bfloat16=bfloat16) for x in strong)]
        return torch.stack(views, dim=1)

    logger.info("Computing the features of %d samples, in %d views.", len(split), 1 + strong_views)
    batches = split.in_order(views=["plain", *(["strong"] * strong_views)])  # type: ignore[list-item]
    features = apply_to_all(backbone, features_of, batches, "Features" * progress_bar)
    features = features.transpose(0, 1).contiguous()
    if path:
        processes.on_main(lambda: _keep(features, path))
    return FrozenInputs(features)


def _file_name(backbone: nn.Module, key: Any) -> str:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode())
    for weight in backbone.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    return f"features_{digest.hexdigest()[:24]}.safetensors"


def _keep(features: Tensor, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as aside, as_user_error(f"Cannot write {path}", SafetensorError):
        save_file({"features": features}, aside)

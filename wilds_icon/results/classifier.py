"""A finished classifier, and the one safetensors file that holds it."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from joblib import cpu_count
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from wilds_icon import processes
from wilds_icon.data.modalities import modality_named
from wilds_icon.data.modalities.base import Description, Modality
from wilds_icon.data.shift import Split
from wilds_icon.errors import RUN_ADVICE, UserError, as_user_error
from wilds_icon.storage.folder import MODEL_FILE

# Format 2 added the models of `train`, which have no bottleneck. The others are still written as 1.
FORMAT = 2
# With a GPU: the most workers of a loader, and the samples in a batch without gradients.
GPU_WORKERS, GPU_PASS_SIZE = 8, 128


def bottleneck(inputs: int, outputs: int) -> nn.Sequential:
    """The linear layer's bias is there for an alignment to be folded into, and does not learn.

    BatchNorm cancels it, so its gradient is rounding error, which Adam would scale up into steps
    that the running mean lags behind.
    """
    linear = nn.Linear(inputs, outputs)
    linear.bias.requires_grad_(False)
    return nn.Sequential(linear, nn.BatchNorm1d(outputs), nn.ReLU())


class Classifier(nn.Sequential):
    """`description` has the backbone, the preprocessing and the `classes`."""

    def __init__(
        self, backbone: nn.Module, neck: nn.Module, head: nn.Module, description: Description
    ) -> None:
        super().__init__(OrderedDict(backbone=backbone, bottleneck=neck, classifier=head))
        self.description = description

    @property
    def modality(self) -> Modality:
        return modality_named(self.description["input"])

    def split_of(
        self, contents: Sequence[Any], workers: int | None, *, random_crop: bool = False
    ) -> Split:
        """Load samples as this model takes them. On a CPU, workers would only take its cores."""
        inputs = self.modality.inputs(contents, self.description, random_crop=random_crop)
        has_gpu = torch.cuda.is_available()
        if workers is None:  # the loaders of S and of T share the cores
            workers = min(max(cpu_count() // (2 * processes.count()), 1), GPU_WORKERS) * has_gpu
        split = Split(inputs, loader_kwargs={"num_workers": workers, "pin_memory": True})
        return replace(split, pass_size=GPU_PASS_SIZE) if has_gpu else split

    def metadata(self) -> dict[str, str]:
        """The description for a file that holds only strings: each value as JSON."""
        version = FORMAT if isinstance(self[1], nn.Identity) else 1
        return {key: json.dumps(x) for key, x in {"format": version, **self.description}.items()}

    def save(self, path: Path) -> None:
        weights = {key: x.cpu().contiguous().clone() for key, x in self.state_dict().items()}
        path.write_bytes(save(weights, self.metadata()))  # save_file would let only us read it

    @classmethod
    def load(cls, path: Path) -> Self:
        """From a run's folder or an exported file, in evaluation mode."""
        file = path / MODEL_FILE if path.is_dir() else path
        if not file.is_file():
            raise UserError(f"There is no {file}. {RUN_ADVICE}")
        with as_user_error(
            f"{file} is not a model of ours", SafetensorError, KeyError, RuntimeError
        ):
            opened: Any = safe_open(file, "pt")
            description = {key: json.loads(x) for key, x in (opened.metadata() or {}).items()}
            if (version := description.pop("format")) > FORMAT:
                raise UserError(f"{file} is in the newer format {version}. Upgrade wilds-icon.")
            weights = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
            neck: nn.Module = nn.Identity()
            if "bottleneck.0.weight" in weights:
                neck = bottleneck(*reversed(weights["bottleneck.0.weight"].shape))
            head = nn.Linear(weights["classifier.weight"].shape[1], len(description["classes"]))
            backbone = modality_named(description["input"]).rebuild_backbone(description)
            model = cls(backbone, neck, head, description)
            model.load_state_dict(weights)
        return model.eval()

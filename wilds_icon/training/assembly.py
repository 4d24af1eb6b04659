"""Puts together a run's task and network, and checks that they suit the data and the settings."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from wilds_icon.config import TrainConfig
from wilds_icon.data.views import Views
from wilds_icon.errors import UserError, blaming
from wilds_icon.method.config import IconConfig
from wilds_icon.method.heads import Heads
from wilds_icon.method.task import Task
from wilds_icon.models.detector import Detector
from wilds_icon.models.network import Network
from wilds_icon.models.text import TextBackbone
from wilds_icon.models.weights import load_weights
from wilds_icon.seeds import seed_stage
from wilds_icon.tasks.classification import Classification
from wilds_icon.tasks.detection import Detection
from wilds_icon.tasks.multitask import MultiTask
from wilds_icon.tasks.regression import Regression
from wilds_icon.training.hardware import uses_bfloat16

# From the number of outputs to a new backbone and its classifier.
ModelBuilder = Callable[[int], tuple[nn.Module, nn.Linear]]
NEED_CLASSES = ("entropy", "eqinv_contrast", "eqinv_variance", "neighbours")


def task_of(dataset: Any, icon: IconConfig) -> Task:
    """The kind of task of a whole WILDS data set. Its subsets do not know."""
    has_classes = dataset.is_classification and dataset.y_size == 1 and not dataset.is_detection
    if icon.balanced and not has_classes:
        raise UserError(
            f"--icon_balanced needs one class for each sample, which {dataset.dataset_name} does "
            f"not have. Leave it out."
        )
    if dataset.is_detection:
        if icon.umap_dim or icon.soft_labels or "neighbours" in icon.terms:
            raise UserError(
                "Detection has no --icon_umap_dim, soft labels or `neighbours`. Leave them out."
            )
        return Detection(dataset.n_classes + 1, icon.threshold)
    if has_classes:
        return Classification(dataset.n_classes)
    if dataset.y_size is None or (dataset.is_classification and dataset.n_classes != 2):
        raise UserError(
            f"{dataset.dataset_name} has labels of a kind that ICON does not know. It takes one "
            f"class, some numbers, some yes-or-no answers, or boxes for each sample."
        )
    if unfit := [term for term in icon.terms if term in NEED_CLASSES]:
        raise UserError(
            f"`{unfit[0]}` needs one class for each sample, which {dataset.dataset_name} does not "
            f"have. Leave out --icon_{unfit[0]}_weight."
        )
    return MultiTask(dataset.y_size) if dataset.is_classification else Regression(dataset.y_size)


def build_network(
    config: TrainConfig, task: Task, build_model: ModelBuilder, device: torch.device
) -> Network:
    """The network that a run starts from."""
    icon = config.icon
    assert icon is not None
    seed_stage(config.seed)
    backbone, classifier = build_model(task.n_outputs)
    if isinstance(task, Detection) != hasattr(backbone, "roi_heads"):
        raise UserError(f"--model {config.model} does not suit {config.dataset}'s kind of labels.")
    if icon.topk >= classifier.in_features:
        raise UserError(
            f"--icon_topk {icon.topk} would match every pair: {config.model} has "
            f"{classifier.in_features} features. Use fewer; the paper uses 3 to 6."
        )
    if isinstance(backbone, TextBackbone):
        backbone.set_hidden_layer(config.algorithm != "ICON")
    if config.pretrained_model_path is not None:
        head = None if config.load_featurizer_only else classifier
        load_weights(config.pretrained_model_path, config.model, backbone, head)
    heads = Heads(classifier, icon.clusters or task.n_clusters, icon.dropout)
    kind = Detector if isinstance(task, Detection) else Network
    network = kind(backbone, heads, autocast=uses_bfloat16(config.precision, device)).to(device)
    if config.compile:
        network.compile_backbone()
    return network


@torch.no_grad()
def check_input(config: TrainConfig, network: Network, views: Views, raw: Any) -> None:
    """Refuse a sample that cannot be viewed, or that the model cannot take."""
    assert config.icon is not None
    with blaming(f"Cannot make the views of {config.dataset}. Check --target_resolution"):
        inputs, *_ = (views([raw], view) for view in ("plain", *config.icon.source_views))
    if isinstance(network, Detector) and inputs.shape[-2:] != (raw.height, raw.width):
        raise UserError(
            f"The images are {raw.height} x {raw.width}, and resizing them would leave their boxes "
            f"behind. Leave out --target_resolution: min_size and max_size in --model_kwargs "
            f"resize both."
        )
    shape = tuple(inputs.shape[1:]) if torch.is_tensor(inputs) else "graph"
    advice = "Change it, --target_resolution or --max_token_length"
    misfit = f"--model {config.model} cannot take {shape} inputs. {advice}. Torch says"
    eager = torch.compiler.set_stance("force_eager") if config.compile else nullcontext()
    with eager, blaming(misfit, RuntimeError, AttributeError, IndexError):
        network.eval()(inputs.to(network.device))

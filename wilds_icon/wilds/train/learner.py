"""Builds the `Learner` and the optimiser of a `train` run, and checks that they suit the data."""

import copy
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from wilds_icon.data.inputs import RawInputs, Views
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.method.alignment import Aligner
from wilds_icon.method.heads import Heads
from wilds_icon.method.task import Task
from wilds_icon.models.lora import add_adapters, merge_adapters
from wilds_icon.models.network import Network
from wilds_icon.models.text import TextBackbone
from wilds_icon.runs.checkpoints import read_checkpoint
from wilds_icon.runtime.devices import uses_bfloat16
from wilds_icon.runtime.seeds import seed_stage
from wilds_icon.tasks.classification import Classification
from wilds_icon.tasks.detection import Detection
from wilds_icon.training.learner import Learner, LearnerSettings
from wilds_icon.training.log import TrainingLog
from wilds_icon.training.optimizers import Optimization, graded_groups
from wilds_icon.wilds.data.datasets import Subsets
from wilds_icon.wilds.data.training_data import wilds_sampler, wilds_training_data
from wilds_icon.wilds.models.backbones import freeze
from wilds_icon.wilds.models.detector import DetectionLearner, Detector
from wilds_icon.wilds.models.weights import load_weights
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.train.checkpoints import load_trained, require_classifier
from wilds_icon.wilds.train.folder import TrainFolder

# From the number of outputs to a new backbone and its classifier.
ModelBuilder = Callable[[int], tuple[nn.Module, nn.Linear]]

logger = logging.getLogger(__name__)


def build_train_learner(
    config: TrainConfig,
    subsets: Subsets,
    views: Views,
    build_model: ModelBuilder,
    device: torch.device,
) -> Learner:
    """Build the learner that either loop drives. This writes nothing."""
    assert config.icon is not None
    data = wilds_training_data(config, subsets, views, device)
    network = _build_network(config, data.task, build_model, device)
    start = None if config.load_featurizer_only else config.pretrained_model_path
    starts_from_teacher = start is not None and start == config.teacher_model_path
    settings = LearnerSettings(
        name=config.algorithm,
        icon=config.icon,
        seed=config.seed,
        n_epochs=config.n_epochs,
        accumulation=config.gradient_accumulation_steps,
        schedule_epochs=config.schedule_epochs,
        # The unlabelled data may have very uneven classes, as on camelyon17. If their shares were
        # estimated from the features, part of that would be taken for a shift and aligned away.
        predicted_shares_from=0 if starts_from_teacher else 1,
        head_first_steps=0 if starts_from_teacher else config.head_first_steps,
        log_every=config.log_every,
        progress_bar=config.progress_bar,
    )
    # WILDS' loop opens a run of Weights & Biases itself.
    log = TrainingLog(Path(config.log_dir), config.to_flags(), opens_wandb=config.loop != "wilds")
    kind = DetectionLearner if isinstance(network, Detector) else Learner
    with as_user_error("Cannot build the loaders from these flags"):
        learner = kind(data, wilds_sampler(config, subsets, data), network, settings, log)
    learner.teacher = partial(load_teacher, config, network)
    learner.load_best = partial(_load_best, config, network)
    return learner


def _build_network(
    config: TrainConfig, task: Task, build_model: ModelBuilder, device: torch.device
) -> Network:
    """Build the network that a run starts from."""
    icon = config.icon
    assert icon is not None
    if (config.align or config.verdict) and type(task) is not Classification:
        raise UserError(
            f"--align and --verdict need one class for each sample, unlike {config.dataset}."
        )
    seed_stage(config.seed)
    backbone, classifier = build_model(task.n_outputs)
    if isinstance(task, Detection) != hasattr(backbone, "roi_heads"):
        raise UserError(f"--model {config.model} does not suit {config.dataset}'s kind of labels.")
    if icon.topk >= classifier.in_features and not icon.is_baseline:
        raise UserError(
            f"--icon_topk {icon.topk} would match every pair: {config.model} has "
            f"{classifier.in_features} features. Use fewer; the paper uses 3 to 6."
        )
    if isinstance(backbone, TextBackbone):
        backbone.set_hidden_layer(config.algorithm != "ICON")
    if config.pretrained_model_path is not None:
        head = None if config.load_featurizer_only else classifier
        load_weights(config.pretrained_model_path, config.model, backbone, head)
    if config.freeze_backbone:
        freeze(backbone)
    if config.lora_rank and not config.eval_only:
        add_adapters(backbone, config.lora_rank)
    heads = Heads(classifier, icon.clusters or task.n_clusters, icon.dropout)
    kind = Detector if isinstance(task, Detection) else Network
    network = kind(backbone, heads, autocast=uses_bfloat16(config.precision, device))
    if config.align:
        network.aligner = Aligner(classifier.in_features)
    network.to(device)
    if config.compile:
        network.compile_backbone()
    return network


def load_teacher(config: TrainConfig, network: Network) -> Network:
    """Return a copy of the network that has the weights in `--teacher_model_path`."""
    path, teacher = config.teacher_model_path, copy.deepcopy(network)
    assert path is not None
    teacher.aligner = nn.Identity()  # it was fitted to the student's features
    parts = merge_adapters(teacher.backbone), teacher.heads.classifier
    load_weights(path, config.model, *parts, classifier_required=True)
    return teacher


def _load_best(config: TrainConfig, network: Network) -> None:
    """Load the best checkpoint so far into the network."""
    path = TrainFolder(config).checkpoint("best")
    best = read_checkpoint(path)
    logger.info("Going back to the weights of epoch %d, the best so far.", best["epoch"])
    load_trained(path, config.model, network, best["icon"])


def check_learner(config: TrainConfig, learner: Learner) -> None:
    """Fail now, and not after hours, if the teacher, the inputs or a checkpoint do not fit."""
    if config.needs_teacher and config.teacher_model_path is not None:
        learner.teacher()
    inputs = learner.data.source.inputs
    assert isinstance(inputs, RawInputs)
    _check_input(config, learner.network, inputs.views, inputs.decode(inputs.contents[0]))
    if config.eval_only:
        path = TrainFolder(config).checkpoint_to_evaluate()
        require_classifier(path, config.model, learner.network)


@torch.no_grad()
def _check_input(config: TrainConfig, network: Network, views: Views, raw: Any) -> None:
    """Refuse a sample that cannot be viewed, or that the model cannot take."""
    assert config.icon is not None
    with as_user_error(f"Cannot make the views of {config.dataset}. Check --target_resolution"):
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
    with eager, as_user_error(misfit, RuntimeError, AttributeError, IndexError):
        network.eval()(inputs.to(network.device))


def wilds_optimization(config: TrainConfig, network: nn.Module, n_steps: int) -> Optimization:
    """Build the optimiser and the schedule that WILDS' names mean, with WILDS' defaults."""
    optimizer = wilds_optimizer(config, network)
    with as_user_error(
        f"Cannot build --scheduler {config.scheduler} with these --scheduler_kwargs"
    ):
        scheduler = _wilds_scheduler(config, optimizer, n_steps)
    return Optimization(optimizer, scheduler, config.max_grad_norm)


def wilds_optimizer(config: TrainConfig, network: nn.Module) -> Optimizer:
    """Build the optimiser that `--optimizer` names, with WILDS' defaults."""
    # WILDS' AdamW is the one that transformers had.
    defaults = {"eps": 1e-6} if config.optimizer == "AdamW" else {}
    can_fuse = not config.optimizer_kwargs.keys() & {"foreach", "dampening"}
    device = next(network.parameters()).device.type
    if can_fuse and (device == "cuda" or (device == "cpu" and config.has_graded_rates)):
        defaults["fused"] = True
    with as_user_error(
        f"Cannot build --optimizer {config.optimizer} with these --optimizer_kwargs"
    ):
        optimizer = getattr(torch.optim, config.optimizer)(
            _parameters(config, network),
            lr=config.lr,
            weight_decay=config.weight_decay,
            **defaults | config.optimizer_kwargs,
        )
    if config.optimizer == "SGD":
        optimizer.register_step_pre_hook(_start_late_momentum)
    return optimizer


def _start_late_momentum(optimizer: Optimizer, *_: Any) -> None:
    """Give a momentum of zero to parameters whose first gradient comes after the first step.

    Fused SGD needs a momentum for all its parameters or for none, and a head has no gradient
    until its term starts. Without dampening, the step is exactly that of plain SGD.
    """
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"]:
            learning = [x for x in group["params"] if x.grad is not None]
            late = [x for x in learning if optimizer.state[x].get("momentum_buffer") is None]
            if len(late) < len(learning):
                for parameter in late:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _parameters(config: TrainConfig, network: nn.Module) -> list[Any]:
    """List the trainable parameters, in groups if some have their own rate or weight decay."""
    if config.has_graded_rates and isinstance(network, Network):
        return graded_groups(network, config.lr, config.backbone_lr_share, config.layer_decay)
    named = {name: x for name, x in network.named_parameters() if x.requires_grad}
    if config.optimizer != "AdamW" or "bert" not in config.model:
        return list(named.values())
    no_decay = [name for name in named if "bias" in name or "LayerNorm.weight" in name]
    return [
        {"params": [x for name, x in named.items() if name not in no_decay]},
        {"params": [named[name] for name in no_decay], "weight_decay": 0.0},
    ]


def _wilds_scheduler(
    config: TrainConfig, optimizer: Optimizer, n_steps: int
) -> lr_scheduler.LRScheduler | None:
    name, kwargs = config.scheduler, config.scheduler_kwargs
    if name is None:
        return None
    if name == "FixMatchLR":
        return lr_scheduler.LambdaLR(optimizer, lambda step: (1 + 10 * step / n_steps) ** -0.75)
    if name.endswith("_with_warmup"):
        import transformers

        return getattr(transformers, f"get_{name}")(optimizer, num_training_steps=n_steps, **kwargs)
    return getattr(lr_scheduler, name)(optimizer, **kwargs)

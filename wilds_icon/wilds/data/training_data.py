"""Makes a `TrainingData` of a WILDS data set's subsets, and draws its batches as WILDS does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import RandomSampler
from wilds.common.data_loaders import get_train_loader

from wilds_icon.data.batches import SOURCE, Batch, BatchRequest, Split, TrainingData
from wilds_icon.data.device_views import BatchViews, DeviceInputs
from wilds_icon.data.image_views import build_augmentation
from wilds_icon.data.inputs import RawInputs, Views, take
from wilds_icon.data.sampling import IN_ORDER, STEP, balancing_weights
from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig, View
from wilds_icon.method.task import Task
from wilds_icon.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from wilds_icon.runtime import processes
from wilds_icon.runtime.seeds import seed_stage, stage_seeds
from wilds_icon.tasks.classification import Classification
from wilds_icon.tasks.detection import Detection
from wilds_icon.tasks.multitask import MultiTask
from wilds_icon.tasks.regression import Regression
from wilds_icon.wilds.data.datasets import Subsets
from wilds_icon.wilds.data.views import CopyPaste, open_square
from wilds_icon.wilds.settings.train import TrainConfig

TERMS_FOR_CLASSES = ("entropy", "eqinv_contrast", "eqinv_variance", "neighbours")
# Without gradients, a GPU has room for so many times the samples of a training batch.
GPU_PASS_FACTOR = 4


def wilds_training_data(
    config: TrainConfig, subsets: Subsets, views: Views, device: torch.device | None = None
) -> TrainingData:
    """Build a run's `TrainingData`. Each subset's own transform is ignored, for our `views`."""
    assert config.icon is not None
    source, device = subsets.splits["train"], device or torch.device("cpu")
    augment = build_augmentation(
        config.augmentation, config.augment_kwargs, copy_paste=partial(CopyPaste, source)
    )
    pass_size = config.pass_batch_size
    # Large batches of float images would fill the shared memory in which workers hand them over.
    is_light = config.device_views or config.transform == "bert"
    if pass_size is None and device.type == "cuda" and is_light:
        pass_size = GPU_PASS_FACTOR * max(config.batch_size, config.unlabeled_batch_size or 0)

    def split(subset: Any, size: int, kwargs: dict[str, Any], *truth: Any) -> Split:
        inputs = RawInputs(subset.indices, subset.dataset.get_input, views)
        inputs = replace(inputs, augment_alone=config.replaces_randaugment)
        if subset is source or config.augmentation != "copy_paste":  # only `train` has masks
            inputs = replace(inputs, augment=augment)
        if config.device_views:
            inputs = _on_device(inputs, config, source.dataset.original_resolution, device)
        labels, metadata = truth or (None, None)
        return Split(inputs, labels, metadata, -(-(pass_size or size) // processes.count()), kwargs)

    splits = {
        name: split(subset, config.batch_size, config.loader_kwargs, *truth_of(subset))
        for name, subset in subsets.splits.items()
    }
    target = None
    if subsets.target is not None:
        size = config.unlabeled_batch_size or 0
        target = split(subsets.target, size, config.unlabeled_loader_kwargs)
    return TrainingData(task_of(source.dataset, config.icon), splits["train"], target, splits)


def _on_device(
    inputs: RawInputs, config: TrainConfig, original: tuple[int, int] | None, device: torch.device
) -> DeviceInputs:
    """Make `image_base`'s views on the device. Images that must be enlarged are sent small."""
    side = config.square_side
    assert side is not None
    crop = min(original) if original and len(set(original)) > 1 else None
    views = BatchViews(
        side=side,
        n_operations=0 if config.replaces_randaugment else config.randaugment_n or 0,
        normalisation=(IMAGENET_MEAN, IMAGENET_STD),
    )
    square = partial(open_square, inputs.decode, min([side, *(original or ())]), crop)
    return DeviceInputs(**vars(inputs), square=square, batch_views=views, device=device)


def truth_of(subset: Any) -> tuple[Any, Any]:
    """Return the labels and the metadata of a labelled subset."""
    dataset = subset.dataset
    return take(dataset.y_array, subset.indices), dataset.metadata_array[subset.indices]


def has_classes(dataset: Any) -> bool:
    """Say whether a whole WILDS data set has one class for each sample."""
    return dataset.is_classification and dataset.y_size == 1 and not dataset.is_detection


def task_of(dataset: Any, icon: IconConfig) -> Task:
    """Find the task of a whole WILDS data set, and refuse settings that do not suit it."""
    if icon.balanced and not has_classes(dataset):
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
    if has_classes(dataset):
        return Classification(dataset.n_classes)
    if dataset.y_size is None or (dataset.is_classification and dataset.n_classes != 2):
        raise UserError(
            f"{dataset.dataset_name} has labels of a kind that ICON does not know. It takes one "
            f"class, some numbers, some yes-or-no answers, or boxes for each sample."
        )
    if unfit := [term for term in icon.terms if term in TERMS_FOR_CLASSES]:
        raise UserError(
            f"`{unfit[0]}` needs one class for each sample, which {dataset.dataset_name} does not "
            f"have. Leave out --icon_{unfit[0]}_weight."
        )
    return MultiTask(dataset.y_size) if dataset.is_classification else Regression(dataset.y_size)


@dataclass(frozen=True)
class WildsSampler:
    """Draws an epoch as one pass of WILDS' sampler over `train`, beside full unlabelled batches.

    The unlabelled data is never drawn by groups: on some data sets they are its hidden labels.
    """

    data: TrainingData
    icon: IconConfig
    seed: int
    source_batches: Iterable[Any]
    n_batches: int
    target_batch_size: int
    n_given: int = 0

    def requests(
        self, domain: int, epoch: int, first: int, balance_by: Tensor | None
    ) -> Iterator[BatchRequest]:
        seed_stage(self.seed, epoch, domain)
        drawn = list(
            self.source_batches if domain == SOURCE else self._target_batches(domain, balance_by)
        )
        views = self.icon.source_views if domain == SOURCE else self.icon.target_views
        for number in range(first, self.n_batches):
            rows = np.asarray(drawn[number], dtype=np.int64)
            seeds = stage_seeds(1, self.seed, epoch, domain, number, processes.rank())
            yield BatchRequest(rows, views, rows[processes.shard(len(rows))], seeds)

    def _target_batches(self, domain: int, balance_by: Tensor | None) -> np.ndarray:
        count = len(self.data.domain(domain))
        total = self.n_batches * min(self.target_batch_size, count)
        if balance_by is None:
            rows = list(RandomSampler(range(count), num_samples=total))
        else:
            rows = torch.multinomial(
                balancing_weights(balance_by), total, replacement=True
            ).tolist()
        return np.reshape(rows, (self.n_batches, -1))

    def stage(self, epoch: int, number: int) -> tuple[int, ...]:
        return epoch, STEP, number

    def in_order(self, domain: int, epoch: int, rows: np.ndarray | None) -> Iterable[Batch]:
        view: View = "plain" if self.icon.single_view else "weak"
        return self.data.domain(domain).in_order(rows, [view], (self.seed, epoch, IN_ORDER))


def wilds_sampler(config: TrainConfig, subsets: Subsets, data: TrainingData) -> WildsSampler:
    """Build the run's sampler. A last batch of one sample has no pairs, and is left out."""
    assert config.icon is not None
    source = subsets.splits["train"]
    check_group_batches(config, source, subsets.grouper)
    batches = get_train_loader(
        config.train_loader,
        source,
        config.batch_size,
        uniform_over_groups=config.uniform_over_groups,
        grouper=subsets.grouper,
        distinct_groups=config.distinct_groups,
        n_groups_per_batch=config.n_groups_per_batch,
    ).batch_sampler
    has_single = config.train_loader == "standard" and len(source) % config.batch_size == 1
    count, target_size = len(batches) - has_single, config.unlabeled_batch_size or 0
    return WildsSampler(data, config.icon, config.seed, batches, count, target_size)


def check_group_batches(
    config: TrainConfig, subset: Any, grouper: Any, *, labelled: bool = True
) -> None:
    """Refuse batches that WILDS' group loader cannot draw. It would fail only at the first one."""
    if config.train_loader != "group":
        return
    flags, prefix = config.to_flags(), "" if labelled else "unlabeled_"
    split = "train" if labelled else config.unlabeled_split
    size, wanted = flags[f"{prefix}batch_size"], flags.get(f"{prefix}n_groups_per_batch")
    if size is None or size > len(subset):
        raise UserError(
            f"The group loader needs a --{prefix}batch_size of at most {len(subset)}, the size of "
            f"`{split}`."
        )
    present = len(grouper.metadata_to_group(subset.metadata_array).unique())
    most = present if config.distinct_groups else grouper.n_groups
    possible = [count for count in range(1, min(most, size) + 1) if size % count == 0]
    if wanted not in possible:
        raise UserError(
            f"--{prefix}n_groups_per_batch is {'not set' if wanted is None else wanted}, and must "
            f"be one of: {', '.join(map(str, possible))}. It must divide --{prefix}batch_size "
            f"{size}, and the groups in `{split}` number {present} "
            f"(--groupby_fields {' '.join(config.groupby_fields or ['none'])})."
        )

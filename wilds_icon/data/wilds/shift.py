"""Makes a `Shift` of a WILDS data set's subsets, and draws its batches as WILDS does."""

from typing import Any

from wilds.common.data_loaders import get_train_loader

from wilds_icon import processes
from wilds_icon.data.collation import take
from wilds_icon.data.draws import WildsDraw
from wilds_icon.data.inputs import RawInputs, Views
from wilds_icon.data.shift import Shift, Split
from wilds_icon.data.wilds.datasets import Subsets
from wilds_icon.errors import UserError
from wilds_icon.method.config import IconConfig
from wilds_icon.method.task import Task
from wilds_icon.settings.train import TrainConfig
from wilds_icon.tasks.classification import Classification
from wilds_icon.tasks.detection import Detection
from wilds_icon.tasks.multitask import MultiTask
from wilds_icon.tasks.regression import Regression

NEED_CLASSES = ("entropy", "eqinv_contrast", "eqinv_variance", "neighbours")


def wilds_shift(config: TrainConfig, subsets: Subsets, views: Views) -> Shift:
    """Build the shift. It reads each subset's rows and raw inputs, and never its transform."""
    assert config.icon is not None

    def split(subset: Any, size: int, kwargs: dict[str, Any], *truth: Any) -> Split:
        inputs = RawInputs(subset.indices, subset.dataset.get_input, views)
        labels, metadata = truth or (None, None)
        return Split(inputs, labels, metadata, -(-size // processes.count()), kwargs)

    splits = {
        name: split(subset, config.batch_size, config.loader_kwargs, *truth_of(subset))
        for name, subset in subsets.splits.items()
    }
    target = None
    if subsets.target is not None:
        size = config.unlabeled_batch_size or 0
        target = split(subsets.target, size, config.unlabeled_loader_kwargs)
    task = task_of(subsets.splits["train"].dataset, config.icon)
    return Shift(task, splits["train"], target, splits)


def truth_of(subset: Any) -> tuple[Any, Any]:
    """Return the labels and the metadata of a labelled subset."""
    dataset = subset.dataset
    return take(dataset.y_array, subset.indices), dataset.metadata_array[subset.indices]


def wilds_draw(config: TrainConfig, subsets: Subsets, shift: Shift) -> WildsDraw:
    """Draw S with WILDS' sampler. A last batch of one has no pairs, and is left out."""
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
    return WildsDraw(shift, config.icon, config.seed, batches, count, target_size)


def has_classes(dataset: Any) -> bool:
    """Say whether a whole WILDS data set has one class for each sample."""
    return dataset.is_classification and dataset.y_size == 1 and not dataset.is_detection


def task_of(dataset: Any, icon: IconConfig) -> Task:
    """Find the kind of task of a whole WILDS data set. Its subsets do not know."""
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
    if unfit := [term for term in icon.terms if term in NEED_CLASSES]:
        raise UserError(
            f"`{unfit[0]}` needs one class for each sample, which {dataset.dataset_name} does not "
            f"have. Leave out --icon_{unfit[0]}_weight."
        )
    return MultiTask(dataset.y_size) if dataset.is_classification else Regression(dataset.y_size)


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

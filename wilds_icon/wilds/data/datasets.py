"""Opens WILDS data sets for either loop, and checks a run's flags against them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import wilds
from wilds import get_dataset
from wilds.common.grouper import CombinatorialGrouper

from wilds_icon.data.inputs import take
from wilds_icon.errors import UserError, as_user_error, require_choice
from wilds_icon.wilds.data.digits import DigitsDataset, DigitsUnlabeledDataset
from wilds_icon.wilds.data.downloads import explained_downloads
from wilds_icon.wilds.repairs import repair_eval, repaired_dataset
from wilds_icon.wilds.settings.train import TrainConfig

# The data sets that come with this package: their labelled and their unlabelled class.
EMBEDDED = {"digits": (DigitsDataset, DigitsUnlabeledDataset)}
NO_SPLIT = -1


class Subsets(NamedTuple):
    """The labelled splits by name, the unlabelled data if the run has any, and WILDS' grouper."""

    splits: dict[str, Any]
    target: Any | None
    grouper: Any


class Datasets:
    """Opens a run's data once, for the checks, the teacher and the student alike."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._opened: dict[str, Any] = {}
        where = {"root_dir": config.root_dir, "download": config.download, **config.dataset_kwargs}
        self.labeled = self.get(
            config.dataset, config.version, split_scheme=config.split_scheme, **where
        )
        _check_labeled(config, self.labeled)
        self.unlabeled = None
        if config.frac < 1:
            _check_cuts(config, self.subsets(config).splits)
        if config.needs_target:
            self.unlabeled = self.get(config.dataset, config.unlabeled_version, True, **where)
            _check_unlabeled(config, self.unlabeled)

    def get(
        self, dataset: str, version: str | None = None, unlabeled: bool = False, **kwargs: Any
    ) -> Any:
        """Open a data set unless it is open already. This replaces `wilds.get_dataset`."""
        key = repr((dataset, version, unlabeled, sorted(kwargs.items())))
        if key not in self._opened:
            self._opened[key] = opened = open_dataset(dataset, version, unlabeled, kwargs)
            if unlabeled:
                _keep_share(opened, self._config)
                if self._config.icon is not None:
                    _erase_labels(opened)
            else:
                repair_eval(opened)
                opened._dataset_name = dataset  # which WILDS' loop names its files by
        return self._opened[key]

    def subsets(self, config: TrainConfig) -> Subsets:
        """Cut the splits to `--frac`. The labelled rows are those that WILDS' ERM would keep."""
        target = None
        if config.needs_target and self.unlabeled is not None:
            np.random.seed(config.seed)
            target = self.unlabeled.get_subset(config.unlabeled_split, frac=config.frac)
        dataset = self.labeled
        np.random.seed(config.seed)
        splits = {name: dataset.get_subset(name, frac=config.frac) for name in dataset.split_dict}
        return Subsets(splits, target, CombinatorialGrouper(dataset, config.groupby_fields))

    def sizes(self, config: TrainConfig) -> dict[str, int]:
        """Count the samples in each labelled split and, as "target", in the unlabelled data."""
        splits, target, _ = self.subsets(config)
        sizes = {name: len(subset) for name, subset in splits.items()}
        return sizes if target is None else sizes | {"target": len(target)}

    def cut(self, sizes: Mapping[str, int], most_labelled: int, most_unlabelled: int) -> None:
        """Cut each split to a random few rows: at most its size in `sizes`, and at most the limit.

        A labelled split keeps more than the limit if its metrics need that.
        """
        config, dataset = self._config, self.labeled
        for split in dataset.split_dict:
            rows, count = _shuffled_rows(dataset, split), min(sizes[split], most_labelled)
            while count < len(rows) and not _can_be_scored(config, dataset, rows[:count]):
                count *= 2
            _drop(dataset, rows[count:])
        if self.unlabeled is not None:
            rows = _shuffled_rows(self.unlabeled, config.unlabeled_split or "")
            _drop(self.unlabeled, rows[min(sizes["target"], most_unlabelled) :])


def open_dataset(name: str, version: str | None, unlabeled: bool, kwargs: dict[str, Any]) -> Any:
    """Open a WILDS data set, repaired, or one of ours. `kwargs` has root_dir and download."""
    with as_user_error(f"Cannot open the {'unlabelled ' * unlabeled}data set {name}", OSError):
        if name in EMBEDDED:
            return EMBEDDED[name][unlabeled](version=version, **kwargs)
        if unlabeled:
            advice = "Only these have unlabelled data, which ICON and --unlabeled_split need."
            require_choice("dataset", name, wilds.unlabeled_datasets, advice)
        with repaired_dataset(name), explained_downloads(name, unlabeled, kwargs):
            return get_dataset(name, version=version, unlabeled=unlabeled, **kwargs)


def _rows(dataset: Any, split: str) -> np.ndarray:
    return np.flatnonzero(np.asarray(dataset.split_array) == dataset.split_dict[split])


def _shuffled_rows(dataset: Any, split: str) -> np.ndarray:
    return np.random.RandomState(0).permutation(_rows(dataset, split))


def _drop(dataset: Any, rows: np.ndarray) -> None:
    dataset._split_array = np.array(dataset.split_array)
    dataset._split_array[rows] = NO_SPLIT


def _keep_share(unlabeled: Any, config: TrainConfig) -> None:
    """Keep `--unlabeled_frac` of the unlabelled data: the same rows for any seed or algorithm."""
    require_choice("unlabeled_split", config.unlabeled_split or "", unlabeled.split_dict)
    if config.unlabeled_frac < 1:
        rows = _shuffled_rows(unlabeled, config.unlabeled_split or "")
        _drop(unlabeled, rows[round(len(rows) * config.unlabeled_frac) :])


def _erase_labels(unlabeled: Any) -> None:
    """Erase the true labels that several unlabelled WILDS data sets carry."""
    vars(unlabeled).pop("_y_array", None)
    if "y" in unlabeled.metadata_fields:
        unlabeled.metadata_array[:, unlabeled.metadata_fields.index("y")] = 0


def _check_labeled(config: TrainConfig, dataset: Any) -> None:
    """Refuse names of splits, fields or metrics that the data set lacks, and too small a --frac."""
    for split in config.eval_splits:
        require_choice("eval_splits", split, dataset.split_dict)
    for name in config.groupby_fields or ():
        require_choice("groupby_fields", name, dataset.metadata_fields)
    for split in dataset.split_dict:
        least = 2 if split == "train" else 1
        if config.frac < 1 and round(len(_rows(dataset, split)) * config.frac) < least:
            raise UserError(
                f"--frac {config.frac} leaves too few samples in `{split}`. Raise it, or cut only "
                f"the unlabelled data with --unlabeled_frac."
            )
    if _labels_can_be_scored(config, dataset):
        metrics = _score_labels(dataset, _rows(dataset, "val"))
        require_choice("val_metric", config.val_metric, metrics)
        if config.icon is not None and config.scheduler_metric_name is not None:
            require_choice("scheduler_metric_name", config.scheduler_metric_name, metrics)


def _check_cuts(config: TrainConfig, splits: dict[str, Any]) -> None:
    """Refuse a cut that is too small to score: a correlation, say, needs two in each group."""
    for name, subset in splits.items():
        if _labels_can_be_scored(config, subset.dataset):
            too_few = f"--frac {config.frac} leaves too little of `{name}` to score. Raise it"
            with as_user_error(too_few, IndexError, RuntimeError):
                _score_labels(subset.dataset, subset.indices)


def _can_be_scored(config: TrainConfig, dataset: Any, rows: np.ndarray) -> bool:
    try:
        if _labels_can_be_scored(config, dataset):
            _score_labels(dataset, rows)
    except (ValueError, IndexError, RuntimeError):
        return False
    return True


def _labels_can_be_scored(config: TrainConfig, dataset: Any) -> bool:
    """Say whether the labels are known to have the form of predictions."""
    if config.other.get("process_outputs_function") == "multiclass_logits_to_pred":
        return dataset.y_size == 1
    return config.other.get("loss_function") in ("mse", "multitask_bce", "fasterrcnn_criterion")


def _score_labels(dataset: Any, rows: np.ndarray) -> dict[str, Any]:
    """Score some rows' labels as if they were predictions, to try out the data set's metrics."""
    labels = take(dataset.y_array, rows)
    if dataset.is_detection:
        perfect = [boxes | {"scores": torch.ones(len(boxes["labels"]))} for boxes in labels]
    else:
        perfect = labels.nan_to_num()
    return dataset.eval(perfect, labels, dataset.metadata_array[rows])[0]


def _check_unlabeled(config: TrainConfig, dataset: Any) -> None:
    count = round(len(_rows(dataset, config.unlabeled_split or "")) * config.frac)
    if count < 2:
        raise UserError(
            f"Only {count} samples of `{config.unlabeled_split}` are left, and pairs need two. "
            f"Raise --unlabeled_frac or --frac, or choose another --unlabeled_split."
        )

"""Scores predictions: against labels, or against clusters where no label may be read."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_mutual_info_score, f1_score, r2_score
from torch import Tensor
from torch.nn import functional

from wilds_icon.data.labels import has_label
from wilds_icon.data.samples import UNKNOWN
from wilds_icon.method.config import IconConfig
from wilds_icon.method.pairs import ConfidentPairs, rank_pairs


def class_accuracies(predictions: Any, labels: np.ndarray) -> dict[int, float]:
    """Return the accuracy on each class that is among the labels."""
    known = labels != UNKNOWN
    counts = np.bincount(labels[known])
    right = np.bincount(labels[known], (np.asarray(predictions) == labels)[known])
    return {int(label): float(right[label] / counts[label]) for label in counts.nonzero()[0]}


def metrics(predictions: Any, labels: np.ndarray, task: str) -> dict[str, float]:
    """Score the rows that have labels, if any do. data/labels.py explains the arrays' forms.

    Classes get the accuracy, and the mean of the classes' accuracies.
    """
    if task != "classification":
        known = has_label(labels)
        score = _of_numbers if task == "regression" else _of_label_sets
        return score(np.asarray(predictions)[known], labels[known]) if known.any() else {}
    if not (by_class := class_accuracies(predictions, labels)):
        return {}
    accuracy = (np.asarray(predictions) == labels)[labels != UNKNOWN].mean()
    return {"acc_avg": float(accuracy), "recall-macro_all": float(np.mean([*by_class.values()]))}


def class_scores(
    probabilities: Any, labels: np.ndarray, classes: Sequence[str], predictions: Any = None
) -> dict[str, Any]:
    """Return the scores that people decide by, on the rows that have a label, or {} if none has.

    docs/reference.md lists the keys. A figure that the labels cannot give is None, and the means
    are over the classes that are among them. `predictions` are the likeliest classes, unless given.
    """
    known = labels != UNKNOWN
    if not known.any():
        return {}
    probabilities, labels = np.asarray(probabilities)[known], labels[known]
    found = probabilities.argmax(1) if predictions is None else np.asarray(predictions)[known]
    rows, predicted, right = (
        np.bincount(x, minlength=len(classes)).tolist()
        for x in (labels, found, labels[found == labels])
    )
    by_class = [
        {
            "rows": rows[i],
            "predicted": predicted[i],
            "right": right[i],
            "recall": right[i] / rows[i] if rows[i] else None,
            "precision": right[i] / predicted[i] if predicted[i] else None,
            "auc": _auc(probabilities[:, i], labels == i) if 0 < rows[i] < len(labels) else None,
        }
        for i in range(len(classes))
    ]

    def mean(key: str) -> float | None:
        values: list[Any] = [each[key] for each in by_class if each["rows"]]
        return float(np.mean(values)) if len(values) > 1 else None

    return {
        "rows": len(labels),
        "accuracy": sum(right) / len(labels),
        "balanced_accuracy": mean("recall"),
        "auc": mean("auc"),
        "commonest": {"class": classes[rows.index(max(rows))], "accuracy": max(rows) / len(labels)},
        "classes": dict(zip(classes, by_class, strict=True)),
    }


def _auc(scores: np.ndarray, is_member: np.ndarray) -> float:
    """Return how often a member outscores another row, with a tie as half.

    scikit-learn's sorts all the rows for each class, which takes minutes for thousands of classes.
    """
    members, others = np.sort(scores[is_member]), scores[~is_member]
    beaten = members.searchsorted(others, "left") + members.searchsorted(others, "right")
    return 1 - float(beaten.mean()) / (2 * len(members))


def share_range(right: int, rows: int) -> tuple[float, float]:
    """Return Wilson's interval, which holds the true share in 9 of 10 draws of these rows."""
    low, high = binomtest(right, rows).proportion_ci(0.9, "wilson")
    return float(low), float(high)


def _of_numbers(predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    errors = predictions.astype(float) - labels
    return {
        "r2": float(r2_score(labels, predictions)) if len(labels) > 1 else 0.0,
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "mae": float(np.abs(errors).mean()),
    }


def _of_label_sets(predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return the share of known cells that are right, and the mean F1 of the labels that occur."""
    known = ~np.isnan(labels)
    scores = [
        f1_score(truth[rows] == 1, found[rows] == 1)
        for truth, found, rows in zip(labels.T, predictions.T, known.T, strict=True)
        if (truth == 1).any()
    ]
    accuracy = float((predictions == labels)[known].mean())
    return {"acc_avg": accuracy, "F1-macro_all": float(np.mean(scores or [0]))}


CLUSTERED = 5000


def clusters_of(features: Tensor, count: int) -> np.ndarray:
    """Cluster features (rows, width) by k-means on their directions, fitted to a few thousand."""
    directions = functional.normalize(features - features.mean(0), dim=1).numpy()
    fitted = directions[:: -(-len(directions) // CLUSTERED)]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # repeated samples
        return (
            KMeans(min(count, len(fitted)), n_init=3, random_state=0)
            .fit(fitted)
            .predict(directions)
        )


def agreement(predictions: np.ndarray, clusters: np.ndarray) -> float:
    """Return the adjusted mutual information: 1 for the same grouping, about 0 for unrelated."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # many small classes
        return float(adjusted_mutual_info_score(clusters, predictions))


def chosen_epoch(history: Sequence[Mapping[str, float]], score: str) -> int:
    """The last epoch that is best by this score. Where there is no such score, the last of all."""
    return max(range(len(history)), key=lambda epoch: (history[epoch].get(score, 0), epoch))


def score_pairs(
    config: IconConfig, features: Tensor, cluster_logits: Tensor, labels: Tensor, batch_size: int
) -> dict[str, float]:
    """Return how often each kind of pair label is right, in random batches of these samples.

    `rank_*` are the pairs of `cluster`, and `confident_*` those of `consistency`. `any_same` is
    the share of all pairs that have one class, which guessing would get. A sample's pair with
    itself does not count, and a kind that never occurs is left out.
    """
    confident, right = ConfidentPairs(config), defaultdict(list)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for rows in order.split(batch_size):
        kinds = {"any": torch.ones(len(rows), len(rows))}
        if not config.umap_dim:  # the ranks of a UMAP embedding exist only for the rows of training
            kinds["rank"] = rank_pairs(features[rows], config.topk)
        if config.confident_pairs != "rank":
            kinds["confident"] = confident(cluster_logits[rows])
        same = labels[rows, None] == labels[rows]
        for kind, pairs in kinds.items():
            pairs.fill_diagonal_(0)
            right[f"{kind}_same"].append(same[pairs > 0])
            right[f"{kind}_different"].append(~same[pairs < 0])
    joined = {name: torch.cat(batches) for name, batches in right.items()}
    return {name: float(hits.float().mean()) for name, hits in joined.items() if len(hits)}

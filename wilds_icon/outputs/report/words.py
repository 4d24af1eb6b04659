"""The report's plain words for the names in a run's files, and how it writes numbers."""

from collections.abc import Sequence
from statistics import fmean, stdev

from wilds_icon.outputs.report.runs import Run

# These are shares, and are written in percent.
SHARE_METRICS = {
    "acc_avg": "accuracy",
    "recall-macro_all": "mean accuracy of the classes",
    "F1-macro_all": "mean F1 of the labels",
    "acc_wg": "accuracy on the worst group",
    "acc_worst_region": "accuracy in the worst region",
    "10th_percentile_acc": "accuracy at the 10th percentile of users",
    "detection_acc_avg_dom": "detection accuracy, averaged over domains",
    "ap": "average precision",
}
OTHER_METRICS = {"r2": "R²", "r_wg": "correlation in the worst group"}
CHECKS = {
    "reverse": "A classifier taught by the model's predictions is right on your labelled data",
    "shares": "The predicted shares of the classes overlap with an independent estimate",
    "neighbours": "Similar samples of the new data get the same class",
}
SCORE_CURVES = {
    "target": "Score on the new data",
    "test": "Score on the test split",
    "val": "Score on the validation split",
    "source_val": "Score on held-out labelled data",
    "ami": "How well the predictions match the new data's own clusters (ami)",
}
HEALTH_CURVES = {
    "rank_same": "Pairs that look alike. A bad sign if it stays at 1 / batch size, or nears 1",
    "pairs_same": "Pairs taken to be of one class",
    "pairs_different": "Pairs taken to be of different classes",
    "pairs_ignored": "Pairs that are left out. A bad sign near 1",
    "clusters_in_use": "Clusters in use. A bad sign if it falls towards 1",
    "pseudo_labels_kept": "Predictions sure enough to learn from. A bad sign near 0",
    "neighbours_mutual": "Neighbours that choose each other. A bad sign near 0",
}
SELECTIONS = {
    "ami": "its predictions best match the new data's own clusters",
    "source_val": "it scores best on held-out labelled data",
    "last": "it is the last",
}


def metric_name(metric: str) -> str:
    return (SHARE_METRICS | OTHER_METRICS).get(metric, metric)


def baseline_name(run: Run) -> str:
    """Name the model that the adapted one is compared with."""
    if run.is_train:
        return "the teacher, which adapting starts from"
    if run.get("verdict", "baseline") == "own":
        return "your model as it came"
    given = " and the labels that you gave" if run.get("target_labels") else " alone"
    return f"a model trained on your labelled data{given}"


def percent(share: float) -> str:
    return f"{100 * share:.1f}%"


def score(values: Sequence[float], metric: str = "acc_avg") -> str:
    """Write a score or, for several seeds, their mean and standard deviation."""
    return _mean(values, 100, ".1f") + "%" if metric in SHARE_METRICS else _mean(values, 1, ".3f")


def change(values: Sequence[float], metric: str = "acc_avg") -> str:
    """Write a difference of scores, with its sign."""
    if metric in SHARE_METRICS:
        return _mean(values, 100, "+.1f") + " points"
    return _mean(values, 1, "+.3f")


def amount(number: float) -> str:
    """Write a number in the user's own units, to about four digits."""
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:.4g}"


def _mean(values: Sequence[float], factor: int, form: str) -> str:
    mean = format(factor * fmean(values), form)
    return f"{mean} ± {factor * stdev(values):{form.lstrip('+')}}" if len(values) > 1 else mean

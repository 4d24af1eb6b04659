"""summary.json: a function of the metrics that either loop logged. It marks a run as finished."""

from collections.abc import Mapping
from typing import Any

from wilds_icon.runs.folder import Metrics, metrics_by_epoch
from wilds_icon.runtime.files import write_json
from wilds_icon.wilds.train.folder import TrainFolder


def write_summary(
    folder: TrainFolder,
    splits: list[str],
    teacher: dict[str, Any] | None = None,
    findings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Select the first epoch that is best on `val`, as WILDS does, and record it.

    `teacher` has the `path` of the run's teacher, and its metrics on `val`. `findings` are what
    the review of the selected model found.
    """
    config = folder.config
    history = {split: metrics_by_epoch(folder.metrics(split)) for split in splits}
    scores = {epoch: metrics[config.val_metric] for epoch, metrics in history["val"].items()}
    finite = {epoch: score for epoch, score in scores.items() if score is not None}
    choose = min if config.val_metric_decreasing else max
    selected = choose(finite, key=finite.__getitem__, default=min(scores))
    summary = {
        **folder.summary_head(config.loop, config.dataset),
        "selected_epoch": selected,
        "selected_by": f"val.{config.val_metric}",
        "metrics": _at(history, selected),
        "last_epoch": max(scores),
        "last_metrics": _at(history, max(scores)),
    }
    if teacher:
        worse = is_worse(scores[selected], teacher["val"].get(config.val_metric), config.to_flags())
        summary["teacher"] = teacher | {"student_is_worse": worse}
    summary |= findings or {}
    write_json(folder.summary, summary)
    return summary


def is_worse(student: float | None, teacher: float | None, flags: Mapping[str, Any]) -> bool:
    """Compare two scores on `val`. None stands for NaN, which is worse than any number."""
    if student is None or teacher is None:
        return teacher is not None
    return student > teacher if flags["val_metric_decreasing"] else student < teacher


def scores_on_val(summary: Mapping[str, Any]) -> dict[str, float | None]:
    """The score of the selected epoch and, if the run had one, that of the teacher."""
    metric = summary["config"]["val_metric"]
    scores = {"student": summary["metrics"]["val"].get(metric)}
    if "teacher" in summary:
        scores["teacher"] = summary["teacher"]["val"].get(metric)
    return scores


def shares_warning(summary: Mapping[str, Any]) -> str | None:
    """Return what the run found wrong with the classes' shares among its predictions."""
    return summary.get("class_shares", {}).get("warning")


def shown(score: float | None) -> str:
    return "NaN" if score is None else f"{score:.4f}"


def describe(summary: dict[str, Any]) -> str:
    """The result as a small table."""
    metric = summary["config"]["val_metric"]
    lines = [f"{summary['algorithm']} on {summary['dataset']}, {metric}:"]
    rows = {"selected": "metrics", "last": "last_metrics"}
    for title, key in rows.items():
        scores = {
            split: found.get(metric) for split, found in summary[key].items() if split != "train"
        }
        cells = "  ".join(f"{split} {shown(x)}" for split, x in scores.items() if x is not None)
        lines.append(f"  {title:8} epoch {summary[f'{title}_epoch']:2}  {cells}")
    if teacher := summary.get("teacher"):
        student, before = map(shown, scores_on_val(summary).values())
        lines.append(f"On val, the teacher has {before} and the student {student}.")
        if teacher["student_is_worse"]:
            lines.append(
                f"Warning: the student is worse than its teacher on val. This run's checkpoints "
                f"and predictions are still the student's. The teacher is {teacher['path']}."
            )
    if verdict := summary.get("verdict"):
        lines.append(f"Verdict, without T's labels: {verdict['reason']}")
        if verdict["outcome"] == "hurt" and teacher:
            lines.append(
                f"That is about T alone, whose class shares may not be those of `test`. Weigh it "
                f"against `val`, which has labels. The model of S alone is {teacher['path']}."
            )
    if warning := shares_warning(summary):
        lines.append(
            f"Warning: {warning} A good score on val does not settle this. Check some of the "
            f"predictions by hand before you use the model."
        )
    return "\n".join(lines)


def describe_sweep(outcomes: Mapping[str, str], summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """A row for each replicate: what became of it and, if it had a teacher, both on `val`."""
    taught = {name: summary for name, summary in summaries.items() if "teacher" in summary}
    lines = []
    for name, outcome in outcomes.items():
        scores = scores_on_val(taught[name]) if name in taught else {}
        cells = "".join(f"  {who} {shown(scores[who])}" for who in reversed(scores))
        lines.append(f"{name:8}{outcome:26}on val:{cells}" if cells else f"{name:8}{outcome}")
    if worse := [name for name, found in taught.items() if found["teacher"]["student_is_worse"]]:
        lines.append(
            f"Warning: on val, the student is worse than its teacher in {', '.join(worse)}."
        )
    for name, summary in summaries.items():
        if warning := shares_warning(summary):
            lines.append(f"Warning, for {name}: {warning}")
    return "\n".join(lines)


def _at(history: dict[str, dict[int, Metrics]], epoch: int) -> dict[str, Metrics]:
    return {split: epochs[epoch] for split, epochs in history.items() if epoch in epochs}

"""Answers the report's third question: what should the user do next?"""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wilds_icon.outputs.report.answers import (
    LEAST_CHANGE,
    estimate_is_refuted,
    how_good,
    measured_gain,
)
from wilds_icon.outputs.report.runs import Run, Setting

WANTED_ACCURACY = 0.95


class Step(NamedTuple):
    title: str
    text: str
    commands: tuple[str, ...] = ()


def next_steps(setting: Setting) -> list[Step]:
    """List what is worth doing, the most pressing first. Commands name the setting's first run."""
    run = setting.first
    steps = [*_train_steps(setting)] if run.is_train else [*_adapt_steps(setting)]
    if len(setting.runs) == 1 and run.summary["dataset"] != "custom":
        text = "Give all the runs to `report`, which then shows their mean and spread."
        steps.append(Step("Repeat it with other seeds.", text))
    if not run.is_train and run.config["model"] != "mlp":
        text = "With `--model`, name a larger one, or one that was trained on data like yours."
        steps.append(Step("Try a better backbone.", text))
    return steps or [Step("Compare it with another setting.", "Give both folders to `report`.")]


def _adapt_steps(setting: Setting) -> Iterator[Step]:
    run = setting.first
    yield from _other_model(Setting([run]))
    if run.get("unfamiliar", "notable") and run.may_have_new_classes:
        text = "If they are of new classes, add those to your labelled data, or have them marked."
        command = _predict(run, run.path, "--unknown")
        yield Step("Look at the unfamiliar samples below.", text, (command,))
    if run.summary["dataset"] == "custom":
        yield Step(
            f"Label {'30 more' if run.get('target_labels') else '30'} samples of the new data.",
            "This usually gains the most. Fill in the file, and adapt again"
            + (", with your earlier labels added to it." if run.get("target_labels") else "."),
            (
                f"wilds-icon suggest {shlex.quote(str(run.path))} --n 30 --out labels.csv"
                + ("" if _names_its_data(run) else " --target DATA"),
                "wilds-icon adapt ... --target_labels labels.csv",
            ),
        )
    if not setting.measured:
        if count := run.get("estimate", "labels_to_halve"):
            count = min(count, run.get("n_target") or count)
            text = "Counting how many are right would halve the range of the estimate."
            yield Step(f"Check {count:,} random predictions by hand.", text)
        else:
            text = "Nothing else will tell you how good the model is."
            yield Step("Check some random predictions by hand.", text)
    rows = [row for row in run.get("accept") or () if 0 < row["share"] < 1]
    if rows and not (estimate_is_refuted(setting) or how_good(setting).warnings):
        row = min(rows, key=lambda row: abs(row["accuracy"] - WANTED_ACCURACY))
        yield Step(
            "Leave the doubtful samples to a person.",
            f"By the estimate, the surest {row['share']:.0%} are {row['accuracy']:.0%} right.",
            (_predict(run, run.path, f"--min_confidence {row['min_confidence']:g}"),),
        )


def _other_model(setting: Setting) -> Iterator[Step]:
    """Point to the model that the user did not get, if the labels find it better."""
    run = setting.first
    gain = measured_gain(setting) if setting.changes else 0
    if run.fell_back and gain >= LEAST_CHANGE:
        title, name = "Consider the adapted model.", "adapted.safetensors"
    elif not run.fell_back and gain <= -LEAST_CHANGE:
        title, name = "Consider the model without adapting.", "source_only"
    else:
        return
    text = "It did better on the new data's labels, which never decide the model that you get."
    yield Step(title, text, (_predict(run, run.path / name),))


def _train_steps(setting: Setting) -> Iterator[Step]:
    run = setting.first
    if warning := run.get("class_shares", "warning"):
        yield Step("Check some predictions by hand.", str(warning))
    if run.get("teacher", "student_is_worse"):
        text = "It did better on the validation split. Its weights are here:"
        yield Step("Consider the teacher.", text, (str(run.get("teacher", "path")),))
    elif run.config["algorithm"] == "ERM":
        yield Step("Adapt.", "Run again with `--algorithm ICON`, and give both runs to `report`.")
    elif not setting.changes:
        text = "Run again with `--algorithm ERM`, and give both runs to `report`."
        yield Step("Measure the gain against a baseline.", text)


def _names_its_data(run: Run) -> bool:
    """Say whether the run's `target` is a path that a command would find from here."""
    return run.summary["dataset"] == "custom" and Path(run.config["target"]).exists()


def _predict(run: Run, model: Path, *flags: str) -> str:
    data = run.config["target"] if _names_its_data(run) else "DATA"
    return " ".join(["wilds-icon predict", shlex.join([str(model), data]), "--out new.csv", *flags])

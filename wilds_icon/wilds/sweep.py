"""Trains a data set's official replicates, or searches for settings, as several `train` runs."""

import json
import math
import random
import shlex
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from wilds_icon.errors import UserError
from wilds_icon.options import as_words, require_range
from wilds_icon.runs.folder import as_json, differences, read_summary, stored_flags
from wilds_icon.runtime.files import write_json
from wilds_icon.wilds.host import Host, values_to_resume
from wilds_icon.wilds.launchers import Job, in_turn, on_gpus, on_slurm
from wilds_icon.wilds.settings.resolve import Leaderboard, dataset_recipes, shared_recipe
from wilds_icon.wilds.train.folder import format_score, scores_on_val, shares_warning

# -P: started in a fork's root, Python would import that `wilds`, even for the built-in loop.
TRAIN = (sys.executable, "-P", "-m", "wilds_icon", "train")
PLACEHOLDER = "{replicate}"
MOST_TRIALS = 1000
ONLY_VAL = ("--evaluate_all_splits", "False")


class Sweep:
    """Runs `train` several times, and skips the runs that have finished.

    `words` are the flags that all the runs share, as they were typed, and `parse` turns such words
    into values. The runs go to Slurm or to the `gpus` if either is given, and else take turns.
    """

    def __init__(
        self,
        host: Host,
        words: Sequence[str],
        parse: Callable[[Sequence[str]], dict[str, Any]],
        log_dir: Path,
        gpus: list[int] | None,
        slurm: dict[str, Any] | None,
    ) -> None:
        self.host, self.words, self.parse = host, words, parse
        self.log_dir, self.gpus, self.slurm = log_dir, gpus, slurm
        self.given = parse(words)
        self.leaderboard = _leaderboard(self.given["dataset"])

    def run_replicates(self) -> bool:
        """Train every official seed or fold, and return whether all of them finished."""
        jobs, overwrite = (
            [*map(self._job, self.leaderboard.replicates)],
            self.given.get("overwrite"),
        )
        if not overwrite:  # every replicate gets the values that the first began with
            found = (values_to_resume(self._flags(job), self.host.configure) for job in jobs)
            kept = as_words(next(filter(None, found), {}))
            jobs = [job._replace(command=(*job.command, *kept)) for job in jobs]
        if self.given.get("dry_run"):
            self._print_configs(jobs)
            return True

        outcomes, summaries = self._run(jobs)
        print(describe_sweep(outcomes, summaries))
        if failures := len(jobs) - len(summaries):
            again = "The same command" + " without --overwrite" * bool(overwrite)
            print(f"{failures} of {len(jobs)} failed. {again} tries those again.")
        elif self.leaderboard.metrics:
            print(f"Next: wilds-icon submit {self.log_dir} --out DIR")
        return not failures

    def search(self, count: int) -> None:
        """Train the first replicate with `count` settings, and choose the best on `val`."""
        require_range("search", count, 1, MOST_TRIALS)
        if "eval_splits" in self.given:
            raise UserError("A search scores `val` alone. Leave out --eval_splits.")
        first = self._job(self.leaderboard.replicates[0])
        recipe = self._config(first)
        ranges, metric = search_ranges(recipe, self.given), recipe["val_metric"]
        values = {f"search_{i}": trial_values(recipe, ranges, i) for i in range(count)}
        jobs = []
        for name, own in values.items():
            folder = self.log_dir / name
            added = [*as_words(own), "--log_dir", str(folder), *ONLY_VAL]
            jobs.append(Job(name, (*first.command, *added), folder))
        if self.given.get("dry_run"):
            self._print_configs(jobs)
            return

        outcomes, summaries = self._run(jobs)
        scores = {name: summary["metrics"]["val"][metric] for name, summary in summaries.items()}
        results = outcomes | {
            name: f"{metric} on val: {format_score(x)}" for name, x in scores.items()
        }
        for name, own in values.items():
            print(f"{name:11}{' '.join(as_words(own)):46}{results[name]}")
        best = best_trial(scores, decreasing=recipe["val_metric_decreasing"])
        if best is None:
            raise UserError(f"No run of the search has a score. Their logs are in {self.log_dir}.")
        runs = {name: {"values": own, "val": scores.get(name)} for name, own in values.items()}
        record = {"replicate": first.name, "metric": metric, "ranges": ranges, "runs": runs}
        write_json(self.log_dir / "search.json", record | {"chosen": best})
        place = (
            {"gpus": self.gpus}
            if self.gpus
            else {}
            if self.slurm is None
            else {"slurm": self.slurm}
        )
        chosen = values[best] | place | {"log_dir": f"{self.log_dir.resolve()}_replicates"}
        command = shlex.join(["wilds-icon", "sweep", *self.words, *as_words(chosen)])
        print(f"{best} is the best on val. For the replicates, run:\n{command}")

    def _job(self, replicate: str) -> Job:
        """Make a replicate's job. Our flags come last, since the last of a repeated flag counts."""
        kind, value = replicate.split(":")
        name, own = f"{kind}_{value}", {"seed": value}
        if kind == "fold":
            own = {"dataset_kwargs": self.given.get("dataset_kwargs", {}) | {"fold": value}}
        folder, resume = self.log_dir / name, [] if self.given.get("overwrite") else ["--resume"]
        shared = [word.replace(PLACEHOLDER, name) for word in self.words]
        return Job(
            name, (*TRAIN, *shared, *as_words(own), "--log_dir", str(folder), *resume), folder
        )

    def _flags(self, job: Job) -> dict[str, Any]:
        return self.host.flags(self.parse(job.command[len(TRAIN) :]))

    def _config(self, job: Job) -> dict[str, Any]:
        """Resolve a job's flags here, so that a bad one is reported once, and not by every job."""
        return as_json(self.host.configure(self._flags(job)).to_flags())

    def _print_configs(self, jobs: Sequence[Job]) -> None:
        print(json.dumps({job.name: self._config(job) for job in jobs}, indent=2))

    def _run(self, jobs: Sequence[Job]) -> tuple[dict[str, str], dict[str, Any]]:
        """Run the jobs. Return what became of each, and the summaries of those that finished."""
        configs = {job.name: self._config(job) for job in jobs}
        finished = [] if self.given.get("overwrite") else [job for job in jobs if job.finished]
        for job in finished:
            if changes := differences(stored_flags(job.folder) or {}, configs[job.name]):
                raise UserError(
                    f"The finished run in {job.folder} had other settings: {changes}. Give the "
                    f"same ones, choose another --log_dir, or run every replicate again with "
                    f"--overwrite."
                )
        waiting = [job for job in jobs if job not in finished]
        if self.given.get("trial") and waiting:
            trial = waiting[0]._replace(name="trial", folder=self.log_dir / "trial")
            if why := self._launch([trial]).get("trial"):
                raise UserError(f"The trial failed, so no replicate was started: {why}")
            print(
                f"The trial passed. {trial.log} has the forecast for each of {len(waiting)} runs."
            )
        failures = self._launch(
            [job._replace(command=(*job.command, "--trial=False")) for job in waiting]
        )
        outcomes = {job.name: "finished" for job in jobs}
        outcomes |= {job.name: "skipped: finished earlier" for job in finished}
        outcomes |= {name: f"FAILED: {why}" for name, why in failures.items()}
        whole = [job for job in jobs if job.finished and job.name not in failures]
        return outcomes, {job.name: read_summary(job.folder) for job in whole}

    def _launch(self, jobs: Sequence[Job]) -> dict[str, str]:
        if self.slurm is not None:
            return on_slurm(jobs, self.log_dir / "slurm", self.slurm)
        return on_gpus(jobs, self.gpus) if self.gpus else in_turn(jobs)


def _leaderboard(dataset: str) -> Leaderboard:
    recipe = dataset_recipes().get(dataset)
    return recipe.leaderboard if recipe else Leaderboard()


def check_sweep(given: Mapping[str, Any], gpus: list[int] | None) -> None:
    """Refuse flags of `train` that clash with a sweep, and GPUs that do not exist."""
    leaderboard = _leaderboard(given["dataset"])
    if leaderboard.folds and "fold" in given.get("dataset_kwargs", {}):
        raise UserError("A sweep runs every fold. Leave out fold=, or use `wilds-icon train`.")
    if not leaderboard.folds and "seed" in given:
        raise UserError("A sweep runs every seed. Leave out --seed, or use `wilds-icon train`.")
    if given.get("eval_only"):
        raise UserError("A sweep trains. Give --eval_only to `wilds-icon train`, for one run.")
    if gpus and "device" in given:
        raise UserError("--gpus gives each run its GPU. Leave out --device.")
    if gpus and not given.get("dry_run"):
        import torch

        # A run that saw no GPU would train on the CPU.
        if absent := set(gpus) - set(range(count := torch.cuda.device_count())):
            raise UserError(f"--gpus {min(absent)} does not exist: there are {count} GPUs.")


def describe_sweep(outcomes: Mapping[str, str], summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """Write a line for each replicate: its outcome, and its and any teacher's score on `val`."""
    taught = {name: summary for name, summary in summaries.items() if "teacher" in summary}
    lines = []
    for name, outcome in outcomes.items():
        scores = scores_on_val(taught[name]) if name in taught else {}
        cells = "".join(f"  {who} {format_score(scores[who])}" for who in reversed(scores))
        lines.append(f"{name:8}{outcome:26}on val:{cells}" if cells else f"{name:8}{outcome}")
    if worse := [name for name, found in taught.items() if found["teacher"]["student_is_worse"]]:
        lines.append(
            f"Warning: on val, the student is worse than its teacher in {', '.join(worse)}."
        )
    for name, summary in summaries.items():
        if warning := shares_warning(summary):
            lines.append(f"Warning, for {name}: {warning}")
    return "\n".join(lines)


def search_ranges(config: Mapping[str, Any], given: Collection[str]) -> dict[str, list[float]]:
    """Return the least and the greatest value of each flag. Those that were `given` stay fixed."""
    multiples = shared_recipe("search").values(config)
    if config.get("freeze_backbone"):
        multiples.pop("backbone_lr_share", None)
    if not multiples.keys() - set(given):
        flags = " and ".join(f"--{name}" for name in multiples)
        raise UserError(f"The search chooses {flags}, so there is nothing left to search.")
    return {
        name: [_rounded(config[name] * x) for x in ends]
        for name, ends in multiples.items()
        if name not in given
    }


def trial_values(
    config: Mapping[str, Any], ranges: Mapping[str, list[float]], number: int
) -> dict[str, float]:
    """Return one trial's values, which are the same every time. The first has the recipe's own."""
    if number == 0:
        return {name: config[name] for name in ranges}
    uniform = random.Random(number).random
    return {name: _rounded(low * (high / low) ** uniform()) for name, (low, high) in ranges.items()}


def best_trial(scores: Mapping[str, float | None], *, decreasing: bool) -> str | None:
    """Name the trial with the best finite score, the earliest of equals, or None."""
    sign = -1 if decreasing else 1
    finite = {name: sign * x for name, x in scores.items() if x is not None and math.isfinite(x)}
    return max(finite, key=finite.__getitem__, default=None)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")

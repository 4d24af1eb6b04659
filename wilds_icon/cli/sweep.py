"""`wilds-icon sweep`: a data set's official replicates, or a search, as `train` runs."""

import json
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wilds_icon.cli.flags import KeyValues, Parser, add_train_flags, as_words
from wilds_icon.cli.train import Host, values_to_resume
from wilds_icon.errors import UserError
from wilds_icon.options import require_range
from wilds_icon.runs.folder import as_json, differences, read_summary, stored_flags
from wilds_icon.runtime.files import write_json
from wilds_icon.wilds.launchers import Job, in_turn, on_gpus, on_slurm
from wilds_icon.wilds.search import best_trial, search_ranges, trial_values
from wilds_icon.wilds.settings.recipes import Leaderboard, dataset_recipes
from wilds_icon.wilds.train.summary import describe_sweep, shown

# -P: started in a fork's root, Python would import that `wilds`, even for the built-in loop.
TRAIN = (sys.executable, "-P", "-m", "wilds_icon", "train")
PLACEHOLDER = "{replicate}"
MOST_TRIALS = 1000
ONLY_VAL = ("--evaluate_all_splits", "False")


def add_sweep_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-d", "--dataset", required=True)
    parser.add_argument("--log_dir", required=True, help="gets a folder for each replicate")
    parser.add_argument("--algorithm", default="ICON")
    parser.add_argument(
        "--search", type=int, metavar="N", help="instead, try N settings and choose one on `val`"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpus", type=int, nargs="+", metavar="N", help="one run on each at a time")
    where.add_argument(
        "--slurm",
        action=KeyValues,
        nargs="*",
        metavar="KEY=VALUE",
        help="one Slurm job for each replicate, with these of submitit's parameters",
    )


def sweep(
    words: Sequence[str],
    dataset: str,
    log_dir: str,
    algorithm: str,
    gpus: list[int] | None,
    slurm: dict[str, Any] | None,
    search: int | None = None,
) -> bool:
    """`words` go on to `train`. Return whether every replicate has finished."""
    given, extras = _parsed(words)
    recipe = dataset_recipes().get(dataset)
    leaderboard = recipe.leaderboard if recipe else Leaderboard()
    _check(given, leaderboard, gpus)
    words = ["-d", dataset, "--algorithm", algorithm, *words]
    jobs = [_job(replicate, Path(log_dir), words, given) for replicate in leaderboard.replicates]
    runner = Runner(Host(given, extras), given, Path(log_dir), gpus, slurm)
    if search is not None:
        require_range("search", search, 1, MOST_TRIALS)
        return _search(runner, jobs[0], search, words)
    if not given.get("overwrite"):  # every replicate gets the values that the first began with
        host = runner.host
        found = (values_to_resume(host.flags(_flags_of(job)), host.configure) for job in jobs)
        kept = as_words(next(filter(None, found), {}))
        jobs = [job._replace(command=(*job.command, *kept)) for job in jobs]
    if given.get("dry_run"):
        return runner.print_configs(jobs)

    outcomes, summaries = runner.run(jobs)
    print(describe_sweep(outcomes, summaries))
    if failures := len(jobs) - len(summaries):
        again = "The same command" + " without --overwrite" * bool(given.get("overwrite"))
        print(f"{failures} of {len(jobs)} failed. {again} tries those again.")
    elif leaderboard.metrics:
        print(f"Next: wilds-icon submit {log_dir} --out DIR")
    return not failures


@dataclass(frozen=True)
class Runner:
    """Runs `train` jobs where the user asked, and skips those that have finished."""

    host: Host
    given: Mapping[str, Any]
    log_dir: Path
    gpus: list[int] | None
    slurm: dict[str, Any] | None

    def config(self, job: Job) -> dict[str, Any]:
        """Resolve a job's flags, so that a bad one is reported once, and not by every job."""
        return as_json(self.host.configure(self.host.flags(_flags_of(job))).to_flags())

    def print_configs(self, jobs: Sequence[Job]) -> bool:
        print(json.dumps({job.name: self.config(job) for job in jobs}, indent=2))
        return True

    def run(self, jobs: Sequence[Job]) -> tuple[dict[str, str], dict[str, Any]]:
        """Return what became of each job, and the summaries of those that have finished."""
        configs = {job.name: self.config(job) for job in jobs}
        finished = [] if self.given.get("overwrite") else [job for job in jobs if job.finished]
        for job in finished:
            _require_same(job, configs[job.name])
        waiting = [job for job in jobs if job not in finished]
        if self.given.get("trial") and waiting:
            trial = waiting[0]._replace(name="trial", folder=self.log_dir / "trial")
            if failure := self._launch([trial]):
                raise UserError(
                    f"The trial failed, so no replicate was started: {failure['trial']}"
                )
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


def _search(runner: Runner, first: Job, count: int, words: Sequence[str]) -> bool:
    """Train the first replicate with each draw. Only `val` is scored, and it chooses."""
    if "eval_splits" in runner.given:
        raise UserError("A search scores `val` alone. Leave out --eval_splits.")
    recipe = runner.config(first)
    ranges, metric = search_ranges(recipe, runner.given), recipe["val_metric"]
    values = {f"search_{i}": trial_values(recipe, ranges, i) for i in range(count)}
    jobs = []
    for name, own in values.items():
        folder = runner.log_dir / name
        added = [*as_words(own), "--log_dir", str(folder), *ONLY_VAL]
        jobs.append(Job(name, (*first.command, *added), folder))
    if runner.given.get("dry_run"):
        return runner.print_configs(jobs)

    outcomes, summaries = runner.run(jobs)
    scores = {name: summary["metrics"]["val"][metric] for name, summary in summaries.items()}
    for name, own in values.items():
        result = f"{metric} on val: {shown(scores[name])}" if name in scores else outcomes[name]
        print(f"{name:11}{' '.join(as_words(own)):46}{result}")
    best = best_trial(scores, decreasing=recipe["val_metric_decreasing"])
    if best is None:
        raise UserError(f"No run of the search has a score. Their logs are in {runner.log_dir}.")
    runs = {name: {"values": own, "val": scores.get(name)} for name, own in values.items()}
    record = {"replicate": first.name, "metric": metric, "ranges": ranges, "runs": runs}
    write_json(runner.log_dir / "search.json", record | {"chosen": best})
    place = ["--gpus", *map(str, runner.gpus)] if runner.gpus else []
    if runner.slurm is not None:
        place = ["--slurm", *(f"{key}={x}" for key, x in runner.slurm.items())]
    command = ["wilds-icon", "sweep", *words, *as_words(values[best]), *place]
    command += ["--log_dir", f"{runner.log_dir.resolve()}_replicates"]
    print(f"{best} is the best on val. For the replicates, run:\n{shlex.join(command)}")
    return True


def _parsed(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    parser = Parser(prog="wilds-icon train")
    add_train_flags(parser)
    given, extras = parser.parse_known_args(words)
    return vars(given), extras


def _flags_of(job: Job) -> dict[str, Any]:
    return _parsed(job.command[len(TRAIN) :])[0]


def _check(given: Mapping[str, Any], leaderboard: Leaderboard, gpus: list[int] | None) -> None:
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


def _job(replicate: str, log_dir: Path, words: list[str], given: Mapping[str, Any]) -> Job:
    """The last of a repeated flag counts, so ours come after the user's."""
    kind, value = replicate.split(":")
    name = f"{kind}_{value}"
    own = ["--seed", value]
    if kind == "fold":
        kwargs = given.get("dataset_kwargs", {}) | {"fold": value}
        own = ["--dataset_kwargs", *(f"{key}={x}" for key, x in kwargs.items())]
    own += ["--log_dir", str(log_dir / name), *([] if given.get("overwrite") else ["--resume"])]
    filled = [word.replace(PLACEHOLDER, name) for word in words]
    return Job(name, (*TRAIN, *filled, *own), log_dir / name)


def _require_same(job: Job, config: Mapping[str, Any]) -> None:
    if changes := differences(stored_flags(job.folder) or {}, config):
        raise UserError(
            f"The finished run in {job.folder} had other settings: {changes}. Give the same ones, "
            f"choose another --log_dir, or run every replicate again with --overwrite."
        )

"""`wilds-icon sweep`: a data set's official replicates, each a `train` run in its own folder."""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wilds_icon.cli.flags import KeyValues, Parser, add_train_flags
from wilds_icon.cli.launchers import Job, in_turn, on_gpus, on_slurm
from wilds_icon.cli.train import Host, values_to_resume
from wilds_icon.errors import UserError
from wilds_icon.results.summary import describe_sweep, read_summary
from wilds_icon.settings.former import as_words
from wilds_icon.settings.layers import Leaderboard, dataset_recipes
from wilds_icon.storage.folder import differences, stored_flags

# -P: started in a fork's root, Python would import that `wilds`, even for the built-in loop.
TRAIN = (sys.executable, "-P", "-m", "wilds_icon", "train")
PLACEHOLDER = "{replicate}"


def add_sweep_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-d", "--dataset", required=True)
    parser.add_argument("--log_dir", required=True, help="gets a folder for each replicate")
    parser.add_argument("--algorithm", default="ICON")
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
) -> bool:
    """`words` go on to `train`. Return whether every replicate has finished."""
    given, extras = _parsed(words)
    recipe = dataset_recipes().get(dataset)
    leaderboard = recipe.leaderboard if recipe else Leaderboard()
    _check(given, leaderboard, gpus)
    words = ["-d", dataset, "--algorithm", algorithm, *words]
    jobs = [_job(replicate, Path(log_dir), words, given) for replicate in leaderboard.replicates]
    begun = next((job for job in jobs if stored_flags(job.folder)), None)
    if begun is not None and not given.get("overwrite"):  # every replicate gets the same values
        kept = as_words(values_to_resume(_flags_of(begun), begun.folder))
        jobs = [job._replace(command=(*job.command, *kept)) for job in jobs]
    # A bad flag is reported once, and not by every replicate.
    host = Host(given, extras)
    configs = {job.name: host.configure(host.flags(_flags_of(job))).to_flags() for job in jobs}
    if given.get("dry_run"):
        print(json.dumps(configs, indent=2, default=str))
        return True

    finished = [] if given.get("overwrite") else [job for job in jobs if job.finished]
    for job in finished:
        _require_same(job, json.loads(json.dumps(configs[job.name], default=str)))
    waiting = [job for job in jobs if job not in finished]

    def launch(jobs: Sequence[Job]) -> dict[str, str]:
        if slurm is not None:
            return on_slurm(jobs, Path(log_dir, "slurm"), slurm)
        return on_gpus(jobs, gpus) if gpus else in_turn(jobs)

    if given.get("trial") and waiting:
        trial = waiting[0]._replace(name="trial", folder=Path(log_dir, "trial"))
        if failure := launch([trial]):
            raise UserError(f"The trial failed, so no replicate was started: {failure['trial']}")
        print(f"The trial passed. {trial.log} has the forecast for each of {len(waiting)} runs.")
    failures = launch([job._replace(command=(*job.command, "--trial=False")) for job in waiting])

    outcomes = {job.name: "finished" for job in waiting}
    outcomes |= {job.name: "skipped: finished earlier" for job in finished}
    outcomes |= {name: f"FAILED: {why}" for name, why in failures.items()}
    summaries = {
        job.name: read_summary(job.folder)
        for job in jobs
        if job.finished and job.name not in failures
    }
    print(describe_sweep({job.name: outcomes[job.name] for job in jobs}, summaries))
    if failures:
        again = "The same command" + " without --overwrite" * bool(given.get("overwrite"))
        print(f"{len(failures)} of {len(jobs)} failed. {again} tries those again.")
    elif leaderboard.metrics:
        print(f"Next: wilds-icon submit {log_dir} --out DIR")
    return not failures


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

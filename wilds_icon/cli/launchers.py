"""Three ways to run a sweep's jobs. Each runs them all, and returns why any failed, by name."""

import logging
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any, NamedTuple

from wilds_icon.errors import UserError, blaming

SLURM_DEFAULTS = {"gpus_per_node": 1, "cpus_per_task": 12, "mem_gb": 64, "timeout_min": 2880}
logger = logging.getLogger(__name__)


class Job(NamedTuple):
    name: str
    command: tuple[str, ...]
    folder: Path

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()


def run(job: Job, gpu: str | None = None, *, echo: bool = False) -> str | None:
    """Run one job with its output in a file beside its folder. Return why it failed, if it did."""
    log = job.folder.with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    logger.info(
        "Starting %s%s, with its output in %s.", job.name, f" on GPU {gpu}" * bool(gpu), log
    )
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    last = b"no output"
    with (
        log.open("ab", buffering=0) as file,
        subprocess.Popen(
            job.command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            last = line.strip() or last
            if echo:
                print(line.decode(errors="replace"), end="", file=sys.stderr)
    if process.returncode == 0:
        return None
    return f"status {process.returncode}, see {log}. It ended: {last.decode(errors='replace')}"


def in_turn(jobs: Sequence[Job]) -> dict[str, str]:
    return {job.name: why for job in jobs if (why := run(job, echo=True))}


def on_gpus(jobs: Sequence[Job], gpus: Sequence[int]) -> dict[str, str]:
    """Each GPU takes the next job when it is free. Numbers count among the visible GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
    waiting: SimpleQueue[Job] = SimpleQueue()
    for job in jobs:
        waiting.put(job)
    failures, stopping = {}, Event()

    def work(gpu: str) -> None:
        while not stopping.is_set():
            try:
                job = waiting.get_nowait()
            except Empty:
                return
            if why := run(job, gpu):
                failures[job.name] = why

    with ThreadPoolExecutor(len(names)) as pool:
        try:
            list(pool.map(work, names))
        finally:
            stopping.set()  # after Ctrl-C, no further job starts
    return failures


def on_slurm(jobs: Sequence[Job], folder: Path, parameters: Mapping[str, Any]) -> dict[str, str]:
    """Submit the jobs as one array, and wait for them."""
    if find_spec("submitit") is None:
        raise UserError("--slurm needs submitit. Run `pip install submitit`, the extra `slurm`.")
    import submitit

    settings = {"name": "wilds-icon", **SLURM_DEFAULTS, **parameters}
    refusals = RuntimeError, NameError, AssertionError, submitit.core.utils.FailedJobError
    with blaming("Cannot submit to Slurm", *refusals):
        executor = submitit.AutoExecutor(folder, cluster=settings.pop("cluster", "slurm"))
        executor.update_parameters(**settings)
        submitted = dict(zip(jobs, executor.map_array(run, jobs), strict=True)) if jobs else {}
    for job, handle in submitted.items():
        logger.info(
            "%s is Slurm's job %s. It runs on if you stop waiting.", job.name, handle.job_id
        )
    failures = {}
    for job, handle in submitted.items():
        error = handle.exception()
        if (
            why := f"Slurm's job {handle.job_id} ended early, see {folder}"
            if error
            else handle.result()
        ):
            failures[job.name] = why
    return failures

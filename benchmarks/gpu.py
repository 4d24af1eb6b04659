"""Check wilds-icon on your GPU: the tests marked `gpu`, and then the ratios of docs/benchmarks.md.

    python benchmarks/gpu.py

It needs pytest and hypothesis, but no network and no data: weights are random, and inputs are
synthetic. Set WILDS_DIR to include WILDS' loop. Each part runs in a process of its own, so one
that fails loses only its own rows. The last lines are a table for docs/benchmarks.md.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from joblib import cpu_count
from speed import STEPS, miniature

BENCHMARKS = Path(__file__).resolve().parent
REPO, TESTS = BENCHMARKS.parent, BENCHMARKS.parent / "tests"
# The script that has each kind of row. They run in this order, after the tests.
SCRIPTS = {
    "steps": "speed.py",
    "classic": "speed.py",
    "passes": "data_path.py",
    "pairs": "speed.py",
    "against_wilds": "speed.py",
}
# What one of pytest's workers may need, of the GPU's memory and of the machine's.
WORKER_BYTES = 4 * 2**30
SECONDS_TO_REPORT = 15
Row = tuple[str, str]


class PartFailed(Exception):
    pass


def environment() -> dict[str, str]:
    """Return the variables of each part, which is offline and may start in another folder."""
    paths = [REPO, TESTS, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    own = {"PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in paths)}
    if checkout := os.environ.get("WILDS_DIR"):
        own["WILDS_DIR"] = str(Path(checkout).resolve())
    return os.environ | own | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def output_of(arguments: list[object], folder: Path, limit: float) -> Iterator[str]:
    """Run Python, and print and yield its lines. Raise if it fails, or outlasts so many seconds."""
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=folder, env=environment(), stdout=pipe, stderr=subprocess.STDOUT, text=True
    ) as process:
        start, timer = time.monotonic(), threading.Timer(limit, stop, [process])
        timer.start()
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                yield line.strip()
            timed_out = process.wait() != 0 and time.monotonic() - start >= limit
        finally:
            timer.cancel()
    if timed_out:
        raise PartFailed(f"stopped after {limit:.0f} s")
    if process.returncode:
        raise PartFailed(f"failed with status {process.returncode}")


def stop(process: subprocess.Popen) -> None:
    """Interrupt a part, so that it reports what it has found, and then end it and its children."""
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
        with suppress(ValueError, subprocess.TimeoutExpired):  # Windows cannot send this signal
            process.send_signal(signal.SIGINT)
            process.wait(SECONDS_TO_REPORT)
        for member in (process, *children):
            with suppress(psutil.NoSuchProcess):
                member.kill()


def worker_count() -> int:
    memory = psutil.virtual_memory().available
    if torch.cuda.is_available():
        memory = min(memory, torch.cuda.get_device_properties(0).total_memory)
    return max(min(cpu_count(), memory // WORKER_BYTES), 1)


def test_rows(given: argparse.Namespace) -> Iterator[Row]:
    """Run the tests marked `gpu`. Only their files are collected, as others import the extras."""
    files = [
        path
        for path in sorted(TESTS.glob("test_*.py"))
        if re.search(r'mark\.gpu|usefixtures\("gpu"', path.read_text(encoding="utf-8"))
    ]
    options = "-o addopts= -m gpu -q -rfEs --tb=short --durations=5 --disable-warnings --color=no"
    options += " --show-capture=no --continue-on-collection-errors -p no:cacheprovider"
    if find_spec("xdist") and given.workers > 1:
        options += f" -n {given.workers} --dist worksteal"
    for line in output_of(["-m", "pytest", *options.split(), *files], REPO, given.limit):
        if counts := re.fullmatch(r"(\d+ \w+.*) in [\d.]+s.*", line):
            kept = [x for x in counts[1].split(", ") if not re.search("deselected|warning", x)]
            yield "The tests marked `gpu`", ", ".join(kept)


def speed_rows(name: str, given: argparse.Namespace, work: Path) -> Iterator[Row]:
    script = [BENCHMARKS / SCRIPTS[name], "--rows", name, "--repeats", given.repeats]
    for line in output_of([*script, "--work", work], work, given.limit):
        if (row := re.fullmatch(r"\| (.+) \| (.+) \|", line)) and row[1] != "Measure":
            yield row[1], row[2]


def write_inputs(work: Path) -> None:
    """Write the miniatures, and a DistilBERT that runs which start in `work` load by its name."""
    code = "from own_files import write_distilbert; write_distilbert('.')"
    command = [sys.executable, "-c", code]
    subprocess.run(command, cwd=work, env=environment(), capture_output=True, check=True)
    for dataset, *_ in STEPS.values():
        miniature(work, dataset)


def hardware() -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    return f"{card}, {cpu_count()} CPU cores, torch {torch.__version__}"


def parse() -> argparse.Namespace:
    parts = ["tests", *SCRIPTS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = parts if os.environ.get("WILDS_DIR") else parts[:-1]
    parser.add_argument("--parts", nargs="+", choices=parts, default=usual)
    parser.add_argument("--repeats", type=int, default=2, help="of each ratio; a step has 3 times")
    parser.add_argument("--workers", type=int, help="of pytest; default: what the machine holds")
    parser.add_argument("--limit", type=float, default=300, help="the seconds that a part may take")
    parser.add_argument("--cpu", action="store_true", help="go on even if there is no GPU")
    given = parser.parse_args()
    if not (torch.cuda.is_available() or given.cpu):
        parser.error("torch finds no GPU. `wilds-icon doctor` may say why.")
    given.workers = given.workers or worker_count()
    return given


def main() -> int:
    given, table, failed = parse(), [], False
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(1) as background:
        names = [name for name in ("tests", *SCRIPTS) if name in given.parts]
        inputs = background.submit(write_inputs, Path(work)) if names != ["tests"] else None
        for name in names:
            print(f"\n== {name}", flush=True)
            start = time.monotonic()
            if name != "tests" and inputs and (error := inputs.exception()):
                print(f"The inputs are incomplete: {error}\n{getattr(error, 'stderr', '')!r}")
            try:
                rows = test_rows(given) if name == "tests" else speed_rows(name, given, Path(work))
                for row in rows:
                    table.append(row)  # one by one, since a later row may fail
            except PartFailed as failure:
                table.append((f"The part `{name}`", str(failure)))
                failed = True
            print(f"== {name} took {time.monotonic() - start:.0f} s", flush=True)
    print(f"\n| Measure | {hardware()} |\n|---|---|")
    print(*(f"| {title} | {figure} |" for title, figure in table), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

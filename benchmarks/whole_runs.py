"""Times a default `adapt` of images, and one of texts, beside a release's, on one CPU thread.

Each run is the command as a user types it, in a process of its own, imports and writing included.
CHECKOUT has the release's files: `git archive 69da17b | tar -x -C CHECKOUT`. DATA is that of
places_data.py. The bare backbone is transformers' own forward pass in float32, once over the
samples, with no loading. It is timed on every fourth batch, and scaled up.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModel, AutoTokenizer, logging

from wilds_icon.adapting.settings import resolve_adapt
from wilds_icon.data.readers.user_data import UserData
from wilds_icon.modalities import list_samples, modality_named
from wilds_icon.models.inference import infer

PLACES = {"image": ("amazon", "webcam"), "text": ("books", "kitchen")}
BARE_BATCH, BARE_EVERY, N_CLASSES = 8, 4, 10
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
# The bare pass comes first, and has fetched the model.
ENVIRONMENT = ONE_THREAD | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


def seconds(job: Callable[[], Any]) -> np.ndarray:
    """Return a job's CPU time, with that of its children, and its wall time."""
    before = sum(os.times()[:4]), time.perf_counter()
    job()
    return np.subtract((sum(os.times()[:4]), time.perf_counter()), before)


def write_place(data: Path, name: str, count: int, work: Path) -> Path:
    """Copy a sample of a place, as a table of texts or as class folders."""
    if name in PLACES["text"]:
        table = pd.read_csv(data / "reviews" / f"{name}.csv.gz")
        table.sample(count, random_state=0).to_csv(work / f"{name}.csv", index=False)
        return work / f"{name}.csv"
    folders = sorted((data / "office31" / name / "images").iterdir())[:N_CLASSES]
    files = [file for folder in folders for file in sorted(folder.iterdir())]
    for row in np.random.default_rng(0).choice(len(files), count, replace=False):
        folder = work / name / files[row].parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(files[row], folder)
    return work / name


@torch.no_grad()
def bare_seconds(kind: str, places: list[Path], count: int) -> np.ndarray:
    """Texts are sorted by their number of tokens, so the batches have next to no padding."""
    name = modality_named(kind).default_model
    model = AutoModel.from_pretrained(name).eval()
    if kind == "image":
        batches = [{"pixel_values": x} for x in torch.randn(count, 3, 224, 224).split(BARE_BATCH)]
    else:
        tokenizer = AutoTokenizer.from_pretrained(name)
        texts = [text for place in places for text in pd.read_csv(place)["text"]]
        tokens = sorted(tokenizer(texts, truncation=True, max_length=256)["input_ids"], key=len)
        batches = [
            dict(tokenizer.pad({"input_ids": tokens[at : at + BARE_BATCH]}, return_tensors="pt"))
            for at in range(0, count, BARE_BATCH)
        ]
    sizes = [next(iter(batch.values())).numel() for batch in batches]
    model(**batches[0])
    taken = seconds(lambda: [model(**batch) for batch in batches[::BARE_EVERY]])
    return taken * sum(sizes) / sum(sizes[::BARE_EVERY])


def command_seconds(checkout: Path, *arguments: Any) -> np.ndarray:
    command = [sys.executable, "-m", "wilds_icon", *map(str, arguments)]
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(checkout)}

    def run() -> None:
        done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())

    return seconds(run)


def show(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def show_times(title: str, released: np.ndarray, ours: np.ndarray, *more: str) -> None:
    show(
        title, *(f"{x:.2f}" for x in ours / released), f"{released[0]:.0f}", f"{ours[0]:.0f}", *more
    )


def compare(kind: str, given: argparse.Namespace, work: Path) -> None:
    old, new = places = [write_place(given.data, x, given.samples, work) for x in PLACES[kind]]
    bare = bare_seconds(kind, places, 2 * given.samples)
    checkouts = given.released.resolve(), Path(__file__).resolve().parent.parent
    sides = [partial(command_seconds, checkout) for checkout in checkouts]
    runs = [work / f"{kind}_{side}" for side in ("released", "ours")]
    adapt = "adapt", "--source", old, "--target", new, "--overwrite", "--log_dir"
    released = sides[0](*adapt, runs[0])
    for flags in ["", *given.also * (kind == "image")]:
        ours = sides[1](*adapt, runs[1], *flags.split())
        summaries = (json.loads((run / "summary.json").read_bytes()) for run in runs)
        right = " and ".join(f"{100 * x['metrics']['target']['acc_avg']:.1f}" for x in summaries)
        title = f"`{f'adapt {flags}'.strip()}`, {kind}s"
        show_times(title, released, ours, f"{bare[0]:.0f}", f"{right}% right")
    if kind in given.predict:  # both with the release's model
        files = [run.with_suffix(".csv") for run in runs]
        times = [
            side("predict", runs[0], new, "--probabilities", "--out", file)
            for side, file in zip(sides, files, strict=True)
        ]
        theirs, ours = (pd.read_csv(file).filter(regex="^p_").to_numpy() for file in files)
        gap = f"probabilities within {abs(theirs - ours).max():.6f}"
        show_times(f"`predict`, {kind}s", *times, "", gap)


@torch.no_grad()
def compare_passes(kind: str, given: argparse.Namespace, work: Path) -> None:
    """Time only the plain view's pass, on some middle rows: `infer`, and the release's batches."""
    modality = modality_named(kind)
    config = resolve_adapt({}, modality)
    place = write_place(given.data, PLACES[kind][0], given.samples, work)
    contents = list_samples(modality, UserData(place, config), labelled=True).contents
    backbone, description = modality.load_backbone(config)
    inputs = modality.inputs(sorted(contents, key=modality.fingerprint), description)
    size, count = {"image": (8, 16), "text": (32, 64)}[kind]
    rows = np.arange(count) + (len(contents) - count) // 2
    whole, *parts = (
        inputs.batch(x, ["plain"], x)[0] for x in (rows, *np.split(rows, count // size))
    )
    features = [infer(backbone.eval(), whole[:1])]
    jobs = lambda: torch.cat([backbone(x) for x in parts]), partial(infer, backbone, whole)
    times = [seconds(lambda job=job: features.append(job())) for job in jobs]
    gap = (features[1] - features[2]).abs().max()
    show_times(f"The pass, {kind}s", *times, "", f"features within {gap:.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("released", type=Path, metavar="CHECKOUT")
    parser.add_argument("--kinds", nargs="+", choices=PLACES, default=list(PLACES))
    parser.add_argument("--samples", type=int, default=200, help="of each place")
    parser.add_argument(
        "--predict", nargs="+", choices=PLACES, default=[], help="time `predict` too"
    )
    parser.add_argument("--also", action="append", default=[], help="flags of another image run")
    parser.add_argument("--passes", action="store_true", help="time only the backbone's pass")
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    show("Command", "CPU ratio", "Wall ratio", "CPU seconds: released", "ours", "bare", "Results")
    show(*["---"] * 7)
    with tempfile.TemporaryDirectory() as work:
        for kind in given.kinds:
            (compare_passes if given.passes else compare)(kind, given, Path(work))


if __name__ == "__main__":
    main()

"""Times a step for docs/benchmarks.md. Each figure is a ratio of interleaved repeats in this run.

The floor is the bare backbone's forward pass, backward pass and optimiser step on the same views,
with no loading and no method. Inputs are synthetic. On a CPU the batches are cut, and on a GPU they
are the recipes' own.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from io import StringIO
from math import inf
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from wilds_icon.adapting.starting_model import starting_model
from wilds_icon.adapting.training_data import training_data
from wilds_icon.data.readers.folders import find_labelled_images
from wilds_icon.data.samples import Listing
from wilds_icon.pipeline import Listings, datasets_from

Job = Callable[[], Any]
MINIATURES = Path(__file__).parent.parent / "tests" / "mini_wilds.py"
NO_WORKERS = {"loader_kwargs": {"num_workers": 0}, "unlabeled_loader_kwargs": {"num_workers": 0}}
ABOUT_WORK = "a folder in which the synthetic data is kept; default: a temporary one"
RANDOM = {"model_kwargs": {"pretrained": False}}
# A data set's recipe, with the labelled and the unlabelled batch size on a CPU.
STEPS = {
    "ResNet-50": ("iwildcam", (6, 6), RANDOM | {"icon_umap_dim": 0}),
    "DenseNet-121": ("camelyon17", (8, 24), RANDOM),
    "DistilBERT": ("civilcomments", (16, 48), {}),
    "GIN": ("ogb-molpcba", (64, 64), {}),
}


def precisions() -> list[str]:
    """Emulated bfloat16 is far slower than float32, and no run chooses it."""
    from wilds_icon.runtime import processes
    from wilds_icon.runtime.devices import native_bfloat16

    return ["bf16"] * native_bfloat16(processes.connect()) + ["fp32"]


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def ratio(first: Job, second: Job, repeats: int) -> str:
    """The first job's time over the second's. They take turns to start, after a warm-up."""
    first(), second()
    ratios = []
    for turn in range(repeats):
        times = {job: seconds(job) for job in ((first, second), (second, first))[turn % 2]}
        ratios.append(times[first] / times[second])
    return spread(ratios)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fresh process, with its own peak of memory. A spawned one would inherit this one's."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def miniature(work: Path, name: str) -> str:
    if not list(work.glob(f"{name.replace('-', '_')}*")):
        size = ["--full-size"] * (name == "camelyon17")
        subprocess.run(
            [sys.executable, MINIATURES, work, name, *size], check=True, capture_output=True
        )
    return str(work)


def floor(backbone: Any, optimizer: Any, passes: list[Any], features: Callable[[Any], Any]) -> None:
    backbone.train()
    sum(features(inputs).square().mean() for inputs in passes).backward()
    optimizer.step()
    optimizer.zero_grad()


def one_epoch(store: Any) -> None:
    """Train for an epoch, loading included, with no evaluation and no checkpoint."""
    from wilds_icon.training.fit import Backward, Checkpointer, train_epoch

    learner = store.learner
    learner.start_epoch(1)
    train_epoch(
        learner, store.optimization, Backward(learner.network), store, Checkpointer(inf, store.save)
    )


def batch_on_device(learner: Any, domain: int, size: int) -> Any:
    """Load a batch of this size, with repeated samples where the miniature has too few."""
    from wilds_icon.runtime.devices import to_device

    order = next(learner.sampler.requests(domain, 0, 0, None))
    rows = np.resize(order.rows, size)
    (batch,) = learner.data.domain(domain).loader([order._replace(rows=rows, own=rows)])
    return batch._replace(views=to_device(batch.views, learner.device))


def step_and_floor(store: Any, sizes: tuple[int, int]) -> tuple[Job, Job]:
    """Return an ICON step on batches that are already on the device, and its floor."""
    from wilds_icon.data.inputs import join

    learner, network = store.learner, store.learner.network.train()
    batches = [batch_on_device(learner, domain, size) for domain, size in enumerate(sizes)]
    passes = [join([it.views[view] for it in batches]) for view in batches[0].views]
    if learner.icon.needs_teacher:
        label = learner.data.task.predict(torch.randn(1, learner.data.task.n_outputs))
        learner.pseudo_labels = label.expand(len(learner.data.target), *label.shape[1:])

    def step() -> None:
        learner.position.epoch, learner.position.done = 998, 0  # every term has started
        learner.step(*batches).total.backward()
        store.optimization.step()

    return step, partial(floor, network, store.optimization.optimizer, passes, network.features)


def steps(work: Path, repeats: int) -> Iterator[tuple[str, str]]:
    from wilds_icon.wilds.data.datasets import Datasets
    from wilds_icon.wilds.settings.resolve import resolve
    from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

    for title, (dataset, sizes, own) in STEPS.items():
        place = {"dataset": dataset, "root_dir": miniature(work, dataset), "log_dir": str(work)}
        flags = {"algorithm": "ICON", "lr": 0, "n_epochs": 999} | place | NO_WORKERS | own
        config = resolve(flags)
        if torch.cuda.is_available():
            sizes = config.batch_size, config.unlabeled_batch_size
        elif dataset == "iwildcam":
            flags["target_resolution"] = 224, 224
        flags |= {"batch_size": sizes[0], "unlabeled_batch_size": sizes[1]}
        datasets, name, jobs = Datasets(config), f"{title}, {sizes[0]} + {sizes[1]} samples", []
        for precision in precisions():
            store = BuiltinLoop().store(resolve(flags | {"precision": precision}), datasets)
            step, bare = step_and_floor(store, sizes)
            found = ratio(step, bare, 3 * repeats)
            yield f"An ICON step against the floor in {precision}: {name}", found
            jobs.append(step)
        if len(jobs) == 2:
            yield f"Its speed in bf16 against fp32: {title}", ratio(jobs[1], jobs[0], 3 * repeats)
        times = [1000 * seconds(jobs[0]) for _ in range(repeats)]
        yield f"Its milliseconds in {precisions()[0]}: {title}", spread(times)


def classic(work: Path, repeats: int) -> Iterator[tuple[str, str]]:
    from wilds_icon.adapting.epochs import SavedEpochHistory
    from wilds_icon.adapting.training_data import build_learner
    from wilds_icon.config.classic import resolve_classic
    from wilds_icon.runs.adapt_folder import AdaptFolder

    rng = np.random.default_rng(0)
    size, count = (28, 24) if torch.cuda.is_available() else (8, 3)  # a batch, and the steps
    for number in range(64):
        path = work / "photos" / str(number % 8) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).resize(
            (640, 480)
        ).save(path)
    photos = Listing.of(find_labelled_images(work / "photos"))
    flags = {"data": "OfficeHome", "root": "", "source": "Ar", "target": "Cl", "pretrained": False}
    flags |= {"batch_size": size, "iters_per_epoch": count, "log_root": str(work), "exp_name": "."}

    def build(**more: Any) -> Any:
        config = resolve_classic(flags | {"optim": "sgd", "lr": 0} | more)
        labelled, new, _ = datasets_from(config, Listings(photos, photos))
        start = starting_model(config, labelled)
        data = training_data(config, start.model, labelled, new, work)
        learner, _ = build_learner(config, start, data, config.folder)
        return SavedEpochHistory(AdaptFolder(config), learner, lambda _: {})

    bare = build(precision="fp32")
    network, optimizer = bare.learner.network, bare.optimization.optimizer
    passes = [torch.randn(2 * size, 3, 224, 224, device=network.device)] * 2
    once = partial(floor, network, optimizer, passes, network.backbone)
    for precision in precisions():
        ours = partial(one_epoch, build(precision=precision))
        found = ratio(lambda: [once() for _ in range(count)], ours, repeats)
        yield f"Speed of `run_icon.py` in {precision} against the float32 floor", found


def against_wilds(work: Path, repeats: int) -> Iterator[tuple[str, str]]:
    yield from alone(
        _against_wilds, work, repeats
    )  # a checkout must come before `wilds` is imported


def _against_wilds(work: Path, repeats: int) -> list[tuple[str, str]]:
    """Each loop's own epoch of training, loading included, on the same few batches of data."""
    from contextlib import redirect_stdout
    from unittest.mock import patch

    from wilds_icon.wilds.host import Host

    host, rows = Host({"loop": "wilds"}, []), []
    loop = host.loop
    import train as wilds_train

    from wilds_icon.wilds.data.datasets import Datasets
    from wilds_icon.wilds.settings.resolve import resolve
    from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

    cases = {
        "FixMatch": ("camelyon17", {"frac": 0.02, "batch_size": 4, "unlabeled_batch_size": 12}),
        "PseudoLabel": (
            "civilcomments",
            {"frac": 0.07, "batch_size": 2, "unlabeled_batch_size": 2},
        ),
    }
    for name, (dataset, flags) in cases.items():
        flags |= {"algorithm": name, "dataset": dataset, "root_dir": miniature(work, dataset)}
        flags |= {"log_dir": str(work / name), "unlabeled_split": resolve(flags).unlabeled_split}
        flags |= NO_WORKERS | {"n_epochs": 99}
        config = loop.configure(host.flags(flags))
        with patch.object(loop.run_expt, "train") as begun, redirect_stdout(StringIO()):
            # `main()` closes its logs as it returns, so the timing happens within it.
            def compare(flags: Any = flags, name: str = name, **given: Any) -> None:
                arguments = given["algorithm"], given["datasets"]["train"], given["general_logger"]
                theirs = partial(
                    wilds_train.run_epoch,
                    *arguments,
                    0,
                    given["config"],
                    True,
                    given["unlabeled_dataset"],
                )
                for precision in precisions():
                    config = resolve(flags | {"precision": precision})
                    ours = partial(one_epoch, BuiltinLoop().store(config, Datasets(config)))
                    title = f"Speed of our {name} in {precision} against WILDS' own"
                    rows.append((title, ratio(theirs, ours, repeats)))

            begun.side_effect = compare
            loop.run(config, Datasets(config))
    return rows


def pairs(work: Path, repeats: int) -> Iterator[tuple[str, str]]:
    times, memory = alone(_pairs, repeats)
    yield "Pair terms at 1,024/3,072: milliseconds", spread([1000 * time for time in times])
    yield "Pair terms at 1,024/3,072: GB, with a full pool", f"{memory:.2f}"


def _pairs(repeats: int) -> tuple[list[float], float]:
    from wilds_icon.method.heads import Heads
    from wilds_icon.method.objective import Domain, Objective
    from wilds_icon.runtime.devices import default_device
    from wilds_icon.tasks.multitask import MultiTask
    from wilds_icon.wilds.settings.resolve import resolve

    icon, device = resolve({"algorithm": "ICON", "dataset": "ogb-molpcba"}).icon, default_device()
    objective = Objective(icon, MultiTask(128)).to(device)
    heads = Heads(torch.nn.Linear(300, 128), 150).to(device)
    peak = (
        peak_gigabytes if device.type == "cpu" else lambda: torch.cuda.max_memory_reserved() / 1e9
    )

    def domain(size: int) -> Domain:
        features = torch.randn(size, 300, requires_grad=True, device=device)
        return Domain(features, features, torch.randint(2, (size, 128), device=device).float())

    def step(labelled: int = 1024, unlabelled: int = 3072) -> None:
        objective(heads, domain(labelled), domain(unlabelled), epoch=9).total.backward()

    step(8, 8)
    before = peak()
    return [seconds(step) for _ in range(10 + repeats)][10:], peak() - before


def refresh(work: Path, repeats: int) -> Iterator[tuple[str, str]]:
    (short, little), (long, much) = alone(_refresh, work)
    yield "Relabelling and UMAP at ten times the samples: time", f"{long / short:.1f}"
    yield "Relabelling and UMAP at ten times the samples: peak memory", f"{much / little:.2f}"


def _refresh(work: Path) -> list[tuple[float, float]]:
    """Once each, after a warm-up that compiles UMAP. Both are past `--icon_umap_samples`."""
    from wilds_icon.wilds.data.datasets import Datasets
    from wilds_icon.wilds.settings.resolve import resolve
    from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

    flags = {
        "algorithm": "ICON",
        "dataset": "camelyon17",
        "root_dir": miniature(work, "camelyon17"),
    }
    flags |= {"model": "small_cnn", "target_resolution": (16, 16), "icon_relabel_from": "current"}
    flags |= {"icon_umap_dim": 50, "icon_umap_samples": 1000, "icon_relabel_every": 1} | NO_WORKERS
    found = []
    for share in (0.002, 0.002, 0.02):
        config = resolve(flags | {"unlabeled_frac": share})
        learner = BuiltinLoop().learner(config, Datasets(config))
        found.append((seconds(partial(learner.start_epoch, 1)), peak_gigabytes()))
    return found[1:]


def start(work: Path, repeats: int) -> Iterator[tuple[str, str]]:
    for flags in ("train --help", "train --algorithm ICON --dataset fmow --dry_run"):
        command = [sys.executable, "-m", "wilds_icon", *flags.split(), "--loop=builtin"]
        run = partial(subprocess.run, command, check=True, capture_output=True)
        yield f"`{flags.split()[-1]}`: seconds", spread([seconds(run) for _ in range(repeats)])


ROWS = {it.__name__: it for it in (steps, classic, against_wilds, pairs, refresh, start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, help=ABOUT_WORK)
    arguments = parser.parse_args()
    print("| Measure | Median (least to most) |\n|---|---|")
    with tempfile.TemporaryDirectory() as work:
        for name in arguments.rows:
            for title, figure in ROWS[name](arguments.work or Path(work), arguments.repeats):
                print(f"| {title} | {figure} |", flush=True)


if __name__ == "__main__":
    main()

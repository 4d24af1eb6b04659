"""Times loaders, passes, UMAP and the start for docs/benchmarks.md, by speed.py's method.

Images are synthetic, at the real data's sizes. DATA is that of shifts.py, and only `precision`
reads it. `start` needs a checkout of the release that it compares with, as --released.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from speed import ABOUT_WORK, NO_WORKERS, RANDOM, alone, miniature, precisions, ratio, seconds

Rows = Iterator[tuple[str, str]]
FILES = {
    "camelyon17": ((96, 96), "png"),
    "iwildcam": ((796, 448), "jpg"),
    "classic": ((640, 480), "jpg"),
}


def write_images(work: Path, name: str) -> list[Path]:
    """Smooth shapes with grain, which compress about as photographs do."""
    (width, height), suffix = FILES[name]
    rng, paths = np.random.default_rng(0), []
    for number in range(32):
        paths.append(work / "images" / name / str(number % 4) / f"{number}.{suffix}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        shapes = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(shapes.resize((width, height))) + rng.normal(0, 8, (height, width, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[-1])
    return paths


def wilds_learner(work: Path, name: str, **flags: Any) -> Any:
    """The default recipe's learner on a miniature, whose images are replaced by real-sized ones."""
    from wilds_icon.wilds.data.datasets import Datasets
    from wilds_icon.wilds.settings.resolve import resolve
    from wilds_icon.wilds.train.builtin_loop import BuiltinLoop

    place = {"dataset": name, "root_dir": miniature(work, name), "log_dir": str(work)}
    config = resolve({"algorithm": "ICON"} | place | NO_WORKERS | RANDOM | flags)
    datasets, paths = Datasets(config), write_images(work, name)
    for dataset in (datasets.labeled, datasets.unlabeled):
        dataset.get_input = lambda row: Image.open(paths[row % len(paths)])
    return BuiltinLoop().learner(config, datasets)


def classic_learner(work: Path, **flags: Any) -> Any:
    from wilds_icon.adapting.starting_model import starting_model
    from wilds_icon.adapting.training_data import build_learner, training_data
    from wilds_icon.config.classic import resolve_classic
    from wilds_icon.data.readers.folders import find_labelled_images
    from wilds_icon.data.samples import Listing
    from wilds_icon.pipeline import Listings, datasets_from

    photos = Listing.of(find_labelled_images(write_images(work, "classic")[0].parent.parent))
    given = {"data": "OfficeHome", "root": "", "source": "Ar", "target": "Cl", "pretrained": False}
    config = resolve_classic(given | {"workers": 0} | flags)
    labelled, new, _ = datasets_from(config, Listings(photos, photos))
    start = starting_model(config, labelled)
    return build_learner(config, start, training_data(config, start.model, labelled, new, work))[0]


@cache
def first_order(learner: Any, domain: int) -> Any:
    """It is kept, since drawing it shuffles a whole epoch, which is no part of a step."""
    return next(learner.sampler.requests(domain, 0, 0, None))


def load_step(learner: Any) -> list[Any]:
    """Do the loaders' work for one step."""
    return [learner.data.domain(domain)[first_order(learner, domain)].views for domain in (0, 1)]


def whole_step(learner: Any) -> None:
    next(iter(learner.source_loader)), next(iter(learner.target_loader))


def sent(learner: Any) -> int:
    tensors = [x for views in load_step(learner) for x in views.values() if torch.is_tensor(x)]
    return sum(x.nbytes for x in tensors)


def loaders(given: argparse.Namespace) -> Rows:
    return iter(alone(_loaders, given))  # a checkout must come before `wilds` is imported


def _loaders(given: argparse.Namespace) -> list[tuple[str, str]]:
    """On one thread, as in a loader's worker, so that the time is the CPU's."""
    from wilds_icon.wilds.host import Host

    torch.set_num_threads(1)
    host, rows = Host({"loop": "wilds"}, []), []
    loop = host.loop
    for name in FILES:
        build = classic_learner if name == "classic" else partial(wilds_learner, name=name)
        before, after = (build(given.work, device_views=on) for on in (False, True))
        ours = partial(load_step, after)
        compare = partial(ratio, repeats=3 * given.repeats)
        rows.append((f"{name}: the loader's time", compare(ours, partial(load_step, before))))
        if name != "classic":
            flags = {"algorithm": "FixMatch", "dataset": name, "unlabeled_split": None}
            namespace = loop.hooks.namespace_of(loop.configure(host.flags(flags)))
            theirs = partial(_wilds_step, loop.additions, namespace, before)
            rows.append((f"{name}: the same against WILDS' FixMatch", compare(ours, theirs)))
        rows.append((f"{name}: bytes", f"{sent(after) / sent(before):.3f}"))
        whole = compare(partial(whole_step, after), partial(whole_step, before))
        rows.append((f"{name}: loading and views, if the device is that CPU", whole))
    return rows


def _wilds_step(additions: Any, namespace: Any, learner: Any) -> None:
    """WILDS' own transforms on batches of the same sizes: one view of S, and two of T."""
    shape = argparse.Namespace(
        original_resolution=(96, 96) if "camel" in namespace.dataset else None
    )
    for domain, views in enumerate(("randaugment", "fixmatch")):
        transform = additions.initialize_transform("image_base", namespace, shape, True, views)
        rows = first_order(learner, domain).rows
        decode = learner.data.domain(domain).inputs.decode
        torch.utils.data.default_collate([transform(decode(row)) for row in rows])


def passes(given: argparse.Namespace) -> Rows:
    """A labelling pass over iwildcam's T by ResNet-50 at 448 pixels, loading included."""
    from wilds_icon.data.workers import default_workers
    from wilds_icon.training.passes import label_all

    count, sizes, flags = 24, (1, 2, 4, 12, 24), {"device_views": True}
    if torch.cuda.is_available():  # long enough to pay for starting the workers
        count, sizes = 1024, (32, 128)
        flags["unlabeled_loader_kwargs"] = {"num_workers": default_workers(), "pin_memory": True}
    for precision in precisions():
        learner = wilds_learner(given.work, "iwildcam", precision=precision, **flags)
        network, rows = learner.network.eval(), np.arange(count) % len(learner.data.target)
        images = torch.randn(max(sizes), 3, 448, 448, device=network.device)

        @torch.no_grad()
        def bare(size: int, network: Any = network, images: Any = images) -> None:
            for part in images.split(size) * (count // len(images)):
                with network.casting():
                    network.backbone(part.contiguous(memory_format=torch.channels_last))

        def label(learner: Any = learner, rows: Any = rows) -> None:
            batches = learner.sampler.in_order(1, 0, rows)
            label_all(learner.network, learner.data.task, batches, soft=False)

        best = min(sizes, key=lambda n: min(seconds(partial(bare, n)) for _ in "ab"))
        found = ratio(label, partial(bare, best), given.repeats)
        yield f"A pass in {precision} against the bare forward pass, in batches of {best}", found


def embed(features: torch.Tensor, fitted: int, components: int, seed: int = 0) -> torch.Tensor:
    from wilds_icon.method.config import IconConfig
    from wilds_icon.training.embedding import Embedder

    icon = IconConfig(umap_dim=50, umap_samples=fitted, umap_components=components)
    embedder = Embedder(icon, seed, [len(features)], lambda _, rows: features[rows])
    for batch in features.split(512):
        embedder.add(0, batch)
    return embedder.finish()[0]


def umap(given: argparse.Namespace) -> Rows:
    """Once each, after a warm-up that compiles UMAP. Features are 182 overlapping classes."""
    torch.manual_seed(0)
    count, fitted = int(900_000 * given.share), int(50_000 * given.share)
    hidden = torch.randn(182, 64)[torch.randint(182, (count,))] + torch.randn(count, 64)
    features = (hidden @ torch.randn(64, 2048) / 8).add_(torch.randn(count, 2048)).relu_()
    for components in given.components:
        embed(features[:4300, :256].contiguous(), 4200, components)
        taken = seconds(partial(embed, features, fitted, components))
        yield f"UMAP at {given.share} of the rows, {components} components: seconds", f"{taken:.0f}"


def precision(given: argparse.Namespace) -> Rows:
    """Of the pairs that the rank statistics call the same, the share that are of one class."""
    from shifts import FLAGS, Shift, load

    from wilds_icon.method.pairs import rank_pairs

    FLAGS["office31"] = FLAGS["digits"]  # a ResNet, as on iwildcam
    for shift in (Shift("mnist", "usps"), Shift("amazon", "webcam")):
        source, target = load(shift, given.data, given.work)
        features = torch.cat([source.features[0], target.features[0]])
        labels = torch.from_numpy(target.labels)
        others = ~torch.eye(len(labels), dtype=torch.bool)
        for components in given.components:
            found = []
            for seed in range(given.repeats):
                embedding = embed(features, len(features) // 3, components, seed)
                same = (rank_pairs(embedding[-len(labels) :], 5) == 1) & others
                right = (labels[:, None] == labels)[same].float().mean()
                found.append([right, same.sum() / others.sum()])
            right, share = 100 * np.mean(found, axis=0)
            yield f"{shift.name}, {components} components", f"{right:.1f}% right, of {share:.1f}%"


def start(given: argparse.Namespace) -> Rows:
    def first_step(checkout: Path) -> None:
        """Run until the first step's terms are logged."""
        folder = Path(tempfile.mkdtemp(dir=given.work))
        flags = f"--algorithm ICON --dataset digits --loop builtin --log_every 1 --log_dir {folder}"
        command = [sys.executable, "-m", "wilds_icon", "train", *flags.split()]
        with subprocess.Popen(command, cwd=checkout, stderr=subprocess.DEVNULL) as run:
            while not (folder / "terms.csv").exists():
                if run.poll() is not None:
                    sys.exit(f"The run in {checkout} ended before its first step.")
                time.sleep(0.01)
            run.kill()

    now, then = (partial(first_step, x) for x in (Path(__file__).parent.parent, given.released))
    yield "To the first step on digits, against the release", ratio(now, then, given.repeats)
    yield "The same: seconds", f"{seconds(now):.1f}"


ROWS = {it.__name__: it for it in (loaders, passes, umap, precision, start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["loaders", "passes", "umap"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--share", type=float, default=0.1, help="of iwildcam's rows, for `umap`")
    parser.add_argument("--components", type=int, nargs="+", default=[128, 0])
    parser.add_argument("--data", type=Path, metavar="DATA")
    parser.add_argument("--released", type=Path)
    parser.add_argument("--work", type=Path, help=ABOUT_WORK)
    given = parser.parse_args()
    print("| Measure | Median (least to most) |\n|---|---|")
    with tempfile.TemporaryDirectory() as work:
        given.work = given.work or Path(work)
        for name in given.rows:
            for title, figure in ROWS[name](given):
                print(f"| {title} | {figure} |", flush=True)


if __name__ == "__main__":
    main()

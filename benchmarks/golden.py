"""Short runs of every command, to show that a change to the code leaves their results alone.

    python benchmarks/golden.py FILE --record    # before the change
    python benchmarks/golden.py FILE             # after it

FILE keeps each run's loss at every step, and its predictions. On one machine, with the same
number of threads, they must be equal to the last digit. Set WILDS_DIR to include WILDS' loop.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from wilds_icon.cli.main import main as wilds_icon

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.append(str(TESTS))
from own_files import TINY, read_csv, reviews, write_domain, write_table, write_text_model  # noqa: E402
from small import QUICK, SMALL  # noqa: E402

TRAIN = "train --algorithm ICON --precision fp32 --log_every 1"
DIGITS = f"{TRAIN} --dataset digits --frac 0.1 --n_epochs 2"
MINIATURE = f"{TRAIN} --loop builtin {QUICK} --n_epochs 2"
ADAPT = "adapt --n_epochs 2 --steps_per_epoch 4 --batch_size 8 --log_every 1"
IMAGES = f"{ADAPT} --source office/amazon --target office/dslr {TINY}"
TEXTS = f"{ADAPT} --source S.csv --target T.csv --model text_model --precision fp32"
CLASSIC = (
    "classic office -s A -t D -a test_resnet --no-pretrained --image-size 32 --precision fp32 "
    "--bottleneck-dim 16 --epochs 2 -i 4 -b 8 -p 1 --inv-start-epoch 1"
)
# The first comes first because a checkout must be found before `wilds` is imported.
RUNS = {
    "digits, WILDS' loop": f"{DIGITS} --loop wilds",
    "digits": f"{DIGITS} --loop builtin",
    "digits, accumulating": f"{DIGITS} --loop builtin --gradient_accumulation_steps 3",
    "camelyon17": f"{MINIATURE} --dataset camelyon17 {SMALL['fmow']} --frac 0.1 "
    "--unlabeled_frac 0.001",
    **{name: f"{MINIATURE} --dataset {name} {flags}" for name, flags in SMALL.items()},
    "iwildcam, UMAP": f"{MINIATURE} --dataset iwildcam {SMALL['fmow']} --icon_umap_dim 8",
    "classic, SAM": CLASSIC,
    "classic, UMAP": f"{CLASSIC} --optim sgd --dim-reduction umap --reduced-dim 8 --eqinv",
    "images, frozen": f"{IMAGES} --freeze_backbone --strong_views 2",
    "images, frozen, paper": f"{IMAGES} --freeze_backbone --recipe paper",
    "images, fine-tuned": IMAGES,
    "images, FixMatch": f"{IMAGES} --algorithm FixMatch --icon_threshold 0.3",
    "texts, frozen": f"{TEXTS} --freeze_backbone",
    "texts, fine-tuned": TEXTS,
}
RUNS["globalwheat"] += " --frac 0.25 --n_epochs 1"


def write_inputs() -> None:
    write_domain("office/amazon", 0, 15)
    write_domain("office/dslr", 3, 15)
    write_table("S.csv", reviews("book"))
    write_table("T.csv", reviews("oven"))
    write_text_model("text_model")
    script = [sys.executable, TESTS / "mini_wilds.py", "data", "camelyon17", *SMALL]
    subprocess.run(script, check=True, capture_output=True)


def result_of(command: str) -> dict[str, list[Any]]:
    """Run a command, and return its loss curve and its predictions for the test or target data."""
    with tempfile.TemporaryDirectory(dir=".") as name, redirect_stdout(sys.stderr):
        folder = Path(name)
        place = f"--exp-name . --log-root {name}" if "classic" in command else f"--log_dir {name}"
        if wilds_icon(f"{command} {place}".split()):
            sys.exit(f"This run failed: {command}")
        path = next(folder.glob("*split?test*last_pred.*"), folder / "predictions.csv")
        if path.suffix == ".pth":
            predictions = [image["scores"][:3].tolist() for image in torch.load(path)]
        else:
            predictions = [line[:80] for line in path.read_text().splitlines()]
        losses = [float(row["objective"]) for row in read_csv(folder / "terms.csv")]
        return {"losses": losses, "predictions": predictions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    names = [name for name in arguments.runs if "WILDS" not in name or "WILDS_DIR" in os.environ]
    with tempfile.TemporaryDirectory() as work, chdir(work):
        write_inputs()
        results = {name: result_of(RUNS[name]) for name in names}
    if arguments.record:
        arguments.file.write_text(json.dumps(results) + "\n")
        return
    recorded = json.loads(arguments.file.read_text())
    for name, result in results.items():
        changed = [part for part in result if result[part] != recorded[name][part]]
        print(f"{name:24}{' and '.join(changed) + ' differ' if changed else 'the same'}")
    sys.exit(any(result != recorded[name] for name, result in results.items()))


if __name__ == "__main__":
    main()

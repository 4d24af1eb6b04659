"""Short runs of the commands that train, to show that a change leaves their results alone.

    python benchmarks/golden.py FILE --record    # before the change
    python benchmarks/golden.py FILE             # after it

FILE keeps each run's loss at every step, its predictions, and the figures of its summary and its
report. On one machine, with the same number of threads, they must be equal to the last digit. Set
WILDS_DIR to include WILDS' loop.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wilds_icon import ICONClassifier, ICONRegressor, api
from wilds_icon.cli.main import main as wilds_icon

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.append(str(TESTS))
import own_files  # noqa: E402
from small import QUICK, SMALL  # noqa: E402

TRAIN = "train --algorithm ICON --precision fp32 --log_every 1"
DIGITS = f"{TRAIN} --dataset digits --frac 0.1 --n_epochs 2"
MINIATURE = f"{TRAIN} --loop builtin {QUICK} --n_epochs 2"
ADAPT = "adapt --n_epochs 2 --steps_per_epoch 4 --batch_size 8 --log_every 1"
measurements = partial(own_files.measurements, noise=0.5)
IMAGES = f"{ADAPT} --source office/amazon --target office/dslr {own_files.TINY}"
TEXTS = f"{ADAPT} --source S.csv --target T.csv --model text_model --precision fp32"
TABLES = "adapt --source old.csv --target new.csv --log_every 1"
AMOUNTS = f"{TABLES} --task regression --label_column a --feature_columns b c d site"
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
    "images, fine-tuned": f"{IMAGES} --freeze_backbone False",
    "images, modern": f"{IMAGES} --recipe modern --head_first_steps 4 --lora_rank 0",
    "images, FixMatch": f"{IMAGES} --algorithm FixMatch --icon_threshold 0.3",
    "texts, frozen": f"{TEXTS} --freeze_backbone",
    "texts, fine-tuned": f"{TEXTS} --freeze_backbone False",
    "table": f"{TABLES} --unknown",
    "table, given labels": f"{TABLES} --target_labels given.csv",
    "table, robust": f"{TABLES} --recipe robust --n_epochs 2",
    "table, from a run": f"{TABLES} --model earlier --n_epochs 2",
    "table, amounts": f"{AMOUNTS} --n_epochs 2",
    "table, several labels": f"{TABLES} --task multilabel --n_epochs 2",
}
RUNS["globalwheat"] += " --frac 0.25 --n_epochs 1"


FIGURES = ("metrics", "estimate", "oracle", "selected_epoch", "class_accuracy", "unfamiliar")
ESTIMATORS = "the estimators"


def write_inputs() -> None:
    own_files.write_domain("office/amazon", 0, 15)
    own_files.write_domain("office/dslr", 3, 15)
    own_files.write_table("S.csv", own_files.reviews("book"))
    own_files.write_table("T.csv", own_files.reviews("oven"))
    own_files.write_text_model("text_model")
    measurements().to_csv("old.csv", index=False)
    new = measurements(drift=5, seed=1)
    new.to_csv("new.csv", index=False)
    new["label"][:9].to_csv("given.csv", index_label="id")
    api.adapt("old.csv", "old.csv", "earlier", algorithm="ERM", n_epochs=1)


def write_miniatures(commands: list[str]) -> None:
    names = [name for name in ("camelyon17", *SMALL) if f"--dataset {name}" in " ".join(commands)]
    if names:
        script = [sys.executable, TESTS / "mini_wilds.py", "data", *names]
        subprocess.run(script, check=True, capture_output=True)


def result_of(command: str) -> dict[str, Any]:
    """Run a command, and return its losses, its predictions for the new data, and its figures."""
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
        summary = json.loads((folder / "summary.json").read_text())
        found = {
            "losses": [float(row["objective"]) for row in own_files.read_csv(folder / "terms.csv")],
            "predictions": predictions,
            "figures": [summary.get(key) for key in FIGURES],
            "verdict": summary.get("verdict", {}) | {"reason": None},
            "evidence": [json.loads(path.read_text()) for path in folder.glob("evidence.json")],
        }
        if command.startswith("adapt"):
            old = command.split("--source ")[1].split()[0]
            found["saved model"] = api.outputs(folder, old).scores.tolist()
        return found


def result_of_estimators() -> dict[str, Any]:
    """Fit each estimator with new data, with some labels for it, and with none of it."""
    old, new = measurements(), measurements(drift=5, seed=1)
    found = {}
    for kind, column in ((ICONClassifier, "label"), (ICONRegressor, "a")):
        X, X_new = (table.drop(columns=column) for table in (old, new))
        given = new[column].where(np.arange(len(new)) < 9)
        for name, more in {"adapted": [X_new], "taught": [X_new, given], "plain": []}.items():
            fitted = kind(n_epochs=2).fit(X, old[column], *more)
            predict = getattr(fitted, "predict_proba", fitted.predict)
            found[f"{kind.__name__}, {name}"] = [predict(rows).tolist() for rows in (X, X_new)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--record", action="store_true")
    parser.add_argument(
        "--runs", nargs="+", choices=[*RUNS, ESTIMATORS], default=[*RUNS, ESTIMATORS]
    )
    arguments = parser.parse_args()
    names = [name for name in arguments.runs if "WILDS" not in name or "WILDS_DIR" in os.environ]
    with tempfile.TemporaryDirectory() as work, chdir(work):
        write_inputs()
        write_miniatures([RUNS.get(name, "") for name in names])
        results = {
            name: result_of(RUNS[name]) if name in RUNS else result_of_estimators()
            for name in names
        }
    if arguments.record:
        arguments.file.write_text(json.dumps(results) + "\n")
        return
    recorded = json.loads(arguments.file.read_text())
    for name, result in results.items():
        changed = [part for part in result if str(result[part]) != str(recorded[name][part])]
        print(f"{name:24}{' and '.join(changed) + ' differ' if changed else 'the same'}")
    sys.exit(any(str(result) != str(recorded[name]) for name, result in results.items()))


if __name__ == "__main__":
    main()

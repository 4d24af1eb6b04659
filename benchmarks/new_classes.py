"""How well `novelty` finds samples of classes that S lacks. A third of S's classes are removed."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from markdown_tables import show, with_mean
from runs import Panel, panel_parser, train
from shifts import ASIDE, LATER, TABLES, TUNING, Shift
from sklearn.metrics import roc_auc_score

from wilds_icon.judging.novelty import NOTABLE, UNFAMILIAR

OFFICE = [("amazon", "webcam"), ("amazon", "dslr"), ("webcam", "amazon"), ("dslr", "amazon")]
OTHERS = [("scale1", "scale2"), ("scale2", "scale4"), ("english", "german"), ("english", "thai")]


def scored(panel: Panel, shift: Shift, seed: int) -> dict[str, float]:
    source, target = panel.pair(shift)
    classes = np.unique(source.labels)
    removed = np.random.default_rng(seed).permutation(classes)[: len(classes) // 3]
    source = source.only(~np.isin(source.labels, removed))
    source = source._replace(labels=np.unique(source.labels, return_inverse=True)[1], names=None)
    flags = {"seed": seed, "verdict": False}
    novelty = panel.kept(shift, f"new_{seed}", partial(train, (source, target), flags))["novelty"]
    is_new, marked = np.isin(target.labels, removed), novelty.numpy() > UNFAMILIAR
    return {
        "AUROC": 100 * roc_auc_score(is_new, novelty),
        "new marked": 100 * marked[is_new].mean(),
        "known marked": 100 * marked[~is_new].mean(),
        "warned": 100 * (marked.mean() > NOTABLE),
    }


def main() -> None:
    given = panel_parser(__doc__).parse_args()
    panel = Panel(given.data, given.work)
    for title, pairs in {"Office-31": OFFICE, "Set aside": OTHERS}.items():
        jobs = product([Shift(*pair) for pair in pairs], given.seeds)
        runs = pd.DataFrame([{"shift": x.name} | scored(panel, x, seed) for x, seed in jobs])
        show(title, with_mean(runs.groupby("shift", sort=False).mean()))
    warned = {}
    for title, shifts in {
        "images and texts": TUNING + LATER,
        "tables": TABLES,
        "aside": ASIDE,
    }.items():
        runs = (panel.run(shift, "ensemble", seed) for shift, seed in product(shifts, given.seeds))
        warned[title] = 100 * np.mean(
            [(x["novelty"] > UNFAMILIAR).numpy().mean() > NOTABLE for x in runs]
        )
    show("Warnings with no new class, in percent of runs", pd.Series(warned).to_frame("warned"))


if __name__ == "__main__":
    main()

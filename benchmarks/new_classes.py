"""How well `novelty` finds new classes, once a third of the labelled data's are removed."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from markdown_tables import show, with_mean
from runs import Panel, panel_parser, train
from shifts import Shift, halves
from sklearn.metrics import roc_auc_score

from wilds_icon.judging.novelty import UNFAMILIAR

SHIFTS = [
    Shift("amazon", "webcam"),
    Shift("webcam", "amazon"),
    Shift("english", "german"),
    Shift("scale1", "scale2"),
    Shift("batch3", "batch3", halves),
    Shift("batch1", "batch2"),
]


def scored(panel: Panel, shift: Shift, seed: int) -> dict[str, float]:
    source, target = panel.pair(shift)
    classes = np.unique(source.labels)
    removed = np.random.default_rng(seed).permutation(classes)[: len(classes) // 3]
    source = source.only(~np.isin(source.labels, removed))
    source = source._replace(labels=np.unique(source.labels, return_inverse=True)[1], names=None)
    flags = {"seed": seed, "verdict": False}
    run = panel.kept(shift, f"new_{seed}", partial(train, (source, target), flags))
    novelty = run["novelty"]
    is_new, marked = np.isin(target.labels, removed), novelty.numpy() > UNFAMILIAR
    return {
        "AUROC": 100 * roc_auc_score(is_new, novelty),
        "new marked": 100 * marked[is_new].mean(),
        "known marked": 100 * marked[~is_new].mean(),
        "warned": 100 * run["new classes"],
    }


def main() -> None:
    given = panel_parser(__doc__).parse_args()
    panel = Panel(given.data, given.work)
    jobs = product(SHIFTS, given.seeds)
    runs = pd.DataFrame([{"shift": x.name} | scored(panel, x, seed) for x, seed in jobs])
    show("New classes", with_mean(runs.groupby("shift", sort=False).mean()))


if __name__ == "__main__":
    main()

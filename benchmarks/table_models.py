"""The estimators on tables, beside gradient boosting and skada; and their time and memory.

The classes come from the runs of panel.py. Wine is a regression here, scored by 100 R squared.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from markdown_tables import show, with_mean
from peers import SKADA, peer_predictions
from places_data import table_of
from runs import Panel, accuracy, panel_parser, right
from shifts import REAL_TABLES, Shift
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from wilds_icon import ICONClassifier, ICONRegressor

WHOLE_TABLES = ("gas", "heart", "wine", "electricity", "diabetes", "rare class")
# Prints the seconds of one `adapt` and the megabytes that it adds, both after the imports.
MEASURE = """
import resource, time, torch._dynamo, torch.utils.tensorboard
from wilds_icon import api
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
before, start = peak(), time.perf_counter()
api.adapt("S.csv", "T.csv", "run")
print(time.perf_counter() - start, peak() - before)
"""


def _peer(panel: Panel, shift: Shift, name: str) -> torch.Tensor:
    old, new = panel.pair(shift)
    return torch.from_numpy(peer_predictions(name, old.features, old.labels, new.features))


def classes(panel: Panel, shift: Shift, seeds: list[int]) -> dict[str, float]:
    labels = panel.pair(shift)[1].labels
    row = {
        name: right(panel.kept(shift, name, partial(_peer, panel, shift, name)), labels)
        for name in ("boosting", *SKADA)
    }
    runs = [panel.run(shift, "default", seed) for seed in seeds]
    row["not adapting"] = np.mean([right(run["baseline"], labels) for run in runs])
    return row | {"default": np.mean([accuracy(run, labels) for run in runs])}


def wine(data: Path, seeds: list[int]) -> dict[str, float]:
    (old, y), (new, truth) = table_of("white", data), table_of("red", data)
    found = {x: [peer_predictions(x, old, y.to_numpy(float), new)] for x in ("boosting", *SKADA)}
    for column, flags in {"ERM": {"algorithm": "ERM", "recipe": "paper"}, "ensemble": {}}.items():
        models = (ICONRegressor(**flags, random_state=seed) for seed in seeds)
        found[column] = [model.fit(old, y, X_target=new).predict(new) for model in models]
    return {name: 100 * np.mean([r2_score(truth, x) for x in runs]) for name, runs in found.items()}


def whole_table(name: str, data: Path, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return up to 10,000 shuffled rows of a table, from all of its domains, and their classes."""
    rng = np.random.default_rng(seed)
    if name == "rare class":
        labels = (rng.random(4000) < 0.03).astype(int)
        readings = rng.normal(size=(4000, 10)) + np.outer(labels - 0.5, np.arange(10) < 5)
        return pd.DataFrame(readings).add_prefix("x"), labels
    table = pd.read_csv(next((data / "tables").glob(f"{name}.*")), na_values="?", low_memory=False)
    table = table.sample(frac=1, random_state=seed)[:10_000]
    labels = table.pop("quality") > 5 if name == "wine" else table.pop("label")
    table = table.drop(columns=["batch", "hospital", "domain", "time"], errors="ignore")
    codes = [*table.select_dtypes(exclude="number"), *table.filter(regex="_id$|^diag_")]
    return table.astype(dict.fromkeys(codes, "category")), pd.factorize(labels, sort=True)[0]


def without_shift(name: str, data: Path, seed: int) -> dict[str, float]:
    """Train on half of a table, and score the other half, which is also our new data."""
    table, labels = whole_table(name, data, seed)
    (X, new), (y, truth) = ((it[::2], it[1::2]) for it in (table, labels))
    encoder = OneHotEncoder(handle_unknown="ignore", max_categories=100, sparse_output=False)
    columns = make_column_transformer(
        (encoder, make_column_selector(dtype_include="category")),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    peers = {
        "regression": LogisticRegression(max_iter=1000),
        "boosting": HistGradientBoostingClassifier(random_state=seed),
    }
    models = {title: make_pipeline(clone(columns), it).fit(X, y) for title, it in peers.items()}
    models["ours"] = ICONClassifier(random_state=seed).fit(X, y, X_target=new)
    row = {}
    for title, model in models.items():
        found = model.predict_proba(new)
        ranked = found[:, 1] if found.shape[1] == 2 else found
        row["AUC", title] = 100 * roc_auc_score(truth, ranked, multi_class="ovr")
        row["log loss", title] = 100 * log_loss(truth, found)
        row["accuracy", title] = 100 * model.score(new, truth)
    return row


def show_without_shift(data: Path, seeds: list[int]) -> None:
    rows = {(x, seed): without_shift(x, data, seed) for x in WHOLE_TABLES for seed in seeds}
    means = pd.DataFrame(rows).T.groupby(level=0, sort=False).mean()
    for measure in ("AUC", "log loss", "accuracy"):
        table, peers = means[measure].copy(), means[measure].drop(columns="ours")
        if measure == "log loss":
            table["against the better, in percent"] = 100 * (table["ours"] / peers.min(axis=1) - 1)
        else:
            table["against the better"] = table["ours"] - peers.max(axis=1)
        show(f"{measure}, times 100", with_mean(table))


def cost(n_rows: int) -> dict[str, float]:
    """Adapt between two CSV files of so many rows by 128 columns, in a process of its own."""
    rng = np.random.default_rng(0)
    means, labels = rng.normal(0, 0.3, (6, 128)), np.arange(n_rows) % 6
    with tempfile.TemporaryDirectory() as folder:
        for name, drift in (("S.csv", 0), ("T.csv", rng.normal(0, 1, 128))):
            table = pd.DataFrame(means[labels] + drift + rng.normal(0, 1, (n_rows, 128)))
            table.round(4).add_prefix("x").assign(label=labels).to_csv(
                Path(folder, name), index=False
            )
        printed = subprocess.check_output([sys.executable, "-c", MEASURE], cwd=folder)
    return dict(zip(("seconds", "megabytes"), map(float, printed.split()), strict=True))


def main() -> None:
    parser = panel_parser(__doc__)
    parser.add_argument(
        "--cost", action="store_true", help="time and memory; keep the machine idle"
    )
    parser.add_argument("--no_shift", action="store_true", help="halves of each table")
    given = parser.parse_args()
    if given.no_shift:
        show_without_shift(given.data, given.seeds)
        return
    panel = Panel(given.data, given.work)
    if given.cost:
        costs = pd.DataFrame({rows: cost(rows) for rows in (2000, 20_000)}).T
        costs.loc["ratio"] = costs.iloc[1] / costs.iloc[0]
        show("Time and memory", costs)
        return
    shifts = [x for x in REAL_TABLES if x.data_set != "diabetes"]  # the peers read only numbers
    rows = pd.DataFrame({x.name: classes(panel, x, given.seeds) for x in shifts}).T
    show("Accuracy", with_mean(rows))
    show("Wine", pd.DataFrame({"white-red": wine(given.data, given.seeds)}).T)


if __name__ == "__main__":
    main()

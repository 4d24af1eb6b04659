"""The panel's tables: ICON's estimators beside skada, gradient boosting and a linear model.

DATA holds tables/{gas.csv.gz,heart.csv,wine.csv.gz}. It needs skada. The others' results are kept
in WORK, since they do not depend on our code. T's labels only score.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from markdown_tables import show, with_mean
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wilds_icon import ICONClassifier, ICONRegressor

# Each of skada's adapters stands before the linear model, with its own defaults.
SKADA = (
    "CORAL", "SubspaceAlignment", "LinearOTMapping", "OTMapping", "EntropicOTMapping",
    "GaussianReweight", "DiscriminatorReweight", "DensityReweight", "NearestNeighborReweight",
)  # fmt: skip


class Table(NamedTuple):
    features: pd.DataFrame
    labels: pd.Series

    @property
    def has_amounts(self) -> bool:
        return self.labels.name == "quality"


def table_shifts(data: Path, *, more: bool = False) -> Iterator[tuple[str, Table, Table]]:
    """List the panel's shifts or, with `more`, other shifts within the same tables."""
    hospitals = list(permutations(("hungary", "switzerland", "long_beach"), 2))
    batches = [(2, 1), (2, 3), (2, 4), (2, 5)] if more else [(1, n) for n in (2, 3, 4, 5)]
    for file, column, label, pairs in (
        ("gas.csv.gz", "batch", "label", batches),
        ("heart.csv", "hospital", "label", [] if more else hospitals),
        ("wine.csv.gz", "colour", "quality", [("red", "white") if more else ("white", "red")]),
    ):
        table = pd.read_csv(data / "tables" / file, na_values="?")
        domains = {
            name: Table(rows.drop(columns=[column, label]), rows[label])
            for name, rows in table.groupby(column)
        }
        for source, target in pairs:
            yield f"{file.split('.')[0]}: {source} → {target}", domains[source], domains[target]


def score(target: Table, predictions: np.ndarray) -> float:
    """Return the accuracy, or for a regression R squared, times 100."""
    return 100 * (r2_score if target.has_amounts else accuracy_score)(target.labels, predictions)


def ours(source: Table, target: Table, seed: int) -> dict[str, float]:
    kind = ICONRegressor if source.has_amounts else ICONClassifier
    models = {
        name: kind(algorithm=name, random_state=seed).fit(*source, X_target=target.features)
        for name in ("ERM", "ICON")
    }
    return {name: score(target, model.predict(target.features)) for name, model in models.items()}


def others(source: Table, target: Table) -> dict[str, float]:
    import skada

    def linear() -> Any:
        return Ridge() if source.has_amounts else LogisticRegression(max_iter=1000)

    boosting = (
        HistGradientBoostingRegressor if source.has_amounts else HistGradientBoostingClassifier
    )
    found = {"boosting": boosting(random_state=0).fit(*source).predict(target.features)}
    scaler = make_pipeline(SimpleImputer(), StandardScaler()).fit(source.features)
    labelled, new = scaler.transform(source.features), scaler.transform(target.features)
    found["linear"] = linear().fit(labelled, source.labels).predict(new)

    classes, numbers = np.unique(source.labels, return_inverse=True)
    labels = np.r_[numbers, np.full(len(new), -1)]
    if source.has_amounts:
        labels = np.r_[source.labels, np.full(len(new), np.nan)]
    domains = np.repeat([1, -2], [len(labelled), len(new)])
    for name in SKADA:
        last = linear().set_fit_request(sample_weight=True)
        model = skada.make_da_pipeline(getattr(skada, f"{name}Adapter")(), last)
        with warnings.catch_warnings(action="ignore"):
            model.fit(np.r_[labelled, new], labels, sample_domain=domains)
            predictions = model.predict(new, sample_domain=domains[len(labelled) :])
        found[name] = predictions if source.has_amounts else classes[predictions.astype(int)]
    return {name: score(target, predictions) for name, predictions in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--more", action="store_true", help="the other shifts of these tables")
    given = parser.parse_args()
    rows = {}
    for name, source, target in table_shifts(given.data, more=given.more):
        kept = given.work / "tables" / f"{''.join(filter(str.isalnum, name))}.json"
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(others(source, target)))
        runs = pd.DataFrame([ours(source, target, seed) for seed in given.seeds])
        rows[name] = json.loads(kept.read_text()) | runs.mean().to_dict()
    show("Tables", with_mean(pd.DataFrame(rows).T.rename_axis("shift")))


if __name__ == "__main__":
    main()

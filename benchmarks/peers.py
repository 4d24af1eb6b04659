"""What people would use in our place: skada's methods, gradient boosting and a linear model."""

import warnings
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

# Each of skada's adapters stands before the linear model, with its own defaults.
SKADA = (
    "linear", "CORAL", "SubspaceAlignment", "LinearOTMapping", "OTMapping", "DiscriminatorReweight",
    "NearestNeighborReweight",
)  # fmt: skip
WIDE, SUBSPACE = 256, 64


def peer_predictions(name: str, source: Any, labels: np.ndarray, target: Any) -> np.ndarray:
    """Fit "boosting", "linear" or one of skada's adapters. Labels that are floats are amounts."""
    import skada

    amounts = labels.dtype.kind == "f"
    if name == "boosting":
        kind = HistGradientBoostingRegressor if amounts else HistGradientBoostingClassifier
        return kind(random_state=0).fit(source, labels).predict(target)
    scaler = make_pipeline(SimpleImputer(), StandardScaler()).fit(np.asarray(source, float))
    old, new = (scaler.transform(np.asarray(rows, float)) for rows in (source, target))
    old, new = old[:, old.std(0) > 0], new[:, old.std(0) > 0]
    is_wide = old.shape[1] > WIDE
    linear = Ridge() if amounts else LogisticRegression(C=0.1 if is_wide else 1, max_iter=1000)
    if name == "linear":
        return linear.fit(old, labels).predict(new)

    arguments = {"n_components": SUBSPACE} if name == "SubspaceAlignment" and is_wide else {}
    adapter = getattr(skada, f"{name}Adapter")(**arguments)
    model = skada.make_da_pipeline(adapter, linear.set_fit_request(sample_weight=True))
    masked = np.r_[labels, np.full(len(new), np.nan if amounts else -1)]
    domains = np.repeat([1, -2], [len(old), len(new)])
    try:
        with warnings.catch_warnings(action="ignore"):
            model.fit(np.r_[old, new], masked, sample_domain=domains)
            return model.predict(new, sample_domain=domains[len(old) :])
    except (ValueError, np.linalg.LinAlgError):  # its user would keep the linear model
        return peer_predictions("linear", source, labels, target)

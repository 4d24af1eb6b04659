"""Tells where -1 in an estimator's `y` masks a row of new data, and where it is a label."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from wilds_icon.data.labels import FEW_CLASSES
from wilds_icon.data.readers.memory import as_pandas
from wilds_icon.errors import DataWarning

MASKS = (-1, "-1")
EITHER = (
    "If those rows are the new data, give sample_domain=np.where(y == -1, -1, 0), or move them to "
    "X_target. If -1 is a label, give sample_domain=0."
)


def label_array(y: Any) -> np.ndarray:
    """Return labels as an array. Nullable booleans and integers do not become floats."""
    y = y.to_list() if hasattr(y, "to_list") and not isinstance(y, pd.Series) else as_pandas(y)
    if isinstance(y, pd.Series | pd.DataFrame):
        is_plain = all(isinstance(kind, np.dtype) for kind in pd.DataFrame(y).dtypes)
        y = y.to_numpy() if is_plain else y.astype(object).where(y.notna(), None).to_numpy()
    return narrowed(np.asarray(y))


def narrowed(y: np.ndarray) -> np.ndarray:
    """Give an array of Python's numbers or booleans their own type."""
    if y.dtype == object and not any(isinstance(label, str) for label in y.flat):
        return np.array(y.tolist())
    return y


def is_minus_one(y: np.ndarray) -> np.ndarray:
    return pd.Series(y.ravel(), dtype=object).isin(MASKS).to_numpy()


def masked_rows(y: np.ndarray, task: str, *, has_target: bool) -> np.ndarray:
    """Find the rows that -1 marks as new data. Raise ValueError where it may as well be a label.

    It is a label beside one other class, or beside other negative numbers.
    """
    marked = is_minus_one(y)
    none = np.zeros(len(y), bool)
    if y.size != len(y) or not marked.any():
        return none
    others = pd.Series(y.ravel()[~marked], dtype=object).dropna().drop_duplicates()
    numbers = pd.to_numeric(others, errors="coerce")
    if len(others) < 2 or (numbers < 0).any():
        return none
    if task == "regression":
        if len(others) > FEW_CLASSES and marked.mean() > 0.1:
            raise ValueError(f"y is -1 in {marked.sum():,} rows, and never else below 0. {EITHER}")
        return none
    if set(numbers) == {0, 1}:
        if has_target:
            return none
        raise ValueError(
            f"y holds -1, 0 and 1: either three classes, or two classes and a mask. {EITHER}"
        )
    if has_target:
        raise ValueError(f"y holds -1, which may mask new data, beside an X_target. {EITHER}")
    warnings.warn(
        f"The {marked.sum():,} rows whose y is -1 are taken as the new data. If -1 is a class, "
        f"give sample_domain=0.",
        DataWarning,
        stacklevel=3,
    )
    return marked

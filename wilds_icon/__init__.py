"""ICON: invariant consistency learning for unsupervised domain adaptation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wilds_icon.estimators import ICONClassifier, ICONRegressor

__all__ = ["ICONClassifier", "ICONRegressor", "__version__"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Load the estimators, and with them torch, only when they are asked for."""
    if name in __all__:
        return getattr(import_module("wilds_icon.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The names of the objective's terms, and the terms that a user adds. This imports no torch."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from wilds_icon.errors import UserError

# Takes the `DomainOutputs` of both domains, and returns a tensor of one number.
Term = Callable[[Any, Any], Any]

# Every built-in term, with its weight in the paper's Office-Home experiments.
DEFAULT_WEIGHTS: Mapping[str, float] = {
    "source": 1.0,
    "self_training": 0.5,
    "cluster": 1.0,
    "consistency": 1.0,
    "invariance": 0.1,
    "cluster_source": 1.0,
    "cluster_self_training": 0.5,
    "entropy": 0.015,
    "eqinv_cluster": 1.0,
    "eqinv_contrast": 0.0,
    "eqinv_variance": 0.0,
    "neighbours": 0.0,
}
TERMS = tuple(DEFAULT_WEIGHTS)
# The figures that show whether the pairs and the pseudo-labels are of any use.
HEALTH = (
    "rank_same", "pairs_same", "pairs_different", "pairs_ignored", "clusters_in_use",
    "pseudo_labels_kept", "neighbours_mutual",
)  # fmt: skip
ADDED_TERMS: dict[str, Term] = {}


def register_term(name: str, term: Term) -> None:
    """Add a term to the objective. It is off until it gets a weight, as `icon_NAME_weight`.

    `term(source, target)` takes each domain's `DomainOutputs`, and returns a tensor of one number.
    Registering a name again replaces its function, as when a notebook's cell runs twice.
    """
    if not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise UserError(f"A term's name has only small letters, digits and _, unlike {name!r}.")
    if name in (*TERMS, *HEALTH, "objective", "epoch", "step"):
        raise UserError(f"The log of terms already has a column `{name}`. Choose another name.")
    ADDED_TERMS[name] = term


def known_terms() -> tuple[str, ...]:
    """The built-in terms, and then those that have been registered."""
    return (*TERMS, *ADDED_TERMS)


def terms_in(flags: Mapping[str, Any]) -> list[str]:
    """The terms that have a weight among a run's flags, whether or not they are registered."""
    return [found[1] for name in flags if (found := re.fullmatch(r"icon_(\w+)_weight", name))]

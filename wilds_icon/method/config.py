"""The method's settings. This module imports no torch, so that flags resolve at once."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from wilds_icon.errors import UserError, suggestion
from wilds_icon.method.terms import ADDED_TERMS, known_terms
from wilds_icon.method.terms import DEFAULT_WEIGHTS as DEFAULT_WEIGHTS
from wilds_icon.method.terms import TERMS as TERMS
from wilds_icon.options import check_options, option, options, require_range

View = Literal["plain", "weak", "strong"]
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class IconConfig:
    """Which terms make up the objective, and how each is computed.

    A term that `weights` leaves out is off, even `source`: `with_weights` changes some weights and
    keeps the rest. A term that `start_epochs` leaves out starts at epoch 0.
    Each option NAME is the flag `--icon_NAME`. With `single_view`, as for text and graphs, the
    plain view serves as both the weak and the strong one.
    """

    weights: Mapping[str, float] = field(default_factory=lambda: dict(DEFAULT_WEIGHTS))
    start_epochs: Mapping[str, int] = field(default_factory=dict)
    source_view: View = "weak"
    single_view: bool = False

    topk: int = option("samples pair up if their k largest features coincide", 5, low=1)
    umap_dim: int = option("rank a UMAP embedding of this size; 0 ranks the features", 0, low=0)
    umap_samples: int = option("UMAP is fitted to at most this many samples", 50_000, low=2)
    umap_components: int = option(
        "of more samples, UMAP reads so many principal components; 0: all, slowly", 128, low=0
    )
    clusters: int | None = option("outputs of the cluster heads; none: one a class", None, low=2)
    cluster_backbone_epoch: int | None = option(
        "epoch from which `cluster` also trains the backbone; none: never", 0, low=0
    )
    consistency_detached: bool = option("`consistency` trains the classifier alone", True)
    invariance_detached: bool = option("`invariance` trains the classifier alone", False)
    both_views: bool = option("`source` reads both the weak and the strong view", False)
    dropout: float = option("dropout before the classifier", 0.0, low=0, high=1)

    confident_pairs: Literal["rank", "cosine", "prob"] = option(
        "where the pair labels of `consistency` come from", "rank"
    )
    same_ratio: float = option("share of pairs taken as the same", 0.1, low=0, high=1)
    different_ratio: float = option("share of pairs taken as different", 0.5, low=0, high=1)
    same_bound: float | None = option("least similarity of a same pair", None, low=-1, high=1)
    different_bound: float | None = option(
        "greatest similarity of a different pair", None, low=-1, high=1
    )

    self_training: Literal["fixmatch", "noisy_student", "pseudo_label"] = option(
        "the kind of self-training", "fixmatch"
    )
    threshold: float = option("confidence that a pseudo-label needs", 0.97, low=0, high=1)
    ramp: float = option("share of the steps over which Pseudo-Label sets in", 0.4, low=0, high=1)
    relabel_every: int = option("epochs between Noisy Student's relabellings; 0: never", 1, low=0)
    relabel_from: Literal["current", "best"] = option(
        "best: before it relabels, the model goes back to its best checkpoint", "current"
    )
    soft_labels: bool = option("Noisy Student learns probabilities, not classes", False)
    balanced: bool = option("T's batches have Noisy Student's classes in equal shares", False)

    neighbour_count: int = option("`neighbours` pairs a sample with at most so many", 10, low=1)
    warm_up: float = option("share of the steps before `neighbours` counts", 0.2, low=0, high=1)

    entropy_temperature: float = option("temperature of `entropy`", 2.5, low=0.001)
    entropy_q: float = option("Tsallis index of `entropy`", 1.9, low=1.001)
    eqinv_cluster_on: Literal["target", "both"] = option(
        "the domains that `eqinv_cluster` reads", "target"
    )

    def __post_init__(self) -> None:
        check_options(self, "icon_")
        for suffix, values in (("weight", self.weights), ("start_epoch", self.start_epochs)):
            for term, value in values.items():
                if term not in (known := known_terms()):
                    raise UserError(f"The objective has no term {term}.{suggestion(term, known)}")
                require_range(f"icon_{term}_{suffix}", value, 0)
        if not self.started(0):
            raise UserError(
                "No term of the objective is on at epoch 0. Give --icon_source_weight a positive "
                "value and leave --icon_source_start_epoch at 0."
            )
        if self.same_ratio + self.different_ratio > 1:
            raise UserError("--icon_same_ratio and --icon_different_ratio must sum to at most 1.")
        if 0 < self.umap_dim <= self.topk:
            raise UserError("--icon_umap_dim must exceed --icon_topk, or every pair would match.")
        if "source" not in self.weights:
            logger.warning(
                "`weights` leaves out `source`, so the loss on the labelled data is off. To change "
                "one weight and keep the rest, use IconConfig().with_weights(NAME=WEIGHT). If you "
                "mean it to be off, give `source` the weight 0."
            )

    def with_weights(self, **weights: float) -> Self:
        """A copy in which these terms have these weights, and the others keep theirs."""
        return replace(self, weights={**self.weights, **weights})

    @property
    def added_terms(self) -> tuple[str, ...]:
        """The user's own terms that have a weight here, even of 0."""
        return tuple(sorted(self.weights.keys() - TERMS))

    @property
    def terms(self) -> tuple[str, ...]:
        """The terms that are on, whether or not they have started."""
        return tuple(term for term in TERMS + self.added_terms if self.weights.get(term, 0) > 0)

    def started(self, epoch: int) -> tuple[str, ...]:
        """The terms that count towards the total in this epoch."""
        return tuple(term for term in self.terms if self.start_epochs.get(term, 0) <= epoch)

    def cluster_is_attached(self, epoch: int) -> bool:
        return self.cluster_backbone_epoch is not None and epoch >= self.cluster_backbone_epoch

    def learns_from_weak_view(self, epoch: int) -> bool:
        """Whether a gradient reaches the weak view's features. If not, they need no graph."""
        reaches = {
            "source": self.source_view == "weak" or self.both_views,
            "self_training": self.target_views == ("weak",),
            "cluster": self.cluster_is_attached(epoch),
            "consistency": not self.consistency_detached,
            "invariance": not self.invariance_detached,
            **dict.fromkeys(("entropy", "eqinv_contrast", "eqinv_variance"), True),
            **dict.fromkeys(self.added_terms, True),
        }
        return any(reaches.get(term) for term in self.started(epoch))

    @property
    def is_baseline(self) -> bool:
        """Whether this is plain training on S, with or without self-training."""
        return set(self.terms) <= {"source", "self_training"}

    @property
    def needs_teacher(self) -> bool:
        return self.self_training == "noisy_student" and "self_training" in self.terms

    @property
    def source_views(self) -> tuple[View, ...]:
        """The views of S that a step needs. A single view serves as both weak and strong."""
        if self.single_view:
            return ("plain",)
        return (
            (self.source_view,) if self.is_baseline and not self.both_views else ("weak", "strong")
        )

    @property
    def target_views(self) -> tuple[View, ...]:
        """The views of T that a step needs: none if the objective never looks at T."""
        if self.terms == ("source",):
            return ()
        if self.single_view or (self.is_baseline and self.self_training != "fixmatch"):
            return self.source_views
        return ("weak", "strong")

    def to_flags(self) -> dict[str, Any]:
        """Every setting under the name of its flag."""
        flags: dict[str, Any] = {}
        for term in TERMS + self.added_terms:
            flags[f"icon_{term}_weight"] = float(self.weights.get(term, 0))
            flags[f"icon_{term}_start_epoch"] = self.start_epochs.get(term, 0)
        return flags | {f"icon_{item.name}": getattr(self, item.name) for item in options(self)}

    @classmethod
    def from_flags(
        cls, flags: Mapping[str, Any], source_view: View, single_view: bool = False
    ) -> Self:
        """The inverse of `to_flags`. A term with no weight among the flags is off."""
        names = [item.name for item in options(cls)]
        terms = [*TERMS, *(term for term in ADDED_TERMS if f"icon_{term}_weight" in flags)]
        return cls(
            weights={term: flags.get(f"icon_{term}_weight", 0) for term in terms},
            start_epochs={term: flags.get(f"icon_{term}_start_epoch", 0) for term in terms},
            source_view=source_view,
            single_view=single_view,
            **{name: flags[f"icon_{name}"] for name in names if f"icon_{name}" in flags},
        )

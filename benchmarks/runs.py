"""The panel's columns, and one run of a column on a shift. T's labels reach no run."""

import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from shifts import Pair, Shift, flags_of, load
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import nn

from wilds_icon.data.inputs import FrozenInputs
from wilds_icon.data.shift import Split
from wilds_icon.runs.adapt_assembly import build_learner, build_shift
from wilds_icon.runs.adapt_model import with_new_heads
from wilds_icon.runs.adapt_settings import resolve_adapt
from wilds_icon.runs.adapt_store import AdaptStore
from wilds_icon.storage.adapt_folder import AdaptFolder
from wilds_icon.storage.files import replacing
from wilds_icon.training.fit import fit

PAPER, ROBUST = {"recipe": "paper"}, {"recipe": "robust"}
PAIRS = ("cluster", "cluster_source", "cluster_self_training", "consistency", "invariance")


def without(*terms: str) -> dict[str, Any]:
    return PAPER | {f"icon_{term}_weight": 0 for term in terms}


METHODS = {
    "ERM": {"algorithm": "ERM"},
    "FixMatch": {"algorithm": "FixMatch"},
    "paper": PAPER,
    "robust": ROBUST,
}
SKADA = {"CORAL": {}, "SubspaceAlignment": {"n_components": 64}}
CAUSES = {
    "no cluster": without("cluster"),
    "no consistency": without("consistency"),
    "no invariance": without("invariance"),
    "no entropy": without("entropy"),
    "no self_training": without("self_training"),
    "no pairs": without(*PAIRS),
    "no pairs or entropy": without(*PAIRS, "entropy"),
}
ABLATIONS = {
    "no align": ROBUST | {"align": False},
    "no neighbours": ROBUST | {"icon_neighbours_weight": 0},
    "no warm_up": ROBUST | {"icon_warm_up": 0},
    "one view": ROBUST | {"icon_both_views": False},
    "two strong views": ROBUST | {"strong_views": 2},
}


def train(pair: Pair, flags: dict[str, Any]) -> dict[str, Any]:
    """What `adapt --freeze_backbone` does once it has the features."""
    source = pair[0]
    with tempfile.TemporaryDirectory() as folder:
        config = resolve_adapt(flags | {"log_dir": folder, "log_every": 10**6})
        classes = {"classes": np.unique(source.labels)}
        model = with_new_heads(config, nn.Identity(), source.features.shape[2], classes)
        first, second = (Split(FrozenInputs(x.features[: 1 + config.strong_views])) for x in pair)
        learner, _ = build_learner(config, model, build_shift(config, first, source.labels, second))
        store = AdaptStore(AdaptFolder(config), learner, lambda _: {})
        fit(learner, store.optimization, store, math.inf)
    return {"history": store.history, "predictions": torch.stack(store.predictions)}


def train_skada(pair: Pair, name: str) -> dict[str, Any]:
    """Its own adapter before a logistic regression, on the plain view. There is no seed."""
    import skada

    source, target = pair
    features = StandardScaler().fit_transform(torch.cat([it.features[0] for it in pair]).double())
    counts = len(source.labels), len(target.labels)
    labels, domains = np.r_[source.labels, np.full(counts[1], -1)], np.repeat([1, -2], counts)
    adapter = getattr(skada, f"{name}Adapter")(**SKADA[name])
    model = skada.make_da_pipeline(adapter, LogisticRegression(C=0.1, max_iter=1000))
    model.fit(features, labels, sample_domain=domains)
    predictions = model.predict(features[counts[0] :], sample_domain=domains[counts[0] :])
    return {"history": [{}], "predictions": torch.from_numpy(predictions)[None]}


class Panel:
    def __init__(self, data: Path, work: Path) -> None:
        self.data, self.work = data, work

    def pair(self, shift: Shift) -> Pair:
        return load(shift, self.data, self.work)

    def run(self, shift: Shift, column: str, seed: int) -> dict[str, Any]:
        path = self.work / "runs" / shift.name / f"{column}_{0 if column in SKADA else seed}.pt"
        if not path.exists():
            if column in SKADA:
                found = train_skada(self.pair(shift), column)
            else:
                flags = flags_of(shift.source, self.data, self.work) | {"seed": seed}
                found = train(self.pair(shift), flags | (METHODS | CAUSES | ABLATIONS)[column])
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as aside:
                torch.save(found, aside)
        return torch.load(path, weights_only=True)

"""The panel's columns, and one run of a column on a shift. T's labels reach no run unasked."""

import hashlib
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from peers import SKADA, peer_predictions
from shifts import Domain, Pair, Shift, load
from torch import nn

from wilds_icon.adapting.adapt import adapt
from wilds_icon.adapting.result import Candidate
from wilds_icon.adapting.review import Review
from wilds_icon.adapting.settings import resolve_adapt
from wilds_icon.adapting.starting_model import starting_model
from wilds_icon.adapting.training_data import build_learner, training_data
from wilds_icon.api import Modality, RawInputs, register_modality
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.dataset import Dataset, build_datasets
from wilds_icon.data.labels import LabelEncoder
from wilds_icon.data.samples import UNKNOWN, Listing
from wilds_icon.modalities import modality_named
from wilds_icon.runtime.files import replacing

ALONE = {"verdict": False, "estimate": False}
PAPER, ROBUST = ALONE | {"recipe": "paper"}, ALONE | {"recipe": "robust"}
# The baselines have the ten epochs of `paper` and `robust`.
METHODS = {
    "ERM": PAPER | {"algorithm": "ERM"},
    "FixMatch": PAPER | {"algorithm": "FixMatch"},
    "paper": PAPER,
    "robust": ROBUST,
    "ensemble": {},
}
# Settings that are bad on purpose, to see whether the verdict is fooled.
HARMFUL = {
    "no align": ROBUST | {"align": False},
    "too many neighbours": ROBUST | {"icon_neighbours_weight": 10.0, "icon_warm_up": 0.0},
}
NAMES = {"no names": ALONE | {"use_names": False}, "names": ALONE | {"use_names": True}}
COLUMNS = METHODS | HARMFUL | NAMES


class Features(Modality):
    """Features that `adapt` has computed before. A sample's content is (views, width)."""

    form, default_model, pass_size = "features", "none", 1024

    def __init__(self, *, single_view: bool) -> None:
        self.name, self.single_view = f"features_{single_view}", single_view

    def fingerprint(self, content: torch.Tensor) -> tuple[int, bytes]:
        return 0, hashlib.sha256(content[0].numpy().tobytes()).digest()

    def load_backbone(self, config: Any) -> tuple[nn.Module, dict[str, Any]]:
        return nn.Identity(), {}

    def inputs(self, contents: Sequence[Any], description: Any, **_: Any) -> RawInputs:
        def views(rows: Sequence[torch.Tensor], view: str) -> torch.Tensor:
            return torch.stack([row[int(view == "strong")] for row in rows])

        return RawInputs(contents, torch.as_tensor, views)

    def onnx_signature(self, model: Any, description: Any) -> Any:
        return model, {"rows": torch.zeros(2, model.first_layer.in_features)}, {0: "batch"}


for _single in (False, True):
    register_modality(Features(single_view=_single))


def prepared(
    pair: Pair, flags: dict[str, Any], given: np.ndarray | None = None
) -> tuple[AdaptConfig, Dataset, Dataset]:
    source, target = pair
    is_table = isinstance(source.features, pd.DataFrame)
    modality = modality_named("table" if is_table else f"features_{len(source.features) == 1}")
    config = resolve_adapt({"freeze_backbone": True} | flags, modality)
    encoder = LabelEncoder("classification", [*map(str, range(source.labels.max() + 1))], config)
    taught = None
    if given is not None:
        taught = np.full(len(target.labels), UNKNOWN)
        taught[given] = target.labels[given]
    first, second = map(listing_of, pair)
    return config, *build_datasets(modality, encoder, first, source.labels, second, taught, {})


def verdict_on(pair: Pair, plain: torch.Tensor, adapted: torch.Tensor) -> dict[str, str]:
    """Judge two runs' probabilities for T, as one run with a verdict would have."""
    config, labelled, new = prepared(pair, {})
    start = starting_model(config, labelled)
    data = training_data(config, start.model, labelled, new, None)
    review = Review(config, build_learner(config, start, data)[0], data, None)
    classes = (new.in_row_order(scores.argmax(1)) for scores in (plain, adapted))
    return {"verdict": review.verdict(*classes).outcome}


def train(pair: Pair, flags: dict[str, Any], given: np.ndarray | None = None) -> dict[str, Any]:
    """Do what `adapt` does once it has the features. The rows `given` hand over their labels."""
    source = pair[0]
    config, labelled, new = prepared(pair, flags, given)
    is_asked = "use_names" in flags or not source.by_sentence_encoder
    names = source.names if config.uses_names and is_asked else None
    start = starting_model(config, labelled)._replace(name_embeddings=names)
    result = adapt(start, labelled, new, config)

    def kept(candidate: Candidate) -> dict[str, Any]:
        return {
            "scores": candidate.scores[new.rows],
            "estimate": candidate.estimate and candidate.estimate._asdict(),
            "novelty": None if candidate.novelty is None else candidate.novelty[new.rows],
            "features": candidate.features[new.rows].half() if config.ensemble else None,
        }

    found = kept(result.chosen)
    if result.baseline is not None and result.verdict is not None:
        found["verdict"] = result.verdict.outcome
        found["baseline"] = result.baseline.predictions[new.rows]
        found["adapted"] = result.adapted.predictions[new.rows]
    return found


def listing_of(domain: Domain) -> Listing:
    features, count = domain.features, len(domain.labels)
    contents = features if isinstance(features, pd.DataFrame) else list(features.unbind(1))
    return Listing(list(range(count)), contents, [()] * count)


class Panel:
    """Keeps each finished run in WORK. Empty WORK/runs after a change to the method."""

    def __init__(self, data: Path, work: Path) -> None:
        self.data, self.work = data, work

    def pair(self, shift: Shift) -> Pair:
        return load(shift, self.data, self.work)

    def run(self, shift: Shift, column: str, seed: int) -> dict[str, Any]:
        if column in SKADA:
            return self.kept(shift, column, lambda: _peer(self.pair(shift), column))
        flags = COLUMNS[column] | {"seed": seed}
        return self.kept(shift, f"{column}_{seed}", lambda: train(self.pair(shift), flags))

    def kept(self, shift: Shift, name: str, compute: Any) -> dict[str, Any]:
        path = self.work / "runs" / shift.name / f"{name}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as aside:
                torch.save(compute(), aside)
        return torch.load(path, weights_only=True)


def panel_parser(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("data", type=Path, metavar="DATA", help="see shifts.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    return parser


def _peer(pair: Pair, name: str) -> dict[str, Any]:
    source, target = (
        x.features if isinstance(x.features, pd.DataFrame) else x.features[0].numpy() for x in pair
    )
    predictions = torch.from_numpy(peer_predictions(name, source, pair[0].labels, target))
    return {"scores": nn.functional.one_hot(predictions).float()}


def accuracy(run: dict[str, Any], labels: np.ndarray, rows: Any = slice(None)) -> float:
    """Return the accuracy of the model that the user gets, in percent."""
    return 100 * float((run["scores"].argmax(1).numpy() == labels)[rows].mean())

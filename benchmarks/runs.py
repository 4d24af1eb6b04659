"""One run of `adapt` on a shift, kept on disk. The new data's labels reach no run unasked."""

import ast
import hashlib
import warnings
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from places_data import Place
from shifts import Pair, Shift, load
from torch import nn

import wilds_icon
from wilds_icon.adapting.adapt import adapt
from wilds_icon.adapting.result import Result
from wilds_icon.adapting.settings import resolve_adapt
from wilds_icon.adapting.starting_model import starting_model
from wilds_icon.api import Modality, RawInputs, register_modality
from wilds_icon.config.adapt import AdaptConfig
from wilds_icon.data.dataset import Dataset, build_datasets
from wilds_icon.data.labels import LabelEncoder
from wilds_icon.data.samples import UNKNOWN, Listing
from wilds_icon.errors import DataWarning
from wilds_icon.modalities import modality_named
from wilds_icon.runtime.files import replacing

ALONE = {"verdict": False, "estimate": False}
# Flags by name. The default's own baseline stands for not adapting.
METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"recipe": "paper", "fall_back": False},
    "robust": {"recipe": "robust", "fall_back": False},
    "FixMatch": {"recipe": "paper", "algorithm": "FixMatch", "fall_back": False},
    "no names": ALONE | {"use_names": False},
    "names": ALONE | {"use_names": True},
}


class Features(Modality):
    """Features that `adapt` has computed before. A sample's content is (views, width)."""

    form, default_model, pass_size = "features", "none", 1024

    def __init__(self, *, single_view: bool) -> None:
        self.name, self.single_view = f"features_{single_view}", single_view

    def fingerprint(self, content: torch.Tensor) -> tuple[int, bytes]:
        return 0, hashlib.sha256(content[0].numpy().tobytes()).digest()

    def load_backbone(self, config: Any) -> tuple[nn.Module, dict[str, Any]]:
        return nn.Identity(), {}

    def rebuild_backbone(self, description: Any) -> nn.Module:
        return nn.Identity()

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
    if flags.get("recipe", "ensemble") == "ensemble" and not flags.get("strong_views"):
        pair = pair[0].plain, pair[1].plain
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


def result_of(
    pair: Pair, flags: dict[str, Any], given: np.ndarray | None = None
) -> tuple[Result, np.ndarray]:
    """Do what `adapt` does once it has the features. The rows `given` hand over their labels.

    Returns the result, and its row for each of the new place's.
    """
    old = pair[0]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        config, labelled, new = prepared(pair, flags, given)
    is_asked = "use_names" in flags or not old.by_sentence_encoder
    names = old.names if config.uses_names and is_asked else None
    start = starting_model(config, labelled)._replace(name_embeddings=names)
    return adapt(start, labelled, new, config), new.rows


def train(pair: Pair, flags: dict[str, Any], given: np.ndarray | None = None) -> dict[str, Any]:
    """Return what the benchmarks read of a run, in the order of the new place's rows."""
    result, rows = result_of(pair, flags, given)
    chosen, findings = result.chosen, result.findings
    found = {
        "scores": chosen.scores[rows],
        "estimate": chosen.estimate and chosen.estimate._asdict(),
        "novelty": None if chosen.novelty is None else chosen.novelty[rows],
        "features": chosen.features[rows].half(),
        "adapted": result.adapted.predictions[rows],
        "shift": findings.shift,
        "accept": list(findings.accept),
        "new classes": findings.has_new_classes,
        "disputed": rows.argsort()[list(findings.disputed)].tolist(),
        "signs": {name: signs._asdict() for name, signs in findings.signs.items()},
        "rivals": dict(findings.rivals),
        "fell back": result.falls_back,
    }
    if result.baseline is not None and result.verdict is not None:
        found |= {"verdict": result.verdict.outcome, "baseline": result.baseline.predictions[rows]}
    return found


def listing_of(place: Place) -> Listing:
    features, count = place.features, len(place.labels)
    contents = features if place.is_table else list(features.unbind(1))
    return Listing(list(range(count)), contents, [()] * count)


@cache
def method_digest(*, with_rule: bool) -> str:
    """Hash the code and the recipes that decide a run's result. Comments do not count."""
    package, digest = Path(wilds_icon.__file__).parent, hashlib.sha256()
    for part in ("adapting", "judging", "method", "training", "config"):
        for path in sorted((package / part).glob("*.*")):
            if path.suffix == ".py":
                digest.update(ast.dump(ast.parse(path.read_bytes())).encode())
            elif with_rule or path.name != "rule.json":
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


class Panel:
    """Keeps each finished run in WORK, under the version of the method that made it.

    Without `with_rule`, runs outlive a change of the rule, so only their signs may be read.
    """

    def __init__(self, data: Path, work: Path, *, with_rule: bool = True) -> None:
        self.data, self.work = data, work
        self.runs = work / "runs" / method_digest(with_rule=with_rule)

    def pair(self, shift: Shift, seed: int = 0) -> Pair:
        return load(shift, self.data, self.work, seed)

    def run(self, shift: Shift, method: str, seed: int) -> dict[str, Any]:
        flags = METHODS[method] | {"seed": seed}
        return self.kept(shift, f"{method}_{seed}", lambda: train(self.pair(shift, seed), flags))

    def kept(self, shift: Shift, name: str, compute: Callable[[], Any]) -> Any:
        path = self.runs / shift.name / f"{name}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as aside:
                torch.save(compute(), aside)
        return torch.load(path, weights_only=True)


def panel_parser(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("data", type=Path, metavar="DATA", help="see places_data.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    return parser


def right(classes: torch.Tensor, labels: np.ndarray, rows: Any = slice(None)) -> float:
    """Return the accuracy of these classes, in percent."""
    return 100 * float((classes.numpy() == labels)[rows].mean())


def accuracy(run: dict[str, Any], labels: np.ndarray, rows: Any = slice(None)) -> float:
    """Return the accuracy of the model that the user gets, in percent."""
    return right(run["scores"].argmax(1), labels, rows)

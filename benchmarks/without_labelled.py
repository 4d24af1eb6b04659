"""What `adapt` gains without the labelled data: on the panel, on foreign classifiers, and in turn.

Finished runs are kept in WORK and skipped. `--only` keeps the shifts with such a word in the name.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from markdown_tables import show, with_mean
from panel import KINDS
from places_data import BATCHES, Place, load_place
from runs import Panel, listing_of, panel_parser, prepared, result_of, right
from shifts import IMAGES_AND_TEXTS, Pair, Shift, halves
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from wilds_icon import api
from wilds_icon.adapting.again import adapt_again
from wilds_icon.adapting.result import Result, head_of
from wilds_icon.adapting.settings import resolve_adapt, without_labelled_data
from wilds_icon.data.samples import UNKNOWN
from wilds_icon.errors import DataWarning
from wilds_icon.modalities import modality_named
from wilds_icon.models.model import Model
from wilds_icon.outputs.predict import dataset_for

STEPS, DRIFT_ROWS = 30, 500
SENTIMENT, REVIEWS = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 500
SHOT_EPOCHS, SHOT_BATCH, SHOT_RATE, SHOT_LABEL_WEIGHT = 15, 64, 3e-5, 0.3


def again(
    model: Model, place: Place, seed: int, given: np.ndarray | None = None
) -> tuple[Result, np.ndarray]:
    """Do what `adapt` does with no `--source`. Return the result, and its row for each of these."""
    flags = without_labelled_data({"model": "run", "seed": seed})
    config = resolve_adapt(flags, modality_named(model.description["input"]))
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        new = dataset_for(model, listing_of(place), config, "auto")
    if given is not None:
        labels = np.full(len(new), UNKNOWN)
        labels[given] = place.labels[given]
        new = replace(new, labels=new.in_row_order(labels))
    return adapt_again(model, new, config)[0], new.rows


def accuracy_of(model: Model, place: Place) -> float:
    config = resolve_adapt({}, modality_named(model.description["input"]))
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        data = dataset_for(model, listing_of(place), config, "auto")
    rows = data.modality.inputs(data.contents, model.description)
    features = model[0](rows.batch(data.rows, ["plain"], np.zeros(len(data), int))[0])
    return right(head_of(model, features).outputs.argmax(1), place.labels)


def with_and_without(pair: Pair, seed: int) -> dict[str, Any]:
    """Adapt with the labelled data, and then adapt that run's baseline without it."""
    (old, new), (first, rows) = pair, result_of(pair, {"seed": seed})
    assert first.baseline is not None
    second, own_rows = again(first.baseline.model, new, seed)
    before, chosen = right(first.baseline.predictions[rows], new.labels), second.chosen
    accuracy = right(chosen.predictions[own_rows], new.labels)
    found = {
        "not adapting": before,
        "gain with": right(first.chosen.predictions[rows], new.labels) - before,
        "gain without": accuracy - before,
        "old place": accuracy_of(chosen.model, old) - accuracy_of(first.baseline.model, old),
        "has a number": 100 * (chosen.estimate is not None),
    }
    if (estimate := chosen.estimate) is not None:
        found["error"] = abs(100 * estimate.accuracy - accuracy)
        found["held"] = 100 * (estimate.low <= accuracy / 100 <= estimate.high)
    return found


def panel_tables(panel: Panel, shifts: Sequence[Shift], seeds: Sequence[int]) -> None:
    def row(shift: Shift, seed: int) -> dict[str, Any]:
        run = partial(with_and_without, panel.pair(shift, seed), seed)
        kind = next(name for name, some in KINDS.items() if shift in some)
        part = f"{kind}, {'held out' if shift.is_held_out else 'tuning'}"
        return {"shift": shift.name, "part": part} | panel.kept(shift, f"without_{seed}", run)

    def summed_up(runs: pd.DataFrame) -> pd.Series:
        means, gains = runs.mean(numeric_only=True), runs.groupby("shift")["gain without"].mean()
        kept = 100 * means["gain without"] / means["gain with"]
        worst = {
            "worst": gains.min(),
            "worst with": runs.groupby("shift")["gain with"].mean().min(),
        }
        return pd.Series({"shifts": len(gains), **means, "share kept": kept, **worst})

    runs = pd.DataFrame([row(shift, seed) for shift in shifts for seed in seeds])
    gains = ["not adapting", "gain with", "gain without", "old place"]
    show("Each shift", runs.groupby("shift", sort=False)[gains].mean())
    parts = {part: summed_up(some) for part, some in runs.groupby("part", sort=False)}
    show("The panel", pd.DataFrame(parts | {"all": summed_up(runs)}).T.dropna(axis=1))


def one_class(old: Place, new: Place) -> Pair:
    return old, new.only(new.labels == 1)


def one_class_and_no_shift(old: Place, new: Place) -> Pair:
    return one_class(*halves(old, new))


FOREIGN = [
    *IMAGES_AND_TEXTS,
    *(Shift(*pair, one_class) for pair in (("kitchen", "books"), ("mnist", "usps"))),
    Shift("scale1", "scale2", one_class),
    *(Shift(place, place, one_class_and_no_shift) for place in ("books", "mnist")),
]


def foreign(pair: Pair, seed: int) -> dict[str, float]:
    """Fit a logistic regression on standardised features, and adapt it by its head alone."""
    old, new = pair
    features, rows = old.features[0], new.features[0]
    mean, spread = features.mean(0), features.std(0) + 1e-3
    fitted = LogisticRegression(C=0.02, max_iter=300).fit(
        ((features - mean) / spread).numpy(), old.labels
    )
    weight, bias = (torch.tensor(x).float() for x in (fitted.coef_, fitted.intercept_))
    if len(weight) == 1:
        weight, bias = (torch.cat([-x, x]) / 2 for x in (weight, bias))
    head = nn.Linear(*reversed(weight.shape))
    head.load_state_dict({"weight": weight / spread, "bias": bias - weight @ (mean / spread)})
    about = {"input": prepared(pair, {})[1].modality.name, "classes": [*map(str, range(len(bias)))]}
    return beside_baselines(Model(nn.Identity(), nn.Identity(), head, about).eval(), new, seed) | {
        "statistics": right(
            ((rows - rows.mean(0)) / (rows.std(0) + 1e-3) @ weight.T + bias).argmax(1), new.labels
        ),
        "SHOT": right(shot((rows - mean) / spread, weight, bias, seed), new.labels),
    }


def beside_baselines(model: Model, place: Place, seed: int) -> dict[str, float]:
    result, rows = again(model, place, seed)
    ours = right(result.chosen.predictions[rows], place.labels)
    return {"not adapting": accuracy_of(model, place), "ours": ours}


def shot(features: Tensor, weight: Tensor, bias: Tensor, seed: int) -> Tensor:
    """Train a linear layer before the fixed head by SHOT's objective (Liang et al., 2020)."""
    torch.manual_seed(seed)
    layer = nn.Linear(features.shape[1], features.shape[1])
    layer.load_state_dict({"weight": torch.eye(features.shape[1]), "bias": 0 * layer.bias})
    optimizer = torch.optim.SGD(layer.parameters(), SHOT_RATE, momentum=0.9)
    for _ in range(SHOT_EPOCHS):
        with torch.no_grad():
            moved = layer(features)
            members, directions = (moved @ weight.T + bias).softmax(1), normalize(moved)
            for _ in range(2):
                labels = (directions @ normalize(members.T @ directions).T).argmax(1)
                members = one_hot(labels, len(bias)).float()
        for rows in torch.randperm(len(features)).split(SHOT_BATCH):
            logits = layer(features[rows]) @ weight.T + bias
            each = logits.softmax(1) + 1e-6
            loss = torch.special.entr(each).sum(1).mean() - torch.special.entr(each.mean(0)).sum()
            (loss + SHOT_LABEL_WEIGHT * cross_entropy(logits, labels[rows])).backward()
            optimizer.step()
            optimizer.zero_grad()
    return (layer(features) @ weight.T + bias).argmax(1)


def foreign_tables(panel: Panel, shifts: Sequence[Shift], seeds: Sequence[int]) -> None:
    rows = []
    for shift in shifts:
        changes = shift.change and shift.change.__name__
        kind = "no shift" if shift.source == shift.target else "shift"
        kind = "one class" if changes and changes.startswith("one_class") else kind
        part = f"{kind}, {'held out' if shift.is_held_out else 'tuning'}"
        for seed in seeds:
            run = panel.kept(shift, f"foreign_{seed}", partial(foreign, panel.pair(shift), seed))
            gains = {x: run[x] - run["not adapting"] for x in ("ours", "SHOT", "statistics")}
            rows.append({"shift": shift.name, "part": part} | run | gains)
    each = pd.DataFrame(rows).groupby(["part", "shift"], sort=False).mean()
    show("Foreign classifiers: the gain on each shift", each.droplevel("part"))
    table = each.drop(columns="not adapting").groupby("part").agg(["mean", "min"])
    table.columns = table.columns.map(", ".join)
    show("Foreign classifiers", table.assign(shifts=each.groupby("part").size()))


def sentiment_table(panel: Panel) -> None:
    """Adapt a real classifier of film reviews to other reviews, as a user would."""
    rows = {}
    for name in ("books", "kitchen"):
        reviews = pd.read_csv(panel.data / "reviews" / f"{name}.csv.gz")
        reviews, folder = reviews.sample(REVIEWS, random_state=0), panel.runs / f"sentiment_{name}"
        found = api.adapt(None, reviews, folder, model=SENTIMENT, max_token_length=128, resume=True)
        scores = {"not adapting": found["source_only"], "ours": found}
        rows[name] = {key: 100 * x["metrics"]["target"]["acc_avg"] for key, x in scores.items()}
    show(SENTIMENT, pd.DataFrame(rows).T)


def slow_drift(place: Place, seed: int) -> Iterator[Place]:
    """Each column's gain and offset grow by a step at a time, to about twice its spread."""
    rng, numbers = np.random.default_rng(seed), place.features.select_dtypes("number")
    gain, offset = rng.uniform(-1, 1, (2, numbers.shape[1]))
    for step in range(1, STEPS + 1):
        some, far = place.only(rng.permutation(len(place.labels))[:DRIFT_ROWS]), step / STEPS
        moved = some.features[numbers.columns] * np.exp(gain * far / 2)
        moved += 2 * far * offset * numbers.std()
        yield some._replace(features=some.features.assign(**moved))


def in_turn(old: Place, months: Sequence[Place], seed: int) -> pd.DataFrame:
    """Adapt each month's model to the next. The first is trained on the old place alone."""
    result, _ = result_of((old, months[0]), {"seed": seed, "algorithm": "ERM"})
    first = model = result.chosen.model
    rows = []
    for month in months:
        model = again(model, month, seed)[0].chosen.model
        rows.append(
            {"first model": accuracy_of(first, month), "each time": accuracy_of(model, month)}
        )
    table = pd.DataFrame(rows, range(1, len(rows) + 1))
    table["last model"] = [accuracy_of(model, month) for month in months]
    return table.assign(gain=table["each time"] - table["first model"])


def sequence_tables(panel: Panel, seeds: Sequence[int]) -> None:
    first, *later = (load_place(name, panel.data, panel.work) for name in BATCHES)
    gas = sum(in_turn(first, later, seed) for seed in seeds) / len(seeds)
    show("The gas batches in turn", with_mean(gas.set_axis(BATCHES[1:])))
    rows = {}
    for name in ("white", "batch3"):
        old, rest = halves(*[load_place(name, panel.data, panel.work)] * 2)
        runs = pd.concat(in_turn(old, [*slow_drift(rest, seed)], seed) for seed in seeds)
        rows[name] = {**runs.mean(), "least gain": runs["gain"].min()}
    show(f"{STEPS} steps of a slow drift", pd.DataFrame(rows).T)


def main() -> None:
    parser, parts = panel_parser(__doc__), ["panel", "foreign", "sentiment", "sequences"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD")
    given = parser.parse_args()
    panel = Panel(given.data, given.work)

    def chosen(shifts: Sequence[Shift]) -> list[Shift]:
        return [x for x in shifts if any(word in x.name for word in given.only)]

    if "panel" in given.parts:
        panel_tables(panel, chosen([x for kind in KINDS.values() for x in kind]), given.seeds)
    if "foreign" in given.parts:
        foreign_tables(panel, chosen(FOREIGN), given.seeds)
    if "sentiment" in given.parts:
        sentiment_table(panel)
    if "sequences" in given.parts:
        sequence_tables(panel, given.seeds)


if __name__ == "__main__":
    main()

"""How often `monitor`'s alarm is right on the streams, and its estimate beside NannyML's CBPE.

A batch's loss is the model's accuracy on all the streamed rows of its place, less that on the
batch. An adapted model has two places, and the one that the batch is nearest counts.
 `--fit` prints the weights for judging/alarm.py, from the tuning data sets alone.
"""

import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from markdown_tables import show
from runs import panel_parser
from scipy.optimize import least_squares
from streams import STREAMS, Batch, Streamer

from wilds_icon.judging.alarm import (
    WEIGHTS,
    Checker,
    Signs,
    alarm_by_labels,
    as_read,
    loss_of,
    measured_error,
)

MUCH, LITTLE = 0.1, 0.02
FEW_LABELS = (30, 50, 100)


@torch.no_grad()
def measure(streamer: Streamer, seeds: list[int], *, fit: bool) -> tuple[list[dict], pd.DataFrame]:
    """Check a stream's batches. Also return their probabilities, and the place's as batch -1."""
    model, stream, checker = streamer.model, streamer.stream, Checker(streamer.model)
    rows, answers = [], []

    def answered(batch: Batch, number: int) -> np.ndarray:
        scores = model.scores(model.head(batch.features).outputs).numpy()
        answers.append(
            pd.DataFrame(scores).add_prefix("p").assign(label=batch.labels, batch=number)
        )
        return scores.argmax(1)

    own, old = (streamer.batch("", x) for x in (streamer.own, streamer.places[stream.source]))
    usual, at_source = ((answered(x, n) == x.labels).mean() for x, n in ((own, -1), (old, -2)))
    for batch in (x for seed in seeds for x in streamer.batches(seed)):
        found = answered(batch, len(rows))
        accuracy = (found == batch.labels).mean()
        name, shift, _ = checker.parts(batch.features, batch.cells)[0]
        reference = at_source if name == "source" else usual
        row = {"stream": stream.name, "data set": stream.data_set, "kind": batch.kind}
        row |= {"batch": len(rows), "held out": stream.is_held_out, "model": checker.kind}
        row |= {"accuracy": accuracy, "usual": reference, "loss": reference - accuracy}
        if fit:
            signs = checker.signs(name, shift)
            rows.append(row | as_read(signs, shift)._asdict())
            continue
        check = checker.check(batch.features, batch.cells)
        row |= {"alarm": check.alarm, "cause": check.cause}
        if error := check.error(model.task, len(model.classes)):
            row |= dict(zip(("estimate", "high", "low"), 1 - np.array(error), strict=True))
        for count in FEW_LABELS if check.expected else ():
            drawn = np.random.default_rng(len(rows)).permutation(len(found))[:count]
            error = measured_error(found[drawn], batch.labels[drawn], model.task)
            told = alarm_by_labels(error, check.expected, model.task)
            row[f"{count} labels"] = check.alarm if told is None else told
        rows.append(row)
    return rows, pd.concat(answers)


def fitted(batches: pd.DataFrame, signs: list[str]) -> dict[str, float]:
    def misses(weights: np.ndarray) -> np.ndarray:
        return loss_of(batches[signs].to_numpy(), weights) - batches.loss.to_numpy()

    found = least_squares(misses, [0.3] * len(signs), bounds=(0, 9), loss="soft_l1", f_scale=0.03)
    return dict(zip(signs, found.x.round(2).tolist(), strict=True))


def rates(batches: pd.DataFrame, alarms: list[str]) -> pd.Series:
    much, little = batches[batches.loss > MUCH], batches[batches.loss < LITTLE]
    found = {"lost over 10": len(much), "lost under 2": len(little)}
    for name in alarms:
        caught, false = (100 * x[name].fillna(x.alarm).astype(float).mean() for x in (much, little))
        found |= {f"{name}: caught": caught, f"{name}: false": false}
    return pd.Series(found)


def errors(batches: pd.DataFrame, estimates: list[str]) -> pd.Series:
    known = batches.dropna(subset=estimates)
    found = {"batches": len(batches), "with an estimate": len(known)}
    for name in estimates:
        off = 100 * (known[name] - known.accuracy).abs()
        found |= {
            f"{name}: off by": off.mean(),
            f"{name}: if it lost over 10": off[known.loss > MUCH].mean(),
        }
    found["in range"] = 100 * known.accuracy.between(known.low, known.high).mean()
    return pd.Series(found | {"width": 100 * (known.high - known.low).mean()})


def main() -> None:
    parser = panel_parser(__doc__)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--nannyml", type=Path, help="a Python that has nannyml, for cbpe.py")
    arguments = parser.parse_args()
    rows, folder = [], arguments.work / "monitor"
    for stream in (x for x in STREAMS if not (arguments.fit and x.is_held_out)):
        streamer = Streamer(stream, arguments.data, arguments.work)
        found, answers = measure(streamer, arguments.seeds, fit=arguments.fit)
        answers.to_parquet(folder / f"{stream.name}.parquet")
        rows += found
    batches = pd.DataFrame(rows)
    batches.to_csv(folder / ("signs.csv" if arguments.fit else "batches.csv"), index=False)
    if arguments.fit:
        for kind, own in batches.groupby("model"):
            print(kind, fitted(own, [x for x in Signs._fields if getattr(WEIGHTS[kind], x)]))
        return
    if arguments.nannyml:
        subprocess.run([arguments.nannyml, Path(__file__).with_name("cbpe.py"), folder], check=True)
        batches = batches.merge(pd.read_csv(folder / "cbpe.csv"), "left")
        batches["CBPE 5 under"] = batches.usual - batches.CBPE > 0.05
    report(batches)


def report(batches: pd.DataFrame) -> None:
    has_peer = "CBPE" in batches
    part = np.where(batches["held out"], "held out", "tuning")
    # Between its periods, what the electricity's labels mean changes.
    meaning = (batches["data set"] == "electricity") & batches.kind.str.contains("another place")
    batches = batches.assign(part=np.where(meaning, "electricity's other periods", part))
    alarms = ["alarm", *["CBPE alert", "CBPE 5 under"] * has_peer]
    by_inputs, labelled = batches[~meaning], [f"{count} labels" for count in FEW_LABELS]
    show("Alarms, in percent", batches.groupby("part").apply(rates, alarms))
    show("With a few labels", batches.groupby("part").apply(rates, labelled))
    show("Estimates", batches.groupby("part").apply(errors, ["estimate", *["CBPE"] * has_peer]))
    for key in ("data set", "kind"):
        show(f"Alarms by {key}", by_inputs.groupby(["part", key]).apply(rates, alarms[:2]))


if __name__ == "__main__":
    main()

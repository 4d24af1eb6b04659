"""How well one saved model serves both places of each shift, without being told the place.

A quarter of each domain is kept out of the run, and scored. --families chooses among the shifts.
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from markdown_tables import show, with_mean
from places_data import DATA_SETS, Place
from runs import Panel, listing_of, panel_parser, prepared
from shifts import IMAGES_AND_TEXTS, REAL_TABLES, Pair

from wilds_icon.adapting.adapt import adapt
from wilds_icon.adapting.starting_model import starting_model
from wilds_icon.config.reading import ReadOptions
from wilds_icon.errors import DataWarning
from wilds_icon.modalities import modality_named
from wilds_icon.models.model import Model
from wilds_icon.outputs.export import save_onnx
from wilds_icon.outputs.predict import compute_outputs


def scored(model: Model, domain: Place, told: str) -> tuple[float, bool]:
    """Return the accuracy in percent, and whether the data was called unlike any place."""
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
        scores = compute_outputs(
            model.for_domain(told), listing_of(domain), ReadOptions(), domain=told
        ).scores
    warned = any("like no place" in str(each.message) for each in caught)
    return 100 * float((scores.argmax(1) == domain.labels).mean()), warned


def onnx_accuracy(model: Model, path: Path, domain: Place) -> float:
    if isinstance(domain.features, pd.DataFrame):
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            cells = domain.features, model.description, ReadOptions(), "target", ""
            rows = np.stack(modality_named("table").convert(*cells))
    else:
        rows = domain.features[0].numpy()
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"rows": rows})
    return 100 * float((logits.argmax(1) == domain.labels).mean())


def one_shift(pair: Pair, seed: int) -> dict[str, float]:
    masks = [np.random.default_rng(seed).random(len(it.labels)) < 0.25 for it in pair]
    masks[0][np.unique(pair[0].labels, return_index=True)[1]] = False  # each class is learnt
    seen, unseen = (
        tuple(it.only(mask == kept_out) for it, mask in zip(pair, masks, strict=True))
        for kept_out in (False, True)
    )
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        config, *data = prepared(seen, {"seed": seed})
    model = adapt(starting_model(config, data[0]), *data, config).chosen.model
    row, (old, new) = {}, unseen
    row["old"], old_warned = scored(model, old, "auto")
    row["old, told"], row["old, as new"] = (scored(model, old, x)[0] for x in ("source", "target"))
    row["new"], new_warned = scored(model, new, "auto")
    row["new, told"] = scored(model, new, "target")[0]
    row["false alarms"] = 50 * (old_warned + new_warned)
    with tempfile.TemporaryDirectory() as folder:
        save_onnx(model, path := Path(folder, "model.onnx"))
        row["old, ONNX"], row["new, ONNX"] = (onnx_accuracy(model, path, x) for x in unseen)
    return row


def main() -> None:
    parser = panel_parser(__doc__)
    families = sorted(set(DATA_SETS.values()))
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    given = parser.parse_args()
    panel, rows = Panel(given.data, given.work), {}
    for shift in (*IMAGES_AND_TEXTS, *REAL_TABLES):
        if shift.data_set in given.families:
            runs = [
                panel.kept(shift, f"places_{seed}", partial(one_shift, panel.pair(shift), seed))
                for seed in given.seeds
            ]
            rows[shift.name] = pd.DataFrame(runs).mean()
    show("Accuracy on samples that the run never saw", with_mean(pd.DataFrame(rows).T))


if __name__ == "__main__":
    main()

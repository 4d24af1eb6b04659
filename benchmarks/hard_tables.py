"""Ordinary tables on which adapting can do harm, and some on which it must go on helping.

Each case returns the labelled table and the new one, whose `label` is there only to score. The wine
and the irises are real data; the rest is made up.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris

Tables = tuple[pd.DataFrame, pd.DataFrame]


def patients(rng: np.random.Generator, rows: int, age: float) -> pd.DataFrame:
    table = pd.DataFrame(rng.normal(size=(rows, 6)), columns=list("abcdef")).assign(
        age=rng.normal(age, 8, rows)
    )
    risk = 1 / (1 + np.exp(-((table["age"] - 55) / 5 + table["a"])))
    return table.assign(label=np.where(rng.random(rows) < risk, "sick", "well"))


def parts(rng: np.random.Generator, rows: int, faulty: float = 0.5) -> pd.DataFrame:
    is_faulty = rng.random(rows) < faulty
    values = rng.normal(size=(rows, 10))
    values[:, :5] += np.where(is_faulty, 0.5, -0.5)[:, None]
    return pd.DataFrame(values).add_prefix("x").assign(label=np.where(is_faulty, "faulty", "good"))


def older_patients(seed: int) -> Tables:
    """The people differ, and age means what it meant. Aligning it away calls the sick well."""
    rng = np.random.default_rng(seed)
    return patients(rng, 2000, 50), patients(rng, 1000, 70)


def age_in_months(seed: int) -> Tables:
    """The people are the same, and the unit differs. Here aligning is right."""
    rng = np.random.default_rng(seed)
    source, target = patients(rng, 2000, 50), patients(rng, 1000, 50)
    return source, target.assign(age=12 * target["age"])


def age_with_an_offset(seed: int) -> Tables:
    """The same inputs as `older_patients`, and the opposite answers. Only labels tell the two."""
    rng = np.random.default_rng(seed)
    source, target = patients(rng, 2000, 50), patients(rng, 1000, 50)
    return source, target.assign(age=target["age"] + 20)


def stronger_wine(seed: int, data: Path) -> Tables:
    white = (
        pd.read_csv(data / "tables" / "wine.csv.gz")
        .query("colour == 'white'")
        .sample(frac=1, random_state=seed)
    )
    white = white.assign(label=np.where(white["quality"] >= 6, "good", "poor")).drop(
        columns=["quality", "colour"]
    )
    return white.query("alcohol < 11"), white.query("alcohol >= 11.5")


def two_places(seed: int) -> Tables:
    """Half of the new rows come from the old machine, and half from one that reads 5 too high."""
    rng = np.random.default_rng(seed)
    source, target = parts(rng, 2000), parts(rng, 1000)
    target.iloc[::2, :10] += 5
    return source, target


def rare_class(seed: int) -> Tables:
    """Nothing has shifted, and 3% are faulty. Score the recall and the AUC, not the accuracy."""
    rng = np.random.default_rng(seed)
    return parts(rng, 2000, 0.03), parts(rng, 2000, 0.03)


def one_class(seed: int) -> Tables:
    """A batch that happens to hold one class."""
    iris = (
        load_iris(as_frame=True)
        .frame.rename(columns={"target": "label"})
        .sample(frac=1, random_state=seed)
    )
    return iris[:75], iris[75:].query("label == 1")


def empty_columns(seed: int) -> Tables:
    """Four of the five sensors that matter stopped reporting."""
    rng = np.random.default_rng(seed)
    return parts(rng, 2000), parts(rng, 1000).assign(x0=np.nan, x1=np.nan, x2=np.nan, x3=np.nan)


def renamed_categories(seed: int) -> Tables:
    """The one column that matters has other codes in the new place."""
    rng = np.random.default_rng(seed)

    def orders(rows: int, codes: list[str]) -> pd.DataFrame:
        kind = rng.integers(3, size=rows)
        label = np.where(rng.random(rows) < 0.9, kind, rng.integers(3, size=rows))
        return pd.DataFrame(
            {
                "code": np.array(codes)[kind],
                "weight": rng.normal(size=rows),
                "label": np.array(list("ABC"))[label],
            }
        )

    return orders(1500, ["air", "rail", "road"]), orders(600, ["T1", "T2", "T3"])


def row_numbers(seed: int) -> Tables:
    """Saved after `reset_index()`, from labelled data that is sorted by class."""
    rng = np.random.default_rng(seed)
    return parts(rng, 1000).sort_values("label", ignore_index=True).reset_index(), parts(
        rng, 1000
    ).reset_index()


def large_amounts(seed: int) -> Tables:
    """A regression on times in seconds since 1970, with no shift."""
    rng = np.random.default_rng(seed)
    tables = parts(rng, 1000), parts(rng, 500)
    return tuple(
        it.assign(label=1.7e9 + 50 * it["x0"] + rng.normal(0, 10, len(it))) for it in tables
    )

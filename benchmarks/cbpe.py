"""Runs NannyML's CBPE on the probabilities that alarms.py has saved, in a Python of its own.

Its reference is all the streamed rows of the model's place, with their labels.
"""

import os
import sys
import warnings
from pathlib import Path

import pandas as pd

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"  # or it reports each call to its makers
CHUNK_ROWS, START = 50, pd.Timestamp("2020-01-01")


def estimates(answers: pd.DataFrame) -> pd.DataFrame:
    """Each batch is one day. The reference's days, which set the alert, are as large as a batch."""
    import nannyml

    reference, analysis = answers[answers.batch == -1], answers[answers.batch >= 0]
    classes = sorted(reference.label.unique())
    names = {number: f"p{number}" for number in classes}
    count = max(len(reference) // max(analysis.groupby("batch").size().min(), CHUNK_ROWS), 3)

    def prepared(rows: pd.DataFrame, days: object) -> pd.DataFrame:
        found = rows[list(names.values())].idxmax(axis=1).str[1:].astype(int)
        rows = rows.assign(prediction=found, day=START + pd.to_timedelta(days, "D"))
        return rows.reset_index(drop=True)

    reference = reference.sample(frac=1, random_state=0).reset_index(drop=True)
    estimator = nannyml.CBPE(
        metrics=["accuracy"],
        y_pred_proba="p1" if len(classes) == 2 else names,
        y_pred="prediction",
        y_true="label",
        problem_type=f"classification_{'binary' if len(classes) == 2 else 'multiclass'}",
        timestamp_column_name="day",
        chunk_period="D",
    ).fit(prepared(reference, reference.index % count - count))
    analysis = analysis.drop(columns="label").reset_index(drop=True)
    result = estimator.estimate(prepared(analysis, analysis.batch))
    found = result.filter(period="analysis").to_df()["accuracy"]
    alert = found.value < found.lower_threshold.astype(float)
    return pd.DataFrame({"batch": range(len(found)), "CBPE": found.value, "CBPE alert": alert})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with warnings.catch_warnings(action="ignore"):
        tables = [
            estimates(pd.read_parquet(x)).assign(stream=x.stem) for x in folder.glob("*.parquet")
        ]
    pd.concat(tables).to_csv(folder / "cbpe.csv", index=False)

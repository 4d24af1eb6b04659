"""The time and the memory of `wilds-icon monitor` on many rows by 30 columns, in 50 batches.

Each figure is of a whole command, in a process of its own. WORK keeps the tables and the run.
"""

import os
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from markdown_tables import show

BATCHES, COLUMNS = 50, 30


def table(rows: int, week: int) -> pd.DataFrame:
    """Three classes that need trees. A third of the columns drift with the weeks."""
    cells = np.random.default_rng(week).normal(size=(rows, COLUMNS))
    labels = np.digitize(cells[:, :4].sum(1) + 2 * cells[:, 4] * cells[:, 5], [-1, 1])
    cells[:, ::3] += week / BATCHES
    return pd.DataFrame(cells.round(4)).add_prefix("x").assign(label=labels)


def timed(*words: object) -> dict[str, float]:
    start, command = time.perf_counter(), [sys.executable, "-m", "wilds_icon", *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = {
        "seconds": time.perf_counter() - start,
        "CPU seconds": usage.ru_utime + usage.ru_stime,
    }
    return seconds | {"MB": usage.ru_maxrss / 1024}


def write_tables(folder: Path, rows: int) -> None:
    """Write a file for each week, and one table of all with their dates. Neither has labels."""
    folder.mkdir(parents=True)
    with (folder / "all.csv").open("wb") as whole:
        for week in range(BATCHES):
            cells = table(rows // BATCHES, week + 1).drop(columns="label")
            pyarrow.csv.write_csv(pa.Table.from_pandas(cells), folder / f"week{week}.csv")
            cells["day"] = f"{np.datetime64('2024-01-01') + 7 * week} 12:30:00"
            options = pyarrow.csv.WriteOptions(include_header=week == 0)
            pyarrow.csv.write_csv(pa.Table.from_pandas(cells), whole, options)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    work, found = arguments.work / "monitor_speed", {}
    run, out = work / "run", work / "out"
    if not (run / "summary.json").exists():
        work.mkdir(parents=True, exist_ok=True)
        table(5000, 0).to_csv(work / "old.csv", index=False)
        table(2000, 10).to_csv(work / "new.csv", index=False)
        timed("adapt", "--source", work / "old.csv", "--target", work / "new.csv", "--log_dir", run)
    for rows in arguments.rows:
        if not (folder := work / str(rows)).exists():
            write_tables(folder, rows)
        for name, given in {
            "50 files": sorted(folder.glob("week*.csv")),
            "one table": [folder / "all.csv", "--time_column", "day", "--every", "week"],
        }.items():
            shutil.rmtree(out, ignore_errors=True)
            found[f"{rows:,}", name] = timed("monitor", run, *given, "--out", out)
            assert pd.read_csv(out / "history.csv").rows.sum() == rows
    show("monitor", pd.DataFrame(found).T.rename_axis(["rows", "given as"]))


if __name__ == "__main__":
    main()

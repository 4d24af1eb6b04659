"""`wilds-icon submit`: from finished sweeps to the leaderboard's folder and archive."""

from argparse import ArgumentParser
from pathlib import Path

from wilds_icon.wilds.replicates import find_runs


def add_submit_flags(parser: ArgumentParser) -> None:
    parser.add_argument("sweeps", nargs="+", type=Path, metavar="LOG_DIR", help="a sweep's folder")
    parser.add_argument("--out", required=True, type=Path, help="writes OUT/DATASET and OUT.tar.gz")
    parser.add_argument("--root_dir", help="the folder that holds the data; default: the runs'")
    parser.add_argument("--overwrite", action="store_true", help="replace another sweep's files")


def submit(sweeps: list[Path], out: Path, root_dir: str | None, overwrite: bool) -> None:
    runs = find_runs(sweeps)  # a wrong folder is refused before torch is imported
    from wilds_icon.wilds import submission

    entries = submission.collect(runs, root_dir)
    archive = submission.write(entries, out, overwrite=overwrite)
    print("\n\n".join(map(submission.describe, entries)))
    print(f"The submission is in {out}, and packed as {archive}.")

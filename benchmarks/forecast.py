"""Sets the forecast of `train --trial` beside the time of the run itself, on stand-ins.

Other flags go on to `train`. Run it on an idle machine.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from stand_ins import STAND_INS, root_of


def timed(command: list[str]) -> tuple[str, float]:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, metavar="DATA", help="see stand_ins.py")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--stand_ins", nargs="+", choices=STAND_INS, default=["uci", "scale3"])
    arguments, flags = parser.parse_known_args()
    print("| Stand-in | The trial took | Forecast | The run took | Ratio |\n|---|---|---|---|---|")
    for name in arguments.stand_ins:
        stand_in, root = STAND_INS[name], root_of(name, arguments.data, arguments.work)
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "wilds_icon", "train", "--algorithm", "ICON"]
            command += ["-d", stand_in.dataset, "--root_dir", str(root), "--log_dir", folder]
            command += [*stand_in.flags.split(), *flags]
            (report, trial), (_, run) = timed([*command, "--trial"]), timed(command)
        forecast = pd.Timedelta(re.findall(r"in all +(.+)", report)[0]).total_seconds()
        print(f"| {name} | {trial:.0f} s | {forecast:.0f} s | {run:.0f} s | {forecast / run:.2f} |")


if __name__ == "__main__":
    main()

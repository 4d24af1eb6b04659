#!/usr/bin/env python3
"""WILDS' run_expt.py with ICON added: the same as `wilds-icon train`."""

import sys

from wilds_icon.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

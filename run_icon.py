#!/usr/bin/env python3
"""Office-Home, VisDA and Office-31, with the authors' flags: the same as `wilds-icon classic`."""

import sys

from wilds_icon.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["classic", *sys.argv[1:]]))

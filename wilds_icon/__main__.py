"""`python -m wilds_icon`, the same as `wilds-icon`."""

import sys

from wilds_icon.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

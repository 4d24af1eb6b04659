"""ICON inside your own `examples/run_expt.py`. patches/register_icon.patch adds the call."""

import sys
from pathlib import Path

from wilds_icon.cli.main import main
from wilds_icon.wilds.plugin.checkout import Checkout, debuggers_optional


def register_icon(module_name: str, script: str) -> None:
    """Give a checkout's run_expt.py `--algorithm ICON`, and make it start on today's libraries.

    Call it before the script's other imports, as `register_icon(__name__, __file__)`. Where the
    script is the program, this runs its `main()` as `wilds-icon train --wilds_dir` does, and exits
    with that status. Where the script is only imported, this repairs the checkout and returns.
    """
    examples = Path(script).resolve().parent
    if module_name == "__main__":
        sys.exit(main(["train", f"--wilds_dir={examples}", *sys.argv[1:]]))
    Checkout(examples, "register_icon").activate()
    with debuggers_optional():
        from wilds_icon.wilds.repairs import repair_examples

        repair_examples()

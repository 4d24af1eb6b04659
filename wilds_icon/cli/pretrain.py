"""`wilds-icon pretrain`: SwAV on S and T."""

import json
import os
import sys
from argparse import ArgumentParser
from importlib.util import find_spec
from typing import Any

from wilds_icon.cli.flags import add_options
from wilds_icon.errors import UserError
from wilds_icon.options import options
from wilds_icon.wilds.settings.train import TrainConfig
from wilds_icon.wilds.swav.config import SHARED, SwavConfig


def add_pretrain_flags(parser: ArgumentParser) -> None:
    shared = [item for item in options(TrainConfig) if item.name in SHARED]
    add_options(parser.add_argument_group("as for `train`"), shared)
    add_options(parser.add_argument_group("SwAV"), options(SwavConfig))


def pretrain(**flags: Any) -> None:
    if "dataset" not in flags:
        raise UserError("Give --dataset, as in: --dataset camelyon17")
    config = SwavConfig.from_flags({"progress_bar": sys.stderr.isatty(), **flags})
    if config.run.dry_run:
        print(json.dumps(config.to_flags(), indent=2))
        return
    if find_spec("lightly") is None:
        raise UserError("SwAV needs lightly. Run `pip install lightly`, the extra `swav`.")
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or older versions ask their makers' server
    from wilds_icon.runtime.processes import print_once
    from wilds_icon.wilds.swav.pretrain import run_swav

    print_once(f"To start from it, give --pretrained_model_path {run_swav(config)}")

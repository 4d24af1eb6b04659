"""The commands for WILDS' data sets: `train`, `sweep`, `submit`, `pretrain` and `recipes`.

Torch is imported only once the flags have been resolved, so help and mistakes come at once.
"""

import gc
import json
import logging
import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, Literal

from wilds_icon.cli.flags import (
    KeyValues,
    Parser,
    add_flag,
    add_method_flags,
    add_options,
    add_run_flags,
    describe_defaults,
)
from wilds_icon.config.recipes import command_recipe, describe_sources, merge
from wilds_icon.errors import UserError, missing_checkpoint, suggestion
from wilds_icon.method.config import IconConfig
from wilds_icon.options import options
from wilds_icon.wilds import submission
from wilds_icon.wilds.host import Host, values_to_resume
from wilds_icon.wilds.settings.limits import idle_flags
from wilds_icon.wilds.settings.resolve import (
    canonical,
    dataset_recipes,
    names_other_model,
    notices,
    recipe_layers,
    resolve,
)
from wilds_icon.wilds.settings.swav import SHARED, SwavConfig, published_settings
from wilds_icon.wilds.settings.train import ALIASES, TrainConfig, uses_objective
from wilds_icon.wilds.sweep import Sweep, check_sweep

# WILDS' flags that we read but have no field for. WILDS' loop passes them on to the checkout.
WILDS_FLAGS: dict[str, Any] = {
    "loss_function": str,
    "loss_kwargs": dict[str, Any],
    "algo_log_metric": str,
    "process_outputs_function": str,
    "process_pseudolabels_function": str,
    "eval_loader": Literal["standard"],
    "unlabeled_n_groups_per_batch": int,
    "noisystudent_add_dropout": bool,
    "no_group_logging": bool,
    "use_unlabeled_y": bool,
    "use_wandb": bool,
    "wandb_kwargs": dict[str, Any],
    "wandb_api_key_path": str,
}
MAIN_TRAIN_FLAGS = (
    "dataset", "algorithm", "root_dir", "download", "log_dir", "recipe", "unlabeled_split", "model",
    "pretrained_model_path", "teacher_model_path", "n_epochs", "batch_size", "lr", "seed", "device",
    "wilds_dir", "trial", "eval_only", "resume", "overwrite", "dry_run",
)  # fmt: skip
RECIPE_LEGEND = (
    "Sources: paper (the ICON paper), released (its authors' commands and code), wilds (WILDS "
    "2.0's defaults), published (later papers, which the manual names), ours.\nA term "
    "with no weight here is off. A flag beats any of these values."
)

logger = logging.getLogger(__name__)


def add_train_flags(parser: Parser) -> None:
    """Add `train`'s own flags, the method's, and those that only WILDS reads."""
    add_run_flags(parser, TrainConfig, MAIN_TRAIN_FLAGS)
    add_method_flags(parser)
    kinds: dict[str, Any] = {f"icon_{item.name}": item.type for item in options(IconConfig)}
    kinds["icon_self_training_weight"] = float
    wilds = parser.add_argument_group(
        "more of WILDS' flags", "In the WILDS loop, any flag not listed goes on to the checkout."
    )
    for alias, name in ALIASES.items():
        add_flag(wilds, alias, kinds[name], f"the same as --{name}")
    for name, kind in WILDS_FLAGS.items():
        add_flag(wilds, name, kind, "as in WILDS")


def _train_parser() -> Parser:
    parser = Parser(prog="wilds-icon train")
    add_train_flags(parser)
    return parser


def flag_names() -> Sequence[str]:
    return [name for action in _train_parser()._actions for name in action.option_strings]


def train_defaults() -> dict[str, str]:
    cases = {name: resolve({"algorithm": "ICON", "dataset": name}) for name in dataset_recipes()}
    flags = {name: config.to_flags() for name, config in cases.items()}
    return describe_defaults(flags, "algorithm", "dataset")


def train(given: Mapping[str, Any], extras: Sequence[str]) -> None:
    """Run `train`. `given` are the flags that we parsed, and `extras` the words that we did not."""
    host = _host(given, extras)
    if missing := [f"--{name}" for name in ("algorithm", "dataset") if name not in given]:
        raise UserError(f"Give {' and '.join(missing)}, as in: --algorithm ICON --dataset digits")
    flags = host.flags(given)
    ours = uses_objective(flags["algorithm"], flags["loop"])
    recipe_suffices = ours and not extras and flags["dataset"] in dataset_recipes()
    recipe_suffices &= host.checkout is None or not names_other_model(flags)  # a fork may have it
    configure = resolve if flags.get("dry_run") and recipe_suffices else host.configure
    chosen = frozenset(canonical(flags))
    if flags.get("resume"):
        flags |= values_to_resume(flags, configure)
    config = replace(configure(flags), given=chosen)

    if ours and not config.eval_only:
        for notice in notices(flags, config):
            logger.info("Note: %s", notice)
    if idle := idle_flags(given, config):
        logger.info("Note: in this run, %s will have no effect.", ", ".join(idle))
    if config.dry_run:
        print(json.dumps(config.to_flags(), indent=2, default=str))
        if ours:
            layers = recipe_layers(flags, config.to_flags())
            logger.info("%s", describe_sources(layers, canonical(given)))
        return

    _require_weights(config)
    with _fast_imports():
        loop = host.loop
        from wilds_icon.wilds.train.stages import run_stages
        from wilds_icon.wilds.train.trial import run_trial

    (run_trial if config.trial else run_stages)(loop, flags, config)


def _host(given: Mapping[str, Any], extras: Sequence[str]) -> Host:
    """Choose the loop. The built-in one refuses the words that we could not parse."""
    host = Host(given, extras)
    if host.checkout is not None or not extras:
        return host
    names = [word.split("=")[0] for word in extras if word.startswith("--")]
    if not names:
        raise UserError(f"No flag takes the words: {' '.join(extras)}")
    raise UserError(
        f"The built-in loop cannot honour {', '.join(names)}.{suggestion(names[0], flag_names())} "
        f"Flags that only WILDS or a fork has need its loop: give --wilds_dir."
    )


def _require_weights(config: TrainConfig) -> None:
    """Refuse a mistyped path of weights at once. What the file holds is checked later."""
    if config.icon is not None and not (config.resume or config.eval_only):
        teacher = config.teacher_model_path if config.needs_teacher else None
        for path in (config.pretrained_model_path, teacher):
            if path is not None and not Path(path).exists():
                raise missing_checkpoint(path)


@contextmanager
def _fast_imports() -> Iterator[None]:
    """Pause the garbage collector during the first heavy imports, which it would slow down."""
    is_first = "torch" not in sys.modules and gc.isenabled()
    if is_first:
        gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
            gc.enable()


def add_sweep_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-d", "--dataset", required=True)
    parser.add_argument("--log_dir", required=True, help="gets a folder for each replicate")
    parser.add_argument("--algorithm", default="ICON")
    parser.add_argument(
        "--search", type=int, metavar="N", help="instead, try N settings and choose one on `val`"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpus", type=int, nargs="+", metavar="N", help="one run on each at a time")
    where.add_argument(
        "--slurm",
        action=KeyValues,
        nargs="*",
        metavar="KEY=VALUE",
        help="one Slurm job for each replicate, with these of submitit's parameters",
    )


def sweep(
    words: Sequence[str],
    dataset: str,
    log_dir: str,
    algorithm: str,
    gpus: list[int] | None,
    slurm: dict[str, Any] | None,
    search: int | None = None,
) -> bool:
    """Run a sweep, and return whether every replicate finished. `words` go on to `train`."""
    parser = _train_parser()

    def parse(words: Sequence[str]) -> dict[str, Any]:
        return vars(parser.parse_known_args(words)[0])

    words = ["-d", dataset, "--algorithm", algorithm, *words]
    given, extras = parser.parse_known_args(words)
    check_sweep(vars(given), gpus)
    runs = Sweep(_host(vars(given), extras), words, parse, Path(log_dir), gpus, slurm)
    if search is None:
        return runs.run_replicates()
    runs.search(search)
    return True


def add_submit_flags(parser: ArgumentParser) -> None:
    parser.add_argument("sweeps", nargs="+", type=Path, metavar="LOG_DIR", help="a sweep's folder")
    parser.add_argument("--out", required=True, type=Path, help="writes OUT/DATASET and OUT.tar.gz")
    parser.add_argument("--root_dir", help="the folder that holds the data; default: the runs'")
    parser.add_argument("--overwrite", action="store_true", help="replace another sweep's files")


def submit(sweeps: list[Path], out: Path, root_dir: str | None, overwrite: bool) -> None:
    entries = submission.collect(submission.find_runs(sweeps), root_dir)
    archive = submission.write(entries, out, overwrite=overwrite)
    print("\n\n".join(map(submission.describe, entries)))
    print(f"The submission is in {out}, and packed as {archive}.")


def add_pretrain_flags(parser: ArgumentParser) -> None:
    shared = [item for item in options(TrainConfig) if item.name in SHARED]
    add_options(parser.add_argument_group("as for `train`"), shared)
    add_options(parser.add_argument_group("SwAV"), options(SwavConfig))


def pretrain_defaults() -> dict[str, str]:
    flags = {name: SwavConfig.from_flags({"dataset": name}) for name in published_settings()}
    return describe_defaults({name: config.to_flags() for name, config in flags.items()}, "dataset")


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
    from wilds_icon.wilds.pretrain import run_swav

    print_once(f"To start from it, give --pretrained_model_path {run_swav(config)}")


def print_recipes(dataset: str | None, algorithm: str) -> None:
    sections = [
        _describe_recipe(name, algorithm) for name in ([dataset] if dataset else dataset_recipes())
    ]
    print("\n\n".join([RECIPE_LEGEND, *sections]))


def _describe_recipe(dataset: str, algorithm: str) -> str:
    """Describe a data set's default recipe in full, and then what each other recipe changes."""
    flags = {"dataset": dataset, "algorithm": algorithm}
    default = _recipe_rows(flags)
    recipe = dataset_recipes()[dataset]
    lines = [f"{dataset}: {recipe.about}", f"{algorithm}, by default:", *default]
    names = recipe.choices.get("recipe", ["paper", "released"])
    for name, weights in product(names, (None, "SWAV")):
        chosen = flags | {"recipe": name, "pretrained_model_path": weights}
        if changed := [row for row in _recipe_rows(chosen) if row not in default]:
            case = f"--recipe {name}" + f" --pretrained_model_path {weights}" * bool(weights)
            lines += [f"With {case}:", *changed]
    if dataset in command_recipe("modern").choices["dataset"]:
        changed = [row for row in _recipe_rows(flags | {"recipe": "modern"}) if row not in default]
        lines += ["With --recipe modern:", *changed]
    return "\n".join(lines)


def _recipe_rows(flags: Mapping[str, Any]) -> list[str]:
    """List the recipe's values for these flags, each with its source."""
    layers = recipe_layers(flags)
    if errors := [f"  An error: {layer.error}" for layer in layers if layer.error]:
        return errors
    sources = {name: layer.source for layer in layers for name in layer.values}
    values = merge(layer.values for layer in layers)
    return [f"  {name:34} {sources[name]:9} {json.dumps(values[name])}" for name in sorted(sources)]

"""Finds a WILDS checkout, checks that the plugin fits it, and puts it on the import path.

The check reads the checkout's source without running it. Nothing is written into the checkout.
"""

import ast
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import NamedTuple

from wilds_icon.errors import UserError

# Each debugger, and the function that opens it.
DEBUGGERS = {"IPython": "embed", "ipdb": "set_trace", "pudb": "set_trace"}
# Where the plugin joins a checkout: for each file of examples/, the names that it must have, and
# the arguments that they must take.
SEAMS: dict[str, dict[str, tuple[str, ...]]] = {
    "algorithms/initializer.py": {
        "initialize_algorithm": ("config", "datasets", "train_grouper", "unlabeled_dataset"),
    },
    "algorithms/single_model_algorithm.py": {
        "SingleModelAlgorithm": (),
        "update": ("unlabeled_batch", "is_epoch_end"),
    },
    "train.py": {
        "run_epoch": ("algorithm", "epoch", "train", "unlabeled_dataset"),
        "evaluate": ("is_best",),
        "save_model": (),
    },
    "transforms.py": {"initialize_transform": ("additional_transform_name",)},
    "models/initializer.py": {"initialize_model": ("is_featurizer",)},
    "losses.py": {"initialize_loss": ()},
    "optimizer.py": {"initialize_optimizer": ()},
    "utils.py": {"Logger": ()},
    "configs/supported.py": {"algorithms": (), "algo_log_metrics": ()},
    "configs/algorithm.py": {"algorithm_defaults": ()},
    "configs/datasets.py": {"dataset_defaults": ()},
    "configs/model.py": {"model_defaults": ()},
    "run_expt.py": dict.fromkeys(
        (
            "main",
            "populate_defaults",
            "initialize_algorithm",
            "get_train_loader",
            "load",
            "evaluate",
        ),
        (),
    ),
}
UNLABELED_DATA = "wilds/datasets/unlabeled"


class Checkout(NamedTuple):
    """`examples` is the folder that holds run_expt.py, and `found_by` says what pointed to it."""

    examples: Path
    found_by: str

    def activate(self) -> None:
        """Put its modules, and its `wilds` package, ahead of the installed ones."""
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # for loader workers that are spawned
        for folder in (self.examples.parent, self.examples):
            if str(folder) in sys.path:
                sys.path.remove(str(folder))
            sys.path.insert(0, str(folder))


def find_checkout(wilds_dir: str | None = None) -> Checkout | None:
    """Look in `--wilds_dir`, else in WILDS_DIR, else in the working directory."""
    named = {"--wilds_dir": wilds_dir, "WILDS_DIR": os.environ.get("WILDS_DIR") or None}
    for found_by, folder in named.items():
        if folder is not None:
            if examples := _examples_in(Path(folder).expanduser()):
                return Checkout(examples, found_by)
            raise UserError(
                f"{found_by} {folder} is not a WILDS checkout: it has no run_expt.py, and no "
                f"examples/run_expt.py. Point it at a clone of https://github.com/p-lambda/wilds "
                f"or of a fork, or leave it out to use the built-in loop."
            )
    examples = _examples_in(Path.cwd())
    return Checkout(examples, "the working directory") if examples else None


def _examples_in(folder: Path) -> Path | None:
    candidates = (folder / "examples", folder)
    return next((path.resolve() for path in candidates if (path / "run_expt.py").is_file()), None)


@contextmanager
def debuggers_optional() -> Iterator[None]:
    """Provide stand-ins for missing debuggers, which forks import but do not call.

    The stand-ins are removed afterwards, since other libraries take IPython to mean a notebook.
    """
    missing = {name: entry for name, entry in DEBUGGERS.items() if find_spec(name) is None}
    for name, entry in missing.items():
        sys.modules[name] = stand_in = module_from_spec(ModuleSpec(name, None))
        vars(stand_in).update({entry: breakpoint, "get_ipython": lambda: None})
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


def require_seams(examples: Path) -> None:
    """Refuse a checkout that lacks any name in `SEAMS`, and list all that it lacks."""
    missing = [gap for file, names in SEAMS.items() for gap in _gaps(examples, file, names)]
    if (examples.parent / "wilds").is_dir() and not (examples.parent / UNLABELED_DATA).is_dir():
        missing.append(f"there is no {UNLABELED_DATA}")
    if missing:
        raise UserError(
            f"The checkout in {examples} lacks seams of WILDS 2.0 that the plugin needs: "
            f"{'; '.join(missing)}. Use --loop builtin, which needs no checkout."
        )


def _gaps(examples: Path, file: str, wanted: dict[str, tuple[str, ...]]) -> list[str]:
    """List the wanted names and arguments that one of the checkout's files lacks."""
    if not (examples / file).is_file():
        return [f"there is no {file}"]
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse((examples / file).read_bytes())))
    except SyntaxError as error:
        return [f"line {error.lineno} of {file} is not Python ({error.msg})"]
    names = {_name_bound_by(node) for node in nodes}
    gaps = [f"{file} has no {name}" for name in wanted if not names & {name, "*"}]
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name in wanted:
            taken = [argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)]
            if lacking := [name for name in wanted[node.name] if name not in taken]:
                gaps.append(f"{node.name} in {file} takes no {', '.join(lacking)}")
            if node.name == "main" and len(node.args.args) > len(node.args.defaults):
                gaps.append(f"main in {file} does not parse the command line itself")
    return gaps


def _name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None

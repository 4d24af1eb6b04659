"""The places where the plugin joins a checkout. They are read from its source, which is not run."""

import ast
import warnings
from pathlib import Path

from wilds_icon.errors import UserError

# For each file of examples/, the names that it must have, and the arguments that they must take.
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


def require_seams(examples: Path) -> None:
    """Refuse a checkout that lacks any seam, and name all that it lacks."""
    missing = [gap for file, names in SEAMS.items() for gap in _gaps(examples, file, names)]
    if (examples.parent / "wilds").is_dir() and not (examples.parent / UNLABELED_DATA).is_dir():
        missing.append(f"there is no {UNLABELED_DATA}")
    if missing:
        raise UserError(
            f"The checkout in {examples} lacks seams of WILDS 2.0 that the plugin needs: "
            f"{'; '.join(missing)}. Use --loop builtin, which needs no checkout."
        )


def _gaps(examples: Path, file: str, wanted: dict[str, tuple[str, ...]]) -> list[str]:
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

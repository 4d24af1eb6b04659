"""Tells whether `--model` means an earlier run, or is a name that a run's folder also has."""

import re
from os import PathLike
from pathlib import Path

from wilds_icon.config.adapt import TABLE_MODEL, ModelOptions
from wilds_icon.errors import UserError
from wilds_icon.runs.folder import stored_flags
from wilds_icon.runtime.files import MODEL_FILE

LIBRARY_NAME = re.compile(r"(hf[-_]hub:)?\w+[-./][\w.-]+(/[\w.-]+)?")


def is_run_or_export(path: Path) -> bool:
    """Say whether a path is a run's folder or an exported file, and not a library's folder."""
    return stored_flags(path) is not None or (path.suffix == ".safetensors" and path.is_file())


def names_a_library_model(model: str | PathLike[str]) -> bool:
    """Say whether this is a library's folder or a name on the Hub, and not a run that is missing.

    Such a name has a slash, a dash or a dot, and begins with nothing that is here.
    """
    path = Path(model)
    if path.exists():
        return (
            stored_flags(path) is None
            and (path / "config.json").is_file()
            and not ((path / "summary.json").exists())
        )
    is_name = LIBRARY_NAME.fullmatch(path.as_posix()) and not Path(path.parts[0]).exists()
    return bool(is_name) and path.suffix not in (".safetensors", ".onnx", ".pth")


def is_built_in(name: str) -> bool:
    """Say whether this is the name of our model for tables, or of one of timm's."""
    if name == TABLE_MODEL:
        return True
    import timm

    return timm.is_model(name.removeprefix("timm/"))


def shares_name_with_a_run(config: ModelOptions) -> bool:
    """Say whether the model is a default or a built-in name, and a run lies at that path."""
    return is_run_or_export(Path(config.model)) and (
        config.has_default_model or is_built_in(config.model)
    )


def earlier_run(config: ModelOptions, log_dir: str | None) -> Path | None:
    """Return the run or the export that a run starts from, or None if its model is another.

    A default is never a path, and no run starts from itself. Otherwise a built-in name that is
    also a run's is refused.
    """
    name, path = config.model, Path(config.model)
    if config.module is not None or not is_run_or_export(path):
        return None
    if not shares_name_with_a_run(config):
        return path
    if config.has_default_model or (log_dir and path.resolve() == Path(log_dir).resolve()):
        return None
    other = "leave out --model" if name == TABLE_MODEL else f"give timm/{name}"
    if name.startswith("timm/"):
        other = "move that run"
    raise UserError(
        f"--model {name} is the name of a model, and also of a run here. Give ./{name} to start "
        f"from the run, or {other} for the model."
    )


def library_model(model: str) -> str | None:
    """Follow `--model` back through earlier runs to a library's model. An export has no trail."""
    seen = set()
    while model not in seen and is_run_or_export(path := Path(model)):
        seen.add(model)
        run = path.parent if path.name == MODEL_FILE else path
        model = (stored_flags(run) or {}).get("model", model)
    return None if model in seen else model

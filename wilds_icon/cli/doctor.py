"""`wilds-icon doctor`: reports what is installed, found and missing."""

import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from wilds_icon import __version__
from wilds_icon.errors import UserError
from wilds_icon.wilds.plugin.checkout import find_checkout
from wilds_icon.wilds.settings.resolve import dataset_recipes

LIBRARIES = (
    "torch", "torchvision", "wilds", "accelerate", "tensorboard", "mlxtend", "scikit-learn",
    "pandas", "transformers", "torch-geometric", "ogb", "umap-learn", "timm",
    "pytorch-optimizer", "pyarrow", "matplotlib", "peft",
)  # fmt: skip
EXTRAS = {"lightly": "`pretrain`", "submitit": "`sweep --slurm`", "onnxscript": "ONNX export"}


def doctor(wilds_dir: str | None, root_dir: str) -> bool:
    """Print the report. Return whether the installation and any named checkout are usable."""
    _say("wilds-icon", f"{__version__}, on Python {platform.python_version()}")
    healthy = all([_check_library(name) for name in LIBRARIES])  # noqa: C419, so that each is printed
    for name, use in EXTRAS.items():
        _say(name, version(name) if find_spec(name) else f"absent; only {use} needs it")
    healthy = (healthy and _check_hardware()) & _check_checkout(wilds_dir)
    root = Path(root_dir).resolve()
    for dataset, recipe in dataset_recipes().items():
        if missing := recipe.missing_folders(root):
            _say(dataset, f"{', '.join(missing)} not in {root}; see --download")
        else:
            _say(dataset, f"in {root}" if recipe.folders else "needs no download")
    return healthy


def _say(subject: str, finding: str) -> None:
    print(f"{subject:22}{finding}")


def _check_library(name: str) -> bool:
    try:
        _say(name, version(name))
    except PackageNotFoundError:
        _say(name, f"MISSING: pip install {name}")
        return False
    return True


def _check_hardware() -> bool:
    try:
        import torch
        import torchvision  # noqa: F401, since it fails on import beside the wrong torch

        from wilds_icon.runtime.devices import native_bfloat16, require_usable
    except (ImportError, RuntimeError, OSError) as error:
        _say("hardware", f"BROKEN: {error}. Install torch and torchvision together.")
        return False
    gpus, healthy = [], True
    for index in range(torch.cuda.device_count()):
        try:
            gpus.append(torch.cuda.get_device_name(require_usable(torch.device("cuda", index))))
        except UserError as error:
            _say("hardware", f"BROKEN: {error}")
            healthy = False
    found = ", ".join(gpus) or ("no GPU" if healthy else "no usable GPU")
    _say("hardware", f"{found}; {torch.get_num_threads()} CPU threads")
    native = native_bfloat16(torch.device("cuda" if gpus else "cpu"))
    _say("--precision auto", "bf16" if native else "fp32")
    return healthy


def _check_checkout(wilds_dir: str | None) -> bool:
    try:
        checkout = find_checkout(wilds_dir)
    except UserError as error:
        _say("WILDS checkout", f"BROKEN: {error}")
        return False
    if checkout is None:
        _say("WILDS checkout", "none, so `train` uses the built-in loop")
        return True
    # A dry run of one of its own algorithms imports it, with every repair.
    flags = ["--dry_run", "--algorithm=ERM", "--dataset=digits", f"--wilds_dir={checkout.examples}"]
    command = [sys.executable, "-m", "wilds_icon", "train", *flags]
    trial = subprocess.run(command, capture_output=True, text=True, check=False)
    state = f"BROKEN: {trial.stderr.splitlines()[-1]}" if trial.returncode else "it starts"
    _say("WILDS checkout", f"{checkout.examples}, from {checkout.found_by}; {state}")
    return trial.returncode == 0

"""The versions that a summary records."""

import platform
from importlib.metadata import version

from wilds_icon import __version__

LIBRARIES = ("torch", "torchvision", "wilds", "accelerate", "transformers", "numpy", "pandas")


def versions(*more: str) -> dict[str, str]:
    own = {"wilds_icon": __version__, "python": platform.python_version()}
    return own | {name: version(name) for name in (*LIBRARIES, *more)}

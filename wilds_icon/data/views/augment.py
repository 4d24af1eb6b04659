"""Finds the augmentation that `--augment` names: one that is aimed at the shift."""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from wilds_icon.data.views.stains import StainJitter, TissueJitter
from wilds_icon.errors import UserError, as_user_error

# Takes a sample's content, such as its path, and its RGB image. Returns another RGB image.
Augment = Callable[[Any, Image.Image], Image.Image]


@dataclass(frozen=True)
class UsersFunction:
    """A function from one PIL image to another. It is kept by name, so workers can be sent it."""

    name: str
    kwargs: Mapping[str, Any]

    def find(self) -> Any:
        if "" not in sys.path:  # an installed command does not look in the current folder
            sys.path.append("")
        with as_user_error(f"Cannot import --augment {self.name}", ImportError, AttributeError):
            return pkgutil.resolve_name(self.name)

    def __call__(self, content: Any, image: Image.Image) -> Image.Image:
        with as_user_error(f"--augment {self.name} failed"):
            changed = self.find()(image.copy(), **self.kwargs)
        if not isinstance(changed, Image.Image):
            raise UserError(
                f"--augment {self.name} must return a PIL image, not {type(changed).__name__}."
            )
        return changed.convert("RGB").resize(image.size)


def build_augmentation(
    name: str | None, kwargs: Mapping[str, Any], **more: Callable[..., Augment]
) -> Augment | None:
    """Build the named augmentation, or refuse it now. `more` adds others to the built-in ones."""
    if name is None:
        return None
    if ":" in name:
        function = UsersFunction(name, kwargs)
        function(None, Image.new("RGB", (256, 256), "grey"))
        return function
    with as_user_error(f"Cannot build {name} with these --augment_kwargs"):
        return ({"stain_jitter": StainJitter, "tissue": TissueJitter} | more)[name](**kwargs)


def fingerprint(augment: Augment) -> str:
    """Return a text that changes when the augmentation does, or when its module is edited."""
    if not isinstance(augment, UsersFunction):
        return repr(augment)
    augment.find()
    module = Path(inspect.getfile(sys.modules[augment.name.partition(":")[0]]))
    return f"{augment!r} {hashlib.sha256(module.read_bytes()).hexdigest()}"

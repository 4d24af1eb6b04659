"""What holds whenever a library loads a model for us.

A failure becomes one message, no weight is left random, no GPU kernel is downloaded, and
transformers prints nothing but errors.
"""

import logging
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from wilds_icon.errors import UserError, suggestion
from wilds_icon.runtime.overrides import at_level

# The implementations of attention that need only torch. Others may be fetched.
TORCH_ATTENTION = (None, "eager", "sdpa")


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn any failure to load this model into a `UserError`. No other weights stand in."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each hub client has errors of its own
        import timm

        reason = (str(error).strip().splitlines() or [repr(error)])[0]
        close = "" if timm.is_model(name) else suggestion(name, timm.list_models())
        if _hides_a_name(name):
            close = (
                f" The folder {name} holds no model, and hides any of that name on the Hub: move "
                f"it, or choose another --log_dir."
            )
        raise UserError(
            f"Cannot load the model {name}: {reason}{close} Give a timm name, a Hugging Face name "
            f"or a model's folder. Weights come from huggingface.co, or from HF_HOME when offline."
        ) from error


def _hides_a_name(name: str) -> bool:
    """Say whether transformers takes what could be a name on the Hub for a folder with no model."""
    path = Path(name)
    if not path.is_dir() or name.startswith((".", "/")) or len(path.parts) > 2:
        return False
    config = path / "config.json"
    return not (
        config.is_file() and re.search(rb'"(model_type|architecture)"', config.read_bytes())
    )


def refuse_missing(name: str, missing: Collection[str]) -> None:
    """Raise an error if any tensor was left with its random values."""
    if missing:
        raise UserError(
            f"The weights of {name} lack {len(missing)} of the model's tensors, such as "
            f"{min(missing)}, so those would be random. Give a model whose weights fit its "
            f"config.json, or turn off --pretrained to start all of it from random weights."
        )


def use_torch_layers(model: nn.Module) -> None:
    """Turn off the Hub's GPU kernels in every transformers model within this one.

    Recent versions download and run them at a model's first `train()` or `eval()` on a GPU. The
    rest of the program keeps that default.
    """
    part: Any
    for part in model.modules():
        if getattr(part, "use_kernels", False) and hasattr(part, "set_use_kernels"):
            part.use_kernels = False


def use_torch_attention(config: Any) -> None:
    """Drop any other attention that a model's config.json asks for, also in its parts' configs."""
    if getattr(config, "_attn_implementation", None) not in TORCH_ATTENTION:
        config._attn_implementation = None
    for name in getattr(config, "sub_configs", ()):
        use_torch_attention(getattr(config, name, None))


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars, and its report of each head that is left out.

    The bars of downloads stay, and the caller's settings are put back afterwards.
    """
    from transformers.utils import logging as theirs

    def hidden_bar(factory: Any, args: Any, kwargs: Any) -> Any:
        return factory(*args, **kwargs | {"disable": True})

    level = max(theirs.get_verbosity(), logging.ERROR)
    with at_level("transformers", level), ExitStack() as undo:
        if hasattr(theirs, "set_tqdm_hook"):
            undo.callback(theirs.set_tqdm_hook, theirs.set_tqdm_hook(hidden_bar))
        elif theirs.is_progress_bar_enabled():
            _switch_bars(theirs.disable_progress_bar)
            undo.callback(_switch_bars, theirs.enable_progress_bar)
        yield


def _switch_bars(switch: Any) -> None:
    """Call an older transformers' switch of its bars, and undo what it does to the Hub's."""
    from huggingface_hub import utils

    were_off = utils.are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):  # the Hub warns if the environment overrules it
        switch()
        (utils.disable_progress_bars if were_off else utils.enable_progress_bars)()

"""Keeps transformers from downloading GPU kernels from the Hugging Face Hub, and running them.

Recent versions do so by default, at a loaded model's first `train()` or `eval()` on a GPU. Only our
own models are changed: the rest of the program keeps transformers' default.
"""

from typing import Any

from torch import nn

# The implementations of attention that need only torch. Others may be fetched.
TORCH_ATTENTION = (None, "eager", "sdpa")


def use_torch_layers(model: nn.Module) -> None:
    """Turn off the Hub's kernels in every transformers model within this one."""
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

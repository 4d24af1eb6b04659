"""`infer`: runs a backbone where no backward pass follows, as fast as that can be done exactly.

On a CPU it works in small parts, pads texts as little as it can, multiplies by oneDNN, and skips
what the features do not read. None of that changes a feature beyond float32's rounding, so a run,
`predict` and an export agree, and no row depends on its batch.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wilds_icon.models.hub import HeadlessText, ImageBackbone, MeanOfTokens
from wilds_icon.models.text import TextBackbone
from wilds_icon.runtime.devices import has_onednn, images_at_once

# A CPU is fastest on a few samples at a time: larger activations are mapped anew for each layer.
CPU_PIXELS, CPU_TOKENS = 8 * 224 * 224, 1024
LEAST_PRODUCTS = 2**23  # a linear layer with fewer multiplications gains less than the call costs
READS_TOKENS = (MeanOfTokens, HeadlessText, TextBackbone)


def infer(backbone: nn.Module, inputs: Tensor, *, bfloat16: bool = False) -> Tensor:
    """Return a batch's features in float32. With `bfloat16` they are computed in that."""
    if inputs.dim() == 4 and (bfloat16 or inputs.is_cpu):
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    is_compiled = backbone._compiled_call_impl is not None  # which chooses its own kernels
    is_tuned = inputs.is_cpu and not (is_compiled or torch.is_grad_enabled())
    with (
        torch.autocast(inputs.device.type, torch.bfloat16, enabled=bfloat16),
        _LinearByOneDnn() if is_tuned and not bfloat16 and has_onednn() else nullcontext(),
        _class_token_alone(backbone) if is_tuned else nullcontext(),
    ):
        if is_tuned and isinstance(backbone, READS_TOKENS):
            return _by_length(backbone, inputs).float()
        return torch.cat([backbone(part) for part in in_parts(inputs)]).float()


def in_parts(inputs: Any) -> list[Any]:
    """Split a batch of images on a CPU into parts of `CPU_PIXELS`. Any other stays whole."""
    if isinstance(inputs, Tensor) and inputs.dim() == 4 and inputs.is_cpu:
        return list(inputs.split(images_at_once(inputs, CPU_PIXELS)))
    return [inputs]


def _by_length(backbone: nn.Module, tokens: Tensor) -> Tensor:
    """Run texts in parts of `CPU_TOKENS`, the longest first, each part padded to its longest."""
    lengths, order = tokens[..., 1].sum(1).sort(descending=True, stable=True)
    features, done = [], 0
    while done < len(order):
        longest = int(lengths[done])
        rows = order[done : done + max(CPU_TOKENS // longest, 1)]
        features.append(backbone(tokens[rows, :longest]))
        done += len(rows)
    return torch.cat(features)[order.argsort()]


def _class_token_alone(backbone: nn.Module) -> AbstractContextManager[Any]:
    """Give DINOv2's last MLP only the class token, where the features are only that token's."""
    if isinstance(backbone, ImageBackbone) and type(backbone.model).__name__ == "Dinov2Model":
        model: Any = backbone.model
        return model.encoder.layer[-1].mlp.register_forward_pre_hook(lambda _, x: x[0][:, :1])
    return nullcontext()


class _LinearByOneDnn(TorchFunctionMode):
    """Sends large linear layers in float32 to oneDNN, as torch's own compiler does.

    Torch sends them to MKL, which on AMD's processors leaves AVX-512 unused and is half as fast.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is nn.functional.linear and len(args) == 3 and _suits_onednn(*args):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return function(*args, **kwargs or {})


def _suits_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Say whether a linear layer is large and ordinary. A user's module may have any other."""
    are_ordinary = all(
        type(x) in (Tensor, nn.Parameter)
        and (x.dtype, x.layout, x.is_nested) == (torch.float32, torch.strided, False)
        for x in (inputs, weight, bias)
        if x is not None
    )
    return (
        are_ordinary
        and not torch.is_autocast_enabled("cpu")
        and inputs.dim() >= weight.dim() == 2
        and weight.is_contiguous()
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and inputs.numel() * len(weight) >= LEAST_PRODUCTS
    )

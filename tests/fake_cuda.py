"""A CUDA device for machines without one: its tensors have a shape and a device, but no values.

Torch's FakeTensorMode refuses an operation that mixes devices, as CUDA does. Tensors on the CPU
stay real. Where an operation needs a value from the device, it gets a made-up one: a mask selects
every row, and a copy to the CPU is all zeros. Autograd cannot run without a real device, so
`backward` gives each parameter that it would reach a gradient of zero.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten


def on_device(value):
    return isinstance(value, FakeTensor) or (isinstance(value, torch.device) and value == CUDA)


class MadeUpValues(TorchDispatchMode):
    def __init__(self, integer):
        super().__init__()
        self.integer, self.truth = integer, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(map(on_device, tree_leaves((args, kwargs)))):
            with unset_fake_temporarily():
                return function(*args, **kwargs)
        operation, first = function.overloadpacket, args[0] if args else None
        if operation is aten._to_copy and kwargs.get("device") == torch.device("cpu"):
            with unset_fake_temporarily():
                return torch.zeros(first.shape, dtype=kwargs.get("dtype", first.dtype))
        if operation in (aten.all, aten.any):  # checks pass: all is well, and nothing is wrong
            self.truth = operation is aten.all
        if operation in (aten._local_scalar_dense, aten.item, aten.is_nonzero):
            return self.truth if first.dtype == torch.bool else self.integer
        if function.name().startswith("aten::_fused_"):  # optimisers, not all of which are faked
            assert all(map(on_device, tree_leaves(args)))
            return None
        if operation is aten.nonzero:
            return first.new_empty(first.numel(), first.dim(), dtype=torch.long)
        if function.name() == "torchvision::nms":
            return (first[:, 0] + args[1]).long()
        if operation in (aten.index, aten.index_put_):
            if not on_device(first):  # FakeTensorMode lets this pass
                raise RuntimeError("Expected indices on the same device as a tensor on the cpu")
            args = first, [*self.without_masks(args[1])], *args[2:]
        return function(*args, **kwargs)

    @staticmethod
    def without_masks(indices):
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                yield from [index.flatten().long()] * index.dim()
            else:
                yield index


def convert_module(module, convert, recurse=True):
    """Stands in for `Module._apply`, which cannot move a fake parameter a second time."""
    for part in module.modules():
        for name, old in [
            *part.named_parameters(recurse=False),
            *part.named_buffers(recurse=False),
        ]:
            if (new := convert(old)) is not old:
                is_parameter = isinstance(old, nn.Parameter)
                setattr(
                    part,
                    name,
                    nn.Parameter(new.detach(), old.requires_grad) if is_parameter else new,
                )
    return module


def backward(loss):
    waiting, seen = [loss.grad_fn], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                node.variable.grad = torch.zeros_like(node.variable)


@contextmanager
def fake_cuda(integer=0):
    """`integer` is what reading any number from the device gives."""
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        MadeUpValues(integer),
        patch.object(nn.Module, "_apply", convert_module),
        patch.object(torch.Tensor, "backward", backward),
    ):
        yield

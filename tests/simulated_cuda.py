"""A CUDA device for machines without one. It computes on the CPU, and refuses what CUDA refuses.

A tensor is on this device if its storage carries a mark. Results inherit the mark, and saved
files keep it. Mixing devices raises, as do `.numpy()` and any use in a forked process.

It does not have CUDA's kernels, streams or pinned memory. Autocast knows only the common
operations, and a backward pass runs unchecked.
"""

import os
import warnings
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState, PartialState
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")
MEMORY = 80 * 2**30
# These take tensors from both devices, and any result belongs where the first is.
ACROSS_DEVICES = {"copy_", "view_as", "expand_as", "__set__", "__deepcopy__"}
ACROSS_DEVICES |= {"_has_compatible_shallow_copy_type"}
# These do not make the usual exception for a single number on the CPU.
JOINING = {"cat", "concat", "stack", "hstack", "vstack"}
# Under autocast, CUDA gives these in bfloat16, and those in float32.
IN_BFLOAT16 = {"conv2d", "linear", "matmul", "bmm", "baddbmm", "einsum", "addmm"}
IN_BFLOAT16 |= {"scaled_dot_product_attention", "multi_head_attention_forward"}
IN_FLOAT32 = {"layer_norm", "group_norm", "softmax", "log_softmax", "sum", "exp", "log", "pow"}
IN_FLOAT32 |= {"cross_entropy", "binary_cross_entropy_with_logits", "smooth_l1_loss", "l1_loss"}
IN_FLOAT32 |= {"nms"}


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in (int, float):  # for speed: data sets convert long lists
                yield from tensors_in(item)


def converted(values, old, new):
    return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype == old else x, values)


def storage_of(tensor):
    """Return None for a tensor that has no ordinary storage, such as those that tracing makes."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain else None


def gpu_of(tensor):
    return getattr(storage_of(tensor), "gpu", None)


class SimulatedCuda(TorchFunctionMode):
    """`used` has the numbers of the GPUs on which anything has run."""

    def __init__(self, count):
        super().__init__()
        self.count, self.current, self.process = count, 0, os.getpid()
        self.used = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, *args, **kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            if (gpu := self.named(kwargs["device"])) is not None:
                kwargs["device"] = CPU
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                args = self.move("to", args[0], kwargs["device"] if gpu is None else gpu), *args[1:]
        else:
            gpu = self.common_gpu(name, args, kwargs)
        if gpu is None:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError(f"can't convert {gpu} device type tensor to numpy.")
            return function(args[0].detach().clone())
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if torch.is_autocast_enabled("cuda") and (name in IN_BFLOAT16 or name in IN_FLOAT32):
            # Only the result is rounded, since most CPUs are very slow in bfloat16.
            args, kwargs = converted((args, kwargs), torch.bfloat16, torch.float32)
            result = function(*args, **kwargs)
            if name in IN_BFLOAT16:
                result = converted(result, torch.float32, torch.bfloat16)
            return self.mark(result, gpu)
        return self.mark(function(*args, **kwargs), gpu)

    def named(self, device):
        """Return the GPU that a `device` argument means, or None if it means no GPU."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        return torch.device("cuda", self.current) if device.index is None else device

    def mark(self, result, gpu):
        if os.getpid() != self.process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        self.used.add(gpu.index)
        for tensor in tensors_in(result):
            if (storage := storage_of(tensor)) is not None:
                storage.gpu = gpu
        return result

    def attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if (gpu := gpu_of(tensor)) is None:
            return value
        answers = {"device": gpu, "is_cuda": True, "is_cpu": False}
        return self.mark(value, gpu) if name == "grad" else answers.get(name, value)

    def move(self, name, tensor, *args, **kwargs):
        gpu = before = gpu_of(tensor)
        dtype, device = kwargs.pop("dtype", None), kwargs.pop("device", None)
        for argument in args:
            if isinstance(argument, Tensor):
                dtype, device = argument.dtype, gpu_of(argument) or argument.device
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif argument is not None and not isinstance(argument, bool):
                device = argument
        if device is None and name in ("cpu", "cuda"):
            device = name
        if device is not None:
            gpu = self.named(device)
        kwargs["copy"] = kwargs.get("copy") or gpu != before
        moved = tensor.to(device=device if gpu is None else CPU, dtype=dtype, **kwargs)
        return moved if gpu is None else self.mark(moved, gpu)

    def common_gpu(self, name, args, kwargs):
        """Return the GPU on which an operation runs, if any, or raise if CUDA would."""
        tensors = list(tensors_in((args, kwargs)))
        places = list(map(gpu_of, tensors))
        if not any(places) or (name == "tensor" and not isinstance(args[0], Tensor)):
            return None
        if name in ACROSS_DEVICES or name.startswith("new_"):
            return places[0]
        if name in ("__getitem__", "__setitem__"):
            gpu = places[0]
            indices = [x for x in tensors_in(args[1]) if x.dim() or x.dtype == torch.bool]
            # A GPU takes indices from the CPU. Setting a plain slice is a copy, from anywhere.
            tensors = [x for x in indices if gpu_of(x)] + list(tensors_in(indices and args[2:]))
        else:
            gpu = next(filter(None, places))
            if name.endswith("_") and not name.endswith("__"):  # in place
                gpu = places[0]
        for tensor in tensors:
            is_number = not (tensor.dim() or gpu_of(tensor) or name in JOINING)
            if gpu_of(tensor) != gpu and not is_number:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} found "
                    f"{gpu or CPU} and {gpu_of(tensor) or CPU}"
                )
        return gpu

    def tag(self, storage):
        """Name a storage's device for `torch.save`."""
        return str(storage.gpu) if hasattr(storage, "gpu") else None

    def restore(self, storage, location):
        """Put a storage on the device that `torch.load` names."""
        if not (location.startswith("cuda") and torch.cuda.is_available()):
            return None
        storage.gpu = self.named(location)
        return storage

    def functions(self):
        """The replacements for those of `torch.cuda`."""
        constants = {
            "is_available": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "device_count": self.count,
            "get_device_name": "Simulated GPU",
            "get_device_capability": (9, 0),
            "max_memory_reserved": 2**30,
            "mem_get_info": (MEMORY, MEMORY),
            "get_rng_state": torch.zeros(16, dtype=torch.uint8),  # the CPU's generator draws
        } | dict.fromkeys(["synchronize", "manual_seed", "manual_seed_all", "set_rng_state"])
        return {name: lambda *_, value=x, **__: value for name, x in constants.items()} | {
            "is_initialized": lambda: os.getpid() == self.process,
            "current_device": lambda: self.current,
            "set_device": lambda device: setattr(self, "current", self.named(device).index),
        }


@contextmanager
def simulated_cuda(count=1):
    """Within the block, this thread has so many GPUs."""
    cuda, registry = SimulatedCuda(count), torch.serialization._package_registry
    with ExitStack() as stack:
        for change in (
            patch.multiple(torch.cuda, **cuda.functions()),
            patch.object(torch.accelerator, "is_available", lambda: False),  # so nothing is pinned
            patch.object(
                torch.serialization, "_package_registry", [(0, cuda.tag, cuda.restore), *registry]
            ),
            patch.dict(PartialState._shared_state, clear=True),  # which remember the device
            patch.dict(AcceleratorState._shared_state, clear=True),
            warnings.catch_warnings(),
        ):
            stack.enter_context(change)
        warnings.filterwarnings("ignore", ".*pin_memory")
        with cuda:
            yield cuda

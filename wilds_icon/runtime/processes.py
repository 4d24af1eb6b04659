"""Coordinates the processes of one run. With a single process, every function here is trivial.

Each process runs the backbone on its shard of a batch, and the objective on the whole batch.
"""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from accelerate import Accelerator, PartialState
from torch import Tensor, distributed, nn

from wilds_icon.errors import UserError, as_user_error
from wilds_icon.runtime.devices import require_usable

T = TypeVar("T")
# The others wait this long while the main process downloads a data set or fits UMAP.
PATIENCE = timedelta(hours=12)
UNREACHABLE = (
    "The processes cannot reach each other. Check the main machine's address, and on each machine "
    "name the network interface in GLOO_SOCKET_IFNAME (`ip address` lists them). Torch says"
)
# Interfaces that lead only to the machine's own containers and guests.
BRIDGES = ("docker", "br-", "virbr")


def launched_as_several() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def connect() -> torch.device:
    """Join the processes that torchrun or accelerate launched, and return this one's device."""
    if not launched_as_several():
        return require_usable(PartialState().device)
    if not _connected():
        atexit.register(_disconnect)
        if torch.cuda.is_available():  # before NCCL touches it
            local_rank = int(os.environ.get("LOCAL_RANK", "0"))
            require_usable(torch.device("cuda", local_rank % torch.cuda.device_count()))
        if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := network_interface()):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    with as_user_error(UNREACHABLE, RuntimeError):
        return PartialState(cpu=not torch.cuda.is_available(), timeout=PATIENCE).device


def accelerator(**arguments: Any) -> Accelerator:
    """Make an Accelerator that leaves precision and compiling to us, whatever the launcher set."""
    on_cpu = not torch.cuda.is_available()  # without this, processes on a CPU would each run alone
    return Accelerator(cpu=on_cpu, mixed_precision="no", dynamo_backend="no", **arguments)


def network_interface() -> str | None:
    """Find the interface on which the other processes can reach this one, if possible.

    Left alone, gloo takes the address of the host's name, which on many clusters is a loopback
    address. This takes NCCL's interface if one is named, and else the route to the main process.
    """
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    names = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in running and entry.family == socket.AF_INET
    }
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        return names.get("127.0.0.1")
    names = {address: name for address, name in names.items() if not address.startswith("127.")}
    if wanted := os.environ.get("NCCL_SOCKET_IFNAME"):
        names = {address: name for address, name in names.items() if _matches(name, wanted)}
    for host in (os.environ.get("MASTER_ADDR", "localhost"), socket.gethostname()):
        with suppress(OSError, KeyError):
            return names[_own_address_towards(host)]
    # The main machine may know its own name only as a loopback address.
    return next((name for name in names.values() if not name.startswith(BRIDGES)), None)


def _matches(name: str, wanted: str) -> bool:
    """Read NCCL's list of prefixes, where a leading ^ excludes them and = asks for whole names."""
    words = tuple(wanted.lstrip("^=").split(","))
    listed = name in words if "=" in wanted else name.startswith(words)
    return listed != wanted.startswith("^")


def _own_address_towards(host: str) -> str:
    """Find our address on the route to a host. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]


def _disconnect() -> None:
    """Close the process group, whose threads would otherwise abort the process at exit."""
    _cpu_group.cache_clear()
    if _connected():
        distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if _connected() else 1


def rank() -> int:
    return distributed.get_rank() if _connected() else 0


def _connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@cache
def _cpu_group() -> Any:
    """Return the process group for values on the CPU. Using it never waits for a GPU."""
    with as_user_error(UNREACHABLE, RuntimeError):
        return distributed.new_group(backend="gloo", timeout=PATIENCE)


def collect(value: T) -> list[T]:
    """Return every process's value, in the order of their ranks."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value, _cpu_group())
    return values


def maximum(numbers: Sequence[int]) -> list[int]:
    """Return the maximum of each number over all processes."""
    if count() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _cpu_group())
    return tensor.tolist()


def on_main(function: Callable[[], T]) -> T:
    """Wait for all processes, call the function in the main one, and share its result or error."""
    if count() == 1:
        return function()
    distributed.barrier(_cpu_group())
    result: list[Any] = [None]
    with _failing_together():
        if rank() == 0:
            result[0] = function()
    distributed.broadcast_object_list(result, 0, _cpu_group())
    return result[0]


@contextmanager
def _failing_together() -> Iterator[None]:
    """Wait until all have left the block. If it failed in any process, it fails in all."""
    try:
        yield
    except Exception as error:
        # Another kind of error may not survive being sent.
        is_plain = isinstance(error, UserError | OSError)
        collect(error if is_plain else RuntimeError(f"Process {rank()} failed: {error!r}"))
        raise
    if failure := next(filter(None, collect(None)), None):
        raise failure


def print_once(text: str) -> None:
    if rank() == 0:
        print(text)


@contextmanager
def main_first() -> Iterator[None]:
    """Run a block that may download something in the main process, and then in the others."""
    for is_turn in (rank() == 0, rank() > 0):
        with _failing_together():
            if is_turn:
                yield


def block(length: int) -> range:
    """Return the numbers of this process's batches, in a pass over `length` batches."""
    return range(length * rank() // count(), length * (rank() + 1) // count())


def shard(length: int) -> np.ndarray:
    """Return the indices of this process's rows in a batch.

    All shards have the same size, which is at least two for BatchNorm's sake. The last are padded
    with rows from the batch's start, and `gather` drops that padding.
    """
    number, total = rank(), count()
    size = length if total == 1 else max(-(-length // total), 2)
    return np.arange(number * size, (number + 1) * size) % length


def scale_gradient(local: Tensor) -> Tensor:
    """Scale the gradient by the number of processes, to undo DDP's averaging."""
    return local if count() == 1 else local.detach() + count() * (local - local.detach())


def gather(local: Tensor, length: int) -> Tensor:
    """Join every process's `shard` into the whole batch. Gradients reach only this one's shard."""
    if count() == 1:
        return local
    shards = [local.new_empty(local.shape) for _ in range(count())]
    distributed.all_gather(shards, local.detach().contiguous())
    shards[rank()] = scale_gradient(local)
    return torch.cat(shards)[:length]


def share_buffers(module: nn.Module) -> None:
    """Copy the main process's BatchNorm statistics to all, so that they predict alike."""
    if count() > 1:
        for buffer in module.buffers():
            if buffer.is_contiguous():  # the others are constant views, such as position numbers
                distributed.broadcast(buffer, 0)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Give each process its own random numbers within the block, and the same ones after it."""
    if count() == 1:
        yield
        return
    *own, common = torch.randint(2**31, (count() + 1,)).tolist()
    torch.manual_seed(own[rank()])
    yield
    torch.manual_seed(common)

"""What the processes of one run do together. In a single process, none of it costs anything.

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
    """Meet the processes that torchrun or accelerate launched, and return this one's device."""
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
    """The interface on which the run's other processes can reach this one, if that can be told.

    Left alone, gloo takes the address of the host's name, which on many clusters is a loopback
    address. This takes NCCL's interface if one is named, and else the way to the main process.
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
    """Connecting a UDP socket looks up the route, and sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]


def _disconnect() -> None:
    """A group whose threads outlive the interpreter aborts the process."""
    _hosts.cache_clear()
    if _connected():
        distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if _connected() else 1


def rank() -> int:
    return distributed.get_rank() if _connected() else 0


def _connected() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@cache
def _hosts() -> Any:
    """The group for all that is not on the device. Using it never waits for a GPU."""
    with as_user_error(UNREACHABLE, RuntimeError):
        return distributed.new_group(backend="gloo", timeout=PATIENCE)


def collect(value: T) -> list[T]:
    """Every process's value, in their order."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value, _hosts())
    return values


def greatest(numbers: Sequence[int]) -> list[int]:
    """The greatest value that any process has for each number."""
    if count() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _hosts())
    return tensor.tolist()


def on_main(function: Callable[[], T]) -> T:
    """Once all have come this far, the main process calls it. All get its result or its error."""
    if count() == 1:
        return function()
    distributed.barrier(_hosts())
    result: list[Any] = [None]
    with _failing_together():
        if rank() == 0:
            result[0] = function()
    distributed.broadcast_object_list(result, 0, _hosts())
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
    """This process's part of a pass over so many batches. In order, the parts make the whole."""
    return range(length * rank() // count(), length * (rank() + 1) // count())


def shard(length: int) -> np.ndarray:
    """This process's places in a batch.

    Shards are of one size, and at least two for BatchNorm's sake. The last are filled up from the
    batch's start, and `gather` drops that filling.
    """
    number, total = rank(), count()
    size = length if total == 1 else max(-(-length // total), 2)
    return np.arange(number * size, (number + 1) * size) % length


def weighted(local: Tensor) -> Tensor:
    """Return the same values, with a gradient whose mean over the processes is the shards' sum."""
    return local if count() == 1 else local.detach() + count() * (local - local.detach())


def gather(local: Tensor, length: int) -> Tensor:
    """A batch's rows from each process's `shard` of them. Gradients reach this one's own."""
    if count() == 1:
        return local
    shards = [local.new_empty(local.shape) for _ in range(count())]
    distributed.all_gather(shards, local.detach().contiguous())
    shards[rank()] = weighted(local)
    return torch.cat(shards)[:length]


def share_buffers(module: nn.Module) -> None:
    """Give all the main process's BatchNorm statistics, so that one model predicts every row."""
    if count() > 1:
        for buffer in module.buffers():
            if buffer.is_contiguous():  # the others are constant views, such as position numbers
                distributed.broadcast(buffer, 0)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Within the block each process draws its own numbers, and after it all draw the same."""
    if count() == 1:
        yield
        return
    *own, common = torch.randint(2**31, (count() + 1,)).tolist()
    torch.manual_seed(own[rank()])
    yield
    torch.manual_seed(common)

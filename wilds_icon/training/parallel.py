"""The backward pass, which in several processes averages their gradients through DDP."""

from collections.abc import Callable
from contextlib import nullcontext

from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from wilds_icon import processes
from wilds_icon.method.objective import Loss


class _WholePass(nn.Module):
    """DDP watches one call of `forward`, and a loss calls the network once for each view."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, total: Callable[[], Tensor]) -> Tensor:
        return total()


class Backward:
    """Computes a loss, and adds its gradients to a network's."""

    def __init__(self, network: nn.Module) -> None:
        self._module, self._accelerator = _WholePass(network), None
        if processes.count() > 1:
            # A head has no gradient until its term starts, and each BatchNorm keeps its own
            # statistics until a pass shares them.
            ddp = DistributedDataParallelKwargs(
                find_unused_parameters=True, broadcast_buffers=False
            )
            self._accelerator = processes.accelerator(kwargs_handlers=[ddp])
            self._module = self._accelerator.prepare_model(self._module)

    def __call__(
        self, compute: Callable[[], Loss], weight: float = 1, *, is_last: bool = True
    ) -> Loss:
        """Return the loss. Processes exchange gradients only on the last batch of a step."""
        losses = []

        def total() -> Tensor:
            losses.append(compute())
            return losses[0].total * weight

        accelerator = None if is_last else self._accelerator
        with accelerator.no_sync(self._module) if accelerator else nullcontext():
            self._module(total).backward()
        return losses[0]

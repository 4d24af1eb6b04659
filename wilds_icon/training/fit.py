"""The built-in training loop, which `train`, `adapt` and `classic` all run.

`fit` takes the steps and decides when to save. Each command gives it a `Store`, which evaluates the
network and writes the files.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice, repeat
from signal import SIGINT
from typing import Any, Protocol

from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn

from wilds_icon.data.batches import Batch
from wilds_icon.method.objective import Loss
from wilds_icon.runtime import processes
from wilds_icon.runtime.overrides import Interrupted, handling
from wilds_icon.runtime.stopwatch import lap, timed
from wilds_icon.training.learner import Learner
from wilds_icon.training.optimizers import Optimization
from wilds_icon.training.passes import with_progress

logger = logging.getLogger(__name__)


class Store(Protocol):
    """Evaluates the network after each epoch, and keeps a command's files."""

    def restore(self) -> int:
        """Load the checkpoint if the run resumes, and return the number of whole epochs."""

    def note(self, rows: Any, outputs: Any) -> None:
        """Remember the outputs on one batch of labelled rows."""

    def evaluate(self, epoch: int) -> Any:
        """Evaluate the network, and change nothing."""

    def record(self, epoch: int, results: Any) -> None:
        """Keep what `evaluate` returned."""

    def save(self) -> None:
        """Write the checkpoint to resume from. Only the main process is asked to."""


class Checkpointer:
    """Saves every few minutes and on a signal, but only between two steps.

    `save` is called in the main process.
    """

    def __init__(self, minutes: float, save: Callable[[], None]) -> None:
        self._seconds, self._save = 60 * minutes, save
        self._saved_at, self._signal = time.monotonic(), 0

    def save(self) -> None:
        processes.on_main(self._save)
        self._saved_at = time.monotonic()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Guard a block that changes the run's state.

        A signal waits for the next `between_steps`, or for the end of the block.
        """
        with handling(self._defer):
            yield
        if self._signal:
            with self.reading():
                raise Interrupted(self._signal)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Guard a block that leaves the state alone. A signal saves, and ends it at once."""
        try:
            yield
        except KeyboardInterrupt:
            if processes.rank() == 0:
                with handling(self._defer):
                    self._save()
            raise

    def between_steps(self) -> None:
        """Save if it is time to, or if any process has had a signal. A signal then ends the run."""
        overdue = time.monotonic() - self._saved_at >= self._seconds
        signal, due = processes.maximum([self._signal, int(overdue)])
        if signal or due:
            self.save()
        if signal:
            raise Interrupted(signal)

    def _defer(self, signal: int) -> None:
        if signal == self._signal == SIGINT:  # a second Ctrl-C does not wait
            raise Interrupted(signal)
        self._signal = signal


class _LossModule(nn.Module):
    """Wraps a whole loss in one `forward`, since DDP expects one for each backward pass."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, total: Callable[[], Tensor]) -> Tensor:
        return total()


class Backward:
    """Computes a loss and adds its gradients to the network's, in one process or in several."""

    def __init__(self, network: nn.Module) -> None:
        self._module, self._accelerator = _LossModule(network), None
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


def fit(learner: Learner, optimization: Optimization, store: Store, minutes: float) -> None:
    """Train for the epochs that are left, with a checkpoint after each and every few minutes."""
    first = store.restore()
    checkpointer, backward = Checkpointer(minutes, store.save), Backward(learner.network)
    with closing(learner.log):
        for epoch in range(first, learner.settings.n_epochs):
            if not learner.position.under_way and learner.start_epoch(epoch):
                checkpointer.save()
            with checkpointer.changing():
                train_epoch(learner, optimization, backward, store, checkpointer)
            with checkpointer.reading():
                learner.end_epoch()
                results = store.evaluate(epoch)
            with checkpointer.changing():
                learner.position.under_way = False
                store.record(epoch, results)
                checkpointer.save()  # once this exists, a resumed run will not repeat the epoch


@timed("training", "train")
def train_epoch(
    learner: Learner,
    optimization: Optimization,
    backward: Backward,
    store: Store,
    checkpointer: Checkpointer,
) -> None:
    """Take the steps that are left of the current epoch."""
    position = learner.position
    learner.network.train()
    targets = iter(learner.target_loader) if learner.target_loader else repeat(None)
    title = learner.title(f"Epoch {position.epoch}")
    pairs = zip(with_progress(learner.source_loader, title, position.done), targets, strict=False)
    while position.done < learner.n_batches:
        train_step(learner, optimization, backward, store, pairs)
        checkpointer.between_steps()


def train_step(
    learner: Learner,
    optimization: Optimization,
    backward: Backward,
    store: Store,
    pairs: Iterable[tuple[Batch, Batch | None]],
) -> None:
    """Take one optimiser step, on as many pairs of batches as are accumulated."""
    first = learner.position.done
    count = min(learner.settings.accumulation, learner.n_batches - first)
    weight = 1 / count if optimization.averages else 1
    batches: Iterable[tuple[Batch, Batch | None]] = islice(pairs, count)
    if optimization.is_sam:
        batches, memories = list(batches), learner.objective.state_dict()
    for i, (source, target) in enumerate(batches):
        loss = backward(partial(learner.step, source, target), weight, is_last=i == count - 1)
        store.note(source.rows, loss.source_outputs)
        lap()
    if optimization.is_sam:
        optimization.climb()
        learner.objective.load_state_dict(memories)  # they advance once a step, not twice
        for i, pair in enumerate(batches):
            backward(partial(learner.loss, *pair, first + i), weight, is_last=i == count - 1)
    optimization.step()

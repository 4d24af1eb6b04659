"""The built-in loop. `train`, `adapt` and `classic` all run it, each with a store of its own."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import islice, repeat
from typing import Any, Protocol

from wilds_icon.data.shift import Batch
from wilds_icon.stopwatch import lap, timed
from wilds_icon.training.learner import Learner
from wilds_icon.training.optimization import Optimization
from wilds_icon.training.parallel import Backward
from wilds_icon.training.passes import with_progress
from wilds_icon.training.stopping import Checkpointer


class Store(Protocol):
    """What a command evaluates after each epoch, and the files that it keeps."""

    def restore(self) -> int:
        """Load the checkpoint if the run resumes, and return the number of whole epochs."""

    def note(self, rows: Any, outputs: Any) -> None:
        """Take note of the outputs on a batch of S."""

    def evaluate(self, epoch: int) -> Any:
        """Evaluate the network, and change nothing."""

    def record(self, epoch: int, results: Any) -> None:
        """Keep what `evaluate` returned."""

    def save(self) -> None:
        """Write the checkpoint to resume from. Only the main process is asked to."""


def fit(learner: Learner, optimization: Optimization, store: Store, minutes: float) -> None:
    """Train for the epochs that are left, with a checkpoint after each and every few minutes."""
    first = store.restore()
    checkpointer, backward = Checkpointer(minutes, store.save), Backward(learner.network)
    with closing(learner.monitor):
        for epoch in range(first, learner.plan.n_epochs):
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
    """Take one optimiser step, on as many of the next batches of S and T as it accumulates."""
    first = learner.position.done
    count = min(learner.plan.accumulation, learner.n_batches - first)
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

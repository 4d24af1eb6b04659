"""The loss on the rows of T that the user labelled. They stand at the end of each batch of T."""

from dataclasses import fields, replace

import torch

from wilds_icon.data.shift import Given
from wilds_icon.devices import to_device
from wilds_icon.method.heads import Heads
from wilds_icon.method.objective import Domain, Loss
from wilds_icon.method.task import Task

TERM = "target_labels"


def split_given(target: Domain, given: Given, count: int) -> tuple[Domain | None, Domain]:
    """Split a batch into its other rows, if it has any, and the last `count` with their labels."""
    tensors = {item.name: getattr(target, item.name) for item in fields(target)}
    rest, last = (
        Domain(**{name: x[part] for name, x in tensors.items() if x is not None})
        for part in (slice(-count), slice(-count, None))
    )
    assert last.rows is not None
    labels = to_device(given.labels_of(last.rows), last.weak.device)
    return rest if len(rest.weak) else None, replace(last, labels=labels)


def with_given(loss: Loss, heads: Heads, task: Task, given: Domain, weight: float) -> Loss:
    """Add the task's loss on both views of these rows."""
    assert given.labels is not None
    outputs = heads.classifier(heads.dropout(torch.stack([given.weak, given.strong]).float()))
    term = torch.cat([task.loss(view, given.labels) for view in outputs]).mean()
    return loss._replace(total=loss.total + weight * term, terms=loss.terms | {TERM: term})

"""Splits a classifier into a backbone and a head, which together give its own logits.

The head is the last linear layer, and is found by running the model.
"""

from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wilds_icon.data.modality import Description
from wilds_icon.errors import UserError, as_user_error
from wilds_icon.models.hub import as_backbone

# What a model raises for inputs or features of a shape that it did not expect.
MISFITS = (RuntimeError, ValueError, TypeError, AssertionError, IndexError, AttributeError)
SHORT_AND_LONG_TEXT = ("good", "this book was really quite good today")


class Parts(NamedTuple):
    """A split model, in evaluation mode. A `head` that had no bias has one that is fixed at 0."""

    backbone: nn.Module
    head: nn.Linear | None
    description: Description


def split_classifier(
    label: str, model: nn.Module, description: Description, *, needs_head: bool = True
) -> Parts:
    """Split a timm or transformers classifier. `label` names it in messages.

    One that does not end in a linear layer is refused or, unless it `needs_head`, is all backbone.
    """
    backbone = as_backbone(model, description | {"head_layer": None})
    example = example_batch(description)
    with refusing_misfits(label, example):
        found = take_off_head(backbone, example)
    if found is not None:
        return Parts(backbone, _with_bias(found[1]), description | {"head_layer": found[0]})
    if needs_head:
        raise UserError(
            f"{label} does not end in one linear layer, so its head cannot be kept. Give a "
            f"classifier that does, or a bare backbone."
        )
    return Parts(backbone, None, description)


@torch.no_grad()
def split_module(
    label: str, module: nn.Module, example: Tensor
) -> tuple[nn.Module, nn.Linear | None]:
    """Split any module at the linear layer whose output it returns, with or without a softmax.

    The module is changed. One that has no such layer is all backbone.
    """
    with refusing_misfits(label, example):
        backbone, head = _cut_at_head(module, example)
        output = backbone(example)
    if not isinstance(output, Tensor) or output.dim() < 2 or len(output) != len(example):
        raise UserError(f"{label} must return one tensor, with a row of numbers for each sample.")
    if output.dim() > 2:
        backbone = nn.Sequential(backbone, nn.Flatten())
    return backbone.eval(), None if head is None else _with_bias(head)


def refusing_misfits(label: str, example: Tensor) -> AbstractContextManager[None]:
    """Turn a model's failure on this batch into a `UserError`."""
    misfit = f"{label} cannot take inputs of the shape {tuple(example.shape[1:])}"
    return as_user_error(misfit, *MISFITS)


def example_batch(description: Description) -> Tensor:
    """Make two inputs for the described backbone. Of two texts, the first is padded."""
    if description["input"] == "image":
        shape, generator = (2, 3, *[description["crop"]] * 2), torch.Generator().manual_seed(0)
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(description["tokenizer"])
    texts = map(tokenizer.encode, SHORT_AND_LONG_TEXT)
    rows = [torch.tensor([[number, 1] for number in text.ids or [0]]) for text in texts]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def agree(found: Any, expected: Tensor) -> bool:
    """Say whether an output is the expected tensor, up to rounding."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())


@torch.no_grad()
def take_off_head(wrapper: Any, example: Tensor) -> tuple[str, nn.Linear] | None:
    """Replace the linear layer that gives a model's logits with `nn.Identity`.

    `wrapper` runs the model, which is its `model`. Returns the layer's name within the model, and
    the layer. If there is none that turns what is left into the logits, nothing is changed.
    """
    name, logits = _last_linear(wrapper, wrapper.model, example)
    if name is None:
        return None
    head = wrapper.model.get_submodule(name)
    wrapper.model.set_submodule(name, nn.Identity())
    if _gives(logits, wrapper, head, example):
        return name, head
    wrapper.model.set_submodule(name, head)
    return None


def _cut_at_head(module: nn.Module, example: Tensor) -> tuple[nn.Module, nn.Linear | None]:
    holder = nn.Sequential(module)  # so that a module which is one layer has a name too
    name, _ = _last_linear(holder, holder, example)
    head = None if name is None else holder.get_submodule(name)
    if name is None or not isinstance(head, nn.Linear):
        return module, None
    if (logits := _output_if_returned(holder, head, example)) is None:
        return module, None
    holder.set_submodule(name, nn.Identity())
    if _gives(logits, holder, head, example):
        return holder[0], head
    holder.set_submodule(name, _Stop())
    if _gives(logits, UpToHead(module), head, example):
        return UpToHead(module), head
    holder.set_submodule(name, head)
    return module, None


def _with_bias(head: nn.Linear) -> nn.Linear:
    """Copy a layer into a plain `nn.Linear`. A bias that it lacks is 0, and does not learn."""
    plain = nn.Linear(head.in_features, head.out_features, device="meta")
    bias = torch.zeros(head.out_features) if head.bias is None else head.bias
    plain.weight = nn.Parameter(head.weight.detach().clone())
    plain.bias = nn.Parameter(bias.detach().clone(), requires_grad=head.bias is not None)
    return plain


class UpToHead(nn.Module):
    """Runs a module only as far as its head's place, and returns what arrives there.

    A softmax that the module's own `forward` applies cannot be taken out as a layer can.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        try:
            self.model(inputs)
        except _ReachedHead as reached:
            return reached.args[0]
        raise RuntimeError("The module did not run its last linear layer.")


class _ReachedHead(Exception):
    """Carries the features out of a module's `forward`."""


class _Stop(nn.Module):
    """Stands in the head's place, and ends the module's `forward` there."""

    def forward(self, features: Tensor) -> Tensor:
        raise _ReachedHead(features)


def _last_linear(runner: nn.Module, model: nn.Module, example: Tensor) -> tuple[str | None, Any]:
    """Return the name of the model's linear layer that runs last, and the runner's output."""
    names: list[str | None] = [None]

    def record(name: str, *_: Any) -> None:
        names.append(name)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        output = runner.eval()(example)
    return names[-1], output


def _output_if_returned(module: nn.Module, layer: nn.Linear, example: Tensor) -> Tensor | None:
    """Return a layer's output, if the module returns that or its softmax.

    The module is handed other values in its place, which are large and of both signs. A ReLU
    after the layer might pass the example's own values unchanged.
    """
    outputs: list[Tensor] = []
    shape = len(example), layer.out_features
    marked = 8 * torch.arange(0, 3 * shape[0] * shape[1], 3).cos().view(shape)

    def swap(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        outputs.append(output.clone())
        return marked.clone() if output.shape == shape else output

    with layer.register_forward_hook(swap):
        returned = module(example)
    if not isinstance(returned, Tensor) or returned.numel() != marked.numel():
        return None
    forms = marked, marked.softmax(1), marked.log_softmax(1)
    return outputs[-1] if any(agree(returned.reshape(shape), x) for x in forms) else None


def _gives(logits: Tensor, backbone: nn.Module, head: nn.Linear, example: Tensor) -> bool:
    """Say whether this backbone and this head together give these logits."""
    try:
        features = backbone.eval()(example)
        return features.dim() == 2 and agree(_with_bias(head)(features), logits)
    except MISFITS:
        return False

"""Splits a classifier into its features and its last linear layer, by running it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wilds_icon.data.modality import Description

# What a model raises for inputs or features of a shape that it did not expect.
MISFITS = (RuntimeError, ValueError, TypeError, AssertionError, IndexError, AttributeError)
SHORT_AND_LONG_TEXT = ("good", "this book was really quite good today")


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


@torch.no_grad()
def split_module(module: nn.Module, example: Tensor) -> tuple[nn.Module, nn.Linear | None]:
    """Split any module at the linear layer whose output it returns, with or without a softmax.

    The module is changed. One that has no such layer is returned whole, with None.
    """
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


def with_bias(head: nn.Linear) -> nn.Linear:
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
    try:
        features = backbone.eval()(example)
        return features.dim() == 2 and agree(with_bias(head)(features), logits)
    except MISFITS:
        return False

"""The simulated GPU refuses and allows what a real one does. With `gpu`, a real one confirms it."""

import copy
import io
from unittest.mock import patch

import numpy as np
import pytest
import torch
from small import STATEFUL
from test_gpu_runs import DIGITS, without_a_gpu
from torch import nn

pytestmark = pytest.mark.usefixtures("gpu")
# Each takes a vector on the GPU and one on the CPU.
REFUSED = {
    "sum": lambda there, here: there + here,
    "in place": lambda there, here: here.add_(there.sum()[None]),
    "view": lambda there, here: there[:1].expand(3).detach() @ here,
    "joined numbers": lambda there, here: torch.stack([there[0], here[0]]),
    "index from the GPU": lambda there, here: here[there.long()],
    "values for a mask": lambda there, here: there.__setitem__(there > 0, here),
    "module": lambda there, here: nn.Linear(3, 1).cuda()(here),
    "copied module": lambda there, here: copy.deepcopy(nn.Linear(3, 1).cuda())(here),
    "numpy": lambda there, here: there.numpy(),
    "array": lambda there, here: np.asarray(there),
    "generator": lambda there, here: torch.rand(1, device="cuda", generator=torch.Generator()),
}
ALLOWED = {
    "number": (lambda there, here: there * here[0], "cuda"),
    "index from the CPU": (lambda there, here: there[here.long()], "cuda"),
    "copy": (lambda there, here: here.copy_(there), "cpu"),
    "like": (lambda there, here: torch.zeros_like(there, device="cpu"), "cpu"),
    "to a tensor": (lambda there, here: here.to(there), "cuda"),
    "to a type": (lambda there, here: there.to(torch.long), "cuda"),
    "back": (lambda there, here: there.cpu() + here, "cpu"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses(case):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        REFUSED[case](torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.parametrize("case", ALLOWED)
def test_it_allows(case):
    operation, device = ALLOWED[case]
    here = torch.ones(3)
    assert operation(here.cuda(), here).device.type == device
    assert here.is_cpu


def test_autocast_gives_bfloat16_and_gradients_stay_on_the_gpu():
    layer = nn.Linear(3, 1).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        output = layer(torch.ones(3, device="cuda"))
    output.backward()
    assert (output.dtype, layer.bias.grad.is_cuda) == (torch.bfloat16, True)


def test_a_file_remembers_the_gpu():
    torch.save(torch.ones(1, device="cuda"), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).is_cuda
    assert torch.load(io.BytesIO(file.getvalue()), "cpu").is_cpu
    with without_a_gpu(), pytest.raises(RuntimeError, match="map_location"):
        torch.load(io.BytesIO(file.getvalue()))


def test_a_run_fails_if_a_module_stays_on_the_cpu(cli):
    with (
        patch("wilds_icon.method.objective.Objective.to", lambda self, device: self),
        pytest.raises(RuntimeError, match="device"),
    ):
        cli(DIGITS, STATEFUL)

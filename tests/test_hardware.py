"""GPUs that torch cannot use, fused optimisers, and the network between machines."""

import socket
from types import SimpleNamespace

import psutil
import pytest
import torch
from accelerate import PartialState
from own_files import TINY
from torch import nn

from wilds_icon.errors import UserError
from wilds_icon.runtime import processes
from wilds_icon.wilds.settings.resolve import resolve
from wilds_icon.wilds.train.learner import wilds_optimization

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nMore advice."


@pytest.fixture
def v100(monkeypatch):
    """Torch finds it and describes it, and fails on the first tensor."""

    def fail():
        raise RuntimeError(NO_KERNEL)

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "is_bf16_supported": False,
        "get_device_name": "Tesla V100",
        "get_device_capability": (7, 0),
        "get_arch_list": ["sm_75", "sm_90"],
        "get_rng_state_all": [],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    monkeypatch.setattr(PartialState, "_shared_state", {})  # or later tests may inherit the GPU
    state = SimpleNamespace(device=torch.device("cuda", 0))
    monkeypatch.setattr(processes, "PartialState", lambda: state)


@pytest.mark.skipif(
    torch.version.cuda is None or torch.cuda.is_available(), reason="needs CUDA's torch, no GPU"
)
@pytest.mark.parametrize("command", ["train", "pretrain", "adapt", "predict", "doctor"])
def test_a_gpu_that_torch_cannot_use_is_explained(cli, folders, command, request):
    flags = {
        "train": "train --algorithm ICON --dataset digits",
        "pretrain": "pretrain --dataset fmow",
        "adapt": [folders, TINY],
        "predict": "predict run T --out classes.csv",
    }
    if command == "predict":
        cli(folders, TINY, "--algorithm ERM --n_epochs 1 --steps_per_epoch 1").ok()
    request.getfixturevalue("v100")
    words = "Tesla V100", "sm_70", "no kernel image", "sm_75 sm_90", 'CUDA_VISIBLE_DEVICES=""'
    if command == "doctor":
        status, out, _ = cli("doctor")
        assert status == 1
        assert all(word in out for word in words)
    else:
        cli(flags[command]).refused(*words)


@pytest.mark.parametrize("extra", [{}, {"nesterov": True}])
def test_fused_sgd_takes_plain_sgds_steps_when_a_head_starts_late(extra):
    def trained(fused):
        kwargs = {"momentum": 0.9, "fused": fused, **extra}
        config = resolve({"dataset": "digits", "algorithm": "ICON", "optimizer_kwargs": kwargs})
        torch.manual_seed(0)
        heads = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
        optimizer = wilds_optimization(config, heads, 4).optimizer
        for count in (1, 1, 2, 2):
            sum(head(torch.randn(4, 3)).square().mean() for head in heads[:count]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return heads.state_dict()

    torch.testing.assert_close(trained(fused=True), trained(fused=False))


@pytest.fixture
def machine(monkeypatch):
    """One of two machines, whose own name means a loopback address. Nothing is connected."""
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "192.0.2.2"}
    interfaces |= {"eth1": "203.0.113.2", "ib0": "198.51.100.2"}
    routes = {"main": interfaces["ib0"], "this": "127.0.0.1"}
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address)]
        for name, address in interfaces.items()
    }
    states = {name: SimpleNamespace(isup=True) for name in interfaces}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    monkeypatch.setattr(socket, "gethostname", lambda: "this")
    monkeypatch.setattr(processes, "_own_address_towards", routes.get)
    monkeypatch.setattr(processes, "PartialState", lambda **_: SimpleNamespace(device=None))
    environment = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "main"}
    monkeypatch.setattr(processes.os, "environ", environment)
    return environment


@pytest.mark.parametrize(
    ("variables", "interface"),
    [
        ({}, "ib0"),
        ({"MASTER_ADDR": "this"}, "eth0"),
        ({"LOCAL_WORLD_SIZE": "2"}, "lo"),
        ({"NCCL_SOCKET_IFNAME": "eth"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "=eth,eth1"}, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "^ib,eth0"}, "eth1"),
        ({"GLOO_SOCKET_IFNAME": "mine"}, "mine"),
    ],
)
def test_gloo_gets_an_interface_that_other_machines_reach(machine, variables, interface):
    machine.update(variables)
    processes.connect()
    assert machine.get("GLOO_SOCKET_IFNAME") == interface


def test_processes_that_cannot_meet_are_told_what_to_set(machine, monkeypatch):
    def refuse(**_):
        raise RuntimeError("Gloo connectFullMesh failed")

    monkeypatch.setattr(processes, "PartialState", refuse)
    with pytest.raises(UserError, match=r"GLOO_SOCKET_IFNAME.*connectFullMesh"):
        processes.connect()

"""A converted module that serves from CUDA graphs. Times are made up; without a GPU, so are the graphs."""

import logging

import pytest
import torch
from gpu.devices import DEVICE, ON_GPU
from gpu.stand_ins import Gpu, example, graphs_on_the_cpu
from toys import assert_same

import normopt
from normopt.targets.cuda import device
from normopt.verification.tf32 import without_tf32


@pytest.fixture
def gpu(monkeypatch, caplog):
    gpu = Gpu(monkeypatch, graphs=True)
    gpu.seconds["graph"], gpu.replays = 1.0, 0
    if not ON_GPU:
        graphs_on_the_cpu(monkeypatch)
        monkeypatch.setattr(device, "makers", tuple)
    replay = torch.cuda.CUDAGraph.replay

    def counted(graph):
        gpu.replays += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    caplog.set_level(logging.INFO, "normopt")
    torch.zeros(1, device=DEVICE)  # so that there is a GPU to switch TF32 off on
    with without_tf32(), torch.no_grad():
        yield gpu


def warmed(original, **options):
    module = normopt.convert(original, (example(),), "cuda", tune=False, **options).model.to(DEVICE)
    for _ in range(3):
        module(example().to(DEVICE))
    return module


def is_replayed(gpu, original, module, batch=2):
    """The call must be right either way."""
    before = gpu.replays
    assert_same(original.to(DEVICE), module, torch.randn_like(example(batch), device=DEVICE))
    return gpu.replays > before

"""Twenty SGD steps of a small NFNet on each training path: how far its losses are from the original's, and its speed.

python acceptance/training_paths.py [cpu] [xla]
"""

import pickle
import statistics
import sys
import time
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

import normopt
from normopt.formats import stablehlo
from normopt.graph.modules import duplicate
from normopt.models.loading import load_model
from normopt.targets.tpu import audit
from normopt.targets.tpu.parcel import pack

STEPS = 20
# XLA's CPU device takes far longer over a training step, so it gets the smaller model.
MODELS = {"cpu": ("test_nfnet", (8, 3, 64, 64)), "xla": ("sample:tiny_nfnet", (2, 3, 16, 16))}
PATHS = {
    "cpu": ["stdconv-layernorm", "stdconv-split", "stdconv-kernel", "channels-last", "train"],
    "xla": ["stdconv-layernorm", "train-tpu"],
}


def stepper(model: nn.Module, x: torch.Tensor, labels: torch.Tensor, device: str):
    model, x, labels = duplicate(model).to(device).train(), x.to(device), labels.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        if device == "xla":
            sys.modules["torch_xla"].sync()
        return loss.item()

    return step


def measure(models: dict[str, nn.Module], device: str) -> dict[str, tuple[list[float], float]]:
    """Each model's losses, and its median processor seconds for a step, which other work on the machine spares."""
    torch.set_num_threads(1)
    x = torch.randn(MODELS[device][1], generator=torch.Generator().manual_seed(0))
    steps = {name: stepper(model, x, torch.arange(len(x)), device) for name, model in models.items()}
    curves, seconds = defaultdict(list), defaultdict(list)
    for _ in range(STEPS):
        for name, step in steps.items():
            start = time.process_time()
            curves[name].append(step())
            seconds[name].append(time.process_time() - start)
    return {name: (curves[name], statistics.median(seconds[name][2:])) for name in models}  # XLA compiles twice


def run(device: str) -> dict[str, tuple[list[float], float]]:
    name, shape = MODELS[device]
    if device == "xla":
        audit.warm_up()
    loaded = load_model(name, random_weights=True, input_shapes=[shape])
    models = {"original": loaded.module}
    for recipe in PATHS[device]:
        result = normopt.convert(loaded.module, loaded.example, recipe=recipe, train=True, tune=False)
        if result.report.changed:
            models[recipe] = result.model
    if device == "cpu":
        return measure(models, device)
    parcel = pack(lambda: measure(models, device))
    return stablehlo.worker.call("builtins:eval", "loads(parcel)()", {"loads": pickle.loads, "parcel": parcel})


if __name__ == "__main__":
    print("device  path                first loss  last loss  largest gap  ms a step  speed-up")
    for device in sys.argv[1:] or (["cpu"] if audit.missing() else PATHS):
        results = run(device)
        expected, slow = results["original"]
        for path, (curve, seconds) in results.items():
            gap = max(abs(a - b) for a, b in zip(curve, expected, strict=True))
            figures = f"{curve[0]:10.5f} {curve[-1]:10.5f} {gap:12.1e} {seconds * 1e3:10.1f} {slow / seconds:9.2f}"
            print(f"{device:7} {path:19} {figures}", flush=True)

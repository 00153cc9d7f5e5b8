"""The time and memory of a training step on the CPU, beside eager PyTorch and torch.compile. For docs/benchmarks.md.

Usage: python benchmarks/training.py FOLDER [MODEL ...]    on an idle machine with Linux. tables.py publishes it.
"""

import ctypes
import gc
import json
import multiprocessing
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from models import THREADS

import normopt

TRAINED = "nfnet_f0", "resnetv2_50x1_bit", "resnet50", "efficientnet_b0", "convnext_tiny", "vit_small_patch16_224"
TOOLS = "eager", "eager, channels_last", "torch.compile", "torch.compile, channels_last", "normopt"
BATCH, SIDE, WARM_STEPS, STEPS = 16, 224, 3, 5


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(key))


def measure(name: str, tool: str) -> tuple[float, int]:
    """The median seconds of an SGD step, and the process's peak of memory in those steps. Runs in a new process."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    model = timm.create_model(name).train()
    x, labels = torch.randn(BATCH, 3, SIDE, SIDE), torch.randint(1000, (BATCH,))
    if tool == "normopt":
        model = normopt.convert(model, (x[:2],), train=True, tune=False).model
    if tool.endswith("channels_last"):
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    if tool.startswith("torch.compile"):
        model.compile()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        return time.perf_counter() - start

    step()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # what converting or compiling has freed
    Path("/proc/self/clear_refs").write_text("5")
    seconds = [step() for _ in range(WARM_STEPS + STEPS)]
    return statistics.median(seconds[WARM_STEPS:]), _status("VmHWM")


def main(folder: Path, names: list[str]) -> None:
    for name in names or TRAINED:
        path = folder / name / "training.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        found = json.loads(path.read_text()) if path.exists() else {}
        for tool in (tool for tool in TOOLS if tool not in found):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[tool] = process.submit(measure, name, tool).result()
            path.write_text(json.dumps(found, indent=1))
        print(name, found)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])

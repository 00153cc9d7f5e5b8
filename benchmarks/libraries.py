"""Other libraries' models as a `cpu` module beside their originals, and what the guards cost each call."""

import functools
import runpy
import sys
import time
from pathlib import Path

import torch
from torch import nn

import normopt
from normopt.guards.entries import Entry
from normopt.host.timing import time_interleaved
from normopt.models.loading import load_model

LIBRARY = runpy.run_path(str(Path(__file__).parents[1] / "acceptance/library_models.py"))
MODELS = {
    "YOLO11n": (lambda: LIBRARY["seeded"](LIBRARY["yolo"], 96, {})[0], 640),
    "FPN": (lambda: LIBRARY["seeded"](lambda: LIBRARY["smp"]("FPN", "resnet34"), 96, {})[0], 256),
    "microsoft/resnet-50": (lambda: load_model("transformers:microsoft/resnet-50").module, 224),
    "mobilenetv4_conv_small": (lambda: load_model("mobilenetv4_conv_small", random_weights=True).module, 224),
}


def guard_seconds(module: nn.Module, x: torch.Tensor) -> float:
    """The time of a call less that of the model's own `forward` inside it, so with the caches as a call leaves them."""
    entry, kind, inner = module.forward, type(module), []
    assert isinstance(entry, Entry)
    forward = kind.forward

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        output = forward(*arguments)
        inner.append(time.perf_counter() - start)
        return output

    kind.forward = timed  # type: ignore[method-assign]
    try:
        extras = []
        for _ in range(41):
            start = time.perf_counter()
            entry(x)
            extras.append(time.perf_counter() - start - inner[-1])
    finally:
        kind.forward = forward  # type: ignore[method-assign]
    return sorted(extras)[20]


def main(names: list[str]) -> None:
    for name in names or MODELS:
        build, size = MODELS[name]
        model, x = build(), torch.randn(1, 3, size, size)
        module = normopt.convert(model, (torch.randn(1, 3, 96, 96),), tune=False).model
        with torch.no_grad():
            calls = {"original": functools.partial(model, x), "module": functools.partial(module, x)}
            times = {key: timing.median for key, timing in time_interleaved(calls, seconds=4).items()}
            guard = guard_seconds(module, x)
        print(
            f"{name} at {size} px: {times['original'] * 1e3:.1f} ms -> {times['module'] * 1e3:.1f} ms, "
            f"{times['original'] / times['module']:.2f}x; guard {guard * 1e6:.0f} us, {guard / times['module']:.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])

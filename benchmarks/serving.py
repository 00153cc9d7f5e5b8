"""Time a new process's first answer, and a stream of changing sizes, beside ONNX Runtime. For docs/benchmarks.md.

Usage: python benchmarks/serving.py FOLDER    on an idle machine. tables.py publishes the results.
"""

import json
import random
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import normopt
import normopt_runtime
from normopt.models.loading import load_model

THREADS, ROUNDS = 2, 5
COLD = "resnet50"
STREAMED = "mobilenetv3_large_100", "mobilenetv4_conv_small", "efficientnet_b0", "resnet18", "resnet50", "convnext_tiny"
CALLS, HEIGHT, WIDTHS = 320, 224, range(160, 320, 4)

_FIRST_ANSWER = {
    "normopt": f"import normopt_runtime\nnormopt_runtime.load(folder + '/model.normopt', {THREADS})(x)",
    "ONNX Runtime": f"""import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {THREADS}
onnxruntime.InferenceSession(folder + '/plain.onnx', options).run(None, {{'x': x}})""",
}
_AROUND = """import os, sys, numpy
folder, x = sys.argv[1], numpy.ones((1, 3, 224, 224), 'float32')
{}
print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')), flush=True)
os._exit(0)"""


def prepared(name: str, folder: Path) -> Path:
    """A bundle with a native file, and beside that a plain export of the original. Both have open sides."""
    if not (folder / "plain.onnx").exists():
        x = torch.randn(1, 3, HEIGHT, HEIGHT)
        model = load_model(name, random_weights=True, input_shapes=[x.shape]).module
        normopt.convert(model, (x,), tune=False).save(folder, ["native"], dynamic=["height", "width"], force=True)
        sides = [dict.fromkeys((2, 3), torch.export.Dim.AUTO)]
        options: dict[str, Any] = {"input_names": ["x"], "external_data": False, "verbose": False}
        torch.onnx.export(model, (x,), folder / "plain.onnx", dynamic_shapes=sides, **options)
    return folder


def cold_start(folder: Path) -> dict[str, list[float]]:
    """Seconds and peak bytes, with the files in the system's cache."""
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in _FIRST_ANSWER}
    for _ in range(2 * ROUNDS):
        for name, code in _FIRST_ANSWER.items():
            start = time.perf_counter()
            with subprocess.Popen(
                [sys.executable, "-c", _AROUND.format(code), folder], stdout=subprocess.PIPE
            ) as child:
                assert child.stdout
                kilobytes = int(child.stdout.readline())
                runs[name].append((time.perf_counter() - start, 1024.0 * kilobytes))
    return {name: [statistics.median(column) for column in zip(*found, strict=True)] for name, found in runs.items()}


def stream(folder: Path) -> dict[str, float]:
    """The seconds of all the calls, from the first on, of a model that has just been loaded."""
    images = {
        width: np.random.default_rng(width).normal(size=(1, 3, HEIGHT, width)).astype("float32") for width in WIDTHS
    }
    widths = random.Random(0).choices(WIDTHS, k=CALLS)

    def on_onnx_runtime() -> Callable[[np.ndarray], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(folder / "plain.onnx", options)
        return lambda x: session.run(None, {"x": x})

    def as_module() -> Callable[[np.ndarray], Any]:
        module = normopt.load(folder)
        return lambda x: module(torch.from_numpy(x))

    loaders = {
        "ONNX Runtime": on_onnx_runtime,
        "module": as_module,
        "file": lambda: normopt_runtime.load(folder, THREADS),
    }
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(ROUNDS):
        for name, load in loaders.items():
            run = load()
            time.sleep(0.1)  # the last one's threads stop spinning
            start = time.perf_counter()
            for width in widths:
                run(images[width])
            seconds[name].append(time.perf_counter() - start)
            del run
    return {name: statistics.median(found) for name, found in seconds.items()} | {"bind": binding(folder)}


def binding(folder: Path) -> float:
    """The median seconds that a new shape takes, in Python and C++, before its kernels run."""
    model, seconds = normopt_runtime.load(folder), []
    for width in WIDTHS:
        start = time.perf_counter()
        model._call_for(((1, 3, HEIGHT, width),))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main(folder: Path, *names: str) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    results = json.loads(path.read_text()) if (path := folder / "serving.json").exists() else {}
    for name in (name for name in names or ("cold", *STREAMED) if name not in results):
        bundle = prepared(COLD if name == "cold" else name, folder / "serving" / (COLD if name == "cold" else name))
        with torch.no_grad():
            results[name] = cold_start(bundle) if name == "cold" else stream(bundle)
        print(name, results[name], flush=True)
        path.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])

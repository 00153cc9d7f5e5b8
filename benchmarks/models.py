"""Time converted models beside their peers, for docs/benchmarks.md. `make bench` runs the steps in order.

    models.py export FOLDER [MODEL ...]        the ONNX files, which the peers run
    models.py time FOLDER [MODEL ...]          float32; this and the next two need an idle machine
    models.py time-int8 FOLDER [MODEL ...]
    models.py time-compile FOLDER [MODEL ...]  beside torch.compile

Each model has a process of its own, and one that a step has done is passed over. tables.py publishes the results.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
from kinds import KINDS
from torch import Tensor, nn

import normopt
import normopt.conversion.pipeline
import normopt_runtime
from normopt.bench.memory import peak_bytes
from normopt.bench.peers import prepare as prepare_peer
from normopt.formats.onnx import runtimes
from normopt.models.loading import load_model
from normopt.models.seeding import seed_weights

# With the side of their input.
MODELS = {
    "resnet50": 224, "nfnet_f0": 192, "resnetv2_50x1_bit": 224, "convnext_tiny": 224, "densenet121": 224,
    "regnety_008": 224, "efficientnet_b0": 224, "mobilenetv3_large_100": 224, "mobilenetv4_conv_small": 224,
    "vit_small_patch16_224": 224, "swin_tiny_patch4_window7_224": 224, "eva02_tiny_patch14_224": 224,
    "mobilevit_s": 224, "efficientvit_b1": 224,
}  # fmt: skip
COMPILED = ["resnet50", "mobilenetv3_large_100", "vit_small_patch16_224"]  # Inductor takes a minute for each
THREADS, LARGE_BATCH = 2, 8

Results = dict[str, Any]


def build(name: str) -> nn.Module:
    if name in MODELS:
        return load_model(name, random_weights=True, input_shapes=[images(name).shape]).module
    torch.manual_seed(0)
    seed_weights(model := KINDS[name][0]().eval(), (images(name, 2),))
    return model


def images(name: str, batch: int = 1) -> Tensor:
    return torch.randn(batch, *((3, MODELS[name], MODELS[name]) if name in MODELS else KINDS[name][1]))


def batches(name: str) -> tuple[int, ...]:
    return (1, LARGE_BATCH) if name in MODELS else (1,)


def export(name: str, folder: Path) -> Results:
    model = build(name)
    for batch in batches(name):
        peers.export(model, images(name, batch), folder / f"{batch}.onnx")
    return {}


def float32_peers(path: Path) -> dict[str, peers.Runner]:
    return {"ONNX Runtime": runtimes.load(path), "OpenVINO": peers.on_openvino(path, "f32")}


def seconds_of(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure(name: str, folder: Path) -> Results:
    model, x = build(name), images(name)
    seconds, result = seconds_of(lambda: normopt.convert(model, (x,)))
    found: Results = {"convert": seconds}
    result.save(folder / "bundle", ["native"], dynamic=["batch"] * (name in MODELS), force=True)
    file = normopt_runtime.load(folder / "bundle", THREADS)
    for batch in batches(name):
        x, runners = images(name, batch), {"module": result.model, "file": lambda x: file(x.numpy())}
        with torch.no_grad():
            result.model(x)  # the first call of a new size is compared with the Python code
            found["memory"] = [peak_bytes(functools.partial(m, x)) for m in (model, result.model)]
        runners |= float32_peers(folder / f"{batch}.onnx") | ({"eager": model} if batch == 1 else {})
        found[str(batch)] = peers.in_turns(runners, x)
    return found


def measure_int8(name: str, folder: Path) -> Results:
    """Seeded weights say nothing about accuracy, so it is calibrated on noise, and has no budget to meet."""
    samples, plain = [images(name) for _ in range(4)], folder / "1.onnx"
    options: dict[str, Any] = {"precision": "int8", "calibration": samples, "min_snr": -99, "tune": False}
    runners = {"module": normopt.convert(build(name), samples[:1], **options).model}
    runners["ONNX Runtime"] = runtimes.load(peers.quantise_with_onnx_runtime(plain, samples, folder / "int8.onnx"))
    path = peers.quantise_with_nncf(plain, samples, folder / "int8.xml")
    runners |= {f"OpenVINO, {rest}": peers.on_openvino(path, rest) for rest in (None, "f32")}
    return peers.in_turns(runners, images(name))


def measure_compile(name: str, folder: Path) -> Results:
    import torch._inductor.compile_fx  # so that the time to compile does not include it

    model, x = build(name), images(name)
    module, backend = normopt.convert(model, (x,)).model, torch.compile(build(name), backend="normopt")
    seconds, inductor = seconds_of(lambda: prepare_peer("torch.compile", model, (x,)))
    runners = {"Inductor": lambda _: inductor(), "backend": backend, "module": module}
    return {"compile": seconds, **peers.in_turns(runners, x)}


STEPS = {"export": export, "time": measure, "time-int8": measure_int8, "time-compile": measure_compile}


def models_of(step: str) -> list[str]:
    return {"time-int8": [*MODELS], "time-compile": COMPILED}.get(step, [*MODELS, *KINDS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.models or models_of(options.step):
        if (results := options.folder / name / f"{options.step}.json").exists():
            continue
        if options.here:
            warnings.simplefilter("ignore")
            results.parent.mkdir(parents=True, exist_ok=True)
            if options.step.startswith("time"):
                torch.set_num_threads(THREADS)
            results.write_text(json.dumps(STEPS[options.step](name, results.parent), indent=1))
            continue
        print(options.step, name, flush=True)
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, options.step, options.folder, name, "--here"]
            subprocess.run(command, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main()

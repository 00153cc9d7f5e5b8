"""Time converted models beside their peers, for docs/benchmarks.md. `make bench` runs the steps in order.

    models.py export FOLDER [MODEL ...]     the model and its ONNX file, which the other steps start from
    models.py prepare FOLDER [MODEL ...]    the peers' other files, and int8
    models.py time FOLDER [MODEL ...]       on an idle machine
    models.py time-avx2 FOLDER [MODEL ...]  one image in float32, on an idle machine without AVX-512; needs no `prepare`

Each model has a process of its own, and one that a step has done is passed over. tables.py publishes the results.
"""

import argparse
import functools
import json
import os
import runpy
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
import torch._inductor.compile_fx  # neither side's time to prepare includes its imports
from torch import Tensor, nn

import normopt
import normopt.conversion.pipeline
import normopt.ops
from normopt.bench.memory import peak_bytes
from normopt.bench.peers import prepare as prepare_peer
from normopt.formats.onnx import runtimes
from normopt.models.loading import load_model

# With the side of their input.
MODELS = {
    "resnet50": 224, "nfnet_f0": 192, "resnetv2_50x1_bit": 224, "convnext_tiny": 224, "densenet121": 224,
    "regnety_008": 224, "efficientnet_b0": 224, "mobilenetv3_large_100": 224, "mobilenetv4_conv_small": 224,
    "vit_small_patch16_224": 224, "swin_tiny_patch4_window7_224": 224, "eva02_tiny_patch14_224": 224,
    "mobilevit_s": 224, "efficientvit_b1": 224,
}  # fmt: skip
OTHER_LIBRARIES = {"YOLO11n": 640, "FPN": 256}  # in float32 at batch 1 alone
THREADS, LARGE_BATCH = 2, 8

Results = dict[str, Any]


def build(name: str) -> nn.Module:
    if name in MODELS:
        return load_model(name, random_weights=True, input_shapes=[images(name).shape]).module
    library = runpy.run_path(str(Path(__file__).parents[1] / "acceptance/library_models.py"))
    builder = library["yolo"] if name == "YOLO11n" else functools.partial(library["smp"], name, "resnet34")
    return library["seeded"](builder, 96, {})[0]


def images(name: str, batch: int = 1) -> Tensor:
    side = (MODELS | OTHER_LIBRARIES)[name]
    return torch.randn(batch, 3, side, side)


def export(name: str, folder: Path) -> Results:
    torch.save(model := build(name), folder / "original.pt")
    peers.export(model, images(name), folder / "1.onnx")
    return {}


def prepare(name: str, folder: Path) -> Results:
    """Seeded weights say nothing about accuracy, so int8 is calibrated on noise, and has no budget to meet."""
    if name in MODELS:
        model, plain = torch.load(folder / "original.pt", weights_only=False), folder / "1.onnx"
        peers.export(model, images(name, LARGE_BATCH), folder / f"{LARGE_BATCH}.onnx")
        samples = [images(name) for _ in range(4)]
        peers.quantise_with_nncf(plain, samples, folder / "int8.xml")
        peers.quantise_with_onnx_runtime(plain, samples, folder / "int8.onnx")
        int8 = normopt.convert(model, samples[:1], precision="int8", calibration=samples, min_snr=-99, tune=False)
        torch.save(int8.model, folder / "int8.pt")
    return {}


def float32_peers(path: Path) -> dict[str, peers.Runner]:
    return {"ONNX Runtime": runtimes.load(path), "OpenVINO": peers.on_openvino(path, "f32")}


def seconds_of(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure(name: str, folder: Path) -> Results:
    model, x = torch.load(folder / "original.pt", weights_only=False), images(name)
    found: Results = {}
    found["convert"], module = seconds_of(lambda: normopt.convert(model, (x,)).model)
    runners = {"eager": model, "normopt": module, **float32_peers(folder / "1.onnx")}
    if name in MODELS:
        found["compile"], compiled = seconds_of(lambda: prepare_peer("torch.compile", model, (x,)))
        runners["torch.compile"] = lambda _: compiled()
        runners["normopt int8"] = torch.load(folder / "int8.pt", weights_only=False)
        runners["ONNX Runtime int8"] = runtimes.load(folder / "int8.onnx")
        runners |= {f"OpenVINO int8, {rest}": peers.on_openvino(folder / "int8.xml", rest) for rest in (None, "f32")}
    found["1"] = peers.in_turns(runners, x)
    del runners
    if name in MODELS:
        x = images(name, LARGE_BATCH)
        with torch.no_grad():
            module(x)  # the first call of a new size is compared with the Python code
            found["memory"] = [peak_bytes(functools.partial(m, x)) for m in (model, module)]
        found[str(LARGE_BATCH)] = peers.in_turns(
            {"normopt": module, **float32_peers(folder / f"{LARGE_BATCH}.onnx")}, x
        )
    return found


def measure_avx2(name: str, folder: Path) -> Results:
    if normopt.ops.native_status().instruction_set != "avx2" or torch.backends.cpu.get_cpu_capability() != "AVX2":
        sys.exit("time-avx2 needs a processor with AVX2 and no AVX-512, as ONNX Runtime cannot be held to AVX2.")
    model, x = torch.load(folder / "original.pt", weights_only=False), images(name)
    module = normopt.convert(model, (x,)).model
    return peers.in_turns({"normopt": module, **float32_peers(folder / "1.onnx")}, x)


STEPS = {"export": export, "prepare": prepare, "time": measure, "time-avx2": measure_avx2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=[*MODELS, *OTHER_LIBRARIES])
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.models:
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

"""Time normopt's float32 ONNX file beside the one from plain `torch.onnx.export`, on ONNX Runtime at batch 1.

python benchmarks/onnx_files.py export FOLDER [MODEL ...]
python benchmarks/onnx_files.py time FOLDER [MODEL ...]      # on an idle machine
"""

import functools
import sys
from pathlib import Path

import timm
import torch

from normopt.conversion.options import Options
from normopt.conversion.pipeline import rewrite_loaded
from normopt.formats import FORMATS
from normopt.formats.subject import Subject
from normopt.host.progress import quiet
from normopt.host.timing import time_interleaved
from normopt.models.loading import load_model

MODELS = [
    "resnet50", "nfnet_f0", "resnetv2_50x1_bit", "convnext_tiny", "densenet121", "regnety_008", "efficientnet_b0",
    "mobilenetv3_large_100", "mobilenetv4_conv_small", "vit_small_patch16_224", "swin_tiny_patch4_window7_224",
    "eva02_tiny_patch14_224", "mobilevit_s", "efficientvit_b1",
]  # fmt: skip
ONNX = FORMATS["onnx"]


def shape(name: str) -> tuple[int, ...]:
    size = min(224, timm.get_pretrained_cfg(name).input_size[1])
    return 1, 3, size, size


def export(folder: Path, name: str) -> None:
    """Without a bundle's checks, which take longer than the export: `measure` compares the two files."""
    loaded = load_model(name, random_weights=True, input_shapes=[shape(name)])
    rewritten, _ = rewrite_loaded(loaded, Options(target="onnx"))
    subject = Subject(rewritten.model, loaded.example, rewritten.workload.other_batch, None, None)
    with quiet():
        written = ONNX.export(subject, folder / f"{name}.onnx")
        torch.onnx.export(loaded.module, loaded.example, folder / f"{name}.plain.onnx", dynamo=True, verbose=False)
    print(name, written, flush=True)


def measure(folder: Path, name: str) -> None:
    x = torch.randn(shape(name))
    calls = {kind: functools.partial(ONNX.load(folder / f"{name}{kind}.onnx"), x) for kind in (".plain", "")}
    [theirs], [ours] = (call() for call in calls.values())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * float(theirs.abs().max()))
    plain, own = (timing.median for timing in time_interleaved(calls, seconds=5, warmup=3).values())
    print(f"| {name} | {plain * 1e3:.1f} | {own * 1e3:.1f} | {plain / own:.2f} |", flush=True)


if __name__ == "__main__":
    action, folder, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or MODELS:
        {"export": export, "time": measure}[action](Path(folder), name)

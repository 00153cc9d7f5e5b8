"""Memory and time on large images and volumes, beside ONNX Runtime. For docs/benchmarks.md.

Usage: python benchmarks/memory.py FOLDER    on an idle machine with Linux. tables.py publishes the results.
"""

import json
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import models
import torch

import normopt

SIDES = {"LinkNet": (512, 2048), "style-transfer": (512, 2048), "UNet-3D": (80, 160)}

# What each has to import, and then how it makes `run`.
_RUNNERS = {
    "ONNX Runtime": (
        f"import onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = {models.THREADS}",
        "session = ort.InferenceSession(folder + '/plain.onnx', options); run = lambda: session.run(None, {'x': x})",
    ),
    "file": (
        "import normopt_runtime",
        f"file = normopt_runtime.load(folder + '/bundle', {models.THREADS}); run = lambda: file(x)",
    ),
    "module": (
        f"import models, normopt, torch; torch.set_num_threads({models.THREADS}); original = models.build(name)",
        "module = normopt.load(folder + '/bundle', model=original); run = lambda: module(torch.from_numpy(x))",
    ),
}
_AROUND = """import sys, timeit, numpy
folder, name, *shape = sys.argv[1:]
x = numpy.random.default_rng(0).standard_normal([*map(int, shape)], 'float32')
status = lambda key: next(int(line.split()[1]) for line in open('/proc/self/status') if line.startswith(key))
{}
open('/proc/self/clear_refs', 'w').write('5')
before = status('VmRSS')
{}
seconds = min(timeit.repeat(run, number=1, repeat=3))
print(seconds, 1024 * (status('VmHWM') - before))"""


def prepare(name: str, folder: Path) -> None:
    """A bundle with a native file, and beside it a plain export of the original. Both have open sides."""
    model, x = models.build(name), models.images(name)
    sides = ["depth", "height", "width"][2 - x.dim() :]
    normopt.convert(model, (x,), tune=False).save(folder / "bundle", ["native"], dynamic=sides, force=True)
    options: dict[str, Any] = {"input_names": ["x"], "external_data": False, "verbose": False}
    opened = [dict.fromkeys(range(2, x.dim()), torch.export.Dim.AUTO)]
    torch.onnx.export(model, (x,), folder / "plain.onnx", dynamic_shapes=opened, **options)


def measure(name: str, folder: Path, side: int) -> dict[str, list[float]]:
    """The seconds of a call, and how far loading and three calls raise a new process's peak of memory."""
    _, channels, *sides = models.images(name).shape
    arguments = [str(x) for x in (folder.resolve(), name, 1, channels, *[side] * len(sides))]
    found = {}
    for runner, code in _RUNNERS.items():
        command = [sys.executable, "-c", _AROUND.format(*code), *arguments]
        output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
        found[runner] = [float(x) for x in output.split()[-2:]]
    return found


def main(folder: Path) -> None:
    warnings.simplefilter("ignore")
    for name, sides in SIDES.items():
        if not ((own := folder / "memory" / name) / "plain.onnx").exists():
            prepare(name, own)
        if not (results := folder / name / "memory.json").exists():
            results.parent.mkdir(exist_ok=True)
            results.write_text(json.dumps({side: measure(name, own, side) for side in sides}, indent=1))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))

"""Time `normopt.load` in a new process that has imported torch: python benchmarks/loading.py [MODEL or bundle ...]"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 5
_TIMED = """
import json, sys, time, torch
marks = [time.perf_counter()]
cpu = time.process_time()
from normopt import load
marks.append(time.perf_counter())
load(sys.argv[1])
marks.append(time.perf_counter())
print(json.dumps([marks[2] - marks[0], marks[1] - marks[0], time.process_time() - cpu]))
"""


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, "-P", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def main(names: list[str]) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            bundle = Path(name) if Path(name, "manifest.json").is_file() else Path(scratch, "bundle")
            if not bundle.exists():
                python("-m", "normopt", "convert", name, "--random-weights", "--no-tune", "-o", str(bundle))
            rounds = [json.loads(python("-c", _TIMED, str(bundle))) for _ in range(ROUNDS)]
            megabytes = sum(path.stat().st_size for path in bundle.rglob("*") if path.is_file()) / 1e6
        total, imports, cpu = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {total:.2f} s, of which imports {imports:.2f} s; CPU time {cpu:.2f} s; {megabytes:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1:] or ["resnet50", "torchvision:resnet50", "vit_small_patch16_224", "nfnet_f0"])

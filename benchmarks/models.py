"""Time converted models beside their peers, and write the tables and the chart of docs/benchmarks.md.

Run it on an idle machine, with `make bench`. Each measurement has a process of its own, and an empty compiler cache.
"""

import argparse
import dataclasses
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

MODELS = {
    "resnet50": 224,
    "nfnet_f0": 192,
    "resnetv2_50x1_bit": 224,
    "efficientnet_b0": 224,
    "densenet121": 224,
    "mobilenetv3_large_100": 224,
}
BATCHES = (1, 16)
THREADS = 2
COLUMNS = {
    "module": "normopt module",
    "torch.compile": "compile + freezing",
    "jit optimize": "jit optimize",
    "plain ONNX": "plain ONNX",
    "model.onnx": "normopt ONNX",
}
DOCS = Path(__file__).parent.parent / "docs"

Results = dict[str, Any]


def measure(name: str) -> Results:
    """Convert one model without tuning, then time it as `normopt bench --peers` does."""
    import torch
    import torch._inductor.compile_fx  # neither side's time includes its imports

    import normopt
    import normopt.conversion.pipeline
    from normopt.bench.bundles import time_bundle
    from normopt.bench.peers import PEERS
    from normopt.models.loading import load_model

    torch.set_num_threads(THREADS)
    loaded = load_model(name, random_weights=True, input_shapes=[(1, 3, MODELS[name], MODELS[name])])
    start = time.perf_counter()
    result = normopt.convert(loaded.module, loaded.example, tune=False)
    found: Results = {"convert": time.perf_counter() - start}
    with tempfile.TemporaryDirectory() as folder:
        bundle = result.save(Path(folder, "bundle"), ["onnx"])
        del result
        for batch in BATCHES:
            timings = time_bundle(
                bundle, loaded.module, batch, THREADS, seconds=8, peers=[p for p in PEERS if p in COLUMNS]
            )
            if timings.notices:
                sys.exit(" ".join(timings.notices))
            found[str(batch)] = {row.name: dataclasses.asdict(row) for row in timings.rows}
    return found


def speed_table(results: Results, batch: int) -> list[str]:
    rows = [["model", "eager, ms", *COLUMNS.values(), "module / compile"]]
    for name, found in results.items():
        timed = found[str(batch)]
        speedups = [timed[column]["speedup"] for column in COLUMNS]
        rows.append([name, f"{timed['original']['median'] * 1e3:,.0f}", *_ratios(speedups)])
    means = [statistics.geometric_mean(f[str(batch)][c]["speedup"] for f in results.values()) for c in COLUMNS]
    return [f"Batch {batch}:", "", *_markdown([*rows, ["**geometric mean**", "", *_ratios(means)]])]


def conversion_table(results: Results) -> list[str]:
    rows = [["model", "`normopt.convert`, s", "`torch.compile`, s", "share"]]
    for name, found in results.items():
        ours, theirs = found["convert"], found["1"]["torch.compile"]["setup_seconds"]
        rows.append([name, f"{ours:.1f}", f"{theirs:.0f}", f"{ours / theirs:.0%}"])
    return _markdown(rows)


def _ratios(speedups: list[float]) -> list[str]:
    return [f"{ratio:.2f}" for ratio in (*speedups, speedups[0] / speedups[1])]


def _markdown(rows: list[list[str]]) -> list[str]:
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return ["| " + " | ".join(row) + " |" for row in (rows[0], rule, *rows[1:])]


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "timm", "onnxruntime"))
    return f"Measured on {names[0] if names else platform.machine()}, {THREADS} threads, float32; {libraries}."


def draw(results: Results, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = {"module": "#0b6bcb", "torch.compile": "#e08a1e", "plain ONNX": "#8a8f98"}
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, batch in zip(figure.subplots(1, len(BATCHES), sharex=True, sharey=True), BATCHES, strict=True):
        for place, (column, colour) in enumerate(shown.items()):
            speedups = [found[str(batch)][column]["speedup"] for found in results.values()]
            label = "ONNX Runtime" if column == "plain ONNX" else COLUMNS[column]
            bars = axes.barh([n + (place - 1) * 0.28 for n in range(len(results))], speedups, 0.26, color=colour)
            bars.set_label(label)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=f"batch {batch}", xlabel="speed-up over eager PyTorch", ylim=(len(results) - 0.5, -0.5))
        axes.set_yticks(range(len(results)), list(results))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "normopt"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def publish(results: Results) -> None:
    speed = [line for batch in BATCHES for line in (*speed_table(results, batch), "")]
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for marker, lines in {"speed": [*speed, machine()], "conversion": conversion_table(results)}.items():
        table = "\n".join(lines)
        print(table, end="\n\n")
        text = re.sub(rf"(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)", table + "\n", text, count=1, flags=re.S)
    page.write_text(text)
    draw(results, DOCS / "benchmarks.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps each model's results, so that a run can be resumed")
    parser.add_argument("--only", choices=MODELS, help="measure this model, and publish nothing")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    files = {name: options.folder / f"{name}.json" for name in MODELS}
    if options.only:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            files[options.only].write_text(json.dumps(measure(options.only), indent=1))
        return
    for name, file in files.items():
        if not file.exists():
            print(f"Timing {name}", flush=True)
            subprocess.run([sys.executable, __file__, options.folder, "--only", name], check=True)
    publish({name: json.loads(file.read_text()) for name, file in files.items()})


if __name__ == "__main__":
    main()

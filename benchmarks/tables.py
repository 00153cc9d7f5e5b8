"""Write what the other benchmarks have measured into README.md and docs/benchmarks.md, with the chart.

Usage: python benchmarks/tables.py time|time-int8|time-compile|memory|detectors|serving|training FOLDER
"""

import json
import platform
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from memory import SIDES
from models import KINDS, LARGE_BATCH, MODELS, THREADS, models_of
from training import TRAINED

ROOT = Path(__file__).parents[1]
PEERS = "ONNX Runtime", "OpenVINO"
LEVEL = 0.95  # a ratio under this is a loss

Seconds = Mapping[str, float]
Table = list[list[str]]


def results_of(step: str, folder: Path, names: Iterable[str] = ()) -> dict[str, Any]:
    return {name: json.loads((folder / name / f"{step}.json").read_text()) for name in names or models_of(step)}


def fastest(seconds: Seconds, *names: str) -> float:
    return min(taken for name, taken in seconds.items() if name.partition(",")[0] in names)


def shown(value: float) -> str:
    return f"{value:.2f}" if round(value, 2) >= LEVEL else f"**{value:.2f}**"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f}"


def with_means(titles: list[str], rows: Mapping[str, list[float]], formats: list[Callable[[float], str]]) -> Table:
    means = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    cells = {name: [f(x) for f, x in zip(formats, row, strict=True)] for name, row in {**rows, "": means}.items()}
    return [["model", *titles], *([name or "*geometric mean*", *row] for name, row in cells.items())]


def beside_peers(runs: Mapping[str, Seconds]) -> Table:
    """Each tool's time, and then the speed of ours over the faster peer's."""
    first = next(iter(runs.values()))
    ours = [name for name in ("module", "file") if name in first]
    tools = [*["eager"] * ("eager" in first), *PEERS, *ours]
    rows = {
        name: [*(fastest(run, tool) for tool in tools), *(fastest(run, *PEERS) / run[tool] for tool in ours)]
        for name, run in runs.items()
    }
    titles = [tool.replace("ONNX Runtime", "ORT") for tool in tools] + [f"{tool}'s ratio" for tool in ours]
    return with_means(titles, rows, [*[milliseconds] * len(tools), *[shown] * len(ours)])


def float32(folder: Path) -> dict[str, Table]:
    results = results_of("time", folder)
    draw({name: found["1"] for name, found in results.items()}, ROOT / "docs/benchmarks.svg")
    costs = [[name, f"{found['convert']:.0f}", *map(megabytes, found["memory"])] for name, found in results.items()]
    return {
        "speed": beside_peers({name: results[name]["1"] for name in MODELS}),
        "kinds": beside_peers({name: results[name]["1"] for name in KINDS}),
        "batch": beside_peers({name: results[name][str(LARGE_BATCH)] for name in MODELS}),
        "costs": [["model", "convert, s", "eager, MB", "module, MB"], *costs[: len(MODELS)]],
    }


def int8(folder: Path) -> dict[str, Table]:
    return {"int8": beside_peers(results_of("time-int8", folder))}


def compiled(folder: Path) -> dict[str, Table]:
    rows = [
        [name, *(milliseconds(found[tool]) for tool in ("Inductor", "backend", "module")), f"{found['compile']:.0f}"]
        for name, found in results_of("time-compile", folder).items()
    ]
    return {"compile": [["model", "Inductor", "normopt's backend", "module", "Inductor's first call, s"], *rows]}


def large_inputs(folder: Path) -> dict[str, Table]:
    rows = [["model", "side", "ORT, MB", "module, MB", "file, MB", "ORT", "module", "file"]]
    for name, sides in results_of("memory", folder, SIDES).items():
        for side, found in sides.items():
            seconds, peaks = zip(*(found[tool] for tool in ("ONNX Runtime", "module", "file")), strict=True)
            rows.append([name, side, *map(megabytes, peaks), *(f"{taken * 1e3:.0f}" for taken in seconds)])
    return {"memory": rows}


def detectors(folder: Path) -> dict[str, Table]:
    rows = [["model", "ORT", "module", "module's ratio"]]
    for name, found in json.loads((folder / "detectors" / "detectors.json").read_text()).items():
        means = [f"{statistics.mean(found['seconds'][tool]) * 1e3:.0f}" for tool in ("ONNX Runtime", "module")]
        rows.append([name, *means, shown(found["ratio"])])
    return {"detectors": rows}


def serving(folder: Path) -> dict[str, Table]:
    results, rows = json.loads((folder / "serving.json").read_text()), {}
    cold = [[name, f"{seconds:.2f}", megabytes(peak)] for name, (seconds, peak) in results.pop("cold").items()]
    for name, found in results.items():
        peer = found["ONNX Runtime"]
        rows[name] = [peer, peer / found["module"], peer / found["file"], found["bind"] * 1e3]
    titles, two = ["ORT, s", "module's ratio", "file's ratio", "new shape, ms"], "{:.2f}".format
    return {
        "cold start": [["runtime", "seconds", "peak memory, MB"], *cold],
        "streams": with_means(titles, rows, [two, shown, shown, two]),
    }


def training(folder: Path) -> dict[str, Table]:
    """Each peer's time and memory are the least of its two layouts."""
    tools, rows = ("eager", "torch.compile", "normopt"), {}
    for name, runs in results_of("training", folder, TRAINED).items():
        times, peaks = ([fastest({k: run[i] for k, run in runs.items()}, tool) for tool in tools] for i in (0, 1))
        rows[name] = [*times, times[0] / times[2], times[1] / times[2], *peaks]
    titles = [
        *(f"{tool}, ms" for tool in tools),
        "over eager",
        "over torch.compile",
        *(f"{tool}, MB" for tool in tools),
    ]
    return {"training": with_means(titles, rows, [lambda x: f"{x * 1e3:.0f}"] * 3 + [shown] * 2 + [megabytes] * 3)}


def markdown(rows: Table) -> str:
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], rule, *rows[1:]))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "timm", "onnxruntime", "openvino", "nncf"))
    return f"{names[0] if names else platform.machine()}, {THREADS} threads; {libraries}.\n"


def draw(runs: Mapping[str, Seconds], path: Path) -> None:
    colours = {"module": "#0b6bcb", "OpenVINO": "#e08a1e", "ONNX Runtime": "#8a8f98"}
    figure = Figure(figsize=(10, 7), layout="constrained")
    groups = {"classifiers": list(MODELS), "other kinds": list(KINDS)}
    for axes, (title, names) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        for place, (tool, colour) in enumerate(colours.items()):
            speedups = [runs[name]["eager"] / runs[name][tool] for name in names]
            places = [n + (place - 1) * 0.28 for n in range(len(names))]
            bars = axes.barh(places, speedups, 0.26, color=colour, label=tool.replace("module", "normopt"))
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=title, xlabel="speed-up over eager PyTorch", ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "normopt", "savefig.facecolor": "white"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


STEPS = {"time": float32, "time-int8": int8, "time-compile": compiled}
STEPS |= {"memory": large_inputs, "detectors": detectors, "serving": serving, "training": training}


def main(step: str, folder: Path) -> None:
    parts = {name: markdown(table) for name, table in STEPS[step](folder).items()} | {f"{step} machine": machine()}
    for page in ROOT / "README.md", ROOT / "docs/benchmarks.md":
        text = page.read_text()
        for marker, part in parts.items():
            text = re.sub(rf"(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)", part, text, count=1, flags=re.S)
        page.write_text(text)
    print(*parts.values(), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in STEPS:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))

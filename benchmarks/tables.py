"""Write what models.py or serving.py has measured into README.md and docs/benchmarks.md, with the chart.

Usage: python benchmarks/tables.py time|time-avx2|serving FOLDER
"""

import json
import platform
import re
import statistics
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from models import LARGE_BATCH, MODELS, OTHER_LIBRARIES, THREADS

ROOT = Path(__file__).parents[1]
PEERS = "ONNX Runtime", "OpenVINO"
LEVEL = 0.95  # a ratio under this is a loss

Seconds = Mapping[str, float]
Table = list[list[str]]


def fastest(seconds: Seconds, *names: str) -> float:
    return min(taken for name, taken in seconds.items() if name.partition(",")[0] in names)


def ratio(seconds: Seconds, suffix: str = "") -> float:
    """normopt's speed over the faster peer's."""
    return fastest(seconds, *(peer + suffix for peer in PEERS)) / seconds["normopt" + suffix]


def shown(value: float) -> str:
    return f"{value:.2f}" if round(value, 2) >= LEVEL else f"**{value:.2f}**"


def with_means(titles: list[str], rows: Mapping[str, list[float]], formats: list[Callable[[float], str]]) -> Table:
    means = [statistics.geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    cells = {name: [f(x) for f, x in zip(formats, row, strict=True)] for name, row in {**rows, "": means}.items()}
    return [["model", *titles], *([name or "*geometric mean*", *row] for name, row in cells.items())]


def headline(results: Mapping[str, Any]) -> Table:
    rows = {}
    for name in MODELS:
        seconds = results[name]["1"]
        floats = [seconds[tool] * 1e3 for tool in ("eager", "torch.compile", *PEERS, "normopt")]
        integers = [fastest(seconds, f"{tool} int8") * 1e3 for tool in (*PEERS, "normopt")]
        rows[name] = [*floats, ratio(seconds), *integers, ratio(seconds, " int8")]
    titles = ["eager", "compile", "ORT", "OpenVINO", "normopt", "ratio", "ORT int8", "OpenVINO int8", "normopt int8"]
    time = "{:.1f}".format
    return with_means([*titles, "ratio"], rows, [*[time] * 5, shown, *[time] * 3, shown])


def beside_peers(runs: Mapping[str, Seconds]) -> Table:
    tools = *PEERS, "normopt"
    rows = {name: [*(seconds[tool] * 1e3 for tool in tools), ratio(seconds)] for name, seconds in runs.items()}
    return with_means(["ORT", "OpenVINO", "normopt", "ratio"], rows, [*["{:.1f}".format] * 3, shown])


def costs(results: Mapping[str, Any]) -> Table:
    rows = [["model", "convert, s", "compile, s", "eager, MB", "normopt, MB"]]
    for name in MODELS:
        found = results[name]
        memory = [f"{size / 1e6:.0f}" for size in found["memory"]]
        rows.append([name, f"{found['convert']:.0f}", f"{found['compile']:.0f}", *memory])
    return rows


def cold_start(results: Mapping[str, list[float]]) -> Table:
    rows = [[name, f"{seconds:.2f}", f"{peak / 1e6:.0f}"] for name, (seconds, peak) in results.items()]
    return [["runtime", "seconds", "peak memory, MB"], *rows]


def streams(results: Mapping[str, Seconds]) -> Table:
    rows = {}
    for name, found in results.items():
        peer = found["ONNX Runtime"]
        rows[name] = [peer, peer / found["module"], peer / found["file"], found["bind"] * 1e3]
    two = "{:.2f}".format
    return with_means(["ORT, s", "module's ratio", "file's ratio", "new shape, ms"], rows, [two, shown, shown, two])


def markdown(rows: Table) -> str:
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], rule, *rows[1:]))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "timm", "onnxruntime", "openvino", "nncf"))
    return f"{names[0] if names else platform.machine()}, {THREADS} threads; {libraries}.\n"


def draw(results: Mapping[str, Any], path: Path) -> None:
    colours = {"normopt": "#0b6bcb", "OpenVINO": "#e08a1e", "ONNX Runtime": "#8a8f98"}
    figure = Figure(figsize=(9, 7), layout="constrained")
    for axes, suffix in zip(figure.subplots(1, 2, sharey=True), ("", " int8"), strict=True):
        for place, (tool, colour) in enumerate(colours.items()):
            speedups = [results[name]["1"]["eager"] / fastest(results[name]["1"], tool + suffix) for name in MODELS]
            places = [n + (place - 1) * 0.28 for n in range(len(MODELS))]
            axes.bar_label(axes.barh(places, speedups, 0.26, color=colour, label=tool), fmt="%.1f", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=suffix or "float32", xlabel="speed-up over eager float32", ylim=(len(MODELS) - 0.5, -0.5))
        axes.set_yticks(range(len(MODELS)), list(MODELS))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "normopt", "savefig.facecolor": "white"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def parts_for(step: str, folder: Path) -> dict[str, str]:
    if step == "serving":
        found = json.loads((folder / "serving.json").read_text())
        tables = {"cold start": cold_start(found.pop("cold")), "streams": streams(found)}
        return {name: markdown(table) for name, table in tables.items()} | {"serving machine": machine()}
    results = {name: json.loads((folder / name / f"{step}.json").read_text()) for name in MODELS | OTHER_LIBRARIES}
    if step == "time-avx2":
        timm, others = (beside_peers({name: results[name] for name in names}) for names in (MODELS, OTHER_LIBRARIES))
        parts = {"AVX2": markdown(timm + others[1:-1]), "AVX2 machine": machine()}
    else:
        parts = {
            "speed": markdown(headline(results)),
            "batch": markdown(beside_peers({name: results[name][str(LARGE_BATCH)] for name in MODELS})),
            "libraries": markdown(beside_peers({name: results[name]["1"] for name in OTHER_LIBRARIES})[:-1]),
            "costs": markdown(costs(results)),
            "machine": machine(),
        }
        draw(results, ROOT / "docs/benchmarks.svg")
    return parts


def main(step: str, folder: Path) -> None:
    parts = parts_for(step, folder)
    for page in ROOT / "README.md", ROOT / "docs/benchmarks.md":
        text = page.read_text()
        for marker, part in parts.items():
            text = re.sub(rf"(?<=<!-- {marker} -->\n).*?(?=<!-- end -->)", part, text, count=1, flags=re.S)
        page.write_text(text)
    print(*parts.values(), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

"""Write each of the sweep's models as a jax program or a native file, and compare it with the original at other sizes.

Usage: python sweep/programs.py jax|native ZOO.toml LOG.jsonl    (models that are in the log are not run again)

This is a small part of a conversion's checks, so that every family is affordable. The tolerance is a conversion's.
"""

import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from normopt.conversion.exports import open_export
from normopt.conversion.pipeline import load_named, rewrite_loaded
from normopt.errors import summary
from normopt.formats import FORMATS
from normopt.formats.sizes.exploring import NotOpen
from normopt.formats.subject import Request, Subject
from normopt.gate.entry import Entry
from normopt.gate.zoo import read_zoo
from normopt.host.progress import quiet
from normopt.verification.compare import Tolerance
from normopt.verification.judge import differences
from normopt.verification.reference import Reference


def _measure(name: str, entry: Entry) -> dict[str, Any]:
    """A native file is asked for an open height and width first."""
    format, is_native = FORMATS[name], name == "native"
    options = dataclasses.replace(entry, target="cpu" if is_native else "tpu", formats=[name], audit=False, tune=False)
    loaded = load_named(entry.model, options)
    rewritten, _ = rewrite_loaded(loaded, options)
    given = rewritten.model, loaded.example, rewritten.workload.other_batch, None, rewritten.value_branch
    with tempfile.TemporaryDirectory() as scratch, quiet(), torch.no_grad():
        path = Path(scratch, format.path)
        try:
            written = format.export(Subject(*given, Request(("height", "width") if is_native else ())), path)
        except NotOpen:
            written = format.export(Subject(*given), path)
        batch, *image = loaded.example[0].shape
        # The export has tried one or both of these, and jax compiles once for each batch.
        inputs = [(torch.randn(size, *image),) for size in ((1, 2) if written.dynamic_batch else (batch,))]
        probes = list(map(Reference(loaded.module, torch.float32).expect, inputs))
        found = differences(open_export(format.load, path, written), probes, Tolerance())
    worst = max(found, key=lambda one: (not one.passed, one.error))
    return {
        **({} if worst.passed else {"problem": worst.describe()}),
        "error": worst.error,
        "tolerance": worst.tolerance,
        "own_error": max(error for probe in probes for error in probe.rounding.values()),
        "any_batch": written.dynamic_batch,
        "any_resolution": written.any_resolution,
        "limits": [limit.text() for limit in written.limits],
    }


def main(name: str, zoo: Path, log: Path) -> int:
    log.touch()
    rows = {row["model"]: row for row in map(json.loads, log.read_text("utf-8").splitlines())}
    for entry in read_zoo(zoo).entries:
        if entry.model not in rows:
            start = time.monotonic()
            try:
                rows[entry.model] = {"model": entry.model, **_measure(name, entry)}
            except Exception as error:
                rows[entry.model] = {"model": entry.model, "problem": summary(error)}
            rows[entry.model]["seconds"] = round(time.monotonic() - start, 1)
            with log.open("a", encoding="utf-8") as file:
                print(json.dumps(rows[entry.model]), file=file)
    wrong = [row for row in rows.values() if "problem" in row]
    print(*wrong, f"{len(rows) - len(wrong)} of {len(rows)} programs pass.", sep="\n")
    for key in "any_batch", "any_resolution":
        print(f"{sum(row.get(key, False) for row in rows.values())} take {key.replace('_', ' ')}.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(Path, sys.argv[2:])))

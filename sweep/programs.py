"""Write each of the sweep's models as a jax program, and compare it with the original at another batch size.

Usage: python sweep/programs.py ZOO.toml LOG.jsonl    (models that are in the log are not run again)

This is a small part of a conversion's checks, so that every family is affordable.
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from normopt import trees
from normopt.conversion.pipeline import load_named, rewrite_loaded
from normopt.errors import summary
from normopt.formats.jax.format import JAX
from normopt.formats.subject import Subject
from normopt.gate.entry import Entry
from normopt.gate.zoo import read_zoo
from normopt.host.progress import quiet
from normopt.verification.compare import relative_error

TOLERANCE = 1e-4


def _measure(entry: Entry) -> dict[str, Any]:
    options = dataclasses.replace(entry, target="tpu", formats=["jax"], audit=False)
    loaded = load_named(entry.model, options)
    rewritten, _ = rewrite_loaded(loaded, options)
    hints = rewritten.workload.other_batch, None, rewritten.value_branch
    with tempfile.TemporaryDirectory() as scratch, quiet(), torch.no_grad():
        written = JAX.export(Subject(rewritten.model, loaded.example, *hints), path := Path(scratch, JAX.path))
        batch, *image = loaded.example[0].shape
        x = torch.randn(batch + written.dynamic_batch, *image)
        pairs = zip(JAX.load(path)(x), trees.tensors(loaded.module.double()(x.double())), strict=True)
        return {"error": max(relative_error(*pair) for pair in pairs), "any_batch": written.dynamic_batch}


def main(zoo: Path, log: Path) -> int:
    log.touch()
    rows = {row["model"]: row for row in map(json.loads, log.read_text("utf-8").splitlines())}
    for entry in read_zoo(zoo).entries:
        if entry.model not in rows:
            try:
                rows[entry.model] = {"model": entry.model, **_measure(entry)}
            except Exception as error:
                rows[entry.model] = {"model": entry.model, "problem": summary(error)}
            with log.open("a", encoding="utf-8") as file:
                print(json.dumps(rows[entry.model]), file=file)
    wrong = [row for row in rows.values() if "problem" in row or row["error"] > TOLERANCE]
    print(*wrong, f"{len(rows) - len(wrong)} of {len(rows)} programs are right to {TOLERANCE:g}.", sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))

"""What the options ask of the files, and the probes on which that is checked."""

import dataclasses
import json
from typing import Any

import torch

from normopt import trees
from normopt.conversion.options import Options
from normopt.conversion.sharing import public_name
from normopt.errors import InputError
from normopt.formats.axes import Axes, Sizes
from normopt.formats.foreign import named_arguments
from normopt.formats.pixels import Pixels
from normopt.formats.subject import Request
from normopt.graph.calls import Inputs
from normopt.graph.shapes import accepts
from normopt.models.loading import LoadedModel
from normopt.models.memory import require_affordable_like
from normopt.models.outputs import kept_by
from normopt.targets.base import Candidate
from normopt.verification.compare import Expected
from normopt.verification.probes import make_probe

SIZED = ("size-1", "size-2", "size-3")  # the kinds of the probes along the axes that were asked to stay open
GIVEN = "given"  # the kind of the caller's own example, which is never stored
_BATCHES = 1, 3, 5, 2


def request_of(loaded: LoadedModel, options: Options) -> Request:
    for axis in options.dynamic:
        if axis not in Axes(loaded.example).sizes:
            raise InputError(f"--dynamic {axis}: the model's inputs have no such axis. Leave it out.")
    if loaded.source and (options.dynamic or options.train):
        batch = max(_BATCHES) if "batch" in options.dynamic else 2
        require_affordable_like(loaded.module, loaded.example, batch, train=options.train)
    pixels = Pixels.of(loaded.preprocessing, loaded.example) if options.embed_preprocessing else None
    metadata: dict[str, Any] = {
        "source": {"model": public_name(loaded), "weights": loaded.weights, "converted_by": "normopt"},
        "preprocessing": loaded.preprocessing and dataclasses.asdict(loaded.preprocessing) | {"embedded": bool(pixels)},
        "labels": loaded.labels,
    }
    if kept := kept_by(loaded.module):
        metadata["source"]["outputs"] = kept
    texts = {key: json.dumps(value) for key, value in metadata.items() if value}
    names = tuple(options.input_names), tuple(options.output_names)
    return Request(tuple(options.dynamic), options.opset, *names, pixels, texts, options.precision)


def file_probes(candidate: Candidate, request: Request) -> dict[str, Expected]:
    """The module's probes, and more along the open axes. For a file that takes pixels, each is an image's."""
    reference, probes = candidate.reference, dict(candidate.probes)
    example = probes["example"].inputs
    axes = Axes(example)

    def taken(sizes: Sizes) -> bool:
        return accepts(reference.rounded, axes.resized(example, sizes))

    points: list[Sizes] = list(axes.other_sizes(request.dynamic, taken)) if {*request.dynamic} - {"batch"} else []
    if "batch" in request.dynamic:
        batches = [size for size in _BATCHES if size != axes.sizes["batch"]]
        points = [{**point, "batch": size} for point, size in zip(points or [{}, {}], batches, strict=False)]
    for number, (kind, point) in enumerate(zip(SIZED, filter(taken, points), strict=False), len(probes)):
        # It is made from a probe, so what it copies is not the caller's.
        probes[kind] = dataclasses.replace(make_probe(reference, axes.resized(example, point), number), copied=())
    if request.pixels:
        snapped = {kind: reference.expect(request.pixels.snapped(probe.inputs)) for kind, probe in probes.items()}
        return {kind: dataclasses.replace(probe, copied=probes[kind].copied) for kind, probe in snapped.items()}
    return probes


def given_probe(candidate: Candidate, request: Request, example: Inputs) -> dict[str, Expected]:
    """The example itself, where the probes had to be contrived, and may be as plain as a tensor of ones."""
    if not candidate.probes["example"].contrived:
        return {}
    return {GIVEN: candidate.reference.expect(request.pixels.snapped(example) if request.pixels else example)}


def frozen_arguments(model: torch.nn.Module, example: Inputs) -> dict[str, str]:
    """The arguments that are no tensors, which a file therefore holds as constants, with their values."""
    given = named_arguments(model, example)
    leaves = (leaf for name, x in given.items() for leaf in trees.leaves(x, name))
    return {name: repr(x) for name, x in leaves if x is not None and not isinstance(x, torch.Tensor)}

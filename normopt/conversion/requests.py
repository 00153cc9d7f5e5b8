"""What the options ask of the files, and the probes on which that is checked."""

import dataclasses
import json
from pathlib import PurePath

import torch

from normopt import trees
from normopt.conversion.options import Options
from normopt.errors import InputError
from normopt.formats.axes import Axes, Sizes
from normopt.formats.foreign import named_arguments
from normopt.formats.pixels import Pixels
from normopt.formats.subject import Request
from normopt.graph.calls import Inputs
from normopt.graph.shapes import accepts
from normopt.models.loading import LoadedModel
from normopt.targets.base import Candidate
from normopt.verification.compare import Expected
from normopt.verification.probes import make_probe

SIZED = ("size-1", "size-2", "size-3")  # the kinds of the probes along the axes that were asked to stay open


def request_of(loaded: LoadedModel, options: Options) -> Request:
    for axis in options.dynamic:
        if axis not in Axes(loaded.example).sizes:
            raise InputError(f"--dynamic {axis}: the model's inputs have no such axis. Leave it out.")
    pixels = Pixels.of(loaded.preprocessing, loaded.example) if options.embed_preprocessing else None
    name = PurePath(loaded.name).name if loaded.source and loaded.source.kind == "code" else loaded.name
    metadata = {
        "source": {"model": name, "weights": loaded.weights, "converted_by": "normopt"},
        "preprocessing": loaded.preprocessing and dataclasses.asdict(loaded.preprocessing) | {"embedded": bool(pixels)},
        "labels": loaded.labels,
    }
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
        batches = [size for size in (1, 3, 5, 2) if size != axes.sizes["batch"]]
        points = [{**point, "batch": size} for point, size in zip(points or [{}, {}], batches, strict=False)]
    for number, (kind, point) in enumerate(zip(SIZED, filter(taken, points), strict=False), len(probes)):
        probes[kind] = make_probe(reference, axes.resized(example, point), number)
    if request.pixels:
        return {kind: reference.expect(request.pixels.snapped(probe.inputs)) for kind, probe in probes.items()}
    return probes


def frozen_arguments(model: torch.nn.Module, example: Inputs) -> dict[str, str]:
    """The arguments that are no tensors, which a file therefore holds as constants, with their values."""
    given = named_arguments(model, example)
    leaves = (leaf for name, x in given.items() for leaf in trees.leaves(x, name))
    return {name: repr(x) for name, x in leaves if x is not None and not isinstance(x, torch.Tensor)}

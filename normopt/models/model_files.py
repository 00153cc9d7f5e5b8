"""A file that is the whole MODEL: a pickled module, TorchScript, or torch.export's .pt2."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt.errors import InputError
from normopt.models import blueprints, checkpoint_files, checkpoints, exported, programs, yolo
from normopt.models.input_shapes import InputShape, Shape


@dataclass
class ModelFile:
    model: nn.Module
    layers: blueprints.Blueprint | None = None  # a program has none: it is code
    notices: list[str] = field(default_factory=list)
    shapes: Sequence[Shape] = ()


def read(path: Path, key: str | None = None, ema: bool = True) -> ModelFile:
    """The model in eval mode. `key` and `ema` choose among the models in a pickle."""
    checkpoint_files.files_of(path)  # which says so if it cannot be read
    if kind := programs.kind_of(path):
        program = programs.load(path, kind)
        if kind == programs.PT2:
            return ModelFile(exported.with_layers(program).eval(), shapes=_shapes(program))
        return ModelFile(program.eval())
    checkpoint = checkpoint_files.read(path)
    modules = checkpoint.modules()
    roots = [f"{name}.".lstrip(".") for name in modules if not any(map(modules.__contains__, _parents(name)))]
    roots = [root for root in roots if any(name.startswith(root) for name in checkpoint.tensors)]
    if not roots:
        raise InputError(
            f"{path} holds weights, but no architecture. Name that, as in: normopt convert resnet50 --checkpoint {path}"
        )
    prefix, notices = checkpoints.choose(roots, key, ema, checkpoint)
    root, shapes = modules[prefix[:-1]], []
    if checkpoint.others.get("modelopt") is not None:
        raise InputError(f"{path} was trained with fake quantisation, which is not in its layers. Pass a float model.")
    if yolo.is_model(root):
        shapes = [yolo.input_shape(root, checkpoint.others.get("train_args"))]
        notices += yolo.own_scaling(root)
        yolo.prepare(root, [module for name, module in modules.items() if name.startswith(prefix)], shapes[0])
    try:
        layers, tensors = blueprints.describe(root)
    except blueprints.Unbuildable as error:
        raise InputError(
            f"The model pickled in {path} needs {error}, which is not in the installed torch, torchvision, timm or "
            "ultralytics; and no code that a file names is run. Name its architecture yourself, as in: "
            f"normopt convert file.py:factory --checkpoint {path}"
        ) from None
    model = blueprints.build(layers, tensors).eval()
    checkpoints.require_numbers(model.state_dict(), path)
    outside = [name for name in checkpoint.tensors if not name.startswith(tuple(roots))]
    notices += checkpoints.passed_over(outside, prefix, path)
    return ModelFile(model, layers, notices, shapes)


def _parents(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts))]


def _shapes(program: Any) -> list[Shape]:
    """Those that it was exported with, if it takes only tensors."""
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    if not all(isinstance(x, torch.Tensor) for x in inputs):
        return []
    sizes = [[n if isinstance(n, int) else n.node.hint or 2 for n in x.shape] for x in inputs]
    types = [None if x.is_floating_point() else str(x.dtype).removeprefix("torch.") for x in inputs]
    return [InputShape(tuple(shape), None, dtype) for shape, dtype in zip(sizes, types, strict=True)]

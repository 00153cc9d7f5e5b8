"""Weight faults planted in files from torch's own exporter are caught, and traced to their module."""

import random

import numpy as np
import onnx
import pytest
import torch

import normopt
from normopt.models.loading import load_model

FAULTS = {"resnet18": 7, "mobilenetv3_small_100": 7, "vit_tiny_patch16_224": 6}


def plant(weights, kind, generator):
    """All weights 1% too large, noise of 5%, one channel zeroed, or two channels swapped."""
    weights = weights.copy()
    if kind == 0:
        weights *= 1.01
    elif kind == 1:
        weights += 0.05 * weights.std() * generator.standard_normal(weights.shape, np.float32)
    elif kind == 2:
        weights[len(weights) // 2] = 0
    else:
        weights[[0, 1]] = weights[[1, 0]]
    return weights


def layers_by_weight(graph, model):
    """From the exporter's own notes on each node, which are then removed with all the names."""
    stored, layers = {tensor.name for tensor in graph.initializer}, {}
    paths = {path for path, m in model.named_modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in stored:
            notes = {entry.key: entry.value for entry in node.metadata_props}
            scopes = [name.strip("' ") for name in notes.get("pkg.torch.onnx.name_scopes", "").strip("[]").split(",")]
            if found := [name for name in (*scopes, node.input[1].removesuffix(".weight")) if name in paths]:
                layers[node.input[1]] = found[-1]
    return layers


def anonymous(file):
    file, names = onnx.ModelProto.FromString(file.SerializeToString()), {"": ""}
    graph = file.graph
    for named in (*graph.input, *graph.initializer, *graph.output, *graph.value_info):
        named.name = names.setdefault(named.name, f"t{len(names)}")
    for node in graph.node:
        node.name = ""
        del node.metadata_props[:]
        for field in (node.input, node.output):
            field[:] = [names.setdefault(name, f"t{len(names)}") for name in field]
    return file


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_caught_and_located(name, tmp_path):
    arguments = {"img_size": 64} if name.startswith("vit") else {}
    loaded = load_model(name, random_weights=True, arguments=arguments, input_shapes=[(1, 3, 64, 64)])
    model, path = loaded.module, tmp_path / "other.onnx"
    torch.onnx.export(model, loaded.example, path, dynamo=True, external_data=False, verbose=False)
    assert normopt.verify(model, path, loaded.example).passed
    right = onnx.load(path)
    onnx.save(pytest.importorskip("onnxslim").slim(onnx.load(path)), path)
    assert normopt.verify(model, path, loaded.example).passed

    layers, found = layers_by_weight(right.graph, model), []
    for number, weight in enumerate(random.Random(0).sample(sorted(layers), FAULTS[name])):
        wrong = onnx.ModelProto.FromString(right.SerializeToString())
        [tensor] = [tensor for tensor in wrong.graph.initializer if tensor.name == weight]
        values = plant(onnx.numpy_helper.to_array(tensor), number % 4, np.random.default_rng(number))
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, weight))
        onnx.save(anonymous(wrong), path)
        verdict = normopt.verify(model, path, loaded.example)
        print(f"{layers[weight]}: error {verdict.error:.1e}, passed {verdict.passed}, located at {verdict.culprit}")
        found.append((verdict.passed, verdict.culprit, layers[weight]))
    assert found == [(False, layer, layer) for _, _, layer in found]

"""Run an ONNX file on the CPU."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normopt.formats.base import Runtime
from normopt.formats.onnx.interface import signature
from normopt.formats.subject import Runner
from normopt.host.progress import verbose


def feed(names: list[str], inputs: Sequence[Tensor]) -> dict[str, Any]:
    """In order. A released file may lack an input that nothing reads, and then its names give the positions."""
    if len(names) < len(inputs) and all(re.fullmatch(r"input(_\d+)?", name) for name in names):
        inputs = [inputs[int(name.partition("_")[2] or 0)] for name in names]
    return {name: x.detach().cpu().contiguous().numpy() for name, x in zip(names, inputs, strict=True)}


def session(model: str | bytes, optimise: bool = True, folder: Path | None = None) -> Any:
    """`folder` holds the side files of a model that is given as bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 2 if verbose() else 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load(path: Path) -> Runner:
    opened = session(str(path))
    names = [entry.name for entry in opened.get_inputs()]
    return lambda *inputs: [torch.as_tensor(output) for output in opened.run(None, feed(names, inputs))]


def inner_tensors(path: Path, *inputs: Tensor) -> list[Tensor]:
    """What each node of the main graph returns, with none of the runtime's own fusions."""
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph, varying = model.graph, dict.fromkeys(port.name for port in signature(path).inputs)
    names, known = list(varying), {y.name for y in graph.output}
    for node in graph.node:
        if node.op_type in ("If", "Loop") or any(name in varying for name in node.input):
            varying |= dict.fromkeys(filter(None, node.output))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in list(varying)[len(names) :] if name not in known)
    results = session(model.SerializeToString(), optimise=False, folder=path.parent).run(None, feed(names, inputs))
    return [torch.as_tensor(x) for x in results if isinstance(x, np.ndarray) and x.dtype.kind == "f"]


def _openvino() -> Any:
    """Importing it sends a usage event, unless its telemetry package cannot be imported."""
    hidden = "openvino_telemetry" not in sys.modules
    if hidden:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino


def _load_on_openvino(path: Path) -> Runner:
    """In float32: by default it computes in bfloat16 wherever the processor can."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    core = _openvino().Core()
    compiled = core.compile_model(core.read_model(str(path)), "CPU", settings)
    names, request = [port.name for port in signature(path).inputs], compiled.create_infer_request()
    read = {name for port in compiled.inputs for name in port.get_names()}

    def run(*inputs: Tensor) -> list[Tensor]:
        results = request.infer({name: x for name, x in feed(names, inputs).items() if name in read})
        return [torch.as_tensor(results[port]) for port in compiled.outputs]

    return run


OPENVINO = Runtime("OpenVINO in float32", _load_on_openvino, lambda: importlib.util.find_spec("openvino") is not None)

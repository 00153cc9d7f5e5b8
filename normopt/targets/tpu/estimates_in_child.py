"""Runs in the compiler's child: build a program for a TPU that is not there, and read the fields of an Estimate."""

import re
from pathlib import Path
from typing import Any

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

from normopt.formats.jax.in_child import read
from normopt.formats.jax.training import in_child as training


def _device(topology: str) -> Any:
    # torch-xla and jax run a v4 chip as one device, with both of its cores and all of its memory.
    config = {"chip_config_name": "megacore"} if topology.startswith("v4") else {}
    return topologies.get_topology_desc(topology, "tpu", **config).devices[0]


def build(program: str, topology: str) -> dict[str, int | None]:
    """From StableHLO as text, which needs jax's private modules."""
    device = _device(topology)
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1, device_assignment=[[device.id]])
    with mlir.make_ir_context():
        module = ir.Module.parse(Path(program).read_text("utf-8"))
        return _figures(device.client.compile(module, xla_client.DeviceList((device,)), options))


def build_jax(folder: str, shapes: list[tuple[int, ...]], topology: str) -> dict[str, int | None]:
    """From a jax program, at these shapes of its inputs."""
    program = read(folder)
    state, inputs = _arguments(program, shapes, topology)
    return _figures(jax.jit(program.call).lower(*state, *inputs).compile().runtime_executable())


def build_step(folder: str, shapes: list[tuple[int, ...]], topology: str) -> dict[str, int | None]:
    """From a training program, forward and backward."""
    program = training.read(folder)
    state, inputs = _arguments(program, shapes, topology)
    return _figures(jax.jit(training.gradients(program.call)).lower(*state, inputs).compile().runtime_executable())


def _arguments(program: Any, shapes: list[tuple[int, ...]], topology: str) -> tuple[Any, list[Any]]:
    """Those before the model's inputs, and the inputs, as they would lie on the device."""
    place = jax.sharding.SingleDeviceSharding(_device(topology))

    def placed(x: Any, shape: tuple[int, ...] | None = None) -> Any:
        return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype, sharding=place)

    arguments, _ = jax.tree.unflatten(program.in_tree, program.in_avals)
    first = len(arguments) - len(shapes)
    return jax.tree.map(placed, arguments[:first]), list(map(placed, arguments[first:], shapes))


def _figures(executable: Any) -> dict[str, int | None]:
    memory, costs = executable.get_compiled_memory_stats(), executable.cost_analysis()
    buffers = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    # The analysis also has `optimal_seconds`, which is negative on v5e and v6e.
    cycles = re.findall(r'"estimated_cycles":"(\d+)"', executable.hlo_modules()[0].to_string())
    return {
        "memory_bytes": buffers + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "flops": _count(costs.get("flops")),
        "bytes_moved": _count(costs.get("bytes accessed")),
        "estimated_cycles": sum(map(int, cycles)) if cycles else None,
    }


def _count(cost: float | None) -> int | None:
    return None if cost is None or cost < 0 else round(cost)

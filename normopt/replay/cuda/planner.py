"""Which calls get a CUDA graph, and the trial that keeps one only if it is right and faster."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.compiler.recording import Recording, Unplannable, arguments_of
from normopt.compiler.views import View
from normopt.errors import is_out_of_memory, summary
from normopt.host import timing
from normopt.ops import backend, native
from normopt.ops.trials import rounds_to_tf32
from normopt.replay.checking import altered, require_alike
from normopt.replay.cuda import capture
from normopt.replay.cuda.program import Program

Call = Callable[[list[Tensor]], Any]

_LEAST_SPEEDUP = 1.05  # a graph holds memory, and its guards take time that the trial does not see
_COPIES = {"to", "_to_copy", "copy_"}  # other operators take a number on the CPU by its value
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-4, 0.1


class CudaPlanner:
    spelt_out = frozenset([native.batch_norm_act, native.concat_batch_norm_act, native.adaptive_avg_pool2d])
    bakes_weights = opens = False  # to see an edit through `.data`, a guard would have to wait for the GPU

    def __init__(self) -> None:
        self._lanes: dict[Any, capture.Lane] = {}

    def takes(self, x: Tensor) -> bool:
        return x.is_cuda and not torch.cuda.is_current_stream_capturing()

    def setting(self, x: Tensor) -> Hashable:
        """The stream, and the switches by which torch chooses a kernel's arithmetic."""
        backends: Any = torch.backends
        cudnn, matmul = backends.cudnn, backends.cuda.matmul
        return (
            torch.cuda.current_stream(x.device),
            (cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision),
            (matmul.fp32_precision, matmul.allow_fp16_reduced_precision_reduction, matmul.allow_fp16_accumulation),
            (matmul.allow_bf16_reduced_precision_reduction, torch.are_deterministic_algorithms_enabled()),
        )

    def why_not_now(self) -> str | None:
        thread = capture.thread_at_risk()
        return thread and (
            f"capturing a CUDA graph could break what the thread {thread} does on the GPU. Make the first three calls "
            "of each shape before other threads start, or within `with normopt.warming_up():`"
        )

    def plan(self, recording: Recording, call: Call, inputs: list[Tensor]) -> "CudaPlan":
        device = inputs[0].device
        _require_on(device, recording)
        with torch.cuda.device(device):
            program, tolerance = _checked_program(recording, call, list(map(altered, inputs)))
            lane = self._lanes.setdefault(torch.cuda.current_stream(device), capture.Lane(device))
            plan = CudaPlan(program, recording, inputs, lane, tolerance)
        calls = {"graph": functools.partial(plan, inputs), "launches": functools.partial(call, inputs)}
        times = timing.time_interleaved(calls, seconds=0, warmup=1, turn=0.005, device=device)
        if times["graph"].median * _LEAST_SPEEDUP > times["launches"].median:
            raise Unplannable("a CUDA graph of it is no faster than its launches")
        return plan


def has_kernels(device: torch.device) -> bool:
    if not backend.triton_status().available:
        return False
    from normopt.ops.triton.guards import why_not_on

    return why_not_on(device) is None


def _require_on(device: torch.device, recording: Recording) -> None:
    """A graph would go on reading host memory that has been freed. A result that nothing reads may be there."""
    uses = [(getattr(op.function, "_opname", "a kernel"), (op.args, op.keywords)) for op in recording.ops]
    for name, given in (*uses, ("its result", recording.outputs)):
        constants = [x for x in arguments_of(Tensor, given) if x.dim() or not x.is_cpu or name in _COPIES]
        devices = {x.device for x in constants} | {view.buffer.device for view in arguments_of(View, given)}
        if devices - {device}:
            raise Unplannable(f"it moves data between devices, in {name}")


def _checked_program(recording: Recording, call: Call, inputs: list[Tensor]) -> tuple[Program, float]:
    """With the kernels, unless they fail. Also how far from the Python path it may be."""
    device, expected = inputs[0].device, call(inputs)
    tolerance = _tolerance(recording, call, inputs, expected)
    if has_kernels(device):
        try:
            program = Program(recording, device, with_kernels=True)
            require_alike(recording.assemble(program(inputs)), expected, tolerance)
            return program, tolerance
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, Unplannable) else summary(error)
            warnings.warn(f"The CUDA graph of this call holds torch's operators alone: {reason}.", stacklevel=1)
    program = Program(recording, device, with_kernels=False)
    program(inputs)  # a capture could not load a library's kernel
    return program, tolerance


def _tolerance(recording: Recording, call: Call, inputs: list[Tensor], expected: Any) -> float:
    """Other kernels round otherwise. What that does to the outputs is seen by rounding the inputs otherwise."""
    dtypes = {view.dtype for op in recording.ops for view in op.outputs if view.dtype.is_floating_point}
    tf32 = any(rounds_to_tf32(inputs[0].device, convolution) for convolution in (False, True))
    step = max(torch.finfo(dtype).eps for dtype in dtypes | {torch.float16 if tf32 else torch.float32})
    moved = call([altered(x, step) for x in inputs])
    changes = [
        float((ours - theirs).nan_to_num(0, 0, 0).abs().max() / (theirs.nan_to_num(0, 0, 0).abs().max() or 1))
        for ours, theirs in zip(trees.tensors(moved), trees.tensors(expected), strict=True)
        if theirs.is_floating_point() and theirs.numel()
    ]
    return min(max(4 * max(step, *changes, 0), _LEAST_TOLERANCE), _MOST_TOLERANCE)


class CudaPlan:
    def __init__(
        self, program: Program, recording: Recording, inputs: list[Tensor], lane: capture.Lane, tolerance: float
    ) -> None:
        # It keeps no weight alive: the guards see to it that the model still does.
        self.steps, self.tolerance, self._constants = program.summary(), tolerance, recording.made
        self._turn, self._assemble = lane.turn, recording.assemble
        self._inputs = [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in inputs]
        with lane.capturing() as self._graph:
            outputs = program(self._inputs)
        # Outputs that share memory go on doing so, so each block is copied once, and whole.
        blocks = {(x.untyped_storage().data_ptr(), x.dtype): x for x in outputs}
        self._blocks = [x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0) for x in blocks.values()]
        self._outputs: list[Any] = [
            (list(blocks).index((x.untyped_storage().data_ptr(), x.dtype)), x.shape, x.stride(), x.storage_offset())
            for x in outputs
        ]

    def __call__(self, inputs: list[Tensor]) -> Any:
        with self._turn:
            for place, x in zip(self._inputs, inputs, strict=True):
                place.copy_(x)
            self._graph.replay()
            copies = [block.clone() for block in self._blocks]
        return self._assemble([copies[n].as_strided(*layout) for n, *layout in self._outputs])

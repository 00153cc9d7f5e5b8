from dataclasses import dataclass

from normopt.graph.recording import Recording
from normopt.graph.trace import Op, Refused
from normopt.layers.adaptive_pool import GatherPool2d
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class AdaptivePool(Pass):
    """Rewrite adaptive average and max pooling with uneven windows, exactly, in operators that ONNX and XLA have."""

    name = "adaptive-pool"

    def plan(self, recording: Recording, plan: Plan) -> None:
        pools = [op for op in recording.main.ops if op.name.startswith(("adaptive_avg_pool2d", "adaptive_max_pool2d"))]
        for slot, op in {op.slot: op for op in pools if _is_uneven(op)}.items():
            module = op.frame.module
            with plan.considering(module):
                recording.require_replaceable(module)
                if len(op.outputs) > 1:
                    raise Refused("it returns the indices of its maxima")
                if len({_output_size(run) for run in recording.runs[slot]}) > 1:
                    raise Refused("its output size differs from call to call")
                plan.edits.require_editable([op])
                plan.edits.replace(op, GatherPool2d(_output_size(op), maximum="max" in op.name))
                plan.match(module, "GatherPool2d")


def _is_uneven(op: Op) -> bool:
    sizes = zip(op.inputs[0].shape[-2:], op.outputs[0].shape[-2:], strict=True)
    return any(count and size % count for size, count in sizes)


def _output_size(op: Op) -> tuple[int | None, int | None]:
    size = op.arg(1, "output_size")
    height, width = size if isinstance(size, tuple | list) else (size, size)
    return height and int(height), width and int(width)

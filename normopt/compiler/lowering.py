"""Turn a recording's operators into steps."""

import dataclasses
import inspect
from typing import Any

from torch import Tensor

from normopt.compiler.recording import Kernel, Op, Recording, arguments_of, map_arguments
from normopt.compiler.steps.base import LOWERINGS, Step, as_view, require
from normopt.compiler.steps.callback import Boundary, Callback
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import Buffer, View
from normopt.kernels import Unsupported


class Lowering:
    """For the CPU, unless a subclass has other lowerings."""

    lowerings, bakes_weights = LOWERINGS, True

    def __init__(self, kernels: Any, recording: Recording) -> None:
        self.kernels = kernels
        self.steps: list[Step] = [Boundary(writes=recording.inputs)]
        read = [recording.outputs, *((op.args, op.keywords) for op in recording.ops)]
        self._read = {view.buffer for view in arguments_of(View, read)}
        # An operator that overwrites a whole buffer writes a new one instead, so that rewrites can move it.
        self._renamed: dict[Buffer, Buffer] = {}
        for op in recording.ops:
            self._lower(op)
        self.outputs = map_arguments(self._current, View, recording.outputs)
        self.steps.append(Boundary(reads=arguments_of(View, self.outputs)))

    def _current(self, view: View) -> View:
        return view._replace(buffer=self._renamed[view.buffer]) if view.buffer in self._renamed else view

    def _lower(self, recorded: Op) -> None:
        op = Op(recorded.function, *map_arguments(self._current, View, recorded[1:]))
        args, outputs, count = op.args, op.outputs, len(self.steps)
        if isinstance(op.function, Kernel):
            kernel = op.function.kernel
            key, args = kernel if inspect.isfunction(kernel) else type(kernel), (kernel, *args)
        else:
            key = op.function._opname.removesuffix("_")
        if renames := len(op.written) == 1 and op.written[0].covers():
            outputs = [op.written[0]._replace(buffer=Buffer(op.written[0].buffer.size))]
        try:
            require(key in self.lowerings and "out" not in op.keywords)
            self.lowerings[key](self, outputs, *args, **op.keywords)
        except Unsupported:
            self.steps[count:], renames = [Callback(op)], False
        if renames:
            self._renamed[recorded.written[0].buffer] = outputs[0].buffer
        else:
            for view in op.written:
                view.buffer.mutable = True

    def view(self, x: View | Tensor) -> View:
        return as_view(x)

    def operand(self, x: Tensor) -> Tensor | float:
        return x if x.is_complex() else float(x) if x.numel() == 1 else x.float()

    def add(self, step: Step) -> None:
        views: dict[str, Any] = {name: getattr(step, name) for name in step.needs}
        unfit = {name: View.new(x.shape, x.dtype) for name, x in views.items() if x and not step.needs[name](x)}
        for name in unfit.keys() - {"y"}:
            if views[name].buffer.data is None or not self.bakes_weights:
                self.steps.append(Pointwise(views[name], unfit[name]))
            else:
                unfit[name] = View.constant(views[name].over(views[name].buffer.data).contiguous())
        self.steps.append(dataclasses.replace(step, **unfit) if unfit else step)
        if "y" in unfit:
            self.steps.append(Pointwise(unfit["y"], views["y"]))

    def require_unused(self, *views: View) -> None:
        require(not any(view.buffer in self._read for view in views))

"""Answer each question that is asked about a size during torch.export, and note who asked.

torch would learn from its answers, simplify later sizes by them, and keep quiet about the questions that they imply.
Here it learns nothing. So every question is seen, and a capture can be made for any size without a tensor of that size.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from normopt.formats.axes import Sizes
from normopt.formats.sizes import formulas
from normopt.formats.sizes.expressions import Expression, apply, evaluator, negation
from normopt.formats.sizes.grid import Grid
from normopt.formats.sizes.symbols import NotOfSizes, Symbols
from normopt.graph.places import is_model_code, place, position

_LAYOUT_WORDS = ("contiguous", "channels_last", "stride", "non_overlapping")


@dataclass(frozen=True)
class Decision:
    """A question of Python code, which the graph holds only the outcome of."""

    question: Expression
    answer: bool | int | float
    state: int  # equal where the code stands at the same place with the same variables
    place: str | None
    scope: dict[str, Any] | None = field(default=None, compare=False)  # the globals of the code that asked
    position: Any = field(default=None, compare=False)

    @property
    def test(self) -> Expression:
        if isinstance(self.answer, bool):
            return self.question if self.answer else negation(self.question)
        return apply("eq", self.question, self.answer)


@dataclass
class Call:
    """An operator of the graph. It asks its questions again when it runs, but its result's shape may rest on them."""

    operator: Any
    arguments: Any
    place: str | None = None
    result: Any = None
    tests: dict[Expression, None] = field(default_factory=dict)


class Recorder:
    def __init__(self, sizes: Sizes, names: list[dict[int, str]], grid: Grid | None) -> None:
        self.sizes, self.symbols = sizes, Symbols()
        self.decisions: list[Decision] = []
        self.calls: list[Call] = []
        self.later: dict[Expression, None] = {}  # what an exporter took for granted as it decomposed the graph
        self.unreadable: str | None = None  # the place of a decision that no expression can stand for
        self._names, self._grid, self._evaluate = names, grid, evaluator(sizes)
        self._call: Call | None = None
        self._in_forward, self._inferring = False, 0
        self._last: tuple[int, Any] | None = None  # the decision before, if no operator has run since

    @contextlib.contextmanager
    def recording(self, module: nn.Module) -> Iterator[None]:
        from torch._subclasses.fake_tensor import FakeTensor
        from torch.fx.experimental import proxy_tensor

        def contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
            """torch leaves it out of the graph if the example happens to be laid out so."""
            if self._in_forward and self._call is None:
                return torch.ops.aten.contiguous.default(x, memory_format=memory_format)
            return Tensor.contiguous(x, memory_format=memory_format)

        module.register_forward_pre_hook(lambda _, given: self._enter(given), prepend=True)
        module.register_forward_hook(lambda *_: setattr(self, "_in_forward", False))
        with (
            mock.patch.object(proxy_tensor, "proxy_call", self._noting(proxy_tensor.proxy_call)),
            mock.patch.object(FakeTensor, "contiguous", contiguous),
        ):
            yield
        self.later.clear()

    def _noting(self, record: Callable[..., Any]) -> Callable[..., Any]:
        def noted(mode: Any, operator: Any, early: bool, args: Any, kwargs: Any) -> Any:
            if self._call is not None or not self._in_forward:
                return record(mode, operator, early, args, kwargs)
            call = self._call = Call(operator, formulas.described((args, kwargs)))
            try:
                result = record(mode, operator, early, args, kwargs)
            except Exception:  # what it asked is why the model refuses this size
                self.decisions += [Decision(test, True, hash(test), call.place) for test in call.tests]
                raise
            finally:
                self._call = None
            if call.tests:
                call.result = formulas.described(result)
                self.calls.append(call)
            if isinstance(result, Tensor):
                self._last = None
            return result

        return noted

    def _enter(self, inputs: Sequence[Any]) -> None:
        first: dict[str, Any] = {}
        for x, own in zip(inputs, self._names, strict=True):
            for axis, name in own.items():
                torch._check(x.shape[axis] == first.setdefault(name, x.shape[axis]))
        for x, own in zip(inputs, self._names, strict=True):
            for axis, name in own.items():
                x.shape[axis].node._hint = self.sizes[name]
        self.symbols.names = {size.node.expr: name for name, size in first.items()}
        self._in_forward = True
        if not first:
            return
        environment = next(iter(first.values())).node.shape_env
        environment.evaluate_expr = self._answering(environment.evaluate_expr)
        environment.guard_or_defer_runtime_assert = self._answering(environment.guard_or_defer_runtime_assert)
        mode = inputs[0].fake_mode
        mode.cache_enabled, infer = False, mode.dispatch  # a remembered result would ask nothing

        own_formulas: dict[Any, Callable[..., Any]] = {
            torch.ops.aten.slice.Tensor: functools.partial(formulas.sliced, self._varies),
            torch.ops.aten.view.default: functools.partial(formulas.viewed, self._holds),
            **dict.fromkeys(formulas.RECURRENT, formulas.recurrent),
        }

        def dispatch(operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self._inferring += 1
            try:
                if operator in own_formulas and not kwargs:
                    with contextlib.suppress(NotOfSizes), mode:
                        if (result := own_formulas[operator](*args)) is not None:
                            return result
                return infer(operator, types, args, kwargs or {})
            finally:
                self._inferring -= 1

        mode.dispatch = dispatch

    def _holds(self, test: Any) -> bool:
        """At this capture's sizes, and with no note of it."""
        return bool(self._evaluate(self.symbols.of(test)))

    def _varies(self, test: Any) -> bool:
        assert self._grid
        values = self._grid(self.symbols.of(test))[self._grid.ordinary]
        return bool(values.any() and not values.all())

    def _answering(self, torch_answer: Callable[..., Any]) -> Callable[..., Any]:
        def answer(formula: Any, *args: Any, **kwargs: Any) -> Any:
            if not getattr(formula, "free_symbols", None):
                return torch_answer(formula, *args, **kwargs)
            try:
                question = self.symbols.convert(formula)
            except NotOfSizes:
                decides = self._in_forward and self._call is None and not _is_about_layout()
                if decides and formula.free_symbols <= self.symbols.names.keys():
                    self.unreadable = place(traceback.walk_stack(sys._getframe(1))) or "the model"
                return torch_answer(formula, *args, **kwargs)
            value = self._evaluate(question).item()
            self._note(question, value)
            return value

        return answer

    def _note(self, question: Expression, answer: Any) -> None:
        test = Decision(question, answer, 0, None).test
        if (call := self._call) is not None:
            call.place = call.place if call.tests else place(_model_frames())
            call.tests[test] = None
        elif (self._inferring and isinstance(answer, bool)) or _is_about_layout():
            pass
        elif not self._in_forward:
            self.later[test] = None
        else:
            frames = _model_frames()
            own = [frame for frame, _ in frames if is_model_code(frame)]
            variables = [(f.f_code, f.f_lasti, _digest(dict(f.f_locals), 3)) for f in own]
            state = hash((question, self._last, *variables))
            self._last = state, answer
            scope = own[0].f_globals if own else None
            self.decisions.append(Decision(question, answer, state, place(frames), scope, position(frames)))


def _model_frames() -> list[tuple[FrameType, int]]:
    """Beyond the outermost module lies the caller's program."""
    stack = list(traceback.walk_stack(sys._getframe(1)))
    calls = [n for n, (frame, _) in enumerate(stack) if frame.f_code.co_name == "_call_impl"]
    return stack[: calls[-1]] if calls else []


def _is_about_layout() -> bool:
    """Whether torch asks to work out strides, which no value depends on."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if is_model_code(frame):
            break
        if any(word in frame.f_code.co_name for word in _LAYOUT_WORDS):
            return True
    return False


def _digest(value: Any, depth: int) -> Any:
    """What an earlier decision could have left in a variable. Tensors and sizes are compared in the graph."""
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if depth and isinstance(value, dict):
        return tuple((key, part) for key, x in value.items() if (part := _digest(x, depth - 1)) is not None)
    if depth and isinstance(value, list | tuple | set):
        return tuple(part for x in value if (part := _digest(x, depth - 1)) is not None)
    if depth and isinstance(value, nn.Module):
        return _digest({name: x for name, x in vars(value).items() if not name.endswith("hooks")}, depth)
    return getattr(value, "__qualname__", None) if callable(value) else None

"""Run a model once and write down who reads each tensor."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from normopt import trees
from normopt.graph import code, kinds, reach
from normopt.graph.calls import invoke
from normopt.graph.dataflow import HOOKED, RETURNED, Exposure, Frame, Home, Memory, Op, Trace, Value, values_in
from normopt.graph.flow import flow_of
from normopt.graph.modules import stored_tensors, user_hooks
from normopt.graph.sketch import Sketch
from normopt.graph.state import unchanged
from normopt.ops import seals

_MACHINERY = "torch.", "normopt.graph.", "normopt.guards."


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _age(tensor: Tensor, value: Value) -> tuple[int, int]:
    """Changes with each write. The version misses one through `.data`, which the memory's record has."""
    return _version(tensor), 0 if value.constant or not value.memory.writes else value.memory.writes[-1]


def _address(tensor: Tensor) -> int:
    """The same for tensors that share memory. One on XLA or meta has none, but shares its storage object."""
    if tensor.layout != torch.strided:
        return id(tensor)
    is_lazy = tensor.device.type in ("xla", "meta")
    return tensor.untyped_storage()._cdata if is_lazy else seals.storage_address(tensor)  # type: ignore[attr-defined]


def _is_news(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor)


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if isinstance(x, int | float | str | torch.Size)}


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A trace is many small objects that all stay alive, which the garbage collector would walk again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _call_directly(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    """Spare an op that is being recorded its detour through `_HiddenOps`. A tensor subclass may need that route."""
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
        return function(*args, **kwargs)
    with torch._C._DisableTorchDispatch():
        return function(*args, **kwargs)


class _HiddenOps(TorchDispatchMode):
    """Catches the ops of scripted functions and C++ extensions, which a TorchFunctionMode does not see."""

    def __init__(self, interceptor: "Interceptor") -> None:
        super().__init__()
        self.interceptor = interceptor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.interceptor.call("hidden", func, args, kwargs or {})


class Interceptor(TorchFunctionMode):
    """Holds no activation, so a recording costs little more memory than the forward pass itself."""

    def __init__(self, model: nn.Module, evolving: Collection[Home] = (), sketch: Sketch | None = None) -> None:
        super().__init__()
        self._sketch = sketch
        self.model = model
        self._evolving = evolving  # stored tensors that are no constants
        self.trace = Trace()
        self.frame = self.trace.caller = Frame(model, None, method="caller")
        # By id(): the tensor, which may have died and left its id to another; its Value; and `_age` then.
        self._known: dict[int, tuple[weakref.ref[Tensor], Value, tuple[int, int]]] = {}
        self._homes = {id(tensor): home for home, tensor in stored_tensors(model).items()}
        self._state = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._time = 0
        self._busy = False
        self._entered: list[FrameType] = []  # the Python frames in which the running module calls began
        self._attempts: set[tuple[Frame, CodeType, int]] = set()  # the places in a `try` that have been noted

    def follow(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        """Record the ops of `function(*inputs)`, which calls the model or some of its modules. Returns its result."""
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as afterwards:
            # Else the caller's autocast would reuse the weights that are cast here, and they would get no gradients.
            afterwards.callback(torch.clear_autocast_cache)
            trees.map_tensors(lambda x: self._bind(x, Value(x, Memory(), constant=False)), inputs)
            for module in self.model.modules():
                self._note_attributes(module)
            with without_collection(), self._watching_modules(), _HiddenOps(self), self:
                return invoke(function, *inputs)

    def run(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Trace:
        """`follow` on a copy of the inputs, and then note which tensors got out. The model is left as it was."""
        with torch.inference_mode(False):
            inputs = trees.fresh(inputs)
        before = {module: _settings(module) for module in self.model.modules()}
        with unchanged(self.model), without_collection():
            output = self.follow(function, inputs)
            self.trace.outputs = self.frame.outputs = self._expose(output, RETURNED)
            self.trace.inputs = self._expose(inputs, Exposure("belongs to the caller"))
            del output, inputs
            if self._survivors():
                gc.collect(0)  # all that the call made is in the youngest generation; a large heap takes seconds
            for value in self._survivors():
                value.stored = True
                value.expose(Exposure("is stored on a module or kept elsewhere"))
            self.trace.written = {module for module, old in before.items() if _settings(module) != old}
        return self.trace

    def _note_attributes(self, module: nn.Module) -> None:
        """Track tensors that are neither parameters nor buffers, such as the `weight` that weight_norm sets."""
        for attribute in vars(module).values():
            if isinstance(attribute, Tensor):
                self.trace.attributes.setdefault(module, []).append(self._value(attribute))

    def _survivors(self) -> list[Value]:
        alive = [known[0]() for known in self._known.values()]
        values = [self._value(tensor) for tensor in alive if tensor is not None]
        return [value for value in values if not value.constant]

    def _bind(self, tensor: Tensor, value: Value) -> Value:
        self._known[id(tensor)] = weakref.ref(tensor), value, _age(tensor, value)
        if id(tensor) in self._state:
            self.trace.state.setdefault(id(tensor), []).append(value)
        return value

    def _value(self, tensor: Tensor) -> Value:
        known = self._known.get(id(tensor))
        if known is None or known[0]() is not tensor:
            home = self._homes.get(id(tensor))
            value = Value(tensor, Memory(), constant=home not in self._evolving)
            value.home = home
            value.statistic = value.home is not None and value.home[1].endswith(("running_var", "running_mean"))
            return self._bind(tensor, value)
        _, value, age = known
        if age == _age(tensor, value):
            return value
        value.memory.escape = "is changed in place through another view of it"
        changed = Value(tensor, value.memory, constant=False)
        changed.earlier = value
        return self._bind(tensor, changed)

    def _expose(self, tree: Any, reason: Exposure) -> list[Value]:
        values = [self._value(tensor) for tensor in trees.tensors(tree)]
        for value in values:
            value.expose(reason)
        return values

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before

    # Module calls

    @contextlib.contextmanager
    def _watching_modules(self) -> Iterator[None]:
        """Wrap each `forward` for the length of the recording. Hooks would miss `module.forward(x)`."""
        wrappers = [(m, "forward", self._framed(m)) for m in self.model.modules() if hasattr(m, "forward")]
        wrappers += [(self.model, name, self._public(name)) for name in code.entry_methods(self.model)]
        before = [vars(module).get(name) for module, name, _ in wrappers]
        for module, name, wrapper in wrappers:
            vars(module)[name] = wrapper
        handles = [m.register_forward_hook(self._after_hooks) for m in self.model.modules() if user_hooks(m)]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
            for (module, name, _), previous in zip(wrappers, before, strict=True):
                del vars(module)[name]
                if previous is not None:
                    vars(module)[name] = previous

    def _after_hooks(self, module: nn.Module, inputs: Any, output: Any) -> None:
        with self._paused():
            self._expose(output, HOOKED)

    def _public(self, name: str) -> Callable[..., Any]:
        method = getattr(self.model, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self._paused():
                self._expose((args, kwargs), Exposure(f"is an argument of {name}()"))
            output = method(*args, **kwargs)
            with self._paused():
                self._expose(output, Exposure(f"is returned by {name}()", name))
            return output

        return wrapper

    def _framed(self, module: nn.Module) -> Callable[..., Any]:
        forward = module.forward
        hooked = bool(user_hooks(module))
        scripted = isinstance(module, torch.jit.ScriptModule)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._busy:
                return forward(*args, **kwargs)
            parent = self.frame
            with torch._C.DisableTorchFunction():
                if module._forward_pre_hooks:
                    self._note_attributes(module)
                frame = Frame(module, parent, *trees.map_tensors(self._value, (args, kwargs)))
                frame.inputs = [self._value(tensor) for tensor in trees.tensors((args, kwargs))]
                if parent.is_forked and any(map(_is_news, dict(trees.leaves((args, kwargs))).values())):
                    self._pass_down(parent, frame)
            self.frame = frame
            self._entered.append(sys._getframe())
            try:
                output = forward(*args, **kwargs)
            except Exception:
                if frame.steps or frame.branch:  # a caller may go on
                    frame.branch = frame.branch or "raises an exception"
                    self.trace.frames.append(frame)
                    parent.steps.append(frame)
                parent.reads_sizes |= frame.reads_sizes
                raise
            finally:
                self._entered.pop()
                self.frame = parent
            with torch._C.DisableTorchFunction():
                frame.outputs = [self._value(tensor) for tensor in trees.tensors(output)]
                frame.result = self._described(output)
            self.trace.frames.append(frame)
            if any(not value.constant for value in frame.inputs + frame.outputs):
                parent.steps.append(frame)
            if (frame.branch or frame.reads_sizes) and any(map(_is_news, dict(trees.leaves(output)).values())):
                parent.reads_sizes |= frame.reads_sizes  # the caller may act on what it is told
                if frame.branch:
                    self._branch(frame.branch, decides=False)
            if hooked or scripted:
                for value in frame.inputs + frame.outputs:
                    value.expose(HOOKED if hooked else Exposure("is seen by a scripted module"))
            return output

        return wrapper

    def _described(self, output: Any) -> Any:
        """Tensors as Values, alone or in a plain tuple or list; anything else is only marked as there."""
        if type(output) in (tuple, list):
            return type(output)(map(self._described, output))
        return self._value(output) if isinstance(output, Tensor) else ...

    # Ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(kinds.function_name(func), func, args, kwargs or {})

    def call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._busy:
            return function(*args, **kwargs)
        self._busy = True
        try:
            tensors = trees.tensors((args, kwargs))
            versions = [_version(tensor) for tensor in tensors]
            recorded = trees.map_tensors(self._value, (tuple(args), kwargs))
            varies = not all(value.constant for value in values_in(recorded))
            if varies and name not in kinds.METADATA:
                self._note_handlers()
            run = function
            if sketch := self._sketch:
                if varies and name == "hidden":
                    sketch.values_matter()
                run = functools.partial(sketch.call if varies else sketch.compute, function)
            try:
                result = _call_directly(run, args, kwargs, tensors)
            except Exception:
                if varies:  # other data may get further
                    self._branch(decides=False)
                raise
            made = trees.tensors(result)
            if name in kinds.METADATA and not made:
                for value in values_in(recorded)[:1]:
                    self._inspected(name, value)
                return result
            written = [t for t, version in zip(tensors, versions, strict=True) if _version(t) != version]
            if name == "instance_norm" and not kwargs.get(
                "use_input_stats", args[5:6] != (False,)
            ):  # it writes back what it read
                for tensor in written:
                    self._bind(tensor, self._known[id(tensor)][1])
                written = []
            if name == "hidden":  # its versions are counted only once it has returned
                given = zip(function._schema.arguments, args, strict=False)
                written = trees.tensors([x for formal, x in given if formal.alias_info and formal.alias_info.is_write])
            if name == "set":  # `tensor.data = ...` leaves the version alone
                written = tensors[:1] if len(tensors) == 2 else []
            if tensors or made:
                self._time += 1
                op = Op(name, function, recorded[0], recorded[1], values_in(recorded), self.frame, self._time)
                self._connect(op, tensors, made, written)
                op.result = self._described(result)
            return result
        finally:
            self._busy = False

    def _connect(self, op: Op, tensors: list[Tensor], made: list[Tensor], written: list[Tensor]) -> None:
        constant = not op.activations and op.name not in kinds.RANDOM
        self.trace.draws |= kinds.may_draw(op.name)
        changed = {id(tensor) for tensor in written}
        # An op that hands back its argument, as dropout does in eval mode, has not read it.
        untouched = {id(tensor) for tensor in made} & {id(tensor) for tensor in tensors} - changed
        memories = {}
        for tensor, value in zip(tensors, op.inputs, strict=False):
            memories[_address(tensor)] = value.memory
            if op.name in kinds.TEMPLATED and tensor is not tensors[0] and not value.constant:
                op.frame.reads_sizes = True
            elif id(tensor) not in untouched and op not in value.readers[-1:]:
                value.readers.append(op)
            if value.constant and not constant and value.data is None:
                value.data = tensor.detach().clone() if value.memory.writes else tensor
        ragged = kinds.is_ragged(op)
        for tensor in {id(tensor): tensor for tensor in made + written}.values():
            if id(tensor) in untouched:
                op.outputs.append(self._value(tensor))
                continue
            value = Value(tensor, memories.get(_address(tensor)) or Memory(), constant, op)
            value.statistic = constant and any(source.statistic for source in op.inputs)
            value.ragged = ragged and not constant
            if id(tensor) in changed:
                value.memory.writes.append(op.time)
                value.earlier = next(old for x, old in zip(tensors, op.inputs, strict=False) if x is tensor)
            op.outputs.append(self._bind(tensor, value))
        if not constant:
            op.position = len(self.frame.steps)
            self.frame.steps.append(op)
            self.trace.ops.append(op)
        if not op.outputs and op.name not in ("repr", "format", "set"):
            if constant:
                self.frame.settings += op.inputs
            else:
                self._branch(decides=op.name == "bool")

    def _inspected(self, name: str, value: Value) -> None:
        self.frame.reads_device |= name in kinds.DEVICE
        if value.constant:
            value.inspectors.append(self.frame)
        elif name in kinds.SIZES:
            self.frame.reads_sizes = True
            value.shows_layout |= name in kinds.STRIDES
            if value.ragged:
                self._branch(decides=False)

    # Other paths

    def _stack(self) -> Iterator[tuple[Frame, FrameType]]:
        """The model's running Python frames, from the inside out, each with the call that it is a part of."""
        frame, running = self.frame, sys._getframe(1)
        while running.f_back and running.f_code is not Interceptor.follow.__code__:
            home = running.f_globals.get("__name__", "")
            if running in self._entered:
                frame = frame.parent or frame
            elif running.f_code.co_name == "forward" or not home.startswith(_MACHINERY):
                yield frame, running
            running = running.f_back

    def _branch(self, cause: str | None = None, *, decides: bool) -> None:
        """Note that the running call chooses a path by tensor values, and what the other paths could get hold of."""
        if self._sketch:
            self._sketch.values_matter()
        stack = list(self._stack())
        cause = cause or f"branches on tensor values ({code.line_of(code.caller())})"
        # Any of those paths may raise, and so the choice reaches as far as the last caller that could catch that.
        reached = max((n for n, (_, running) in enumerate(stack) if _catches(running, False)), default=0)
        calls = {self.frame, *(frame for frame, _ in stack[: reached + 1])}
        self.frame.branch = self.frame.branch or cause
        for n, (frame, running) in enumerate(stack):
            if frame not in calls or not self._fork(frame, running, cause, decides and not n, n < reached):
                return

    def _pass_down(self, parent: Frame, frame: Frame) -> None:
        """An argument that is no tensor may tell this call which path its caller chose."""
        frame.is_forked = True
        mentions = reach.from_methods(type(frame.module), "forward")
        is_torchs = type(frame.module).__module__.startswith("torch.nn.")  # the passes allow for their settings
        if not is_torchs and reach.chooses(frame.module, mentions):
            cause = next(caller.branch for caller in parent.ancestors() if caller.branch)
            frame.branch, frame.at_stake = cause, mentions
            frame.held += frame.inputs

    def _note_handlers(self) -> None:
        """An op may raise for some data or some size. Where that is caught, the handler is another path."""
        catcher = None
        for frame, running in self._stack():
            place = frame, running.f_code, running.f_lasti
            if _catches(running, True):
                catcher, frame.reads_sizes = frame, True
            if frame is catcher and place not in self._attempts:
                self._attempts.add(place)
                self._fork(frame, running, f"catches exceptions ({code.line_of(running)})", False, True)

    def _fork(self, frame: Frame, running: FrameType, cause: str, decides: bool, is_caught: bool) -> bool:
        """Returns whether there is another path on which the call returns."""
        if (mentions := reach.at_stake(frame.module, running, decides, is_caught)) is None:
            return False
        frame.branch, frame.is_forked = frame.branch or cause, True
        mentions |= reach.through_variables(frame.module, running, mentions)
        frame.at_stake |= reach.followed(type(frame.module), mentions, running.f_globals)
        own = set(frame.values())
        frame.held += [value for tensor, value, _ in self._known.values() if value in own and tensor() is not None]
        return True


def _catches(running: FrameType, of_operator: bool) -> bool:
    if not running.f_code.co_exceptiontable or running.f_globals.get("__name__", "").startswith(("torch.", "normopt.")):
        return False
    flow = flow_of(running.f_code)
    return flow.catches(flow.place(running.f_lasti), of_operator)

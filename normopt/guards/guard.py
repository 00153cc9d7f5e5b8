"""Send each call of a converted model to its rewritten layers, or where they could be wrong, to the original's."""

import collections
import contextlib
import copy
import functools
import importlib
import itertools
import random
import threading
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import CheckFailed, is_out_of_memory, summary
from normopt.graph import kinds, reach
from normopt.graph.calls import Inputs, invoke, join, split
from normopt.graph.dataflow import Frame, Trace
from normopt.graph.interceptor import Interceptor
from normopt.graph.profiling import CHANGES
from normopt.graph.reads import TooMuch, names_in
from normopt.graph.recording import Workload
from normopt.guards import signature, tracers, xla
from normopt.guards.conditions import Fact, Facts
from normopt.guards.obstacles import Obstacle, Obstacles
from normopt.guards.premises import Premises, State
from normopt.guards.survey import Survey
from normopt.host.progress import log
from normopt.kernels import Unsupported
from normopt.replay.replayer import Replayer, parts

_MOST_ROUTES, _MOST_MET = 4096, 256
# After this many new signatures in a row, one is checked only when it comes again: a check costs more than a call.
_PATIENCE = 8


class Route(NamedTuple):
    """How the calls of one signature are served."""

    obstacle: Obstacle | None = None
    contiguous: tuple[bool, ...] = ()  # whether the original returns each of its tensors so
    repeatable: bool = False  # whether a call that fails halfway has changed nothing


class _Running(threading.local):
    guard: "Guard | None" = None  # whose rewritten layers are being called by one another


running = _Running()


class Guard:
    replayer: Replayer | None = None
    reopener: Callable[..., nn.Module] | None = None  # makes what converts a pickle again, by `origin`
    origin: Mapping[str, Any] = {}
    _premises: Premises | None = None
    added: Mapping[nn.Module, set[Any]] = {}  # see `Workload`
    _minds_modes = False
    _minds_old_sizes = True
    _unguardable: Mapping[nn.Module, str] = {}
    _callers: Container[nn.Module] = ()
    _clear: frozenset[Hashable] = frozenset()  # the signatures whose shapes matter, and that were safe at some

    def __init__(self, survey: Survey, before: list[Trace], after: list[Trace], workload: Workload) -> None:
        self.original, self._ledger, self._trains, self._evolving = (
            survey.original,
            survey.ledger,
            survey.trains,
            workload.evolving,
        )
        self._unguardable, self.added = workload.unguardable, workload.added
        self.original.guard, self.paths = self, dict(self.original.paths)
        self._facts = [Facts(trace, self._ledger, lambda module: module, self.paths.get) for trace in before]
        self._known: set[Fact] = {fact for found in self._facts for fact in found.found}
        self._suspects = survey.suspects
        self._minding_sizes = set(filter(survey.minds_sizes, survey.suspects))
        # A program's conditions are those of the code that runs. They do not cover code that a rewrite has replaced,
        # nor a number that a fold has gone by, as in `norm(conv(x) * (width // 64))`.
        sized = self._minding_sizes & {frame.module for trace in before for frame in trace.frames if frame.reads_sizes}
        has_open_numbers = any(facts.has_open_numbers for facts in self._facts)
        self._minds_old_sizes = bool(sized if has_open_numbers else sized & self._ledger.recoded)
        self._relays = survey.relays
        self._callers = () if self._relays else survey.callers()
        self._open = set(filter(survey.is_open, survey.suspects))
        self._routes: dict[Hashable, Route | None] = {}  # None where the shapes matter too
        self._met: set[Hashable] = set()
        self._misses = 0
        self._told: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return getattr(self, "_released", vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_watch" in state:  # from a released pickle, which is pickled again as it came
            self._released, self._routes, self._met, self.original.guard = state, {}, set(), self

    def arm(self, survey: Survey, install: Callable[[], None]) -> None:
        """Take the model as it is now for the converted one."""
        premises = survey.premises(set().union(*(facts.constants for facts in self._facts)))
        self._facts = []
        install()
        for premise in premises:
            premise.now_kind = type(premise.module)
        foreign = (code for premise in premises if premise.ran for code in premise.ran.foreign())
        self._minds_modes = any(names_in(code) & kinds.MODES for code in foreign)
        self._premises = Premises(premises, self.original, Obstacles(self.original, self._ledger), survey.inner)

    def admit(self, inputs: Inputs, trace: Trace) -> None:
        """A call that was recorded needs no check."""
        args, keywords, method = split(inputs)
        with torch.inference_mode(False), torch.no_grad():
            key, shapes = self._signature(self.original.model, method, args, keywords, self.look().key)
        self._keep(key, shapes, trace, lambda module: module, None)

    def premises(self) -> Premises:
        if self._premises is None:
            with tracers.unobserved():
                self._premises = importlib.import_module("normopt.guards.released").premises(self._released)
        return self._premises

    def look(self) -> State:
        return self.premises().look()

    def _signature(
        self, module: nn.Module, method: str, args: Inputs, keywords: dict[str, Any], state: Hashable
    ) -> tuple[Hashable, tuple[Any, ...]]:
        reader = signature.Arguments(values=module in self._suspects)
        given = *map(reader.read, args), *((name, reader.read(x)) for name, x in keywords.items())
        modes = signature.modes(trees.tensors((args, keywords))) if self._minds_modes else None
        return (module, method, state, modes, given), (*reader.shapes,)

    def _keep(
        self, key: Hashable, shapes: Any, trace: Trace, live: Callable[..., Any], obstacle: Obstacle | None
    ) -> Route:
        frames = (*trace.frames, trace.caller)
        sized = any(frame and frame.reads_sizes and live(frame.module) in self._minding_sizes for frame in frames)
        given = (v for op in trace.ops for v in op.inputs if v.producer is None and not v.constant)
        repeatable = not (trace.written or self._evolving or any(value.memory.writes for value in given))
        users = collections.Counter(value.memory for value in trace.inputs + trace.outputs)  # a view must stay one
        contiguous = tuple(value.contiguous and users[value.memory] == 1 for value in trace.outputs)
        route = Route(obstacle, contiguous if self._relays else (), repeatable)
        if len(self._routes) > _MOST_ROUTES:
            self._routes, self._clear = {}, frozenset()
        if sized and not obstacle:
            self._clear |= {key}
        self._routes |= {key: None, (key, shapes): route} if sized or obstacle else {key: route}
        return route

    def route(self, module: nn.Module, method: str, args: Inputs, keywords: dict[str, Any], traced: bool) -> Route:
        """`traced` says that the tensors hold no numbers, so that nothing can be checked."""
        _, state, obstacle = self.look()
        if obstacle:
            return Route(obstacle)
        if self._ledger.is_altered(module):
            return Route(Obstacles(self.original, self._ledger).at(module, ", which is called on its own"))
        try:
            key, shapes = self._signature(module, method, args, keywords, state)
        except (TooMuch, RecursionError):
            return Route(Obstacle("its arguments hold too much Python data to compare"))
        shapes = tracers.concrete(shapes) if traced else shapes
        if route := self._routes.get(key) or self._routes.get((key, shapes)):
            self._misses = 0
            return route
        self._misses += 1
        if traced:
            return Route(Obstacle("it is traced in a form that has not been checked; call it that way once first"))
        if any(map(_is_callback, (*args, *keywords.values()))):
            return Route(Obstacle("it is given a function, which a check would call a second time"))
        if how := next((how for how in self._unguardable.values() if how.startswith(CHANGES)), None):
            return Route(Obstacle(f"its code {how}, which a check would do a second time"))
        if self._misses > _PATIENCE and (key, shapes) not in self._met and not self.original.loaded:
            self._met = {*self._met, (key, shapes)} if len(self._met) < _MOST_MET else {(key, shapes)}
            return Route(Obstacle("its shapes, options or attributes are new on every call"))
        return self._check(module, join(args, keywords, method), key, shapes)

    def _check(self, module: nn.Module, inputs: Inputs, key: Hashable, shapes: Any) -> Route:
        """Record this call on the original, to one side, and test the rewrites' conditions on it."""
        # A hook should not see the call twice, unless the model needs it.
        for place, hooks in itertools.product(xla.places(module, inputs), (False, True)):
            with self.original.assembled(module, hooks, split(inputs)[2]) as twins:
                twin, evolving = twins[module], {(twins.get(m, m), name) for m, name in self._evolving}
                try:
                    with xla.recorded_on(place, twin, inputs) as given:
                        call = _as_called(twin, inputs, self._minds_modes)
                        trace = _record(Interceptor(twin, evolving), call, trees.map_leaves(_spare, given))
                except Exception as error:
                    cause = summary(error)
                    continue
            modules = {twin: module for module, twin in twins.items()}
            live: Callable[..., Any] = lambda twin: modules.get(twin, twin)  # noqa: E731, B023
            facts = Facts(trace, self._ledger, live, self.paths.get).found
            unknown = [fact[0] for fact in facts if fact not in self._known]
            obstacles = Obstacles(self.original, self._ledger)
            broken = next(iter(unknown or [m for m in map(live, trace.written) if m in self._ledger.recoded]), None)
            return self._keep(key, shapes, trace, live, None if broken is None else obstacles.on_path(broken))
        return Route(Obstacle(f"it fails when it is recorded ({cause})"))

    def serve(
        self, module: nn.Module, method: str, fast: Callable[..., Any], args: Inputs, keywords: dict[str, Any]
    ) -> Any:
        # An altered layer's plan is for its calls from within the model.
        replayer = None if self._ledger.is_altered(module) else self.replayer
        borrows = not (self._minds_old_sizes or self._minds_modes)
        found = replayer.look_up(module, method, args, keywords, borrows) if replayer else None
        if found and found.plan:  # which has been made for this route, and watches all that the route depends on
            with contextlib.suppress(Unsupported):  # as when an int8 layer meets a NaN
                return found.plan(found.tensors)
        if replayer and self._can_delegate(module, method, args, keywords) and replayer.defers(found):
            outer, running.guard = running.guard, None
            try:
                return replayer.in_parts(fast, args, keywords)
            finally:
                running.guard = outer
        route = tracers.decide(self.route, module, method, args, keywords)
        if route.obstacle:
            return self._go_back(route.obstacle, module, method, args, keywords)
        if route.contiguous:
            fast = functools.partial(_laid_out, route.contiguous, fast)
        try:
            if not replayer:
                return fast(*args, **keywords)
            return (
                replayer.run(found, fast, self.premises().watch) if found else replayer.in_parts(fast, args, keywords)
            )
        except (RuntimeError, AttributeError, TypeError, AssertionError) as error:
            # Such as a `.view` in channels_last on a path that the data chose. These are loud, so they need no check.
            if is_out_of_memory(error) or not route.repeatable or self.original.loaded:
                raise
            cause = summary(error)
        return self._go_back(Obstacle(f"the rewritten ones fail on it ({cause})"), module, method, args, keywords)

    def _can_delegate(self, module: nn.Module, method: str, args: Inputs, keywords: dict[str, Any]) -> bool:
        """Whether a call that is new in its shapes alone can do without a check, by leaving each child to its guard.

        A detector's own code reads each photo's size, while its layers may see only a few, or have open plans.
        """
        if module not in self._callers or method != "forward" or not (self.replayer and self.replayer.can_split()):
            return False
        _, state, obstacle = self.look()
        if obstacle or parts.replayer is self.replayer:  # its caller has delegated, so this is no call of a new kind
            return not obstacle
        try:
            key, shapes = self._signature(module, method, args, keywords, state)
        except (TooMuch, RecursionError):
            return False
        return key in self._clear and (key, shapes) not in self._routes

    def _go_back(self, obstacle: Obstacle, module: nn.Module, method: str, args: Inputs, keywords: Any) -> Any:
        """Run the original's layers, and tell the user, once for each cause."""
        self._require_way_back(obstacle, f"The converted model cannot serve this call: {obstacle.text()}", module)
        outer, running.guard = running.guard, None
        try:
            with xla.without_fallbacks(module, (args, keywords)):
                output = self.original.call(module, method, args, keywords)
        finally:
            running.guard = outer
        if obstacle.cause not in self._told and len(self._told) < _MOST_MET:
            self._told.add(obstacle.cause)
            log.warning(f"normopt: this call runs the original's layers, at their speed: {obstacle.text()}.")
        return output

    def require_original(self, need: str, module: nn.Module | None = None) -> None:
        """Raises unless the original's layers can be put together. `need` says what they are needed for."""
        self._require_way_back(self.look().obstacle, need, module or self.original.model)

    def _require_way_back(self, obstacle: Obstacle | None, need: str, module: nn.Module) -> None:
        if obstacle and obstacle.fatal:
            raise CheckFailed(f"The converted model has been changed: {obstacle.text()}.")
        if self.original.loaded and not self.original.loaded.isdisjoint(module.modules()):
            raise CheckFailed(
                f"{need}. The original's layers no longer match, as another conversion's weights have been loaded. "
                "Load the weights into the original, and convert that."
            )

    def record(self) -> dict[str, Any]:
        """All but the original that a pickle needs. Only another conversion's weights are stored in their own form."""
        original, obstacle = self.original, self.look().obstacle
        if obstacle:
            self.require_original("A pickle holds the original's weights")
        was_cast = original.was_cast() and not obstacle
        olds = ((m, *slot, old) for m, found in original.replaced.items() for slot, (old, _) in found.items())
        return {
            **self.origin,
            **({"precision": None} if obstacle else {}),  # it computes in floats now, maybe with other weights
            "added": [path for path, module in original.model.named_modules() if module not in original.converted],
            "dtype": original.dtype,
            "uncast": [(self.paths[m], *rest) for m, *rest in olds if was_cast and original.is_uncast(m, *rest)],
            "restrided": bool(original.restrided),
            "state_dict": original.model.state_dict() if original.loaded else None,
        }

    def has_other_paths(self, module: nn.Module) -> bool:
        is_wrong = self.look().obstacle or self._ledger.is_altered(module)
        return bool(is_wrong) or not self._open.isdisjoint(module.modules())


def _record(interceptor: Interceptor, call: Callable[..., Any], inputs: Inputs) -> Trace:
    """A generator is set back only if the call may have drawn from it, as other threads may have meanwhile."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states, others = [generator.get_state() for generator in generators], (random.getstate(), np.random.get_state())
    trace = None
    try:
        trace = interceptor.run(call, inputs)
        return trace
    finally:
        if trace is None or trace.draws:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        if trace is None or any(map(_may_draw, trace.frames)):
            random.setstate(others[0])
            np.random.set_state(others[1])


def _as_called(model: nn.Module, given: Inputs, minds_modes: bool) -> Callable[..., Any]:
    """A recording is made without gradients, and on a copy of each tensor, but the model's code may ask about those."""
    gradients, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def call(*inputs: Any) -> Any:
        firsts: dict[int, Tensor] = {}
        pairs = zip(trees.tensors(given), trees.tensors(inputs), strict=True)
        supply = iter(
            [firsts.setdefault(id(x), y.requires_grad_() if minds_modes and x.requires_grad else y) for x, y in pairs]
        )
        inputs = trees.map_tensors(lambda _: next(supply), inputs)
        if not minds_modes:
            return invoke(model, *inputs)
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients), unsaved:
            return invoke(model, *inputs)

    return call


def _may_draw(frame: Frame) -> bool:
    """From Python's or NumPy's generator."""
    return "random" in reach.from_methods(type(frame.module), "forward").names


def _is_callback(x: Any) -> bool:
    return (
        callable(x)
        and not isinstance(x, nn.Module | type)
        and not str(getattr(x, "__module__", "")).startswith("torch")
    )


def _spare(x: Any) -> Any:
    """The check must not fill the caller's cache, or use up their random numbers."""
    return x if isinstance(x, Tensor) or callable(x) else copy.deepcopy(x)


def _laid_out(contiguous: tuple[bool, ...], call: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    output = call(*args, **keywords)
    if type(output) is Tensor:
        return output.contiguous() if contiguous[0] else output
    tensors = trees.tensors(output)
    odd = {id(x) for x, wanted in zip(tensors, contiguous, strict=False) if wanted and not x.is_contiguous()}
    return trees.map_tensors(lambda x: x.contiguous() if id(x) in odd else x, output) if odd else output

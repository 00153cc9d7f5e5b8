"""Send each call of a converted model to its rewritten layers, or where they could be wrong, to the original's."""

import copy
import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import CheckFailed, is_out_of_memory, summary
from normopt.graph import generated
from normopt.graph.calls import Inputs, join, split
from normopt.graph.dataflow import Home, Trace
from normopt.graph.interceptor import Interceptor
from normopt.graph.state import on_lazy_copies
from normopt.guards import tracers
from normopt.guards.checkpoints import Checkpoints
from normopt.guards.conditions import Fact, Facts, Ledger
from normopt.guards.obstacles import Obstacle, Obstacles
from normopt.guards.original import Original
from normopt.guards.signature import describe
from normopt.guards.survey import Survey
from normopt.guards.watch import Changes, Watch
from normopt.host.progress import log
from normopt.layers import reporting
from normopt.replay.replayer import Replayer

_MOST_ROUTES = 4096
# After this many new signatures in a row, one is checked only when it comes again: a check costs more than a call.
_PATIENCE = 8


class Route(NamedTuple):
    """How the calls of one signature are served."""

    obstacle: Obstacle | None = None
    contiguous: tuple[bool, ...] = ()  # whether the original returns each of its tensors so
    repeatable: bool = False  # whether a call that fails halfway has changed nothing


class Guard:
    replayer: Replayer | None = None

    def __init__(self, original: Original, ledger: Ledger, before: list[Trace], after: list[Trace], trains: bool):
        self.original, self._ledger = original, ledger
        self.paths = dict(original.paths)
        survey = Survey(original, ledger, before, after, trains)
        facts = [Facts(trace, ledger, lambda module: module, self.paths.get) for trace in before]
        self._known: set[Fact] = {fact for found in facts for fact in found.found}
        self.others = survey.other_methods()
        self.entries, self._suspects = survey.entries, survey.suspects
        self._minding_sizes = set(filter(survey.minds_sizes, survey.suspects))
        self._survey: tuple[Survey, set[Home]] | None = survey, set().union(*(found.constants for found in facts))
        self._relays = any(
            not v.contiguous for trace in after for op in trace.ops for v in op.outputs if v.channels_last
        )
        self._open, self._trains = set(filter(survey.is_open, survey.suspects)), trains
        self._routes: dict[Hashable, Route | None] = {}  # None where the shapes matter too
        self._met: set[Hashable] = set()
        self._misses = 0
        self._told: set[str] = set()

    def arm(self, seen: list[tuple[Inputs, Trace]], evolving: frozenset[Home]) -> None:
        """Take the model as it is now for the converted one. `seen` are recorded calls, which need no check."""
        assert self._survey is not None
        (survey, constants), self._survey = self._survey, None
        deciding, baked = survey.attributes()
        self.original.seal()
        self._evolving = evolving
        derive: Callable[..., type] = functools.cache(lambda kind: generated.derive(kind, reporting.members))
        for module in survey.may_report():
            if not hasattr(type(module), "_reports"):
                module.__class__ = derive(type(module))
            vars(module)["_modules"] = reporting.Children(module._modules) if module._modules else module._modules
        self._watch = Watch(
            self.original.model, deciding | baked, () if self._trains else survey.baked_tensors(constants)
        )
        self._obstacles = Obstacles(self.original, self._ledger, self._watch, baked, survey.bypassed)
        Checkpoints(self.original).install()
        self._state: tuple[Changes, Hashable, Obstacle | None] = self._watch.changes(), frozenset(), None
        for inputs, trace in seen:
            args, keywords, method = split(inputs)
            key, shapes = self._signature(self.original.model, method, args, keywords, frozenset())
            self._keep(key, shapes, trace, lambda module: module, None)

    def _signature(
        self, module: nn.Module, method: str, args: Inputs, keywords: dict[str, Any], state: Hashable
    ) -> tuple[Hashable, tuple[Any, ...]]:
        shapes: list[Any] = []
        numbers = module in self._suspects
        given = [describe(x, shapes, numbers) for x in args]
        return (module, method, state, describe(keywords, shapes, numbers) if keywords else None, *given), (*shapes,)

    def _keep(
        self, key: Hashable, shapes: Any, trace: Trace, live: Callable[..., Any], obstacle: Obstacle | None
    ) -> Route:
        frames = (*trace.frames, trace.caller)
        sized = any(frame and frame.reads_sizes and live(frame.module) in self._minding_sizes for frame in frames)
        given = (v for op in trace.ops for v in op.inputs if v.producer is None and not v.constant)
        repeatable = not (trace.written or self._evolving or any(value.memory.writes for value in given))
        route = Route(obstacle, tuple(value.contiguous for value in trace.outputs) if self._relays else (), repeatable)
        if len(self._routes) > _MOST_ROUTES:
            self._routes, self._met = {}, set()
        self._routes |= {key: None, (key, shapes): route} if sized or obstacle else {key: route}
        return route

    def route(self, module: nn.Module, method: str, args: Inputs, keywords: dict[str, Any], traced: bool) -> Route:
        """`traced` says that the tensors hold no numbers, so that nothing can be checked."""
        changes = self._watch.changes(traced)
        if changes is not self._state[0]:
            if changes.children != self._state[0].children:
                self._routes = {}
            self._state = changes, frozenset(changes.attributes.items()), self._obstacles.among(changes)
        _, state, obstacle = self._state
        if obstacle:
            return Route(obstacle)
        key, shapes = self._signature(module, method, args, keywords, state)
        shapes = tracers.concrete(shapes) if traced else shapes
        if route := self._routes.get(key) or self._routes.get((key, shapes)):
            self._misses = 0
            return route
        self._misses += 1
        if traced:
            return Route(Obstacle("it is traced in a form that has not been checked; call it that way once first"))
        if any(map(_is_callback, (*args, *keywords.values()))):
            return Route(Obstacle("it is given a function, which a check would call a second time"))
        if self._misses > _PATIENCE and (key, shapes) not in self._met and not self.original.edited():
            self._met.add((key, shapes))
            return Route(Obstacle("its shapes, options or attributes are new on every call"))
        return self._check(module, join(args, keywords, method), key, shapes)

    def _check(self, module: nn.Module, inputs: Inputs, key: Hashable, shapes: Any) -> Route:
        """Record this call on the original, to one side, and test the rewrites' conditions on it."""
        for hooks in (False, True):  # a hook should not see the call twice, unless the model needs it
            with self.original.assembled(module, hooks, split(inputs)[2]) as twins, on_lazy_copies(twins[module]):
                twin, generators = twins[module], [torch.default_generator, *torch.cuda.default_generators]
                states = [generator.get_state() for generator in generators]
                try:
                    trace = Interceptor(twin, {(twins.get(m, m), name) for m, name in self._evolving}).run(
                        twin, trees.map_leaves(_spare, inputs)
                    )
                except Exception as error:
                    cause = summary(error)
                    continue
            if trace.draws:  # not otherwise, as other threads may have drawn meanwhile
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)
            modules = {twin: module for module, twin in twins.items()}
            live: Callable[..., Any] = lambda twin: modules.get(twin, twin)  # noqa: E731, B023
            facts = Facts(trace, self._ledger, live, self.paths.get).found
            unknown = [fact[0] for fact in facts if fact not in self._known]
            broken = next(iter(unknown or [m for m in map(live, trace.written) if m in self._ledger.recoded]), None)
            return self._keep(key, shapes, trace, live, None if broken is None else self._obstacles.on_path(broken))
        return Route(Obstacle(f"it fails when it is recorded ({cause})"))

    def serve(
        self, module: nn.Module, method: str, fast: Callable[..., Any], args: Inputs, keywords: dict[str, Any]
    ) -> Any:
        route = tracers.decide(self.route, module, method, args, keywords)
        if route.obstacle and self._may_go_back(route.obstacle):
            return self.original.call(module, method, args, keywords)
        if route.contiguous:
            fast = functools.partial(_laid_out, route.contiguous, fast)
        try:
            if self.replayer and not route.obstacle:
                return self.replayer.serve(module, method, fast, args, keywords)
            return fast(*args, **keywords)
        except (RuntimeError, AttributeError, TypeError, AssertionError) as error:
            # Such as a `.view` in channels_last on a path that the data chose. These are loud, so they need no check.
            if is_out_of_memory(error) or not route.repeatable or self.original.edited():
                raise
            cause = summary(error)
        output = self.original.call(module, method, args, keywords)
        self._may_go_back(Obstacle(f"the rewritten ones fail on it ({cause})"))
        return output

    def save(self, module: nn.Module, method: str, args: Inputs, keywords: dict[str, Any]) -> Any:
        """A checkpoint for the original's class has to hold the original's weights."""
        if (edited := self.original.edited()) is not None:
            raise CheckFailed(
                f"{method}() would write rewritten weights that the original's class cannot read, and those of "
                f"{self.paths.get(edited) or 'a layer'} have been changed since. Save the whole module with torch.save."
            )
        return self.original.call(module, method, args, keywords)

    def has_other_paths(self, module: nn.Module) -> bool:
        obstacle = self._obstacles.among(self._watch.changes())
        return bool(obstacle and not obstacle.warning) or not self._open.isdisjoint(module.modules())

    def _may_go_back(self, obstacle: Obstacle) -> bool:
        """Tells the user, once for each cause. Raises if a call that is known to break a rewrite cannot be served."""
        edited = None if obstacle.warning else self.original.edited()
        if edited is not None:
            cause = (
                f"The converted model cannot serve this call: {obstacle.text()}. The original's layers would, but "
                f"the weights of {self.paths.get(edited) or 'a layer'} have been changed since. Change them before "
                "converting."
            )
            if obstacle.certain:
                raise CheckFailed(cause)
        if obstacle.warning or edited is not None:
            warnings.warn(obstacle.text() + "." if obstacle.warning else cause, stacklevel=1)
            return False
        if obstacle.doubt:
            warnings.warn(obstacle.doubt, stacklevel=1)
        if torch.is_grad_enabled() and not self._trains and self.original.wants_gradients():
            warnings.warn(f"The rewritten weights get no gradients from this call: {obstacle.text()}.", stacklevel=1)
        if obstacle.cause not in self._told:
            self._told.add(obstacle.cause)
            log.warning(f"normopt: this call runs the original's layers, at their speed: {obstacle.text()}.")
        return True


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

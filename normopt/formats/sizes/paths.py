"""The paths through a model's code that a program stands for, and the conditions that keep a file on them."""

import functools
from collections.abc import Iterator, Sequence

from normopt.formats.sizes.expressions import Condition, Expression, all_of, any_of, negation
from normopt.formats.sizes.recorder import Decision

_END = 0


class Paths:
    """A graph of states, with an edge for each answer that was seen.

    Paths join where they reach the same state, so that n tests in a row take about n captures, and not 2**n.
    """

    def __init__(self, paths: Sequence[Sequence[Decision]], join: bool = True) -> None:
        self.edges: dict[int, dict[Decision, int]] = {}
        routes = []
        for path in paths:
            states, before = [], 0
            for decision in path:
                states.append(decision.state if join and decision.state not in states else hash((before, "unjoined")))
                before = hash((before, decision.test))
            routes.append([*states, _END])
            for decision, state, following in zip(path, states, routes[-1][1:], strict=True):
                if self.edges.setdefault(state, {}).setdefault(decision, following) != following and join:
                    Paths.__init__(self, paths, join=False)  # something tells these states apart that was not seen
                    return
        self._common = set.intersection(*map(set, routes))

    def has(self, decision: Decision) -> bool:
        return any(decision in edges for edges in self.edges.values())

    def conditions(self) -> Iterator[Condition]:
        """For each state: it is not reached, or its answer is one that was seen."""

        @functools.cache
        def reached(state: int) -> Expression:
            if state in self._common:
                return True
            ways = ((s, d) for s, edges in self.edges.items() for d, following in edges.items() if following == state)
            return any_of(all_of([reached(before), decision.test]) for before, decision in ways)

        for state, edges in self.edges.items():
            if (test := any_of([negation(reached(state)), any_of(d.test for d in edges)])) is not True:
                yield Condition(test, next(iter(edges)).place)

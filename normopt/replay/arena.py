"""Place a plan's buffers in one block of memory, where those that are never alive together share."""

from collections.abc import Sequence

from normopt.compiler.steps.base import Step
from normopt.compiler.views import Buffer

_LINE = 64


def place(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the whole."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for view in (*step.reads, *step.writes):
            if view.buffer.data is None:
                first.setdefault(view.buffer, time)
                last[view.buffer] = time
    homes = _overwritten(steps, first, last)
    for buffer, home in homes.items():
        last[home] = max(last[home], last[buffer])

    offsets: dict[Buffer, int] = {}
    taken: list[list[tuple[int, int]]] = [[] for _ in steps]
    for buffer in sorted(first, key=lambda buffer: -buffer.size):  # the largest first, each as low as it fits
        if buffer not in homes:
            life, size, offset = taken[first[buffer] : last[buffer] + 1], -(-buffer.size // _LINE) * _LINE, 0
            for start, end in sorted(set().union(*life)):
                if start >= offset + size:
                    break
                offset = max(offset, end)
            offsets[buffer] = offset
            for ranges in life:
                ranges.append((offset, offset + size))
    size = max((end for ranges in taken for _, end in ranges), default=0)
    return offsets | {buffer: offsets[home] for buffer, home in homes.items()}, size


def _overwritten(steps: Sequence[Step], first: dict[Buffer, int], last: dict[Buffer, int]) -> dict[Buffer, Buffer]:
    """The results that take the memory of an input that dies with them, and is still in the cache."""
    homes: dict[Buffer, Buffer] = {}
    for time, step in enumerate(steps):
        for x in step.overwritable():
            y = step.writes[0]
            alone = [view.buffer for view in step.reads].count(x.buffer) == 1
            alike = x._replace(buffer=y.buffer) == y and x.buffer.size == y.buffer.size and y.covers()
            if alone and alike and x.buffer is not y.buffer and last.get(x.buffer) == time == first[y.buffer]:
                homes[y.buffer] = homes.get(x.buffer, x.buffer)
                break
    return homes

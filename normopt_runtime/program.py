"""A table of kernel calls, on raw addresses. docs/native-file.md describes the table."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from normopt_runtime.errors import Declined, Refused

__all__ = ["Binding", "Declined", "Layout", "Program", "Refused", "pack"]

# Takes a host step's id, and the address, shape and strides of each of its views.
Host = Callable[[int, tuple[tuple[int, tuple[int, ...], tuple[int, ...]], ...]], object]


class Layout(NamedTuple):
    """Where an input or an output lies in its buffer. The offset and the strides count elements."""

    buffer: int  # a position in `Binding.external`
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def pack(build: ModuleType, description: Mapping[str, Any], weight: Any, threads: int) -> object:
    """A filter for `build`, which programs may share. The weight is any buffer, and is not kept."""
    return build.pack_filter(description, weight, threads)


class Binding:
    """A program at one shape. Several threads may run it at once."""

    def __init__(self, build: ModuleType, program: object, axes: Sequence[int], separate: bool) -> None:
        self._run = build.run_binding
        self._native, external, inputs, outputs, arena_bytes = build.bind_program(program, axes, separate)
        self.external: tuple[int, ...] = external  # the bytes of each buffer that the caller owns
        self.inputs = tuple(map(Layout._make, inputs))
        self.outputs = tuple(map(Layout._make, outputs))
        self.arena_bytes: int = arena_bytes

    def run(
        self, addresses: Sequence[Any], threads: int, host: Host | None = None, timed: bool = False
    ) -> tuple[float, ...] | None:
        """Takes each external buffer's address or array. Returns each step's seconds if `timed`.

        Raises `Declined`, or `Refused` if a `check` fails.
        """
        return self._run(self._native, addresses, threads, host, bool(timed))


class Program:
    """Keeps the constants, which are any buffers, without copying them. Raises ValueError for a malformed table."""

    separate = False  # for tests: later bindings give each buffer an allocation of its own, filled with 0xFF

    def __init__(
        self, build: ModuleType, table: Mapping[str, Any], constants: Mapping[str, Any], filters: Mapping[str, object]
    ) -> None:
        self._build = build
        self._native = build.parse_program(table, dict(constants), dict(filters))

    def bind(self, axes: Sequence[int]) -> Binding:
        """Takes the sizes in the order of the table's "axes". Raises `Refused`."""
        return Binding(self._build, self._native, axes, bool(self.separate))

    def release(self) -> None:
        """Frees the idle arenas."""
        self._build.release_arenas(self._native)

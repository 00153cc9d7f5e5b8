"""Capture CUDA graphs without harm to other graphs or other threads."""

import contextlib
import ctypes
import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

# The packages whose own threads never touch a GPU: progress bars, notebooks, debuggers, and the tests' runner.
_HOUSEKEEPING = ("tqdm.", "rich.", "ipykernel.", "IPython.", "zmq.", "tornado.", "debugpy.", "execnet.",
                 "torch._inductor.compile_worker.")  # fmt: skip
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


class _Promise(threading.local):
    given = False


_promise = _Promise()
_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """Within this, the calls of this thread may capture CUDA graphs though the process has other threads.

    During a capture, CUDA fails any wait for the whole device, such as `torch.cuda.synchronize()` in another thread.
    So use it where the other threads leave the GPU alone, as before a server takes requests.
    """
    before, _promise.given = _promise.given, True
    try:
        yield
    finally:
        _promise.given = before


def thread_at_risk() -> str | None:
    """The name of a thread that a capture could break, since nothing says that it will keep off the GPU."""
    for ident, frame in {} if _promise.given else sys._current_frames().items():
        homes = {f"{step.f_globals.get('__name__')}." for step, _ in traceback.walk_stack(frame)}
        own = [home for home in homes if home.partition(".")[0] not in sys.stdlib_module_names]
        if ident != threading.get_ident() and not (own and all(home.startswith(_HOUSEKEEPING) for home in own)):
            return next((thread.name for thread in threading.enumerate() if thread.ident == ident), str(ident))
    return None


def new_stream(device: torch.device) -> Any:
    """From the driver, since torch hands out the few streams of its pool again and again."""
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"CUDA error {status} in cuStreamCreate")
    return torch.cuda.ExternalStream(handle.value or 0, device)


class _CaptureStream:
    """Where all the graphs that will be replayed on one stream are captured. The default stream cannot be itself.

    torch keeps a cuBLAS workspace for each stream, and a graph holds its address. In a model's pool, it would keep that
    pool's memory for good. In the ordinary one, it would be gone once torch drops it, as it does when Inductor records
    a graph, and in later versions when any graph of the stream is deleted. So a tiny graph makes it first, in a pool
    that is kept and serves nothing else. The graphs that share it run in turn, being on one stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, new_stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._anchors: list[Any] = []

    @contextlib.contextmanager
    def capturing(self, pool: Any) -> Iterator[Any]:
        def multiply() -> None:  # through cuBLAS and cuBLASLt, which each have a workspace
            F.linear(x @ x, x, x[0])

        x = torch.zeros(16, 16, dtype=torch.float32, device=self._device)
        multiply()  # a capture could not make this thread's handles
        torch.cuda.current_stream(self._device).synchronize()
        del self._anchors[1:]
        with self._capturing(self._pool) as anchor:
            multiply()
        self._anchors.append(anchor)
        with self._capturing(pool) as graph:
            yield graph

    @contextlib.contextmanager
    def _capturing(self, pool: Any) -> Iterator[Any]:
        graph = torch.cuda.CUDAGraph()
        # A capture bars its generator from other use, and for good if it fails. So it gets a copy.
        generator = torch.cuda.default_generators[self._device.index]
        own = generator.graphsafe_get_state()
        with torch.cuda.stream(self._stream):
            generator.graphsafe_set_state(generator.clone_state())
            try:
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            finally:
                generator.graphsafe_set_state(own)
            try:
                yield graph
            finally:
                self._end(graph, pool)
        self._stream.synchronize()

    def _end(self, graph: Any, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator would take the capture to go on, and so could not give memory back when that runs short.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
            raise


@functools.cache
def _capture_stream(device: torch.device, serving: Any) -> _CaptureStream:
    return _CaptureStream(device)


class Lane:
    """A model's graphs on one stream take turns, and so can share the memory of their intermediate results."""

    def __init__(self, device: torch.device) -> None:
        self.turn, self._device = threading.Lock(), device
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Any]:
        sibling = next(iter(self._graphs), None)
        pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
        serving = torch.cuda.current_stream(self._device)
        with _one_at_a_time, _capture_stream(self._device, serving).capturing(pool) as graph:
            yield graph
        self._graphs.add(graph)

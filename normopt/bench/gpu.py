"""Times the Triton kernels and converted models on a GPU, beside PyTorch, torch.compile and a device copy."""

import contextlib
import multiprocessing
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from normopt import ops
from normopt.bench.gpu_cases import Bench, Case, Contest, Function, cases
from normopt.errors import BackendMissing, CheckFailed, summary, unknown
from normopt.guards.entries import guards_in
from normopt.host import machine, timing
from normopt.replay.replayer import Replayer

BANDWIDTH_GOAL = 0.8
_LEVEL = 1.05  # the most that a model may take, as a multiple of torch.compile's time


@dataclass
class GpuRow:
    """Times are median seconds per call."""

    name: str
    goal: float | None  # for pytorch / ours
    is_model: bool = False
    ours: float | None = None
    pytorch: float | None = None
    compiled: float | None = None  # None if time ran out, or torch.compile failed
    of_copy: float | None = None  # the kernel's bandwidth as a fraction of a device copy's; None for a small input
    error: str | None = None
    notices: tuple[str, ...] = ()

    def missed(self) -> list[str]:
        slow = self.goal and self.ours and self.pytorch and self.pytorch / self.ours < self.goal
        narrow = self.of_copy is not None and self.of_copy < BANDWIDTH_GOAL
        behind = self.is_model and self.ours and self.compiled and self.ours > _LEVEL * self.compiled
        goals = {f"{self.goal or 0:g}x": slow, f"{BANDWIDTH_GOAL:.0%}": narrow, "compiled": behind}
        return [goal for goal, missed in goals.items() if missed]

    def is_answered(self) -> bool:
        return self.ours is not None and not (self.is_model and self.compiled is None)


def find_bench(rehearsal: bool) -> Bench:
    status = ops.triton_status()
    if status.reason:
        raise BackendMissing(f"{status.reason}.")
    if status.interpreted != rehearsal:
        raise BackendMissing("TRITON_INTERPRET=1 goes with --rehearse, and only with that.")
    if not rehearsal and not torch.cuda.is_available():
        raise BackendMissing("torch finds no GPU. Without one, TRITON_INTERPRET=1 and --rehearse try the code.")
    return Bench(torch.device("cpu") if rehearsal else torch.device("cuda", torch.cuda.current_device()), rehearsal)


def copy_bandwidth(bench: Bench) -> float:
    """Bytes per second, counting those read and those written."""
    source = bench.random((1 << 27,), torch.float32)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _time(bench, copy=lambda: target.copy_(source))["copy"]


def benchmark_gpu(bench: Bench, bandwidth: float, only: str | None, compile_until: float) -> Iterator[GpuRow]:
    """Yields each row when it is timed, and again when torch.compile has been, which stops at that `time.monotonic`.

    A case that fails has an `error`, and does not stop the others.
    """
    chosen = [case for case in cases() if only is None or only in case.name]
    if not chosen:
        raise unknown("case", str(only), {case.name.split()[0] for case in cases()}, "--only")
    _compile_ahead([case for case in chosen if case.is_model], bench, compile_until)
    timed = []
    for case in chosen:
        row = GpuRow(case.name, case.goal, case.is_model)
        try:
            timed.append((row, _measure(case, bench, bandwidth, row)))
        except Exception as error:
            row.error = summary(error)
        yield row
    for row, contest_again in timed:
        if time.monotonic() < compile_until:
            try:
                row.compiled = _measure_compiled(contest_again(), bench, row.is_model)
            except Exception as error:
                row.notices += (f"torch.compile failed: {summary(error)}",)
            yield row


def _compile_ahead(models: list[Case], bench: Bench, until: float) -> None:
    """Fills Inductor's cache on disk, for all at once and before anything is timed. One by one, they take too long."""
    if len(models) > 1 and (seconds := until - time.monotonic()) > 0:
        with multiprocessing.get_context("spawn").Pool(min(len(models), machine.processors())) as pool:
            compiling = pool.starmap_async(_compile, [(case, bench) for case in models], chunksize=1)
            for case in models:
                with contextlib.suppress(Exception):  # which is reported when the case is timed
                    case.build(bench)  # converts the model meanwhile
            compiling.wait(until - seconds / 2 - time.monotonic())


def _compile(case: Case, bench: Bench) -> None:
    with contextlib.suppress(Exception):  # which is reported when the case is timed
        _measure_compiled((case.theirs_alone or case.build)(bench), bench, case.is_model)


def _time(bench: Bench, **calls: Callable[[], object]) -> dict[str, float]:
    """The warm-up is long enough for either side to have captured its CUDA graph."""
    rounds, warmup = (1, 1) if bench.rehearsal else (7, 6)
    # A training step wakes autograd's thread once, and not for each operator. That can take longer than these kernels.
    with torch.autograd.set_multithreading_enabled(False):
        times = timing.time_interleaved(
            calls, seconds=0, min_rounds=rounds, warmup=warmup, turn=0.02, device=bench.device
        )
    return {name: found.median for name, found in times.items()}


def _measure(case: Case, bench: Bench, bandwidth: float, row: GpuRow) -> Callable[[], Contest]:
    """Fills in the row. Returns a way to the contest that does not hold a kernel's large inputs meanwhile."""
    contest = case.build(bench)
    theirs = _as_call(contest.theirs, contest, contest.their_layout)
    with ops.use_backend("auto" if case.is_model else "triton"), torch.set_grad_enabled(not case.is_model):
        ours = _as_call(contest.ours, contest)
        _check_agreement(ours(), theirs())
        seconds = _time(bench, ours=ours, theirs=theirs)
        if case.is_model:
            _check_agreement(ours(), theirs())  # now that the call is replayed
    row.ours, row.pytorch = seconds["ours"], seconds["theirs"]
    if isinstance(contest.ours, nn.Module):
        row.notices = tuple(_how_it_ran(guard.replayer) for guard in guards_in(contest.ours) if guard.replayer)
    if contest.passes is None:
        return lambda: contest
    row.of_copy = contest.passes * contest.inputs[0].nbytes / row.ours / bandwidth
    return lambda: case.build(bench)


def _how_it_ran(replayer: Replayer) -> str:
    last = max(replayer.signatures.values(), key=lambda signature: signature.used, default=None)
    if not (last and last.ready):
        return f"It was not replayed: {last.refusal if last else 'its input is not on a GPU'}."
    makers = Counter(winner.split()[0] for _, winner in getattr(last.ready[1], "steps", ()))
    return f"It ran as a CUDA graph, with steps by {', '.join(f'{name} ({n})' for name, n in makers.most_common())}."


def _measure_compiled(contest: Contest, bench: Bench, is_model: bool) -> float:
    torch.compiler.reset()  # else cases that share code count as recompilations, and end up running eagerly
    mode = "reduce-overhead" if is_model else None
    compiled = torch.compile(lambda *inputs: contest.theirs(*inputs), mode=mode, dynamic=False, fullgraph=True)
    with torch.set_grad_enabled(not is_model):
        return _time(bench, compiled=_as_call(compiled, contest, contest.their_layout))["compiled"]


def _as_call(function: Function, contest: Contest, layout: torch.memory_format | None = None) -> Callable[[], Tensor]:
    """The call returns the result, or the first input's gradient."""
    x, *rest = contest.inputs
    inputs = x if layout is None else x.detach().contiguous(memory_format=layout).requires_grad_(x.requires_grad), *rest
    if not x.requires_grad:
        return lambda: function(*inputs)
    y = function(*inputs)
    noise = torch.rand(y.shape, generator=torch.Generator(y.device).manual_seed(1), dtype=y.dtype, device=y.device)
    grad = torch.empty_like(y).copy_(noise)  # the same numbers for every contender, each in its own layout
    if contest.backward_only:
        return lambda: torch.autograd.grad(y, inputs, grad, retain_graph=True)[0]
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)[0]


def _check_agreement(ours: Tensor, theirs: Tensor) -> None:
    """A time means nothing if the two sides compute different things. Accuracy is the tests' job.

    On average, because rounding may put a value on either side of a ReLU, which changes all of its gradient.
    """
    error = (ours.float() - theirs).abs_().mean() / theirs.float().abs().mean()
    if ours.shape != theirs.shape or not error <= 0.02:
        raise CheckFailed(f"normopt and PyTorch disagree by {error:.1e}")

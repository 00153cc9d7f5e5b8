"""Times the bundled kernels beside PyTorch, torch.compile and the speed of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from normopt import ops
from normopt.bench.kernel_cases import Case, Contest, Function, cases
from normopt.host.timing import time_interleaved


@dataclass(frozen=True)
class KernelRow:
    """Times are median seconds per call, all taken in turns in one run."""

    operation: str
    case: str
    threads: int
    ours: float
    pytorch: float  # its fastest spelling
    pytorch_spelling: str
    spellings: dict[str, float]  # every spelling that was timed
    compiled: float | None  # None if torch.compile was skipped or failed
    compile_error: str | None
    floor: float
    floor_name: str
    speedup: float  # pytorch / ours
    spread: float  # the larger interquartile range of ours and PyTorch's, as a fraction of its median


def benchmark_kernels(
    *,
    threads: Sequence[int] = (1, 2),
    only: str | None = None,
    with_compile: bool = True,
    progress: Callable[[str], None] | None = None,
    seconds: float = 1.0,
) -> list[KernelRow]:
    """One row per case and thread count, each timed for at least `seconds`.

    `only` keeps the cases of the operation with that name or, if there is none, those whose "operation case" contains
    it. `progress` is told what is about to be timed. Raises ValueError for a bad option, and `ops.BackendError` if
    this install has no kernels.
    """
    if not threads or min(threads) < 1:
        raise ValueError("thread counts must be positive")
    chosen = _select(list(cases()), only)
    native = ops.native_status()
    if not native.available:
        raise ops.BackendError(native.reason)

    rows = []
    threads_before = torch.get_num_threads()
    try:
        for case in chosen:
            contest = case.build()
            for count in threads:
                if progress:
                    progress(f"{case.operation} {case.name}, {count} thread{'s' if count > 1 else ''}")
                torch.set_num_threads(count)
                with ops.use_backend("native", instruction_set=native.instruction_set), torch.enable_grad():
                    rows.append(_measure(case, contest, with_compile, seconds))
    finally:
        torch.set_num_threads(threads_before)
    return rows


def _select(every: list[Case], only: str | None) -> list[Case]:
    if only is None:
        return every
    chosen = [case for case in every if case.operation == only]
    chosen = chosen or [case for case in every if only in f"{case.operation} {case.name}"]
    if not chosen:
        operations = ", ".join(dict.fromkeys(case.operation for case in every))
        raise ValueError(f"no kernel benchmark matches {only!r}; the operations are {operations}")
    return chosen


def _measure(case: Case, contest: Contest, with_compile: bool, seconds: float) -> KernelRow:
    first_spelling = next(iter(contest.spellings.values()))
    expected = first_spelling(*contest.inputs).detach()
    _check_agreement(case, contest.ours(*contest.inputs).detach(), expected)
    grad = torch.ones_like(expected).cumsum_(0) if any(x.requires_grad for x in contest.inputs) else None
    del expected

    functions = {"ours": contest.ours, **contest.spellings}
    calls = {name: _as_call(function, contest, grad) for name, function in functions.items()}
    calls["floor"] = contest.floor
    compile_error = None
    if with_compile:
        try:
            calls["compiled"] = _compiled_call(first_spelling, contest, grad)
        except RuntimeError as error:  # the base of dynamo's errors, such as for a missing C++ compiler
            compile_error = str(error).strip().partition("\n")[0]

    timings = time_interleaved(calls, seconds=seconds)
    spellings = {name: timings[name].median for name in contest.spellings}
    fastest = min(spellings, key=spellings.__getitem__)
    return KernelRow(
        operation=case.operation,
        case=case.name,
        threads=torch.get_num_threads(),
        ours=timings["ours"].median,
        pytorch=spellings[fastest],
        pytorch_spelling=fastest,
        spellings=spellings,
        compiled=timings["compiled"].median if "compiled" in timings else None,
        compile_error=compile_error,
        floor=timings["floor"].median,
        floor_name=contest.floor_name,
        speedup=spellings[fastest] / timings["ours"].median,
        spread=max(timings["ours"].spread, timings[fastest].spread),
    )


def _check_agreement(case: Case, ours: torch.Tensor, expected: torch.Tensor) -> None:
    """A time means nothing if the two sides compute different things. Accuracy is the tests' job."""
    tolerance = max(1e-3, 4 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    if ours.shape != expected.shape or not (ours - expected).abs_().max() <= tolerance:
        raise RuntimeError(f"{case.operation} {case.name}: the kernel and PyTorch disagree")


def _as_call(function: Function, contest: Contest, grad: torch.Tensor | None) -> Callable[[], object]:
    inputs = contest.inputs
    if grad is None:
        return lambda: function(*inputs)
    if contest.backward_only:
        y = function(*inputs)
        return lambda: torch.autograd.grad(y, inputs, grad, retain_graph=True)
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def _compiled_call(function: Function, contest: Contest, grad: torch.Tensor | None) -> Callable[[], object]:
    torch.compiler.reset()  # else cases that share code count as recompilations, and end up running eagerly
    call = _as_call(torch.compile(function, dynamic=False, fullgraph=True), contest, grad)
    call()
    return call

"""Parsing, binding and running a table."""

import concurrent.futures
import ctypes
import gc
import operator
import random
import signal
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch
from processes import wait_for
from runtime.cases import make
from runtime.tables import Table, channels, not_sanitized, run
from toys import needs_kernels

from normopt_runtime import kernels
from normopt_runtime.program import Declined, Program, Refused, pack

pytestmark = needs_kernels
MB = 1 << 20


def resident():
    return psutil.Process().memory_info().rss


def chain(length, operation="sigmoid"):
    """Steps on [n, 256], which is a kilobyte for each n."""
    t = Table("n")
    x = t.input(torch.randn(4, 256), ["n", 256])
    for _ in range(length - 1):
        x = t.map(operation, t.buffer(["n", 256]), x)
    t.map(operation, t.output(["n", 256]), x)
    return t


def test_one_program_serves_every_size():
    t, _ = make("network")
    program = t.program()
    for batch, height, width in (1, 2, 1), (3, 40, 33), (2, 12, 14), (1, 64, 7):
        x = torch.randn(batch, 3, height, width)
        torch.testing.assert_close(run(program.bind((batch, height, width)), [x]), t.reference(x), atol=3e-5, rtol=0)


def test_a_binding_describes_the_callers_buffers():
    t = Table("n")
    x, y = t.input(torch.ones(2, 6), ["n", 6]), t.output(["n", 6])
    t.map("copy", y, x)
    t.table["outputs"].append(channels(y, 2, 5))
    binding = t.program().bind([3])
    assert binding.external == (72, 72) and binding.arena_bytes == 0
    assert binding.inputs == ((0, "float32", 0, (3, 6), (6, 1)),)
    assert binding.outputs == ((1, "float32", 0, (3, 6), (6, 1)), (1, "float32", 2, (3, 3), (6, 1)))
    with pytest.raises(ValueError, match="takes 2 addresses, not 1"):
        binding.run([0], 1)
    with pytest.raises(ValueError, match="size of its buffer"):
        binding.run([np.zeros(72, np.uint8), np.zeros(71, np.uint8)], 1)
    with pytest.raises(ValueError, match="threads"):
        binding.run([0, 0], 0)


OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "eq", "ne", "le", "lt")},
    "min": min,
    "max": max,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_sizes_have_pythons_meaning(name):
    t = Table("a", "b")
    result = t.size(name, t.size("sub", "a", 8), t.size("sub", "b", 8))
    t.output([t.size("add", result, 100)], torch.uint8)
    program = t.program()
    for a in range(-7, 8):
        for b in range(-7, 8):
            if b or name not in ("floordiv", "mod"):
                assert program.bind((a + 8, b + 8)).external == (OPERATORS[name](a, b) + 100,)


@pytest.mark.parametrize(
    ("formula", "n"),
    [(("mul", "n", "n"), 2**32), (("add", "n", 1), 2**63 - 1), (("sub", -9, "n"), 2**63 - 1), (("mod", "n", 0), 1)],
)
def test_an_overflow_refuses_the_shape_but_a_condition_speaks_first(formula, n):
    t = Table("n")
    t.table["conditions"].append([t.size("lt", t.size(*formula), 0), "about the overflow"])
    with pytest.raises(Refused, match="overflows, or is divided by 0"):
        t.program().bind([n])
    t.table["conditions"] += [[1, "holds"], [t.size("ne", "n", n), "the first"], [0, "the second"]]
    with pytest.raises(Refused, match=r"^the first$"):
        t.program().bind([n])


@pytest.mark.parametrize(("axes", "words"), [([0], "n >= 1"), ([], "1 axes, not 0"), ([2**45], "too large")])
def test_absurd_axes(axes, words):
    with pytest.raises(Refused, match=words):
        chain(2).program().bind(axes)


def edited(name, path, value):
    t, _ = make(name)
    holder, (*keys, last) = t.table, path
    for key in keys:
        holder = holder[key]
    holder[last] = value
    return t


CONV, INT8 = "conv-32-80-3-1-1-1-silu-add_after-False", "int8_conv-64-1-3-False-True"
X, Y = ("steps", 0, "x"), ("steps", 0, "y")


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("softmax", (*X, 2), 6, "step 0 .softmax.: x.* out of the bounds of its 1400 bytes"),
        ("softmax", (*X, 2), -1, "negative"),
        ("softmax", (*X, 4), [2**62, 1], "too large"),
        ("softmax", (*X, 4), [1, 2], "last stride of 1"),
        ("softmax", (*X, 3), [0, 45], "is empty"),
        ("softmax", (*X, 3), [7, 44], r"should have the shape \[7, 44\]"),
        ("softmax", (*Y, 4), [0, 1], "overlap"),
        ("softmax", ("buffers", "b1", "bytes"), 1259, "an output.* out of the bounds"),
        ("layer_norm-True", ("steps", 0, "weight", 3), [44], r"weight.* \[45\]"),
        ("group_norm-True", ("steps", 0, "groups"), 5, "do not divide"),
        ("max_pool-uint8", ("steps", 0, "padding"), [3, 0], "out of range"),
        ("max_pool-uint8", ("steps", 0, "stride"), [3, 2], "outside the image"),
        ("matmul", ("steps", 0, "b", 3), [2, 2, 9, 70], "b should be 6 matrices of 9 by 70"),
        ("attention-True", ("steps", 0, "bias", 3), [2, 3, 29, 18], "bias should be"),
        ("resample-reflect", ("steps", 0, "down", "before"), 10, "wider than the image"),
        ("resample-average", ("steps", 0, "down", "stride"), 9, "outside the image"),
        (CONV, ("steps", 0, "padding"), [-1, 0], "padding"),
        (CONV, (*X, 3), [2, 15, 18, 31], "x does not have the filter's channels"),
        (CONV, (*X, 4), [9450, 629, 35, 1], "pixels that are not evenly spaced"),
        ("scaled_conv", ("steps", 0, "padding"), [1, 0], "only a pointwise convolution"),
        ("scaled_conv", ("steps", 0, "scale", 3), [2, 20], r"should have the shape \[2, 21\]"),
        (CONV, ("steps", 0, "other", 4), [0, 0, 0, 1], "overlap"),
    ],
)
def test_what_a_kernel_assumes_is_checked_at_each_shape(name, path, value, words):
    program = edited(name, path, value).program()
    with pytest.raises(Refused, match=words):
        program.bind(())


@pytest.mark.parametrize(
    ("name", "path", "value", "words"),
    [
        ("softmax", ("steps", 0, "kernel"), "fft", r"step 0 \(fft\): this runtime has no such kernel"),
        ("softmax", ("steps", 0, "log"), True, "knows no field 'log'"),
        ("softmax", X, None, "x: expected a list, found nothing"),
        ("softmax", (*X, 0), "b9", "no buffer or constant is named 'b9'"),
        ("softmax", (*X, 1), "int32", "x: cannot be int32"),
        ("softmax", (*X, 2), "n", "no axis or earlier size is named 'n'"),
        ("softmax", (*X, 2), 2**64, "64 bits"),
        ("softmax", (*X, 2), {1}, "type set"),
        ("softmax", (*Y, 0), "b0", "cannot be written"),
        ("softmax", ("outputs", 0, 0), "b0", "an input's already"),
        ("softmax", ("sizes",), [["s", "add", "s", 1]], "earlier size"),
        ("softmax", ("axes",), ["n", "n"], "defined twice"),
        ("layer_norm-True", (*Y, 0), "c0", "cannot be written"),
        ("pointwise", ("steps", 0, "code", 0), ["add", 0, 3], "3 is not from 0 to 2"),
        ("pointwise", ("steps", 0, "code"), [], "no instruction"),
        (CONV, ("steps", 0, "act"), "mish", "'mish' is none of"),
        (CONV, ("filters", "f0", "groups"), 3, "groups do not divide"),
        (CONV, ("filters", "f0", "shape"), [80, 3, 3, 33], "has a weight of"),
        ("scaled_conv", ("steps", 0, "scale"), None, "need a scale"),
        (INT8, ("steps", 0, "weight_scale"), None, "weight_scale"),
        (INT8, ("steps", 0, "output_grid"), [0.0, 0], "uint8 needs a grid"),
        (INT8, ("steps", 0, "planar"), True, "fewer than 16 channels"),
    ],
)
def test_a_malformed_table(name, path, value, words):
    with pytest.raises(ValueError, match=words) as raised:
        edited(name, path, value).program()
    assert raised.type is ValueError


def test_a_filter_serves_only_the_build_that_packed_it():
    t, _ = make(CONV)
    weight = t.constants["c0"].numpy()
    filter = pack(kernels.load("portable"), t.table["filters"]["f0"], weight, 1)
    for name in set(kernels.runnable()) - {"portable"}:
        with pytest.raises(ValueError, match=f"{name} filter"):
            Program(kernels.load(name), t.table, {}, {"f0": filter})
    with pytest.raises(ValueError, match="filter"):
        Program(kernels.load(), t.table, {}, {"f0": weight})


def test_constants_are_kept_in_place_for_as_long_as_a_binding_needs_them():
    t = Table()
    t.map("copy", t.output([1, 4]), t.constant(torch.zeros(1, 4)))
    values = np.zeros(4, np.float32)
    binding, alive = Program(kernels.load(), t.table, {"c0": values}, {}).bind(()), weakref.ref(values)
    values += 3
    del values
    assert run(binding, [])[0].tolist() == [[3] * 4]
    del binding
    assert alive() is None
    with pytest.raises(ValueError, match="not aligned"):
        Program(kernels.load(), t.table, {"c0": np.zeros(17, np.uint8)[1:]}, {})


def test_buffers_that_are_never_alive_together_share_the_arena():
    t = chain(50)
    assert t.program().bind([3]).arena_bytes == 2 * 3072
    for number in range(2, 50):
        t.table["buffers"][f"b{number}"]["reuses"] = f"b{number - 1}"
    assert t.program().bind([3]).arena_bytes == 3072


def test_a_reuse_that_would_be_wrong_is_ignored():
    t, x = Table(), torch.randn(64, 64)
    a = t.map("copy", t.buffer(x.shape), t.input(x))
    turned = t.map("copy", t.buffer(x.shape, reuses=a), [*a[:4], [1, 64]])
    early = t.map("relu", t.buffer(x.shape, reuses=turned), turned)
    t.map("sub", t.output(x.shape), early, turned)
    assert all(torch.equal(y, x.T.relu() - x.T) for (y,) in t.results())


@pytest.mark.parametrize("seed", range(5))
def test_no_live_buffer_is_overwritten(seed):
    random.seed(seed)
    t = Table()
    values = [(t.input(x := torch.randn(50, 40)), x)]
    for _ in range(400):
        rows = random.randint(1, 50)
        enough = [value for value in values if len(value[1]) >= rows]
        (a, x), (b, y) = random.choice(enough), random.choice(enough[-3:])
        cut = [[*view[:3], [rows, 40], view[4]] for view in (a, b)]
        values.append((t.map("sub", t.buffer([rows, 40], reuses=random.choice([a, b])), *cut), x[:rows] - y[:rows]))
    kept = random.sample(values, 40)
    for view, x in kept:
        t.map("copy", t.output(x.shape), view)
    for actual in t.results():
        torch.testing.assert_close(actual, [x for _, x in kept], atol=0, rtol=0)


def test_a_separate_buffer_starts_as_nans():
    t = Table()
    t.map("copy", t.output([2, 2]), t.buffer([2, 2]))
    program = t.program()
    program.separate = True
    y = np.zeros(4, np.float32)
    program.bind(()).run([y], 1)
    assert np.isnan(y).all()


def with_host():
    t = Table("n")
    a = t.map("relu", t.buffer(["n", 4]), t.input(torch.randn(3, 4), ["n", 4]))
    t.step("host", id=7, views=[a, t.buffer([0, "n"], torch.complex128)])
    t.map("sqrt", t.output(["n", 4]), a)
    return t.program().bind([3]), t.examples[0]


def test_a_host_step_sees_its_views_and_may_call_the_program_again():
    binding, x = with_host()

    def host(id, operands):
        (address, *layout), empty = operands
        assert (id, layout, empty[1:]) == (7, [(3, 4), (4, 1)], ((0, 3), (3, 1)))
        assert not run(binding, [-x.abs()], host=lambda *_: None)[0].any()
        np.ctypeslib.as_array((ctypes.c_float * 12).from_address(address))[:] += 1

    torch.testing.assert_close(run(binding, [x], host=host)[0], (x.relu() + 1).sqrt())
    seconds = binding.run([x.numpy(), np.empty(48, np.uint8)], 2, lambda *_: None, timed=True)
    assert len(seconds) == 3 and min(seconds) > 0


def test_an_exception_of_the_host_ends_the_run():
    binding, x = with_host()
    y = np.zeros(12, np.float32)
    with pytest.raises(ZeroDivisionError):
        binding.run([x.abs().numpy(), y], 2, lambda *_: 1 / 0)
    assert not y.any()
    with pytest.raises(ValueError, match="no host"):
        run(binding, [x])


def test_int8_declines_a_nan():
    t, expected = make("int8_conv-48-2-1-False-False")
    binding, x = t.program().bind(()), t.examples[0].clone()
    x[1, 8, 10, 47] = torch.nan
    with pytest.raises(Declined, match="NaN"):
        run(binding, [x])
    assert torch.equal(run(binding, t.examples)[0], expected[0])


def test_threads_share_a_program():
    program = make("network")[0].program()
    images = [torch.randn(2, 3, 8 * n, 40) for n in range(1, 6)]
    bindings = [program.bind((2, *x.shape[2:])) for x in images]
    expected = [run(binding, [x], 1) for binding, x in zip(bindings, images, strict=True)]

    def serve(number):
        if number % 50 == 0:
            program.release()
        torch.testing.assert_close(
            run(bindings[number % 5], [images[number % 5]]), expected[number % 5], atol=0, rtol=0
        )

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(200)))


def long_call():
    """Hours of work, were it not stopped. Its output is 1 once it has begun."""
    t, shape = Table(), [1, 2048, 2048]
    t.map("copy", t.output([1, 1]), t.constant(torch.ones(1, 1)))
    zeros = [*t.constant(torch.zeros(2048))[:3], shape, [0, 0, 1]]
    t.step("matmul", a=zeros, b=zeros, y=t.buffer(shape))
    t.table["steps"] += t.table["steps"][-1:] * 20_000
    return t.program().bind(())


def test_a_signals_handler_runs_between_steps_and_may_call_again_or_raise():
    binding, begun, served = long_call(), np.zeros(1, np.float32), []
    short, expected = make("network")

    def handler(*_):
        served.append(run(short.program().bind(short.example_axes()), short.examples))
        if len(served) == 2:
            raise KeyboardInterrupt

    def interrupt():
        for count in range(2):
            wait_for(lambda count=count: begun[0] and len(served) == count)
            signal.raise_signal(signal.SIGUSR1)

    previous, sender = signal.signal(signal.SIGUSR1, handler), threading.Thread(target=interrupt)
    try:
        sender.start()
        with pytest.raises(KeyboardInterrupt):
            binding.run([begun], 2)  # which must release the GIL too, for the sender to see it begin
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
    torch.testing.assert_close(served, [expected] * 2, atol=3e-5, rtol=0)


@not_sanitized
@pytest.mark.parametrize("ending", ["release", "drop", "small calls"])
def test_the_arena_goes_back(ending):
    program, (x, y) = chain(3).program(), np.ones((2, 32 * MB), np.uint8)
    binding, small = program.bind([32 << 10]), program.bind([1])
    gc.collect()
    binding.run([x, y], 2)
    before = resident()
    if ending == "release":
        program.release()
    elif ending == "drop":
        del program
    for _ in range(40 if ending == "small calls" else 0):
        small.run([x[:1024], y[:1024]], 1)
    assert before - resident() > 60 * MB


@not_sanitized
def test_changing_sizes_keep_their_pages():
    program, (x, y) = chain(3).program(), np.ones((2, 16 * MB), np.uint8)
    gc.collect()
    held = []
    for n in [16 << 10, 1, 3000, 7, 9000, 100] * 12:
        program.bind([n]).run([x[: n << 10], y[: n << 10]], 1)
        held.append(resident())
    assert max(held) - min(held) < 8 * MB  # of an arena of 32

"""What depends on sizes and constants alone is computed once for each shape."""

import pytest
import torch
from runtime.tables import Table, expanded, run
from toys import needs_kernels

from normopt_runtime.program import Declined, Refused

pytestmark = needs_kernels


def positions(t, count, scale=1):
    """Two steps, which give `scale * sin(0 .. count)` as a row."""
    whole = expanded(t.step("arange", y=t.buffer([count], torch.int64), start=0, step=1), [1, count])
    factor = expanded(t.constant(torch.tensor(float(scale))), [1, count])
    return t.step("pointwise", y=t.buffer([1, count]), inputs=[whole, factor], code=[["sin", 0], ["mul", 2, 1]])


def steps_run(binding, x, expected):
    y = torch.empty_like(x)
    seconds = binding.run([x.data_ptr(), y.data_ptr()], 1, timed=True)
    torch.testing.assert_close(y, expected)
    return [n for n, time in enumerate(seconds) if time]


def waves(count):
    return torch.arange(count).sin()


def test_a_call_skips_them_if_the_one_before_had_its_shape():
    t = Table("n")
    x, table = t.input(torch.ones(1, 5), [1, "n"]), positions(t, "n")
    total = t.map("add", t.buffer([1, "n"], reuses=table), x, table)
    t.map("add", t.output([1, "n"]), total, t.map("abs", t.buffer([1, "n"]), x))
    program = t.program()
    bindings = {n: program.bind([n]) for n in (4000, 3000)}
    for n, first in (4000, 0), (4000, 2), (4000, 2), (3000, 0), (3000, 2), (4000, 0):
        x = torch.randn(1, n)
        assert steps_run(bindings[n], x, x + waves(n) + x.abs()) == [*range(first, 5)]
    program.release()
    assert steps_run(bindings[n], x, x + waves(n) + x.abs()) == [*range(5)]


@pytest.mark.parametrize("by_input", [False, True])
def test_a_buffer_that_is_written_again_is_not_kept(by_input):
    t, x = Table(), torch.randn(1, 4000)
    given, table = t.input(x), positions(t, 4000)
    early = t.map("add", t.buffer(x.shape), given, table)
    t.map("add", table, table, given if by_input else table)
    t.map("add", t.output(x.shape), early, table)
    binding, expected = t.program().bind(()), x + 2 * waves(4000) + (x if by_input else waves(4000))
    for _ in range(3):
        assert 1 in steps_run(binding, x, expected)


def test_no_more_is_kept_than_the_largest_activation():
    t, x = Table(), torch.randn(1, 2**21)
    y = t.input(x)
    for n in range(5):
        y = t.map("add", t.output(x.shape) if n == 4 else t.buffer(x.shape), y, positions(t, 2**21, n))
    binding, expected = t.program().bind(()), x + 10 * waves(2**21)
    assert binding.arena_bytes <= 6 * x.nbytes  # two activations, two tables, and the integers of one
    assert [len(steps_run(binding, x, expected)) for _ in range(2)] == [15, 13]


def test_a_call_that_fails_keeps_nothing():
    t, x = Table(), torch.ones(1, 4000)
    whole = t.map("whole", t.buffer(x.shape), t.input(x))
    t.map("add", t.output(x.shape), whole, positions(t, 4000))
    binding = t.program().bind(())
    with pytest.raises(Declined):
        run(binding, [x / 0])
    assert steps_run(binding, x, x + waves(4000)) == [0, 1, 2, 3]


def test_a_check_refuses_every_call():
    t = Table()
    t.step("check", x=t.constant(torch.tensor([False])), y=t.buffer([1], torch.bool), text="all is masked")
    binding = t.program().bind(())
    for _ in range(2):
        with pytest.raises(Refused, match="all is masked"):
            run(binding, [])

"""A program is right at every size that it admits, and admits none at which the model raises."""

import pytest
import torch
import torch.nn.functional as F
from compiler.random_models import MOVES, OPERATORS, VIEWS, WRITES, Case, Opened, assert_close, layouts, seeds
from toys import needs_kernels

from normopt.compiler.recording import Unplannable

pytestmark = needs_kernels
NAMES = [{0: "n", 2: "h", 3: "w"}]
KINDS = {
    "any": [*MOVES],
    "views and writes": [*VIEWS, *WRITES],
    "layouts": [*VIEWS, *WRITES, *["convolution", "cat", "resize", "pad", "broadcast", "max pool"] * 3],
}


@pytest.fixture(autouse=True)
def without_onednn(monkeypatch):
    """Its strided 1x1 convolution crashes on some narrow images."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def compare(case, check):
    """Returns at how many sizes."""
    try:
        opened = Opened.of(case.model, case.example, case.names)
    except Unplannable:
        return 0
    assert opened.admits(case.sizes)
    points = [
        point for point in {str(x): x for x in (case.sizes, *case.other_sizes())}.values() if opened.admits(point)
    ]
    for n, point in enumerate(points[:8]):
        inputs = case.inputs(point)
        try:
            check(opened(inputs, separate=n % 2), case.model(inputs), point)
        except Exception as error:
            # A known limit: where torch's strides make `view` raise at some size, a program may reshape.
            if "view size is not compatible" in str(error):
                continue
            error.add_note(f"At {point}, for {case}")
            raise
    return len(points[:8])


@pytest.mark.parametrize("kind", KINDS)
def test_values(kind):
    counts = [compare(Case(seed, KINDS[kind], 1 + seed % 7), lambda a, b, _: assert_close(a, b)) for seed in seeds(80)]
    assert sum(count > 1 for count in counts) > 0.7 * len(counts)


def test_strides_and_shared_memory():
    """Without `reshape` and `contiguous`, which may copy in a program where torch finds a view at some size; and
    without `roll`, whose layout changes where it shifts by a whole turn."""

    def check(ours, theirs, point):
        if min(point[name] for name in "hwij") > 1 and all(min(x.shape[1:], default=2) > 1 for x in theirs):
            assert layouts(ours) == layouts(theirs)

    moves = ["permute", "transpose", "unsqueeze", "in place", "in part", "activation", "softmax", "cat", "flip"]
    moves += ["wrap", "batch norm", "linear"]
    assert set(moves) < {*VIEWS, *WRITES, *OPERATORS}
    cases = (Case(seed, moves, 1 + seed % 4) for seed in seeds(120))
    assert (
        sum(compare(case, check) for case in cases if min(case.example[0].shape[1:] + case.example[-1].shape[1:]) > 1)
        > 100
    )


def _written_through(function):
    def model(inputs):
        x = inputs[0] * 2
        function(x).add_(1)
        return [x]

    return model


def _after_a_reshape(inputs):
    x = (inputs[0] * 2).permute(0, 3, 2, 1).flatten(1, 2)
    x.contiguous().add_(1)
    return [x]


def _after_a_convolution(inputs):
    x = F.conv2d(inputs[0].contiguous(memory_format=torch.channels_last), torch.ones(2, 2, 1, 1), padding=(1, 0))
    x.permute(0, 2, 3, 1).flatten(1).add_(1)
    return [x]


def _caught(inputs):
    try:
        return [F.avg_pool2d(inputs[0], 7)]
    except RuntimeError:
        return [inputs[0] * 2]


# Each goes another way, or raises, at the sizes that it is listed with.
TRAPS = {
    "a slice that covers its axis": (_written_through(lambda x: x[..., :4].contiguous()), {"w": 4}),
    "a transpose of one row": (_written_through(lambda x: x.mT.contiguous()), {"h": 1}),
    "flatten": (_written_through(lambda x: x.mT.flatten(2)), {"w": 1}),
    "strides from an earlier reshape": (_after_a_reshape, {"h": 1}),
    "a layout that one column hides": (_after_a_convolution, {"w": 1}),
    "a write to the input": (lambda inputs: [inputs[0].mT.reshape(-1).relu_()], {"n": 1, "h": 1}),
    "a write to what is expanded": (lambda inputs: [inputs[0].sum(0).expand_as(inputs[0]).add_(1)], {"n": 2}),
    "a question about strides": (lambda inputs: [inputs[0] * inputs[0][..., :4].is_contiguous()], {"w": 4}),
}


@pytest.mark.parametrize("name", TRAPS)
def test_where_strides_decide(name):
    (model, sizes), example = TRAPS[name], {"n": 1, "h": 5, "w": 6}
    opened = Opened.of(model, [torch.randn(1, 2, 5, 6)], NAMES)
    assert not opened.admits(example | sizes) and opened.admits({"n": 1, "h": 7, "w": 9})
    assert_close(opened([x := torch.randn(1, 2, 7, 9)]), model([x]))


def test_an_offset_that_cannot_be_bounded_is_kept():
    def model(inputs):
        part = (inputs[0] * 2).split(torch.sym_min(inputs[0].shape[2], 3), -1)[1]
        return [part.select(1, part.shape[3] // 2).flatten(1)]

    inputs = [torch.randn(1, 2, 6, 6)]
    assert_close(Opened.of(model, inputs, NAMES)(inputs), model(inputs))


def test_an_error_that_the_model_catches_ends_the_trace():
    with pytest.raises(Unplannable, match="catches an error"):
        Opened.of(_caught, [torch.randn(1, 2, 5, 6)], NAMES)

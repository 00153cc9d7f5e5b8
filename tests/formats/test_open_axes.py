"""A file is right on every shape that it accepts."""

import onnxruntime
import pytest
import timm.layers as tl
import torch
import torch.nn.functional as F
from torch import nn
from toys import BN, assert_same, chain, conv, images, net

import normopt
from normopt.formats import FORMATS

ALL = ["batch", "height", "width"]


def saved(model, folder, formats, **options):
    result = normopt.convert(model, (images(size=16),), "onnx")
    result.save(folder, formats, **options)
    return result.report, [FORMATS[name].load(folder / FORMATS[name].path) for name in formats]


def line_of(function, offset):
    return f"test_open_axes.py:{function.__code__.co_firstlineno + offset}"


def test_same_padding_and_uneven_pooling_stay_right_at_every_size(tmp_path):
    pools = net(lambda s, x: F.adaptive_avg_pool2d(x, (3, 2)) + F.adaptive_max_pool2d(x, (3, 2)))
    model = chain(tl.Conv2dSame(3, 8, 3, stride=2), BN(8), tl.create_pool2d("max", 3, 2, padding="same"), pools)
    report, runners = saved(model, tmp_path, ["onnx", "pt2"], dynamic=ALL)
    assert [file.accepts() for file in report.files] == ["any batch, any resolution"] * 2
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()[0].shape == ["batch", 3, *ALL[1:]]
    for runner in runners:
        for shape in ((1, 3, 16, 16), (3, 3, 37, 50), (2, 3, 96, 9)):
            assert_same(model, runner, torch.randn(shape))
    assert normopt.verify_bundle(tmp_path, model).passed


def test_one_side_alone_can_be_open(tmp_path):
    model = chain(conv(), BN(8))
    report, [runner] = saved(model, tmp_path, ["pt2"], dynamic="width")
    assert report.files[0].accepts() == "any batch, any width"
    assert_same(model, runner, torch.randn(3, 3, 16, 41))
    with pytest.raises(Exception, match=r"size|shape"):
        runner(torch.randn(3, 3, 17, 16))


def fixed_head(self, x):
    return self.head(self.conv(x).flatten(1))


def near_branch(self, x):
    if x.shape[-1] % 8:
        raise ValueError("takes multiples of 8")
    return self.conv(x) * (2 if x.shape[-1] > 150 else 1)


def far_branch(self, x):
    return self.conv(x) * (2 if x.shape[-1] > 9000 else 1)


@pytest.mark.parametrize(("forward", "offset"), [(fixed_head, 1), (near_branch, 3), (far_branch, 1)])
def test_an_axis_that_cannot_stay_open_is_an_error_that_names_the_line(tmp_path, forward, offset):
    model = net(forward, conv=conv(), head=nn.Linear(8 * 16 * 16, 2))
    with pytest.raises(normopt.ExportError, match=f"width cannot stay open: {line_of(forward, offset)}"):
        saved(model, tmp_path / "out", ["pt2"], dynamic=["width"])
    assert not (tmp_path / "out").exists()


def test_a_size_that_the_model_refuses_is_refused_and_costs_no_axis(tmp_path):
    def forward(self, x):
        if x.shape[-1] % 8:
            raise ValueError("takes multiples of 8")
        return self.conv(x)

    model = net(forward, conv=conv())
    _, [runner] = saved(model, tmp_path, ["pt2"], dynamic=ALL)
    assert_same(model, runner, torch.randn(1, 3, 11, 24))
    with pytest.raises(Exception, match="Guard"):
        runner(torch.randn(1, 3, 11, 25))


def test_harmless_tests_on_the_batch_and_a_cache_leave_it_open(tmp_path):
    def forward(self, x):
        if x.shape[0] >= 64 or x.numel() > 2**24:
            x = x.contiguous()
        if self.seen != x.shape:
            self.seen, self.ramp = x.shape, torch.arange(x.shape[-1]).to(x)
        return self.conv(x) + self.ramp

    model = net(forward, conv=conv(), seen=None)
    report, runners = saved(model, tmp_path, ["onnx", "pt2", "torchscript"])
    assert all(file.dynamic_batch for file in report.files), report.notices
    for runner in runners:
        for batch in (1, 2, 70):
            assert_same(model, runner, images(batch, 16))


def test_a_batch_that_cannot_stay_open_is_fixed_and_the_report_says_where(tmp_path):
    def forward(self, x):
        return self.conv(x) * (1 + (1 if x.shape[0] // 40 else 0))

    report, runners = saved(net(forward, conv=conv()), tmp_path, ["pt2", "torchscript"])
    assert sum("takes only a batch of 2" in text and line_of(forward, 1) in text for text in report.notices) == 2
    for runner in runners:
        with pytest.raises(Exception, match=r"size|shape"):
            runner(images(40, 16))


def test_a_trace_refuses_what_torch_export_could_not_have_seen(tmp_path):
    def through_max(self, x):
        return self.conv(x) / max(x.shape[0], 20)

    model = net(through_max, conv=conv())
    _, [runner] = saved(model, tmp_path, ["torchscript"])
    assert_same(model, runner, images(2, 16))
    with pytest.raises(Exception, match=f"{line_of(through_max, 1)} takes another path"):
        runner(images(21, 16))


def test_a_trace_of_a_loop_over_the_size_takes_one_resolution(tmp_path):
    def forward(self, x):
        for _ in range(x.shape[-1] // 64):
            x = F.avg_pool2d(x, 2)
        return self.conv(x)

    report, [runner] = saved(net(forward, conv=conv()), tmp_path, ["torchscript"])
    assert report.files[0].accepts() == "any batch, fixed resolution"
    with pytest.raises(Exception, match="takes the shape"):
        runner(images(2, 128))


def test_an_output_that_loses_its_batch_axis_gets_a_file_for_the_examples_batch(tmp_path):
    model = net(lambda s, x: s.head(s.conv(x).mean((2, 3), keepdim=True).squeeze()), conv=conv(), head=nn.Linear(8, 2))
    report, [runner] = saved(model, tmp_path, ["onnx"])
    assert "takes only a batch of 2" in report.notices[-1]
    assert_same(model, runner, images(2, 16))

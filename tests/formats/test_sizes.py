"""Conditions on sizes, arithmetic on sizes, and resizing, in each format."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_same, conv, images, net

import normopt
from normopt.formats import FORMATS
from normopt.formats.axes import Axes
from normopt.formats.subject import Request, Subject

ALL = ("batch", "height", "width")
TORCH = ("pt2", "torchscript")


def files(model, folder, formats, *example, dynamic=ALL):
    example = example or (images(size=32),)
    subject = Subject(model, example, tuple(x[:1] for x in example), None, None, Request(dynamic=dynamic))
    for name in formats:
        assert set(FORMATS[name].export(subject, folder / FORMATS[name].path).open_axes()) >= set(dynamic)
    return [FORMATS[name].load(folder / FORMATS[name].path) for name in formats]


def answers(runner, *inputs):
    with torch.no_grad(), torch.jit.optimized_execution(False):
        return normopt.trees.tensors(runner(*inputs))


def test_a_path_for_one_size_and_a_refusal_become_checks_in_every_format(tmp_path):
    def forward(self, x):
        if x.shape[0] > 16:
            raise ValueError("there are only 16 cameras")
        return -self.conv(x) if x.shape[2:] == (72, 128) else self.conv(x)

    model = net(forward, conv=conv())
    for runner in files(model, tmp_path, ("onnx", *TORCH, "jax")):
        assert_same(model, runner, torch.randn(16, 3, 72, 127))
        for shape in ((17, 3, 32, 32), (1, 3, 72, 128)):
            with pytest.raises(Exception, match=r"takes only sizes with|refining shapes|constraint"):
                runner(torch.randn(shape))


def behind_a_branch(self, x):
    return x.flip(3) if x.shape[2] > 100 and x.shape[3] < 64 else x + 0


def counted(self, x):
    large = 0
    if x.shape[2] > 100:
        large += 1
    x = x.relu()
    if x.shape[3] > 100:
        large += 1
    return x * 2 if large == 2 else x


def implied_by_an_operator(self, x):
    y = F.max_pool2d(x, 2)
    return y + 1 if x.shape[3] % 2 else y


def alike_on_noise(self, x):
    return x.clamp(-50, 50) + 1 if x.shape[3] > 100 else x + 1


@pytest.mark.parametrize("forward", [behind_a_branch, counted, implied_by_an_operator, alike_on_noise])
def test_another_path_stops_the_export_however_it_is_reached(tmp_path, forward):
    with pytest.raises(normopt.ExportError, match=r"test_sizes.py:\d+ takes another path at (height|width) \d+"):
        files(net(forward), tmp_path, ["pt2"])


def test_steps_that_are_skipped_where_they_would_do_nothing_cost_no_size(tmp_path):
    def forward(self, x):
        skips = []
        for _ in range(3):
            skips.append(x)
            x = F.avg_pool2d(x, 2)
        for skip in reversed(skips):
            x = self.up(x)
            if x.shape != skip.shape:
                x = F.interpolate(x, skip.shape[2:], mode="bilinear")
            x = x + skip
        return x

    model = net(forward, up=nn.Upsample(scale_factor=2))
    for runner in files(model, tmp_path, TORCH):
        for height, width in ((32, 32), (33, 40), (42, 36), (63, 63), (48, 38)):
            assert_same(model, runner, torch.randn(1, 3, height, width))


def test_arithmetic_gives_pythons_integers_over_the_whole_range(tmp_path):
    def forward(self, x):
        n = x.shape[1]
        numbers = (
            (100 - n) // 3, (100 - n) % 7, n // -4, int(n * 0.7), int((50 - n) / 3), round(n / 2), round(n * 0.1),
            math.ceil(n / 5), math.floor((40 - n) * 0.3), int(float(n) / 1.1),
        )  # fmt: skip
        return x[:, :1] * 0 + torch.stack([x.new_ones(()) * number for number in numbers])

    def plain(self, x):  # a trace can only freeze `round`
        n = x.shape[1]
        return x[:, :1] * 0 + torch.stack(
            [x.new_ones(()) * k for k in ((100 - n) // 3, int(n * 0.7), int(n / -3), math.ceil(n / 5))]
        )

    for function, formats in ((forward, ("onnx", "pt2")), (plain, ("torchscript",))):
        model = net(lambda s, x, function=function: function(s, x[:, 0]))
        for runner in files(model, tmp_path, formats, torch.randn(2, 1, 32), dynamic=("width",)):
            for size in range(1, 1500):
                x = torch.zeros(1, 1, size)
                assert torch.equal(answers(runner, x)[0], model(x)), size


@pytest.mark.parametrize("options", [{"mode": "area"}, {"mode": "bilinear", "recompute_scale_factor": True}])
def test_a_trace_scales_a_size_in_64_bits(tmp_path, options):
    model = net(lambda s, x: F.interpolate(x, scale_factor=0.7, **options))
    [runner] = files(model, tmp_path, ["torchscript"])
    assert answers(runner, torch.zeros(1, 3, 720, 90))[0].shape == (1, 3, 503, 62)


def test_onnx_resizes_as_torch_does_over_the_whole_range(tmp_path):
    def forward(self, x):
        by_size = [(2, (x.shape[3] + 31) // 32), (2, 2 * x.shape[3] - 1), (2, 23)]
        picked = [F.interpolate(x, size, mode=mode) for size in by_size for mode in ("nearest", "nearest-exact")]
        picked += [F.interpolate(x, scale_factor=(1.0, factor)) for factor in (0.7, 1.01, 2.01, 3.0, 41.0)]
        mixed = [
            F.interpolate(x, scale_factor=(1.0, factor), mode=mode, **options)
            for mode in ("bilinear", "bicubic")
            for factor, options in ((0.7, {}), (1.01, {}), (0.7, {"align_corners": True}), (0.7, {"antialias": True}))
        ]
        return *picked, *mixed

    model = net(forward)
    [runner] = files(model, tmp_path, ["onnx"], torch.randn(2, 1, 2, 40), dynamic=("width",))
    for size in range(3, 1300):
        x = torch.rand(1, 1, 2, size)
        for n, (found, expected) in enumerate(zip(runner(x), model(x), strict=True)):
            assert found.shape == expected.shape and (found - expected).abs().max() < 3e-4, (size, n)


def test_shapes_that_torch_knows_only_near_the_example_hold_everywhere(tmp_path):
    def forward(self, x):
        width = x.shape[3]
        pooled = F.avg_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 3, 1, ceil_mode=True)
        ramp = x.roll(-(width // 2), 3) + torch.linspace(-1, 1, width) * int(math.sqrt(width))
        return *(y / y.shape[3] for y in (*pooled, x[..., :50], x[..., -50:], x.chunk(2, 3)[1])), ramp

    model = net(forward)
    for runner in files(model, tmp_path, ("onnx", "pt2"), dynamic=("width",)):
        for width in range(2, 70):
            x = torch.randn(1, 3, 32, width)
            torch.testing.assert_close(answers(runner, x), list(model(x)))


def test_onnx_raises_where_python_divides_by_zero(tmp_path):
    [runner] = files(net(lambda s, x: x * (1 / (x.shape[3] - 40))), tmp_path, ["onnx"])
    with pytest.raises(Exception, match="width - 40 != 0"):
        runner(images(size=40))


def test_len_leaves_the_batch_open_and_the_models_globals_as_they_were(tmp_path):
    model = net(lambda s, x: s.conv(x).reshape(len(x), -1) / len(x), conv=conv())
    for runner in files(model, tmp_path, ("onnx", *TORCH), dynamic=("batch",)):
        assert_same(model, runner, images(5, 32))
    assert not {"len", "int", "float"} & globals().keys()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_length_stays_open(tmp_path, kind):
    model = net(lambda s, x: s.steps(x.mean(2).mT)[0], steps=kind(3, 4, 2, batch_first=True, bidirectional=True))
    for runner in files(model, tmp_path, ("onnx", "pt2")):
        assert_same(model, runner, torch.randn(3, 3, 8, 45))


@pytest.mark.parametrize("captions", [2, 3])
def test_each_input_has_its_own_batch_if_the_model_allows_it(tmp_path, captions):
    model = net(lambda s, x, words, valid: x.mean((2, 3)) @ (words * valid).T)
    example = images(), torch.randn(captions, 3), torch.randn(captions, 1)
    for runner in files(model, tmp_path, ("onnx", "pt2"), *example, dynamic=("batch",)):
        assert_same(model, runner, images(4), torch.randn(7, 3), torch.randn(7, 1))
        with pytest.raises(Exception, match=r"one batch_1|Guard|Expected|node"):
            runner(images(4), torch.randn(7, 3), torch.randn(5, 1))


def test_the_depth_stays_open_and_a_bundle_remembers_it(tmp_path):
    model = net(lambda s, x: F.interpolate(s.conv(x), x.shape[2:]), conv=nn.Conv3d(1, 2, 3, 2, 1))
    result = normopt.convert(model, (torch.randn(2, 1, 8, 6, 6),), "onnx")
    result.save(tmp_path, dynamic="depth")
    assert result.report.files[0].inputs[0].shape == ["batch", 1, "depth", 6, 6]
    assert_same(model, FORMATS["onnx"].load(tmp_path / "model.onnx"), torch.randn(1, 1, 13, 6, 6))
    assert normopt.verify_bundle(tmp_path, model).files[0].accepts() == "any batch, fixed resolution, any depth"


def test_the_depth_of_a_clip_may_come_before_its_channels():
    axes = Axes((torch.zeros(2, 8, 3, 6, 7), torch.zeros(2, 8, 6, 7)))
    assert axes.shapes((torch.zeros(2, 8, 3, 6, 7), torch.zeros(2, 8, 6, 7)), {"depth": 5}) == [
        [2, 5, 3, 6, 7],
        [2, 5, 6, 7],
    ]


def test_a_side_at_which_the_model_means_nothing_is_refused_and_the_report_says_so(tmp_path):
    def forward(self, x):
        down, across = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
        grid = torch.stack([(across + x[:, 0]) / (x.shape[3] - 1), (down + x[:, 1]) / (x.shape[2] - 1)], -1)
        return F.grid_sample(x, 2 * grid - 1, align_corners=True)

    result = normopt.convert(model := net(forward), (images(size=16),), "onnx")
    runner = FORMATS["onnx"].load(result.save(tmp_path, dynamic="height,width") / "model.onnx")
    assert "model.onnx raises unless height > 1; width > 1." in result.report.notices
    assert_same(model, runner, torch.randn(1, 3, 2, 9))
    with pytest.raises(Exception, match="height > 1"):
        runner(torch.randn(1, 3, 1, 9))


def test_a_probe_of_a_size_that_the_file_refuses_fails_no_check(tmp_path):
    model = net(lambda s, x: -s.conv(x) if len(x) == 5 or x.shape[3] < 15 else s.conv(x), conv=conv())
    result = normopt.convert(model, (images(size=16),), "onnx")
    result.save(tmp_path, ["pt2"], dynamic=ALL)
    assert "raises unless batch != 5" in result.report.notices[-1] and "width >= 15" in result.report.notices[-1]
    assert normopt.verify_bundle(tmp_path, model).passed


def test_the_older_exporter_keeps_the_conditions_of_a_capture(tmp_path, monkeypatch):
    monkeypatch.setattr("normopt.formats.onnx.cleanup.clean_up", None)  # so that the usual way fails
    [runner] = files(net(lambda s, x: x.chunk(3, 3)[-1] + 1), tmp_path, ["onnx"])
    with pytest.raises(Exception, match="takes only sizes with"):
        runner(torch.randn(1, 3, 8, 4))


def test_the_older_exporter_leaves_no_inexact_resize_open(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            if x.mean() > 0:
                x = -x
            return F.interpolate(x, [20, 20])

    with pytest.raises(normopt.ExportError, match="other pixels at some sizes"):
        files(Branching(), tmp_path, ["onnx"])


@pytest.mark.parametrize("dynamic", [(), ALL])
def test_pt2_takes_any_memory_layout(tmp_path, dynamic):
    model = net(lambda s, x: (s.conv(x).contiguous().view(x.shape[0], -1), x.reshape(-1) * 2), conv=conv())
    [runner] = files(model, tmp_path, ["pt2"], dynamic=dynamic)
    for x in (torch.randn(2, 32, 32, 3).permute(0, 3, 1, 2), images(size=32).mT, images(size=64)[..., ::2, ::2]):
        torch.testing.assert_close(answers(runner, x), list(model(x)))


def test_a_property_that_raises_stops_no_trace(tmp_path):
    class Task(nn.Sequential):
        @property
        def trainer(self):
            raise RuntimeError("no trainer has been set")

    model = nn.Sequential(Task(conv())).eval()
    for runner in files(model, tmp_path, TORCH, dynamic=()):
        assert_same(model, runner, images(3, 32))
    assert type(model[0]) is Task

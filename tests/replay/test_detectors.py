"""A model that branches on its data: its parts are ready at the first call, and no size costs a slow one."""

import html
import json
import logging
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from replay.planning import steps_of
from replay.test_module import plans, runs_torch, warmed, with_head
from torch import nn
from torchvision.models import detection
from toys import BN, assert_same, chain, conv, images, needs_kernels, net

import normopt
import normopt_runtime
from normopt.conversion import tuning
from normopt.conversion.tuning import measure
from normopt.ops.native import boxes
from normopt.replay.cpu import CpuPlanner
from normopt.replay.trial import replaying
from normopt.report.page import render

pytestmark = needs_kernels
BOXES = torch.tensor([[0, 1.3, 2.2, 9.7, 7.1], [0, -2.4, 0.3, 5.2, 14.9], [0, 4.1, 4.3, 4.6, 5.2]])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def kernels_reached(call):
    """The names of the kernels on boxes that have served this call."""
    found = set()

    def listen(frame, event, result):
        if event == "return" and frame.f_code in (boxes.nms.__code__, boxes.roi_align.__code__) and result is not None:
            found.add(frame.f_code.co_name)

    sys.setprofile(listen)
    try:
        call()
    finally:
        sys.setprofile(None)
    return found


def branching(part):
    return net(lambda self, x: self.part(x if x.sum() > -1e9 else -x), part=part)


def test_a_faster_rcnn_is_right_and_compiled_at_each_size():
    backbone = chain(conv(stride=2), BN(8), nn.ReLU(), conv(8, 8, stride=2), BN(8))
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((8, 16),), ((0.5, 1.0),))
    head = detection.faster_rcnn.TwoMLPHead(8 * 49, 16), detection.faster_rcnn.FastRCNNPredictor(16, 3)
    settings = {"min_size": 64, "max_size": 160, "rpn_anchor_generator": anchors, "box_detections_per_img": 5}
    model = detection.FasterRCNN(backbone, box_head=head[0], box_predictor=head[1], **settings).eval()
    result = normopt.convert(model, ([torch.rand(3, 40, 56)],), tune=False)
    for shape in [(3, 30, 70), (3, 61, 33), (3, 50, 50)] * 4:
        x = [torch.rand(shape)]
        assert not runs_torch(result.model, x)
        ours, theirs = result.model(x)[0], model(x)[0]
        assert len(theirs["scores"]) == 5
        torch.testing.assert_close(ours["scores"], theirs["scores"], rtol=0, atol=1e-5)
    assert kernels_reached(lambda: result.model(x)) == {"nms", "roi_align"}
    assert not kernels_reached(lambda: model(x))
    assert {"transform", "rpn", "roi_heads"} <= result.report.coverage.python.keys()
    assert not {"backbone", "rpn.head", "roi_heads.box_head"} & result.report.coverage.python.keys()


def _pooled(y, regions):
    kept = torchvision.ops.nms(regions[:, 1:], regions[:, 2], 0.5)
    return torchvision.ops.roi_align(y, regions[kept], 2)


def test_what_the_kernels_do_not_take_is_left_to_torchvision():
    settings = {"regions": BOXES}
    model, module = with_head(lambda self, y: _pooled(y, settings["regions"] + 0 * y.mean()))
    assert kernels_reached(lambda: module(images())) == {"nms", "roi_align"}
    settings["regions"] = BOXES[:0]
    assert module(images()).shape == (0, 8, 2, 2)
    settings["regions"] = BOXES[:, :4]
    with pytest.raises(RuntimeError, match="4 elements"):
        module(images())
    settings["regions"] = BOXES
    x = images().requires_grad_()
    with torch.enable_grad():
        gradients = [torch.autograd.grad(f(x).square().sum(), x)[0] for f in (model, module)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_other_callers_of_the_two_operators_see_no_change():
    _, module = with_head(lambda self, y: _pooled(y, BOXES + 0 * y.mean()))
    assert kernels_reached(lambda: module(images()))
    plain, x = net(lambda self, x, regions: _pooled(x, regions)), images()
    expected = plain(x, BOXES)
    for twin in torch.export.export(plain, (x, BOXES)).module(), torch.jit.trace(plain, (x, BOXES), check_trace=False):
        assert torch.equal(twin(x, BOXES), expected)
    torch.testing.assert_close(plain(x.double(), BOXES.double()).float(), expected)
    assert torchvision.ops.roi_align(x.to("meta"), BOXES.to("meta"), 2).shape == (3, 3, 2, 2)


@pytest.mark.parametrize(("samples", "aligned"), [(2, False), (-1, True)])
def test_roi_align_is_a_step(samples, aligned):
    def pool(x):
        return torchvision.ops.roi_align(x, BOXES.to(x.dtype), (2, 3), 0.5, samples, aligned)

    assert steps_of(pool, torch.randn(2, 5, 6, 7)) == ["Pointwise", "RoiAlign"]


def test_a_native_file_holds_roi_align_for_any_number_of_boxes(tmp_path):
    def forward(self, x, corners):
        return self.head(torchvision.ops.roi_align(self.body(x), F.pad(corners * 4 + 6, (1, 0)), 3, 1.0, 2))

    model = net(forward, body=chain(conv(), BN(8)), head=conv(8, 4))
    result = normopt.convert(model, (images(1), torch.randn(5, 4)), tune=False)
    run = normopt_runtime.load(result.save(tmp_path / "out", ["native"]))
    inputs = images(1), torch.randn(11, 4)
    torch.testing.assert_close(torch.from_numpy(run(*(x.numpy() for x in inputs))), model(*inputs), rtol=0, atol=1e-4)
    with pytest.raises(normopt_runtime.Declined, match="not finite"):
        run(inputs[0].numpy(), (inputs[1] / 0).numpy())


def test_a_native_file_refuses_nms_with_the_way_out(tmp_path):
    model = net(lambda self, x: _pooled(y := self.body(x), BOXES + F.pad(y[0, :3, 0, :4], (1, 0))), body=conv())
    with pytest.raises(normopt.ExportError, match=r"shape of nms's result .* such as the backbone"):
        normopt.convert(model, images(), tune=False).save(tmp_path / "out", ["native"])


def test_parts_at_any_depth_are_ready_and_the_whole_is_not_tried_again():
    model = branching(branching(branching(branching(chain(conv(), BN(8), nn.ReLU())))))
    module = normopt.convert(model, images(size=20), tune=False).model
    for size in [20, 9, 31] * 30:
        assert not runs_torch(module, images(size=size))
    assert_same(model, module, images(3, 7))


def test_a_whole_that_is_refused_at_one_size_is_not_soon_tried_at_the_next():
    _, module = with_head(lambda self, y: y + len([print("called")]))
    assert not any(runs_torch(module, images(size=size)) for size in [12, 9, 31] * 5)


def test_a_part_that_is_told_each_size_is_not_compiled_for_each():
    part = net(lambda self, y, size: self.conv(y) * size[0], conv=conv(8, 8))
    model, module = with_head(lambda self, y: self.part(y if y.sum() > -1 else -y, [y.shape[-1]]), part=part)
    for size in range(13, 22):
        assert_same(model, module, images(size=size))
    assert len(plans(module, module.part)) == 2 and not runs_torch(module, images(size=30))


def test_the_tuning_times_the_parts_and_not_their_compilation(monkeypatch):
    model = branching(branching(branching(chain(conv(), BN(8)))))
    monkeypatch.setattr(tuning, "time_interleaved", lambda calls, **_: runs_torch(calls["result"]))
    with replaying(model, "forward", CpuPlanner):
        assert measure({"result": model}, (images(),)) is False


def test_a_model_that_keeps_its_last_size_has_its_parts_ready():
    def decode(self, y):
        if self.size != y.shape:
            self.size, self.grid = y.shape, torch.arange(y.shape[-1])
        return y + self.grid

    model, module = with_head(decode, size=None, grid=None)
    assert module.size is None
    for size in 12, 9, 14, 20:
        assert not runs_torch(module, images(size=size))
    assert plans(warmed(module, images(size=20)))
    assert_same(model, module, images(size=20))


def _with_an_option(self, x, raw=False):
    y = self.conv(x)
    return y if raw else self.bn(y)


def _resizing(self, x):
    y = self.block(F.interpolate(x, 12), raw=x.shape[-1] > 100)
    return y[y.sum((1, 2, 3)) > -1e9] * x.shape[-1]


def test_a_photo_of_a_new_size_needs_no_check_and_its_path_is_still_guarded(caplog):
    model = net(_resizing, block=net(_with_an_option, conv=conv(), bn=BN(8)))
    result = normopt.convert(model, images(), tune=False)
    assert result.report.calls_after["batch_norm"] == 0
    for size in range(13, 40):
        assert not runs_torch(result.model, images(size=size))
    assert_same(model, result.model, images(size=41))
    with caplog.at_level(logging.WARNING, "normopt"):
        assert_same(model, result.model, images(size=101))
    assert "fold-bn has rewritten block.conv" in caplog.text


def test_a_folded_layer_that_has_a_program_is_the_originals_on_its_own():
    model = net(lambda self, x: self.bn(self.conv(x))[x.sum((1, 2, 3)) > -1e9], conv=conv(), bn=BN(8))
    module = normopt.convert(model, images(), tune=False).model
    assert plans(module, module.conv)
    assert_same(model.conv, module.conv, images())


def test_code_that_asks_what_is_imported_is_compiled_and_follows_the_answer(monkeypatch):
    model, module = with_head(lambda self, y: -y if "a_plugin" in sys.modules else y)
    assert len(plans(module)) == 1
    monkeypatch.setitem(sys.modules, "a_plugin", sys)
    assert_same(model, module, images())


def test_the_report_names_what_is_not_compiled():
    report = normopt.convert(chain(conv(), BN(8)), images(), tune=False).report
    assert 0 < report.coverage.compiled < 1 and not report.coverage.python and not report.coverage.callbacks

    part = net(lambda self, x: torch.special.i0(self.conv(x)), conv=conv())
    report = normopt.convert(branching(branching(part)), images(), tune=False).report
    found = json.loads(json.dumps(report.to_dict()))["coverage"]
    assert found["python"].keys() == {"(model)", "part"} and found["callbacks"].keys() == {"i0"}
    assert "; torch runs i0 (" in report.coverage.text() and html.escape(report.coverage.text()) in render(report)
    assert normopt.convert(part, images(), "onnx").report.coverage is None

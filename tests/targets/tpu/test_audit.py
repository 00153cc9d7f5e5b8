import json
import os
import pickle
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import BN, chain, conv, images, net, sample
from training import loss_curve

import normopt
from normopt.formats import stablehlo
from normopt.targets.tpu import audit
from normopt.targets.tpu.parcel import pack

needs_xla = pytest.mark.skipif(bool(audit.missing()), reason=str(audit.missing()))


def audited(model, x=None, **options):
    return normopt.convert(model, (images() if x is None else x,), "tpu", **options).report


def places(events):
    return {(event.operation.removeprefix("aten::"), event.module, event.phase) for event in events}


@needs_xla
@pytest.mark.parametrize("train", [False, True])
def test_fallbacks_are_named_with_their_modules_and_none_remains(train):
    report = audited(sample("fallbacks"), images(size=32), train=train, strict=True)
    forward = {
        ("_weight_norm_interface", "conv.parametrizations.weight.0", "forward"),
        ("adaptive_max_pool2d", "pool", "forward"),
        ("_adaptive_avg_pool2d", "(model)", "forward"),
        ("renorm", "(model)", "forward"),
        ("renorm", "head", "forward"),
    }
    backward = {(f"{name}_backward", module, "backward") for name, module, _ in forward if name != "renorm"}
    assert places(report.audit.before.fallbacks) == forward | (backward if train else set())
    assert report.audit.before.fallbacks[4].line.startswith("custom.py:")
    assert not report.audit.before.syncs and not report.audit.after.findings()
    assert train or report.audit.verdict.passed
    assert "torch_xla" not in sys.modules


@needs_xla
def test_the_other_substitutes_lower_in_both_directions():
    def forward(self, x):
        self.conv.weight.data = self.conv.weight.data.renorm(2, 0, 0.5)
        x = F.interpolate(self.normed(self.conv(x)), size=9, mode="bicubic", antialias=True)
        x = F.fold(F.unfold(x, 3), 9, 3).unfold(2, 3, 2)
        x = F.adaptive_max_pool3d(x, 2, return_indices=True)[0]
        return x + self.table(torch.tensor([1], device=x.device))

    normed, table = torch.nn.utils.weight_norm(conv(8)), nn.Embedding(3, 2, max_norm=0.5)
    found = audited(net(forward, conv=conv(), normed=normed, table=table), train=True, strict=True).audit
    assert {"im2col", "col2im", "unfold_copy", "renorm"} <= {name for name, *_ in places(found.before.fallbacks)}


@needs_xla
def test_a_fallback_that_remains_is_a_notice_and_fails_strict(cli):
    line = "inspect sample:tiny_fallbacks --target tpu --skip adaptive-pool"
    assert "after: fallback aten::adaptive_max_pool2d in pool" in cli(line).stdout
    document = json.loads(cli(f"{line} --strict --json", status=1).stdout)
    assert "fails --strict" in document["error"] and len(document["audit"]["after"]["fallbacks"]) == 2
    cli(f"{line.replace('inspect', 'convert')} --strict", status=1)
    assert not os.listdir()


@needs_xla
def test_syncs_and_recompilations():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += x.device.type == "xla"
            self.peak, self.rows = x.max().item(), x[0, 0].tolist()
            return F.pad(x, [0, self.calls])[..., :12]

    assert audited(chain(conv(), Counting())).audit.after.recompilations  # and again, in the same child:
    with pytest.raises(normopt.CheckFailed, match=r"host sync: item in 1 \(test_audit.py.*compiled again") as caught:
        audited(chain(conv(), Counting()), strict=True)
    after = caught.value.report.audit.after
    assert places(after.syncs) == {("item", "1", "forward"), ("tolist", "1", "forward")} and not after.fallbacks


@needs_xla
def test_what_only_the_cpu_device_lacks_is_not_counted():
    report = audited(chain(conv(), BN(8), nn.Dropout(), nn.Upsample(scale_factor=2)), train=True, strict=True)
    assert places(report.audit.after.cpu_only) == {("upsample_nearest2d_backward", "3", "backward")}


@needs_xla
def test_a_module_that_is_wrong_on_xla_fails():
    with pytest.raises(normopt.CheckFailed, match="On XLA, the module differs"):
        audited(net(lambda s, x: s.conv(x) + (x.device.type == "xla"), conv=conv()))


@needs_xla
def test_a_model_that_cannot_be_audited_never_counts_as_clean():
    cpu_only = net(lambda s, x: s.conv(x) * {"cpu": 2}[x.device.type], conv=conv())
    assert audited(cpu_only).audit.counts()[0] == ("host fallbacks", "?", "?")
    lock = threading.Lock()
    with pytest.raises(normopt.CheckFailed, match="cannot be sent"):
        audited(net(lambda s, x: s.conv(x) + lock.locked(), conv=conv()), strict=True)


@needs_xla
def test_a_parcel_holds_scripted_modules_and_code_that_cannot_be_imported():
    model = chain(torch.jit.script(conv()), net(lambda s, x: s.conv(x) * images(1, 1, 1).dim(), conv=conv(8)))
    parcel, x = pack(model), images()
    assert pickle.loads(pack(images)) is not images  # by value
    torch.testing.assert_close(pickle.loads(parcel)(x), model(x))


@needs_xla
def test_an_nfnet_follows_the_originals_loss_curve_on_xla():
    model, x, labels = sample("nfnet"), images(2, 16), torch.arange(2)
    converted = normopt.convert(model, (x,), "tpu", train=True, audit=False).model
    script = "__import__('pickle').loads(parcel)()"
    parcel = pack(lambda: loss_curve(converted, x, labels, "xla"))
    curve = stablehlo.worker.call("builtins:eval", script, {"parcel": parcel})
    assert curve == pytest.approx(loss_curve(model, x, labels), abs=1e-4)


def test_a_crash_is_an_error_even_without_strict(monkeypatch):
    monkeypatch.setattr(audit, "missing", lambda: None)
    monkeypatch.setattr(audit, "pack", pickle.dumps)
    monkeypatch.setattr(stablehlo, "worker", normopt.host.child.Child("XLA", "math", {}))
    call = stablehlo.worker.call
    monkeypatch.setattr(stablehlo.worker, "call", lambda *_: call("os:abort"))
    with pytest.raises(normopt.CheckFailed, match=r"XLA crashed: Abort.*--no-audit"):
        audited(chain(conv()))


def test_without_torch_xla_the_audit_lists_the_operators_that_jax_lacks(cli, monkeypatch):
    monkeypatch.setattr(stablehlo, "missing", lambda: "torch-xla is not installed")
    assert "calls that jax lacks 0 -> 0" in cli("inspect sample:tiny_fallbacks --target tpu --strict").stdout

    def forward(self, x):
        return (x.abs() + 3).lgamma().lgamma()

    model = chain(conv(), BN(8), net(forward))
    with pytest.raises(normopt.CheckFailed, match=r"jax has no lowering: lgamma in 2 \(test_audit.py") as caught:
        audited(model, strict=True)
    assert caught.value.report.audit.counts() == [("calls that jax lacks", "2", "2")]
    branching = net(lambda s, x: s.conv(x) * (2 if x.sum() > 0 else 1), conv=conv())
    assert audited(branching).audit.counts() == [("calls that jax lacks", "?", "?")]


@needs_xla
def test_with_torch_xla_the_audit_lists_them_too_unless_jax_is_not_written(cli):
    forward = "    def forward(self, x):\n        return x.exp().diag_embed().logdet()\n"
    Path("net.py").write_text(f"import torch\nclass Net(torch.nn.Module):\n{forward}")
    line = "convert net.py:Net --random-weights --input-shape 2,3,4,4 -t tpu --strict"
    output = " ".join(cli(line, status=1).output.split())
    assert "jax has no lowering" in output and "net.py:4" in output and "host fallbacks 0 -> 0" in output
    cli(f"{line} --format pt2")


def test_without_torch_xla_a_training_step_is_not_audited(cli, monkeypatch):
    monkeypatch.setattr(stablehlo, "missing", lambda: "torch-xla is not installed")
    assert "were not looked for" in cli("inspect sample:tiny_fallbacks --target tpu --train").stdout
    cli("inspect sample:tiny_fallbacks --target tpu --train --strict", status=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--strict", "--target tpu"), ("--tpu v5e", "--target tpu"), ("-t tpu --strict --no-audit", "one of them")],
)
def test_options_that_cannot_be_met(cli, options, message):
    assert message in cli(f"convert sample:tiny_resnet {options}", status=2).stderr


@pytest.mark.parametrize("product", ["0x0063", "0x0076"])
def test_a_tpu_is_used_only_if_it_is_asked_for_and_on_the_bus(monkeypatch, tmp_path, product):
    monkeypatch.setattr(audit, "_PCI_DEVICES", tmp_path)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    assert audit.device_name() == "CPU"
    (tmp_path / "0").mkdir()
    (tmp_path / "0/vendor").write_text("0x1ae0\n")
    (tmp_path / "0/device").write_text(f"{product}\n")
    assert audit.device_name() == "TPU"
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert audit.device_name() == "CPU"

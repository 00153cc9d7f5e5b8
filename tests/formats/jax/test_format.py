import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from toys import BN, assert_same, chain, conv, images, net, sample

import normopt
from normopt.formats.jax import format
from normopt.formats.subject import Subject

ROOT = Path(normopt.__file__).parents[1]


def exported(model, folder, *inputs):
    """The file as a function, and what it takes."""
    inputs = inputs or (images(),)
    subject = Subject(model, inputs, tuple(x[:1] for x in inputs), None, None)
    written = format.export(subject, folder / "jax")
    return format.JAX.load(folder / "jax"), written


def test_the_tpu_target_writes_a_program_that_jax_alone_serves(cli):
    report = json.loads(cli("convert sample:tiny_std_mean --target tpu --strict -o out --json").stdout)
    assert [(file["format"], file["dynamic_batch"]) for file in report["files"]] == [("jax", True)]
    assert sorted(os.listdir("out/jax")) == ["model.jax", "model.mlir", "weights.safetensors"]
    cli("verify out")

    module, text = normopt.load("out"), Path("out/jax/model.mlir").read_text()
    weights = safetensors.torch.load_file("out/jax/weights.safetensors")
    assert weights and all(torch.equal(x, module.state_dict()[name]) for name, x in weights.items())
    products = [line for line in text.splitlines() if re.search(r"stablehlo\.(convolution|dot_general)", line)]
    assert products and all("HIGHEST" in line for line in products)
    for file in Path("out/jax").iterdir():
        assert not any(os.fsencode(path) in file.read_bytes() for path in (ROOT, sys.prefix, Path.cwd(), ".py"))

    # The manual's own examples, on four devices.
    blocks = re.findall(r"^```python\n(.*?)^```", (Path(__file__).parents[3] / "docs/tpu.md").read_text(), re.M | re.S)
    alone, sharded = (block for block in blocks if "jax." in block)
    x = images(8, report["input_shapes"][0][-1])
    np.save("x.npy", x)
    script = f"import sys, numpy as np\nx = np.load('x.npy')[:3]\n{alone}\nfirst = y\nx = np.load('x.npy')\n{sharded}\n"
    script += "assert 'torch' not in sys.modules and [len(part.data) for part in y.addressable_shards] == [2] * 4\n"
    script += "assert 'all-gather' not in model.lower(weights, x).compile().as_text()\nnp.savez('y', first, y)"
    environment = {**os.environ, **format.WITHOUT_TPU, "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-P", "-c", script], env=environment, check=True)
    for y in np.load("y.npz").values():
        assert_same(sample("std_mean"), lambda _, y=y: torch.from_numpy(y), x[: len(y)])


def test_sizes_and_branches_follow_the_batch(tmp_path):
    def forward(self, x):
        batch, y = x.shape[0], self.conv(x)
        y[:, :2] += 1
        rows = y.reshape(batch * 4, -1).view(batch * 8 // 2, -1)[:batch]
        rows = rows + torch.arange(batch)[:, None] / batch + rows.numel() - torch.ones(2 * batch + 1).sum()
        tokens = self.attention(*[F.interpolate(y, scale_factor=0.5).flatten(2).mT] * 3, need_weights=False)[0]
        return rows, tokens, torch.cond(x.mean() > 0, torch.sin, torch.cos, (y,)), y.topk(2, 1).values * x.max().item()

    model = net(forward, conv=conv(), attention=nn.MultiheadAttention(8, 2, batch_first=True))
    program, written = exported(model, tmp_path)
    assert written.dynamic_batch
    for batch, shift in ((1, -1), (5, 1)):
        x = images(batch) + shift
        torch.testing.assert_close(program(x), list(model(x)), rtol=1e-5, atol=1e-4)
    with pytest.raises(normopt.ExportError, match="Shape mismatch"):
        program(images(2, 14))


def test_arithmetic_on_the_batch_that_jax_cannot_follow_leaves_it_fixed(tmp_path):
    model = net(lambda s, x: s.conv(x) * torch.sym_sqrt(x.shape[0]), conv=conv())
    program, written = exported(model, tmp_path)
    assert not written.dynamic_batch and "jax has no lowering for python._sym_sqrt" in written.fixed_batch
    assert_same(model, program, images())


def test_an_output_that_loses_its_batch_axis_at_1_leaves_it_fixed(tmp_path):
    assert not exported(net(lambda s, x: s.conv(x).mean((2, 3)).squeeze(), conv=conv()), tmp_path)[1].dynamic_batch


def test_the_final_state_of_an_lstm_at_a_fixed_batch(tmp_path):
    model, x = net(lambda s, x: s.lstm(x)[1][0][-1], lstm=nn.LSTM(4, 4, batch_first=True)), torch.randn(2, 5, 4)
    format.export(Subject(model, (x,), None, None, None), tmp_path / "jax")
    assert_same(model, format.JAX.load(tmp_path / "jax"), x)


def test_an_open_resolution(tmp_path):
    pools = nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)
    model = chain(conv(stride=2), nn.GroupNorm(2, 8), conv(8, padding=0), *pools, nn.Flatten())
    folder = normopt.convert(model, (images(size=32),), "tpu", audit=False).save(
        tmp_path, ["jax"], dynamic="height,width"
    )
    assert_same(model, format.JAX.load(folder / "jax"), torch.randn(1, 3, 45, 70))


def test_outputs_keep_their_containers_and_integers(tmp_path):
    class Labelled(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.table = nn.Linear(4, 4), nn.Linear(4, 4), nn.Embedding(5, 4)
            self.second.weight, self.offset = self.first.weight, torch.arange(4)

        def forward(self, x, ids):
            y = self.second(self.first(x) + self.table(ids))
            return {"z": y, "labels": (y.argmax(1), y > 0), "a": [(y.double() + self.offset).float()]}

    inputs = torch.randn(2, 4), torch.tensor([1, 3])
    result = normopt.convert(Labelled().eval(), inputs, "tpu", audit=False)
    folder = result.save(tmp_path, ["jax"]) / "jax"
    assert len(result.report.files[0].verdict.outputs) == 4 and result.report.files[0].dynamic_batch
    tree = f"str(__import__('normopt.formats.jax.in_child', fromlist='*').read({str(folder)!r}).out_tree)"
    assert format.worker.call("builtins:eval", tree) == "PyTreeDef({'a': [*], 'labels': (*, *), 'z': *})"


def test_bfloat16(tmp_path):
    model = chain(conv(), BN(8), nn.GroupNorm(2, 8), nn.Upsample(512, mode="bilinear"), nn.MaxPool2d(2))
    result = normopt.convert(model, (images(1),), "tpu", dtype="bfloat16", audit=False)
    weights = safetensors.torch.load_file(result.save(tmp_path, ["jax"]) / "jax/weights.safetensors")
    assert {x.dtype for x in weights.values()} == {torch.bfloat16} and result.report.files[0].verdict.passed


class Unusual(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1) + torch.special.bessel_j0(x)


def test_an_operator_that_the_table_lacks_is_named_with_its_place(tmp_path):
    result = normopt.convert(chain(conv(), Unusual()), (images(),), "tpu", audit=False)
    line = Unusual.forward.__code__.co_firstlineno + 1
    with pytest.raises(normopt.ExportError, match=rf"lgamma in 1 \(test_format.py:{line}\); special_bessel_j0 in 1"):
        result.save(tmp_path, ["pt2", "jax"])
    assert (tmp_path / "model.pt2").exists() and not (tmp_path / "jax").exists()


def test_what_a_program_cannot_hold_is_refused(tmp_path):
    large = net(lambda s, x: x + s.large % 7)
    large.register_buffer("large", torch.tensor(2**40))
    counting = net(lambda s, x: x * s.calls.add_(1))
    counting.register_buffer("calls", torch.zeros(()))
    for model, message in ((large, "large holds integers of more than 32 bits"), (counting, "changes calls")):
        with pytest.raises(normopt.ExportError, match=message):
            exported(model, tmp_path)


def test_a_program_that_calls_out_of_xla_is_not_run(tmp_path):
    script = f"""if True:
        import jax, pathlib
        kind, allowed = jax.ShapeDtypeStruct((2,), "float32"), jax.export.DisabledSafetyCheck.custom_call("other")
        function = jax.jit(lambda weights, x: jax.ffi.ffi_call("other", kind)(x))
        program = jax.export.export(function, disabled_checks=[allowed])({{}}, kind)
        pathlib.Path({str(tmp_path)!r}, "model.jax").write_bytes(program.serialize())
    """
    format.worker.call("builtins:exec", script, {})
    with pytest.raises(normopt.CheckFailed, match=r"was not opened: it holds stablehlo\.custom_call @other"):
        format.JAX.load(tmp_path)

"""What names the CPU's module passes, or holds their layers' keys, now that `compile` does their work."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation
from toys import assert_same, chain, conv, converted, images, matched, needs_kernels, net, randomise, sample

import normopt
from normopt import InputError
from normopt.conversion.recipe import Recipe, load_recipe
from normopt.gate import job
from normopt.gate.baseline import Baseline
from normopt.gate.zoo import read_zoo
from normopt.guards.entries import guards_in
from normopt.passes import Compile, FoldBatchNorm, NativeNorms

HERE = Path(__file__).parent
OLD = next(r for r in json.loads((HERE / "f282c0b/recipes.json").read_text())["recipes"] if r["name"] == "cpu")


def read(*passes):
    return Recipe.from_table({"passes": list(passes)}, "mine", "mine.toml").passes


@pytest.mark.parametrize(
    ("passes", "winograd"),
    [
        (["fold-bn", "channels-last", "Prepack_Convs", "native-norms", "fuse-blocks"], True),
        (["channels-last", {"name": "prepack-convs", "engine": "onednn", "fuse_activation": False}, "fold-bn"], True),
        (["fold-bn", "channels-last", {"name": "prepack-convs", "winograd": False}, "replay"], False),
        (["fold-bn", "fuse-concat", {"name": "compile", "winograd": False}], False),
        (["fold-bn", "replay"], True),
    ],
)
def test_a_recipe_gets_one_compile_at_its_end(passes, winograd):
    assert read(*passes) == (FoldBatchNorm(), Compile(winograd))


def test_a_recipe_for_a_gpu_or_with_no_retired_pass_keeps_its_own():
    cuda = load_recipe("cuda").passes
    assert read(*(step.name for step in cuda), "native-layers") == cuda
    assert read("native-norms", "compile") == (NativeNorms(), Compile())


def test_a_misspelt_option_of_a_retired_pass_is_still_an_error():
    with pytest.raises(InputError, match="Did you mean 'winograd'"):
        read({"name": "prepack-convs", "vinograd": False})


@needs_kernels
def test_skipping_replay_skips_compile_and_the_others_say_how_to():
    model = chain(conv(), nn.BatchNorm2d(8))
    result = converted(model, "cpu", skip=["replay"])
    assert not matched(result, "compile") and not guards_in(result.model)[0].replayer
    assert not any("compile" in notice for notice in result.report.notices)
    result = converted(model, "cpu", skip=["prepack_convs", "fuse-blocks"])
    assert matched(result, "compile")
    assert any("prepack-convs, fuse-blocks" in text and "skip compile" in text for text in result.report.notices)


@needs_kernels
def test_a_baseline_passes_and_still_catches_a_lost_fold_or_compile(tmp_path):
    baseline = Baseline.read(HERE / "f282c0b/gate/zoo.baseline.toml")
    cpu, cuda = (replace(entry, load_bundle=False) for entry in read_zoo(HERE / "f282c0b/gate/zoo.toml").entries)

    def losses(entry, **changes):
        entry = replace(entry, **changes)
        return [loss.message.split()[0] for loss in baseline.losses(entry, job.check(entry, tmp_path))]

    assert not losses(cpu) and not baseline.is_behind(cpu, job.check(cpu, tmp_path))
    assert losses(cpu, exclude=("layer1",))[0] == "fold-bn"
    assert losses(cpu, skip=("replay",)) == losses(cpu, skip=("replay",), uncounted=("prepack-convs",)) == ["compile"]
    assert not losses(cpu, skip=("replay",), uncounted=("replay",))
    assert losses(cuda, skip=("channels-last",)) == ["channels-last"]


@needs_kernels
def test_a_pickle_with_the_old_recipe_is_compiled_and_frozen():
    model = chain(conv(), SqueezeExcitation(8, 2), conv(8, 8))
    module = converted(model, "cpu").model
    guards_in(module)[0].origin["recipe"]["passes"] = OLD["passes"]
    module[1].requires_grad_()  # as that release stored the layers that it had taken out
    module[2].bias.requires_grad_()  # as a user might have
    again = pickle.loads(pickle.dumps(module))
    assert [name for name, x in again.named_parameters() if x.requires_grad] == ["2.bias"]
    assert guards_in(again)[0].replayer
    assert_same(model, again, images())


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/modules/*net-cpu.pt")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_a_released_modules_state_dict_loads_into_a_new_conversion(path):
    stored = safetensors.torch.load_file(path.parent / "outputs.safetensors")
    model = randomise(sample(path.stem.removeprefix("tiny_").removesuffix("-cpu")))
    module, expected = normopt.convert(model, stored["input"]).model, stored[path.stem]
    module.load_state_dict(torch.load(path, weights_only=False).state_dict())
    torch.testing.assert_close(module(stored["input"]), expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize("path", sorted(HERE.glob("*/modules/*-cpu.pt")), ids=lambda p: f"{p.parts[-3]}-{p.stem}")
def test_a_released_module_runs_its_own_layers_and_converts_again(path, caplog):
    stored = safetensors.torch.load_file(path.parent / "outputs.safetensors")
    module, expected = torch.load(path, weights_only=False), stored[path.stem]
    for _ in range(4):
        torch.testing.assert_close(module(stored["input"]), expected, rtol=0, atol=1e-4 * expected.abs().max())
    assert "original's layers" not in caplog.text
    again = normopt.convert(module, stored["input"]).model
    torch.testing.assert_close(again(stored["input"]), expected, rtol=0, atol=1e-4 * expected.abs().max())
    safetensors.torch.save({k: x.contiguous() for k, x in module.state_dict().items()})


def test_the_grids_of_rounded_residuals_are_left_out():
    module = normopt.load(HERE / "f282c0b/bundles/tiny_resnet-cpu-int8")
    state, x = module.state_dict(), images(size=32)
    before = module(x)
    state |= {"conv1.output_scale": torch.tensor(0.1), "conv1.output_zero_point": torch.tensor(0, dtype=torch.uint8)}
    module.load_state_dict(state)
    assert torch.equal(module(x), before)


def fused(model):
    """The state_dict that the cpu recipe gave for a model with nothing to fold."""
    return converted(model, "cpu", recipe=Recipe("fused", (NativeNorms(),))).model.state_dict()


def test_a_spelt_out_norm_that_was_stored_as_a_scale_and_shift_computes_the_same():
    saved, other = (chain(FrozenBatchNorm2d(3, eps=0.01), nn.ReLU(), conv()) for _ in range(2))
    module = converted(other, "cpu").model
    module.load_state_dict(fused(saved))
    assert_same(saved, module, images())


def test_keys_with_no_certain_place_are_refused_with_the_way_out():
    gain = nn.Parameter(torch.rand(8))
    functional = chain(conv(), net(lambda s, x: torch.nn.functional.group_norm(x, 2, s.gain).sin(), gain=gain))
    square = {f"1.{name}_weight": torch.randn(8, 8) for name in ("reduce", "expand")}
    for model, state in (functional, fused(functional)), (chain(conv(), SqueezeExcitation(8, 8)), square):
        module = converted(model, "cpu").model
        with pytest.raises(RuntimeError, match=r"earlier normopt.*Nothing was loaded.*convert that"):
            module.load_state_dict(state, strict=False)
        assert_same(model, module, images())

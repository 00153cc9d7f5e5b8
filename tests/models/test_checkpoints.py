import argparse
import collections
import http
import json
import os
import pathlib
import runpy

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from normopt.sample_models import SAMPLES

import normopt
from normopt import InputError
from normopt.models.loading import load_model

NAME = "sample:tiny_resnet"


@pytest.fixture(scope="module")
def state():
    return load_model(NAME).module.state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def other(state):
    return {key: value + 1 for key, value in state.items()}


def load(tmp_path, content, name="model.pth", model=NAME, **options):
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        (safetensors.torch.save_file if name.endswith("safetensors") else torch.save)(content, path)
    return load_model(model, checkpoint=path, **options)


def assert_holds(loaded, state):
    torch.testing.assert_close(dict(loaded.module.state_dict()), dict(state), rtol=0, atol=0)


OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
FORMS = {
    "bare.safetensors": lambda s: dict(s),
    "bare.bin": lambda s: s,
    "timm.pth.tar": lambda s: {
        "state_dict": s,
        "optimizer": OPTIMIZER,
        "args": argparse.Namespace(out=pathlib.Path("a")),
    },
    "numpy.pt": lambda s: {"model": s, "best": np.float64(0.7), "curve": np.arange(3.0), "epoch": np.int64(3)},
    "parallel.pth": lambda s: {"model_state_dict": under("module.", s)},
    "stacked.ckpt": lambda s: {
        "state_dict": under("net._orig_mod.module.backbone.", s) | {"loss.weight": torch.ones(2)}
    },
    "inner.pth": lambda s: {key.replace("layer1.", "layer1._orig_mod."): value for key, value in s.items()},
    "list.pth": lambda s: [s, OPTIMIZER, 12],
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(tmp_path, state, name):
    assert_holds(load(tmp_path, FORMS[name](state), name), state)


def test_the_format_before_zip(tmp_path, state):
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert_holds(load_model(NAME, checkpoint=tmp_path / "old.pth"), state)


def test_half_precision_weights_make_a_float32_model(tmp_path, state):
    half = {key: value.half() if value.is_floating_point() else value for key, value in state.items()}
    assert_holds(load(tmp_path, half), {key: value.to(state[key].dtype) for key, value in half.items()})


@pytest.mark.parametrize(
    "form",
    [
        lambda raw, ema: {"state_dict": raw, "state_dict_ema": ema},
        lambda raw, ema: {"model": raw, "model_ema": under("module.", ema) | {"n_averaged": torch.tensor(5)}},
        lambda raw, ema: {"state_dict": under("model.", raw) | under("ema.module.", ema)},
        lambda raw, ema: raw | under("ema_model.", ema),
    ],
)
def test_ema_is_preferred_and_said(tmp_path, state, form):
    loaded = load(tmp_path, form(state, other(state)))
    assert_holds(loaded, other(state))
    assert "EMA" in " ".join(loaded.notices)
    assert_holds(load(tmp_path, form(state, other(state)), ema=False), state)


def test_two_equal_claims_need_a_choice(tmp_path, state):
    content = {"student": state, "teacher": other(state)}
    with pytest.raises(InputError, match=r"student, teacher.*--checkpoint-key"):
        load(tmp_path, content)
    assert_holds(load(tmp_path, content, checkpoint_key="teacher"), other(state))


def test_class_and_channel_counts_are_inferred_and_said(tmp_path):
    state = SAMPLES["tiny_resnet"](num_classes=5, in_chans=1).state_dict()
    loaded = load(tmp_path, state)
    assert_holds(loaded, state)
    assert loaded.example[0].shape[1] == 1
    assert "num_classes=5" in " ".join(loaded.notices) and "in_chans=1" in " ".join(loaded.notices)


def test_a_torchvision_stem_that_was_replaced(tmp_path):
    model = torchvision.models.squeezenet1_1(num_classes=3)
    model.features[0] = torch.nn.Conv2d(4, 64, 3, 2)
    assert_holds(load(tmp_path, model.state_dict(), model="torchvision:squeezenet1_1"), model.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "fc.bias"}, r"1 missing \(fc.bias\)"),
        (lambda s: s | {"layer1.1.conv1.weight": torch.ones(1)}, "1 unexpected"),
        (lambda s: s | {"layer1.0.conv1.weight": torch.ones(1)}, "of another shape"),
        (lambda s: s | {"fc.bias": s["fc.bias"] * torch.nan}, "NaN in fc.bias"),
        (lambda s: {"model": s, "ema": {k: v for k, v in s.items() if "running" not in k}}, "missing.*--no-ema"),
        (lambda s: {"encoder.weight": torch.ones(1)}, "another architecture"),
        (lambda s: {"epoch": 3}, "no named tensors"),
        (lambda s: argparse.Namespace(weights=s), "pickled argparse.*state_dict"),
        (lambda s: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (lambda s: b"", "empty"),
        (lambda s: b"just some text", "not a checkpoint"),
    ],
)
def test_a_model_is_never_partly_loaded(tmp_path, state, damage, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, damage(state))


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_a_truncated_file(tmp_path, state, name):
    load(tmp_path, dict(state), name)
    with pytest.raises(InputError, match="truncated"):
        load(tmp_path, (tmp_path / name).read_bytes()[:-2000], name)


def test_a_checkpoint_cannot_run_code(tmp_path, state):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="could run code"):
        load(tmp_path, {"state_dict": state, "extra": Trap()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "form",
    [
        lambda raw, ema: {"model": raw, "ema": {"shadow_params": list(ema.values())}},
        lambda raw, ema: {"state_dict": raw | {f"ema_{key.replace('.', '_')}": value for key, value in ema.items()}},
        lambda raw, ema: {"ema": under("online_model.", raw) | under("ema_model.", raw | ema)},
        lambda raw, ema: {"model": raw, "modelEMA": raw | ema, "torch": torch.__version__},
    ],
)
def test_ema_as_other_libraries_keep_it(tmp_path, state, form):
    ema = {name: state[name] + 1 for name, _ in SAMPLES["tiny_resnet"]().named_parameters()}
    assert_holds(load(tmp_path, form(dict(state), ema)), state | ema)
    assert_holds(load(tmp_path, form(dict(state), ema), ema=False), state)


def test_a_classifiers_checkpoint_serves_its_feature_extractor(tmp_path):
    state = load_model("test_convnext", random_weights=True, arguments={"num_classes": 3}).module.state_dict()
    loaded = load(tmp_path, state, model="test_convnext", arguments={"features_only": True})
    assert torch.equal(loaded.module.stages_1.blocks[0].gamma, state["stages.1.blocks.0.gamma"])


def test_a_model_that_demands_its_layers_versions(tmp_path):
    state = torchvision.models.mnasnet0_5().state_dict()
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    loaded = load_model("torchvision:mnasnet0_5", checkpoint=tmp_path / "weights.safetensors")
    assert all(torch.equal(tensor, state[name]) for name, tensor in loaded.module.state_dict().items())


class Settings:
    """As a training script's own class, whose loading would leave a trace."""

    loaded = False

    def __init__(self):
        self.rate, self.history = 0.1, collections.deque([1.0])

    def __setstate__(self, state):
        Settings.loaded = True


class Table(dict):
    pass


class Rows(list):
    pass


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=["zip", "protocol", "old"]
)
def test_objects_beside_the_weights_are_passed_over_and_never_built(tmp_path, state, options):
    settings = Table(run=Settings(), rows=Rows([1, 2]), by={http.HTTPStatus.OK: {3}}, act=torch.nn.functional.relu)
    settings["itself"] = settings
    weights = Table(state) | {"fc.weight": torch.nn.Parameter(state["fc.weight"])}
    torch.save({"config": settings, "model": Table(weights), "curve": np.arange(3.0)}, tmp_path / "a.pt", **options)
    loaded = load_model(NAME, checkpoint=tmp_path / "a.pt")
    assert_holds(loaded, state)
    assert not Settings.loaded and not loaded.notices


def test_a_function_that_a_checkpoint_names_is_not_called(tmp_path, state):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert_holds(load(tmp_path, {"state_dict": state, "extra": Trap()}), state)
    assert not (tmp_path / "ran").exists()


def test_no_tensor_is_passed_over_in_silence(tmp_path, state):
    beside = {"ema": argparse.Namespace(copy=state), "temperature": torch.tensor(2.0), "best_acc": torch.tensor(0.7)}
    loaded = load(tmp_path, {"state_dict": state, "optimizer": OPTIMIZER, **beside})
    assert_holds(loaded, state)
    assert "'ema' (argparse." in loaded.notices[0] and loaded.notices[1].endswith("not used: temperature.")


@pytest.mark.parametrize(("suffix", "save"), [("safetensors", safetensors.torch.save_file), ("bin", torch.save)])
def test_shards(tmp_path, state, suffix, save):
    shards = {key: f"model-0000{1 + n % 2}-of-00002.{suffix}" for n, key in enumerate(state)}
    for shard in set(shards.values()):
        save({key: x for key, x in state.items() if shards[key] == shard}, tmp_path / shard)
    index = tmp_path / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": shards}, indent=4))
    assert_holds(load_model(NAME, checkpoint=index), state)
    assert_holds(load_model(NAME, checkpoint=tmp_path), state)
    with pytest.raises(InputError, match=r"one shard.*index.json"):
        load_model(NAME, checkpoint=tmp_path / shard)
    (tmp_path / shard).unlink()
    with pytest.raises(InputError, match=f"{shard}, which is not beside it"):
        load_model(NAME, checkpoint=index)
    with pytest.raises(InputError, match="weight_map"):
        load(tmp_path, b'{"model_type": "resnet"}', "config.json")


def test_a_checkpoint_whose_name_is_not_utf_8(tmp_path, state):
    loaded = load(tmp_path, safetensors.torch.save(dict(state)), os.fsdecode(b"caf\xe9.safetensors"))
    assert_holds(loaded, state)
    assert loaded.weights == r"checkpoint caf\xe9.safetensors"


def mmcv(usual, parked):
    buffers = {f"ema_{key.replace('.', '_')}": value for key, value in parked.items()}
    return {"meta": {"mmcv_version": "1.7.0"}, "state_dict": usual | buffers}


@pytest.mark.parametrize(
    ("name", "form", "words"),
    [
        ("epoch_3.pth", lambda raw, ema: mmcv(ema, raw), "taken as swapped"),
        ("iter_300.pth", lambda raw, ema: mmcv(raw, ema), "taken as not swapped"),
        (
            "iter_300.pth",
            lambda raw, ema: {"state_dict": ema, "ema_state_dict": {"steps": torch.tensor(3)} | under("module.", raw)},
            "mmengine swaps",
        ),
    ],
)
def test_openmmlab_swaps_the_two_sets(tmp_path, state, name, form, words):
    for ema, wanted in ((True, other(state)), (False, state)):
        loaded = load(tmp_path, form(dict(state), other(state)), name, ema=ema)
        assert_holds(loaded, wanted)
        assert words in loaded.notices[-1] and "--no-ema" in loaded.notices[-1]


LORA = """
import torch

class Adapted(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.delta, self.merged = torch.nn.Parameter(torch.randn(3, 4)), False

    def train(self, mode=True):  # it returns nothing, as in loralib
        super().train(mode)
        if mode == self.merged:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)

def training():
    return torch.nn.Sequential(Adapted())

def evaluating():
    return training().eval()
"""


@pytest.mark.parametrize(("factory", "mode"), [("training", "training"), ("evaluating", "eval")])
def test_adapters_are_merged_exactly_once(tmp_path, cli, factory, mode):
    (tmp_path / "lora.py").write_text(LORA)
    factories = runpy.run_path(str(tmp_path / "lora.py"))
    model, x = factories[factory](), torch.randn(2, 4)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    report = cli(f"convert lora.py:{factory} --checkpoint a.pt --input-shape 2,4 --format torchscript -o out --json")
    assert f"saved in {mode} mode" in " ".join(json.loads(report.stdout)["notices"])
    for architecture in (f"lora.py:{factory}", factories["training"], factories["training"]()):
        torch.testing.assert_close(normopt.load("out", architecture)(x), model(x))

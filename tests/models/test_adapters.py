"""LoRA adapters in peft's layout. The reference runs each adapter beside its layer, and merges nothing."""

import copy
import json
import math
import runpy

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from toys import images

import normopt
from normopt import InputError
from normopt.conversion.options import Options
from normopt.conversion.pipeline import convert_loaded
from normopt.models.loading import load_model
from normopt.models.seeding import seed_weights

NET = """
import timm
from torch import nn

def build(conv="Conv2d", groups=1):
    first = getattr(nn, conv, None) or getattr(timm.layers, conv)
    body = first(3, 6, 3, 2, 1, groups=groups), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(6, 6), nn.Linear(6, 2))
"""
PEFT = "base_model.model."
X = images(size=16)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)


def load(checkpoint=None, model="net.py:build", **options):
    return load_model(model, checkpoint=checkpoint, input_shapes=[X.shape], **options)


def adapt(model, scales, dora=False):
    """Hooks an adapter onto each of these layers, and returns its tensors. `scales` has each one's rank and scale."""
    tensors = {}
    for name, (rank, scale) in scales.items():
        weight = (layer := model.get_submodule(name)).weight
        down, up = torch.randn(rank, *weight.shape[1:]), torch.randn(len(weight), rank, *[1] * (weight.dim() - 2))
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        gain = torch.ones(len(weight))
        if dora:
            tensors[f"{name}.lora_magnitude_vector"] = magnitude = torch.rand(len(weight)) + 1
            gain = magnitude / (weight.flatten(1) + scale * up.flatten(1) @ down.flatten(1)).norm(dim=1)

        def hook(layer, inputs, y, down=down, up=up, scale=scale, gain=gain):
            bias = torch.zeros(len(up)) if layer.bias is None else layer.bias
            if down.dim() == 2:
                return (y - bias + scale * F.linear(F.linear(*inputs, down), up)) * gain + bias
            side = F.conv2d(F.conv2d(*inputs, down, None, layer.stride, layer.padding), up)
            return (y - bias[:, None, None] + scale * side) * gain[:, None, None] + bias[:, None, None]

        layer.register_forward_hook(hook)
    return tensors


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | config))
    if tensors:
        safetensors.torch.save_file(
            {PEFT + k: x.detach() for k, x in tensors.items()}, folder / "adapter_model.safetensors"
        )
    return folder


def assert_same(loaded, model):
    torch.testing.assert_close(loaded.module(X), model(X), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({}, {"0": (2, 3), "3": (2, 3)}),
        ({"use_rslora": True}, {"3": (2, 6 / math.sqrt(2))}),
        ({"rank_pattern": {"0": 3}, "alpha_pattern": {"3": 1}}, {"0": (3, 2), "3": (2, 0.5)}),
        ({"use_dora": True}, {"0": (2, 3), "3": (2, 3)}),
    ],
)
def test_a_folder_is_merged_into_the_factorys_weights(tmp_path, config, scales):
    model = load().module
    tensors = adapt(model, scales, "use_dora" in config) | {"4.weight": model[4].weight.data.normal_()}
    assert_same(load(write(tmp_path / "lora", tensors, **config)), model)


def test_pissa_takes_its_part_out_of_the_base(tmp_path):
    model = load().module
    u, s, vh = torch.linalg.svd(model[3].weight.data)
    model[3].weight.data = u[:, 2:] * s[2:] @ vh[2:]
    assert_same(load(write(tmp_path / "lora", adapt(model, {"3": (2, 3)}), init_lora_weights="pissa")), model)


def as_wrapped(state, adapter):
    """The state_dict of peft's own model."""
    state = {k.replace("3.", "3.base_layer.").replace("4.", "4.modules_to_save.default."): x for k, x in state.items()}
    state |= {"4.original_module.weight": torch.ones(2, 6), "4.original_module.bias": torch.ones(2)}
    return {
        PEFT + k: x
        for k, x in (state | {k.replace(".weight", ".default.weight"): x for k, x in adapter.items()}).items()
    }


@pytest.mark.parametrize(
    "form",
    [as_wrapped, lambda state, adapter: state | adapter, lambda state, adapter: {"state_dict": state, "lora": adapter}],
)
def test_an_adapter_in_the_checkpoint_is_merged_if_its_scale_is_known(tmp_path, form):
    model = runpy.run_path("net.py")["build"]()
    torch.save(form(model.state_dict(), adapt(model, {"3": (2, 3)})), "last.pt")
    with pytest.raises(InputError, match=r"not its scale.*adapter_config"):
        load("last.pt")
    write(tmp_path, {})
    assert_same(load("last.pt"), model)


def test_an_adapter_beside_a_checkpoint(tmp_path):
    model = runpy.run_path("net.py")["build"]()
    folder = write(tmp_path / "run", adapt(model, {"3": (2, 3)}))
    torch.save(model.state_dict(), folder / "merged.pt")
    for path in (folder, folder / "merged.pt"):
        with pytest.raises(InputError, match="may or may not have it merged"):
            load(path)
    (folder / "merged.pt").rename(folder / "pytorch_model.bin")
    assert_same(load(folder), model)
    assert_same(load(folder / "pytorch_model.bin"), model)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"peft_type": "LOHA"}, {}, "LOHA.*merge_and_unload"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication"),
        ({"init_lora_weights": "corda"}, {}, "changed its base"),
        ({"use_dora": True}, {}, "incomplete"),
        ({}, {"conv": "StdConv2d"}, "StdConv2d that computes"),
        ({}, {"groups": 3}, "grouped"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, config, arguments, message):
    folder = write(tmp_path / "lora", adapt(load().module, {"0": (2, 3)}), **config)
    with pytest.raises(InputError, match=message):
        load(folder, arguments=arguments)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"lora": {"lora_unet_3.lora_down.weight": torch.ones(2, 6)}}, "not clear how"),
        ({"model.3.lora_A": torch.ones(2, 6), "model.3.lora_B": torch.ones(6, 2)}, "not peft's LoRA"),
        (
            {f"model.3.lora_{part}.{name}.weight": torch.ones(6, 6) for part in "AB" for name in "ab"},
            "several adapters",
        ),
    ],
)
def test_other_adapters_are_not_dropped(tmp_path, extra, message):
    torch.save({"model": load().module.state_dict()} | extra, write(tmp_path, {}) / "last.pt")
    with pytest.raises(InputError, match=message):
        load("last.pt")


def test_a_models_own_lora_layers_are_loaded_as_they_are(tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch import nn\ndef build():\n"
        "    return nn.ModuleDict({'side': nn.ModuleDict({'lora_A': nn.Linear(2, 1), 'lora_B': nn.Linear(1, 2)})})"
    )
    torch.save(state := runpy.run_path("own.py")["build"]().state_dict(), "own.pt")
    torch.testing.assert_close(load("own.pt", "own.py:build").module.state_dict(), state)


def test_an_adapter_needs_a_trained_base(tmp_path):
    folder = write(tmp_path / "lora", adapt(load(model="sample:tiny_resnet").module, {"fc": (2, 3)}))
    with pytest.raises(InputError, match="no published weights"):
        load(folder, "sample:tiny_resnet")


def test_an_adapter_with_a_new_head_in_a_timm_folder(tmp_path):
    seed_weights(model := timm.create_model("test_resnet").eval(), (X,))
    timm.models._hub.save_for_hf(model, tmp_path / "base", safe_serialization=True)
    model.reset_classifier(3)
    write(tmp_path / "base", adapt(model, {"layer1.0.conv1": (2, 3)}) | model.fc.state_dict(prefix="fc."))
    assert_same(load(None, "local-dir:base"), model)


def test_a_hugging_face_model_and_its_adapter(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=1, num_labels=5, **sizes))
    body = copy.deepcopy(model.vit)
    body.config.num_labels = 2
    body.save_pretrained("base")
    query = next(name for name, _ in model.eval().named_modules() if name.endswith(("q_proj", "query")))
    earlier = "vit.encoder.layer.0.attention.attention.query"  # as transformers 4 named it
    tensors = {key.replace(query, earlier): x for key, x in adapt(model, {query: (2, 3)}).items()}
    tensors |= model.classifier.state_dict(prefix="classifier.")
    config = {"base_model_name_or_path": "base", "auto_mapping": {"base_model_class": "ViTForImageClassification"}}
    write(tmp_path / "lora", tensors, **config)
    for spec, checkpoint in (("lora", None), ("transformers:lora", None), ("transformers:base", "lora")):
        assert_same(load(checkpoint, spec), model)
    write(tmp_path / "base", tensors, **config)
    loaded = load(None, "transformers:base")
    assert_same(loaded, model)
    convert_loaded(loaded, Options(recipe="fold-bn", tune=False)).save("out", formats=[])
    torch.testing.assert_close(normopt.load("out")(X), model(X), rtol=1e-4, atol=1e-4)

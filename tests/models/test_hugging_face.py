import json
import shutil
import socket

import pytest
import safetensors.torch
import torch
from PIL import Image
from skimage import data as photographs
from toys import images

import normopt
from normopt import InputError
from normopt.gate.zoo import read_zoo
from normopt.models import sources
from normopt.models.data import UserInputs
from normopt.models.input_shapes import parse_shape
from normopt.models.loading import adopt, load_model
from normopt.models.seeding import seed_weights

transformers = pytest.importorskip("transformers")

LABELS = ["cat", "dog", "<bird>"]
PHOTO = Image.fromarray(photographs.astronaut()[:200:2, 100:400:2])
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "id2label": dict(enumerate(LABELS))}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "image_size": 32}


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    asked = []

    def refuse(*args, **kwargs):
        asked.append(args)
        raise OSError("a test must not use the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not asked


def saved(folder, model, processor=None):
    seed_weights(model.eval(), (images(size=32),))
    model.save_pretrained(folder)
    if processor is not None:
        processor.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**RESNET))
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8, image_std=[0.2, 0.3, 0.4])
    return saved(tmp_path_factory.mktemp("resnet"), model, processor)


@pytest.fixture(scope="module")
def bundle(resnet, tmp_path_factory):
    result = normopt.convert(resnet[0], images(size=32), recipe="fold-bn", tune=False)
    return result.save(tmp_path_factory.mktemp("bundle") / "out", [])


def edited(folder, copy, file, change):
    shutil.copytree(folder, copy)
    table = json.loads((copy / file).read_text())
    change(table)
    (copy / file).write_text(json.dumps(table))
    return copy


def assert_same(module, model):
    x = images(size=32)
    torch.testing.assert_close(module(x)[0], model(x)[0], rtol=1e-4, atol=1e-4)


def test_a_folder_converts_and_its_bundle_stands_alone(resnet, cli, tmp_path):
    shutil.copytree(resnet[1], tmp_path / "private-name")
    PHOTO.save(tmp_path / "a.png")
    assert "transformers:private-name" in cli("inspect private-name", 2).output
    report = json.loads(cli("convert transformers:private-name --inputs a.png --format pt2 -o out --json").stdout)
    assert report["source"] == "transformers" and report["input_shapes"] == [[2, 3, 32, 32]]
    assert [row["top1_agreement"] for row in report["inputs"]] == [1, 1]
    assert_same(normopt.load("out", "transformers:private-name"), resnet[0])
    shutil.rmtree(tmp_path / "private-name")
    assert_same(normopt.load("out"), resnet[0])
    assert "private-name" not in str(json.loads((tmp_path / "out/manifest.json").read_text())["source"])


def test_a_model_from_python_is_recognised(resnet, bundle):
    assert_same(normopt.load(bundle), resnet[0])
    loaded = adopt(type(resnet[0]).from_pretrained(resnet[1]), (images(size=32),))
    assert loaded.labels == LABELS and loaded.preprocessing.std == (0.2, 0.3, 0.4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("ViT", {"size": {"height": 32, "width": 48}}),
        ("ViT", {"size": {"height": 32, "width": 32}, "do_normalize": False}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("DeiT", {"size": {"height": 40, "width": 40}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_photos_are_preprocessed_as_the_models_own_processor_does(resnet, tmp_path, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    shutil.copytree(resnet[1], tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    PHOTO.save(tmp_path / "a.png")
    loaded = load_model(f"transformers:{tmp_path / 'model'}")
    [(_, (x,))] = UserInputs(tmp_path / "a.png", loaded.example, loaded.preprocessing).batches(1, False)
    torch.testing.assert_close(x, processor(PHOTO, return_tensors="pt")["pixel_values"], rtol=0, atol=0)
    assert loaded.labels == LABELS and not loaded.notices


@pytest.mark.parametrize("kind", ["ForImageClassification", "Model"])
def test_only_a_head_has_labels(kind):
    """SigLIP's `base_model` is the model itself, also under a head."""
    config = transformers.SiglipConfig(vision_config=VIT, text_config=VIT, id2label=dict(enumerate(LABELS)))
    model = getattr(transformers, f"Siglip{kind}")(config)
    assert adopt(model, (images(size=32),)).labels == (None if kind == "Model" else LABELS)


def test_a_config_alone_serves_seeded_weights_and_checkpoints(tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, num_labels=5))
    saved(tmp_path / "tuned", model)
    torch.save({"state_dict": {f"net.{key}": x for key, x in model.state_dict().items()}}, tmp_path / "last.ckpt")
    config = transformers.ViTConfig(**VIT, id2label=dict(enumerate(LABELS)), architectures=[type(model).__name__])
    config.save_pretrained(tmp_path / "base")
    spec = f"transformers:{tmp_path / 'base'}"
    seeded = load_model(spec, random_weights=True)
    assert seeded.example[0].shape == (2, 3, 32, 32) and seeded.preprocessing is None and seeded.labels == LABELS
    for checkpoint in ("last.ckpt", "tuned/model.safetensors"):  # save_pretrained writes other keys
        loaded = load_model(spec, checkpoint=tmp_path / checkpoint)
        assert_same(loaded.module, model)
        assert "num_labels=5" in loaded.notices[0] and loaded.labels is None
    state = safetensors.torch.load_file(tmp_path / "tuned/model.safetensors")
    torch.save({key: x for key, x in state.items() if "cls_token" not in key}, tmp_path / "part.pt")
    with pytest.raises(InputError, match=r"1 missing.*cls_token"):
        load_model(spec, checkpoint=tmp_path / "part.pt")
    with pytest.raises(InputError, match=r"could not be loaded.*--random-weights"):
        load_model(spec)


def test_a_detector_with_a_timm_backbone_and_a_mask(tmp_path):
    sizes = {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 16))}
    config = transformers.DetrConfig(backbone="test_resnet", d_model=32, num_queries=3, **sizes)
    model, folder = saved(tmp_path / "detr", transformers.DetrForObjectDetection(config))
    shapes = [parse_shape(text) for text in ("pixel_values=2,3,64,64", "pixel_mask=2,64,64:int64")]
    loaded = load_model(f"transformers:{folder}", checkpoint=folder, input_shapes=shapes)
    assert_same(loaded.module, model)
    twin = sources.build(loaded.source)
    assert twin.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_labels": 7}, "random, such as classifier"),
        ({"hiden_act": "gelu"}, "Did you mean 'hidden_act'"),
        ({"attn_implementation": "someone/kernels"}, "not allowed"),
        ({"architectures": "pipeline"}, "no model class"),
    ],
)
def test_errors(resnet, arguments, message):
    with pytest.raises(InputError, match=message):
        load_model(f"transformers:{resnet[1]}", arguments=arguments)


def test_a_folders_own_code_is_never_run(resnet, tmp_path):
    code = {"auto_map": dict.fromkeys(("AutoConfig", "AutoModel", "AutoImageProcessor"), "own.Thing")}
    known = edited(resnet[1], tmp_path / "known", "config.json", lambda table: table.update(code))
    foreign = edited(resnet[1], tmp_path / "foreign", "config.json", lambda table: table.update(code, model_type="own"))
    for folder in (known, foreign):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "was not run" in load_model(f"transformers:{known}").notices[0]
    with pytest.raises(InputError, match="never runs"):
        load_model(f"transformers:{foreign}")
    assert not (tmp_path / "ran").exists()


def source(name, **arguments):
    return lambda table: table["source"].update(name=name, arguments=arguments)


def call(table):
    table["probes"]["example"]["inputs"]["tuple"].append({"named": ["save_pretrained", {"dict": {"variant": "a"}}]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (source("transformers:someone/model"), "not a plain architecture"),
        (source("pipeline", model_type="resnet"), "no model class"),
        (source("DetrModel", model_type="detr", backbone="hf-hub:someone/model"), "not allowed"),
        (source("DetrModel", model_type="detr", backbone="someone/model", use_timm_backbone=False), "(?i)offline"),
        (source("TimmWrapperModel", model_type="timm_wrapper", model_args={"checkpoint_path": "a"}), "not allowed"),
        (call, "save_pretrained"),
    ],
)
def test_a_manifest_cannot_make_a_download_or_run_code(bundle, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        normopt.load(edited(bundle, tmp_path / "out", "manifest.json", change))


def test_a_manifest_cannot_name_kernels_to_fetch(resnet, bundle, tmp_path):
    def change(table):
        table["source"]["arguments"] |= {"attn_implementation": "someone/kernels", "auto_map": {"AutoModel": "a--b.C"}}

    module = normopt.load(edited(bundle, tmp_path / "out", "manifest.json", change))
    assert module.config._attn_implementation == "eager" and not hasattr(module.config, "auto_map")


def test_a_zoos_folders_start_at_the_zoo(resnet, tmp_path):
    shutil.copytree(resnet[1], tmp_path / "mine")
    (tmp_path / "zoo.toml").write_text('[[model]]\nname = ["transformers:mine", "transformers:microsoft/resnet-50"]')
    models = [entry.model for entry in read_zoo(tmp_path / "zoo.toml").entries]
    assert models == [f"transformers:{tmp_path / 'mine'}", "transformers:microsoft/resnet-50"]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_part_with_no_weights_is_left_out_if_the_call_does_without_it(tmp_path, checkpoint):
    model = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False)
    _, folder = saved(tmp_path / "vit", model)
    loaded = load_model(f"transformers:{folder}", checkpoint=folder if checkpoint else None)
    x = images(size=32)
    torch.testing.assert_close(dict(loaded.module(x)), dict(model(x)))
    assert "so is the output pooler_output" in loaded.notices[-1]
    assert sources.build(loaded.source).pooler is None


@pytest.mark.parametrize("lost", ["layernorm.", "layernorm.bias"])
def test_a_part_with_no_weights_is_refused_if_an_output_depends_on_it(tmp_path, lost):
    _, folder = saved(tmp_path / "vit", transformers.ViTModel(transformers.ViTConfig(**VIT)))
    state = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(
        {k: x for k, x in state.items() if not k.startswith(lost)}, folder / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"random, such as layernorm\.bias"):
        load_model(f"transformers:{folder}")

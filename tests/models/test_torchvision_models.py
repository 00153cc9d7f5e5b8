import pytest
import torch
import torchvision
from torchvision.ops import FrozenBatchNorm2d

from normopt.models import checkpoint_files, sources, torchvision_models
from normopt.models.loading import load_model
from normopt.models.restoring import restore


def restored(tmp_path, name, model, **given):
    torch.save(model.state_dict(), tmp_path / "tuned.pt")
    source = sources.parse(f"torchvision:{name}").with_arguments(given)
    found = restore(source, checkpoint_files.read(tmp_path / "tuned.pt"), None, True, given)
    return found.model, found.source, " ".join(found.notices)


def test_a_weights_version_brings_its_weights_and_its_preprocessing(monkeypatch):
    state, urls = torchvision.models.mobilenet_v2().state_dict(), []
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", lambda url, **_: urls.append(url) or state)
    first, default = (load_model(f"torchvision:mobilenet_v2{version}") for version in (".imagenet1k_v1", ""))
    versions = torchvision.models.MobileNet_V2_Weights
    assert urls == [versions.IMAGENET1K_V1.url, versions.IMAGENET1K_V2.url]
    assert [int(224 / loaded.preprocessing.crop_pct) for loaded in (first, default)] == [256, 232]
    assert type(sources.build(first.source)) is type(first.module) and len(urls) == 2


def test_googlenet_is_built_as_its_published_weights_were(tmp_path):
    model = torchvision.models.googlenet(aux_logits=False, init_weights=False)
    built, _, notices = restored(tmp_path, "googlenet", model)
    assert built.transform_input and built.aux1 is None and "transform_input=false" in notices
    built, _, notices = restored(tmp_path, "googlenet", model, transform_input=False)
    assert not built.transform_input and not notices


def test_an_inception_whose_fc_alone_was_replaced(tmp_path):
    model = torchvision.models.inception_v3(init_weights=False)
    model.fc = torch.nn.Linear(2048, 3)
    built, _, notices = restored(tmp_path, "inception_v3.IMAGENET1K_V1", model)
    assert built.transform_input and torch.equal(built.fc.weight, model.fc.weight)
    assert "auxiliary" in notices and "transform_input" not in notices


def test_a_fine_tuned_detector_keeps_its_eps_and_its_classes(tmp_path):
    name = "retinanet_resnet50_fpn"
    model = torchvision_models.build(name, False, num_classes=3, frozen_eps=0)
    built, source, notices = restored(tmp_path, name, model)
    assert {m.eps for m in built.modules() if isinstance(m, FrozenBatchNorm2d)} == {0}
    assert source.arguments == {"num_classes": 3, "frozen_eps": 0} and "frozen_eps=1e-5" in notices
    assert torchvision_models.arguments_of(built) == {"frozen_eps": 0}


@pytest.mark.parametrize(
    ("name", "keys", "given", "arguments"),
    [
        ("maskrcnn_resnet50_fpn", ["running_var", "num_batches_tracked"], {}, {}),
        ("maskrcnn_resnet50_fpn", ["running_var"], {"frozen_eps": 1e-5}, {}),
        ("maskrcnn_resnet50_fpn.COCO_V1", ["running_var"], {}, {"frozen_eps": 0}),
        ("keypointrcnn_resnet50_fpn.COCO_LEGACY", ["running_var"], {}, {"frozen_eps": 1e-5}),
        ("fcos_resnet50_fpn", ["running_var"], {}, {"frozen_eps": 1e-5}),
    ],
)
def test_an_eps_that_is_not_in_doubt_gets_no_notice(name, keys, given, arguments):
    state = {f"backbone.body.bn1.{key}": torch.ones(1) for key in keys}
    assert torchvision_models.as_trained(name, None, state, given) == (arguments, [])

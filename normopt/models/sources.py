"""Name an architecture, and build it."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
import torchvision
from torch import nn

from normopt.errors import InputError, NormoptError, choose, summary, unknown
from normopt.graph.modules import duplicate, seeded
from normopt.sample_models import SAMPLES

# Constructor arguments that read files or download. A bundle's manifest must not be able to pass them.
_RESERVED = ("pretrained", "checkpoint_path", "cache_dir", "weights")
KINDS = ("timm", "torchvision", "sample", "code")


@dataclass(frozen=True)
class Source:
    """All that is needed to build an architecture again. Only a `code` source runs anything of the user's."""

    kind: str  # one of KINDS
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    def with_arguments(self, arguments: dict[str, Any]) -> "Source":
        return replace(self, arguments=self.arguments | arguments)


def parse(spec: str) -> Source:
    """The source that a MODEL argument names."""
    prefix, _, rest = spec.strip().partition(":")
    prefix = prefix.lower() if rest else ""
    if prefix == "torchvision":
        return Source("torchvision", choose("torchvision model", rest, torchvision.models.list_models()))
    if prefix == "sample":
        return Source("sample", choose("sample model", rest, SAMPLES))
    if prefix in ("hf-hub", "hf_hub", "local-dir"):
        return Source("timm", f"{prefix}:{rest}")
    if prefix and prefix != "timm":
        return Source("code", spec)
    if spec.endswith(".py"):
        raise InputError(f"Name the function that builds the model, as in {spec}:build_model.")
    if Path(spec).is_file():
        raise InputError(f"{spec} is a file, not an architecture. Try: normopt convert resnet50 --checkpoint {spec}")
    name = (rest or spec).strip().lower()
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        if name in torchvision.models.list_models():
            raise InputError(f"timm has no model '{name}'. Did you mean 'torchvision:{name}'?")
        raise unknown("model", architecture, timm.list_models())
    if tag and name not in (tagged := timm.list_models(f"{architecture}.*", include_tags=True)):
        raise unknown("model", name, tagged or [architecture])
    return Source("timm", name)


def build(source: Source, published: bool = False) -> nn.Module:
    """The architecture, in eval mode. Its weights are the published ones, or else its constructor's."""
    reserved = [key for key in source.arguments if key.startswith(_RESERVED)]
    if reserved and source.kind != "code":
        raise InputError(f"The model argument '{reserved[0]}' is not allowed. Use --checkpoint or --random-weights.")
    try:
        with seeded():
            model = _constructor(source, published)(**source.arguments)
    except NormoptError:
        raise
    except (Exception, SystemExit) as error:
        if published:
            build(source)  # if the arguments are at fault, this says so
            raise InputError(
                f"The published weights of {source.name} could not be loaded ({summary(error)}). "
                "Check the network, or pass --checkpoint FILE or --random-weights."
            ) from error
        raise InputError(f"{source.name} could not be built: {summary(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{source.name} must return a torch.nn.Module, not {type(model).__name__}.")
    return model.eval()


def _constructor(source: Source, published: bool) -> Callable[..., Any]:
    if source.kind == "timm":
        return lambda **arguments: timm.create_model(source.name, pretrained=published, **arguments)
    if source.kind == "torchvision":
        return lambda **arguments: _build_torchvision(source.name, published, **arguments)
    if source.kind == "sample":
        return SAMPLES[choose("sample model", source.name, SAMPLES)]
    factory = _import_factory(source.name)
    return (lambda: duplicate(factory)) if isinstance(factory, nn.Module) else factory


def _build_torchvision(name: str, published: bool, in_chans: int | None = None, **arguments: Any) -> nn.Module:
    builder = torchvision.models.get_model_builder(name)
    if not published and builder.__module__.split(".")[2] in ("detection", "segmentation"):
        arguments["weights_backbone"] = None  # otherwise the backbone is downloaded
    if not published and name in ("googlenet", "inception_v3"):
        arguments.setdefault("init_weights", False)
    model = builder(weights="DEFAULT" if published else None, **arguments)
    if in_chans is not None:  # torchvision has no such argument; people replace the first convolution
        stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
        stem.in_channels = in_chans
        stem.weight = nn.Parameter(stem.weight.new_empty(stem.out_channels, in_chans, *stem.kernel_size))
        stem.reset_parameters()
    return model


def _import_factory(spec: str) -> Any:
    location, _, attribute = spec.rpartition(":")
    try:
        module = _import_file(Path(location).expanduser()) if location.endswith(".py") else _import_module(location)
    except NormoptError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{location} could not be imported: {summary(error)}") from error
    found = module
    for name in attribute.split("."):
        if not hasattr(found, name):
            own = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise unknown("factory", name, own, location)
        found = getattr(found, name)
    return found


def _import_module(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    top = name.partition(".")[0]
    if top.isidentifier() and importlib.util.find_spec(top) is None:
        raise unknown("module or prefix", top, ("torchvision", "sample", "hf-hub", "timm"))
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # as `python file.py` does, so that the file can import its neighbours
    name = f"_normopt_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def guesses(model: nn.Module) -> Iterator[Source]:
    """Library architectures that a model passed in from Python may be. Whoever uses one must check it."""
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    if not layers:
        return
    sizes = {"num_classes": getattr(model, "num_classes", len(layers[-1].weight))}
    if isinstance(layers[0], nn.Conv2d) and layers[0].in_channels != 3:
        sizes["in_chans"] = layers[0].in_channels
    home = type(model).__module__
    if home.startswith("timm."):
        architecture = getattr(model, "pretrained_cfg", {}).get("architecture")
        if architecture and home.endswith("_features"):
            yield Source("timm", architecture, {"features_only": True})
        elif architecture:
            yield Source("timm", architecture, sizes)
        else:
            yield from (Source("sample", name, sizes) for name in SAMPLES)
    elif home.startswith("torchvision."):
        count = sum(parameter.numel() for parameter in model.parameters())
        family = {
            name: abs(torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"] - count)
            for name in torchvision.models.list_models()
            if torchvision.models.get_model_builder(name).__module__ == home
        }
        yield from (Source("torchvision", name, sizes) for name in sorted(family, key=family.__getitem__)[:3])

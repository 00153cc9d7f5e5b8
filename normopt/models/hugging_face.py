"""Models of the `transformers` library, which is optional. Only the library's own classes are ever built.

A stored source is the name of a class, with the whole config as its arguments. A config comes from a stranger's
repository or manifest, so it is screened, and the model is built with the Hub switched off.
"""

import contextlib
import copy
import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from normopt.errors import BackendMissing, InputError, summary, unknown
from normopt.host.extras import install_command
from normopt.models import adapters, checkpoint_files, unused

PREFIX = "transformers:"
WITHOUT = "normopt_without"  # in a stored source: the parts of the class that have no weights, and are left out
# The classes that peft's task types stand for.
_TASKS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION", "TOKEN_CLS": "TOKEN_CLASSIFICATION", "QUESTION_ANS": "QUESTION_ANSWERING",
    "CAUSAL_LM": "CAUSAL_LM", "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
}  # fmt: skip
# Keys that name code to fetch, or the place where the model came from.
_DROPPED = ("auto_map", "custom_pipelines", "kernel_config", "fusion_config", "_name_or_path", "name_or_path", "__")
_TIMM_NAMES, _TIMM_ARGUMENTS = ("backbone", "architecture"), ("model_args", "backbone_kwargs")
_OWN_CODE = "normopt never runs a repository's code. If you trust it, build the model in a file.py:factory of your own."


def missing() -> str | None:
    if importlib.util.find_spec("transformers") is None:
        return f"transformers is not installed. Run: {install_command('transformers')}"
    return None


def library() -> Any:
    if cause := missing():
        raise BackendMissing(f"Cannot build a Hugging Face model: {cause}")
    import transformers

    return transformers


def is_model(model: nn.Module) -> bool:
    """Whether it is one of the library's models, or of a subclass. This imports nothing."""
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__)


def location(name: str) -> str:
    """The folder or the repository that `transformers:NAME` stands for."""
    given = name.removeprefix(PREFIX)
    path = Path(given).expanduser()
    if path.is_dir():
        if not any((path / name).is_file() for name in ("config.json", adapters.CONFIG)):
            raise InputError(f"{path} has no config.json. Name a folder that save_pretrained wrote.")
        return str(path)
    if path.is_file():
        raise InputError(f"{path} is a file. Name the folder that holds config.json, as in {PREFIX}{path.parent}")
    if given.startswith((".", "~")) or path.is_absolute() or len(path.parts) > 2:
        raise InputError(f"There is no folder {path}.")
    return given


def _file_of(place: str, name: str) -> Path | None:
    if os.path.isdir(place):
        return Path(place, name) if Path(place, name).is_file() else None
    try:
        return Path(library().utils.cached_file(place, name))
    except (OSError, ValueError):  # if the repository is at fault, reading its config says so
        return None


def adapter_of(name: str) -> Path | None:
    """The file of the peft adapter that `transformers:NAME` holds, with its config beside it."""
    place = location(name)
    if not (_file_of(place, adapters.CONFIG) or (os.path.isdir(place) and checkpoint_files.adapter_in(Path(place)))):
        return None
    if file := next(filter(None, (_file_of(place, name) for name in checkpoint_files.ADAPTER_FILES)), None):
        return file
    raise InputError(
        f"{place} has an {adapters.CONFIG}, but no adapter_model.safetensors. Put the adapter's weights there; "
        "or, if they are merged into the model, remove its config."
    )


def base_of(name: str) -> str:
    """The folder or the repository with the weights that an adapter is for; or that of any other model."""
    place, adapter = location(name), adapter_of(name)
    whole = checkpoint_files.weights_in(Path(place)) if os.path.isdir(place) else True
    if adapter is None or (whole and _file_of(place, "config.json")):
        return place
    config = adapters.config_in(adapter.parent) or {}
    base, revision = config.get("base_model_name_or_path"), config.get("revision") or "main"
    if not base or not isinstance(base, str):
        raise InputError(
            f"The adapter in {place} does not name its base. Name that as MODEL, with --checkpoint {place}"
        )
    near = (folder / base for folder in (Path(), Path(place), Path(place).parent))
    try:
        found = location(next((str(path) for path in near if path.is_dir()), base))
        if revision != "main" and not os.path.isdir(found):
            cause = f"Download its revision {revision}."
        elif adapter_of(found):
            cause = "It has an adapter of its own."
        else:
            return found
    except InputError as error:
        cause = str(error)
    raise InputError(f"The adapter in {place} is for {base}. {cause} Name its base as MODEL, with --checkpoint {place}")


def home_of(name: str, file: str) -> str:
    """Where to read a config from. An adapter may have been saved with its own, or else takes its base's."""
    return location(name) if adapter_of(name) is None or _file_of(location(name), file) else base_of(name)


def _screened(table: Any) -> Any:
    if isinstance(table, list | tuple):
        return [_screened(item) for item in table]
    if not isinstance(table, dict):
        return table
    kept = {}
    for key, value in table.items():
        if key in ("id2label", "label2id"):  # these keys are data
            kept[key] = value
        elif key == "quantization_config" and value:
            raise InputError("The model is quantised. Convert the floating-point model that it was made from.")
        elif (key in _TIMM_NAMES and isinstance(value, str) and ":" in value) or (
            key in _TIMM_ARGUMENTS and any(map(reads_files, value or ()))
        ):
            raise InputError(f"The config's '{key}' would read a file or download one, which is not allowed.")
        # Any other implementation may be the name of a repository of kernels.
        elif not str(key).startswith(_DROPPED) and ("_implementation" not in str(key) or value in ("eager", "sdpa")):
            kept[key] = _screened(value)
    return kept


def reads_files(argument: str) -> bool:
    """Whether a constructor argument of timm or torchvision reads files or downloads."""
    return argument.startswith(("pretrained", "checkpoint_path", "cache_dir", "weights"))


@contextlib.contextmanager
def _without_hub() -> Iterator[None]:
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), mock.patch.dict(os.environ, USE_HUB_KERNELS="0"):
        yield


def _config(table: dict[str, Any]) -> Any:
    if (kind := table.get("model_type")) not in library().CONFIG_MAPPING:
        way = _OWN_CODE if "auto_map" in table else "Upgrade transformers, or build it in a file.py:factory."
        raise InputError(f"transformers {library().__version__} has no model type '{kind}'. {way}")
    settings = {key: value for key, value in _screened(table).items() if key != WITHOUT}
    return library().CONFIG_MAPPING[kind].from_dict(copy.deepcopy(settings))


def _model_class(name: str) -> Any:
    kind = getattr(library(), name, None)
    if not (isinstance(kind, type) and issubclass(kind, library().PreTrainedModel)):
        raise InputError(f"transformers {library().__version__} has no model class '{name}'. {_OWN_CODE}")
    return kind


def stored(config: Any) -> dict[str, Any]:
    """A config as a manifest holds it."""
    return json.loads(json.dumps(_screened(config.to_dict())))


def resolve(name: str, overrides: dict[str, Any], adapter: Path | None = None) -> tuple[str, dict[str, Any], list[str]]:
    """The class and the whole config of `transformers:NAME`, and notices. An `adapter` folder may name the class."""
    transformers, place = library(), home_of(name, "config.json")
    try:
        table, _ = transformers.PreTrainedConfig.get_config_dict(place)
        config = _config(table)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The config of {name} could not be read ({summary(error)}). Check the name and the network."
        ) from error
    if config.model_type == "timm_wrapper" and not config.architectures:
        raise InputError(
            f"{place} is a timm model. Name it as {'local-dir' if os.path.isdir(place) else 'hf-hub'}:{place}"
        )
    arguments = stored(config)
    for key in overrides:
        if key not in (valid := [*arguments, "num_labels", "attn_implementation"]):
            raise unknown("model argument", key, valid, f"The config of {name}")
        if key not in _screened(overrides):
            raise InputError(f"The model argument {key}={overrides[key]} is not allowed. Take eager or sdpa.")
    if adapter and (trained := _class_for(adapters.config_in(adapter) or {}, config)):
        arguments["architectures"] = [trained]
    arguments = with_overrides(arguments, overrides)
    notices = [f"{name} comes with code of its own, which was not run: transformers' own class is used."]
    return _named_class(arguments, config), arguments, notices * ("auto_map" in table)


def _named_class(arguments: dict[str, Any], config: Any) -> str:
    classes = arguments.get("architectures") or [library().MODEL_MAPPING[type(config)].__name__]
    return classes if isinstance(classes, str) else classes[0]


def _class_for(adapter: dict[str, Any], config: Any) -> str | None:
    """The class that an adapter was trained in, which may have another head than its base."""
    if task := _TASKS.get(adapter.get("task_type") or ""):
        kind = getattr(library(), f"MODEL_FOR_{task}_MAPPING").get(type(config), None)
    else:
        kind = getattr(library(), str((adapter.get("auto_mapping") or {}).get("base_model_class")), None)
    return kind.__name__ if getattr(kind, "config_class", None) is type(config) else None


def with_overrides(arguments: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A nested config is changed key by key. Another count of labels leaves their names unknown."""
    merged = arguments | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and "model_type" in (arguments.get(key) or ()):
            merged[key] = with_overrides(arguments[key], value)
    names = merged.get("id2label") or ()
    return (
        merged | {"id2label": None, "label2id": None} if merged.get("num_labels", len(names)) != len(names) else merged
    )


def build(class_name: str, arguments: dict[str, Any]) -> nn.Module:
    """`class_name` may also be `transformers:NAME`, but never when it comes from a manifest."""
    if class_name.startswith(PREFIX):
        without = {WITHOUT: arguments[WITHOUT]} if WITHOUT in arguments else {}
        if "model_type" in arguments and adapter_of(class_name):  # which may have another head than its base
            class_name = _named_class(arguments, _config(arguments))
        else:
            class_name, arguments, _ = resolve(class_name, {} if "model_type" in arguments else arguments)
        arguments = arguments | without
    kind = _model_class(class_name)
    with _without_hub():
        model = kind(_config(arguments)).float()
    unused.remove(model, arguments.get(WITHOUT, ()))
    return model


def _from_pretrained(class_name: str, config: Any, place: str | None, **options: Any) -> tuple[nn.Module, Any]:
    kind = _model_class(class_name)
    with (
        # Given a repository without safetensors, the library would otherwise ask the Hub to convert it.
        mock.patch.dict(os.environ, USE_HUB_KERNELS="0", DISABLE_SAFETENSORS_CONVERSION="1"),
        # It loads an adapter only where peft is installed, and then as layers that a bundle could not build again.
        mock.patch("transformers.integrations.peft.is_peft_available", return_value=False),
    ):
        return kind.from_pretrained(
            place, config=config, dtype=torch.float32, trust_remote_code=False, weights_only=True,
            output_loading_info=True, ignore_mismatched_sizes=True, **options,
        )  # fmt: skip


def published(name: str, class_name: str, arguments: dict[str, Any]) -> tuple[nn.Module, list[str], list[str]]:
    """The model with the weights of its folder or repository; the keys that they leave random; the spare ones."""
    place = base_of(name)
    try:
        model, found = _from_pretrained(class_name, _config(arguments), place)
    except Exception as error:
        _model_class(class_name)
        raise InputError(
            f"The weights of {name} could not be loaded ({summary(error)}). "
            "Check the folder or the network, or pass --checkpoint FILE or --random-weights."
        ) from error
    lacking, spare = (
        sorted(key for key in keys if not key.endswith("num_batches_tracked"))
        for keys in ([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])], found["unexpected_keys"])
    )
    return model, lacking, spare


def renaming(model: Any) -> Callable[[str], str]:
    """Gives the model's key for an earlier version's. A key whose tensor the library would also reshape is kept."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    own, changes = model.state_dict(), get_model_conversion_mapping(model)
    names = [change for change in changes if isinstance(change, WeightRenaming)]
    reshapes = [change for change in changes if isinstance(change, WeightConverter)]

    def rename(key: str) -> str:
        new, reshaped = rename_source_key(key, names, reshapes, model.base_model_prefix, own)
        return key if key in own or reshaped else new

    return rename


def renamed(state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Tensors under the model's keys. `save_pretrained` writes those of earlier versions, which the library maps."""
    if model.state_dict().keys() <= state.keys() or state.keys() <= model.state_dict().keys():
        return state
    twin, found = _from_pretrained(type(model).__name__, model.config, None, state_dict=dict(state))
    mapped = {key: tensor for key, tensor in twin.state_dict().items() if key not in found["missing_keys"]}
    mapped |= {key: torch.empty(shape, device="meta") for key, shape, _ in found["mismatched_keys"]}
    return mapped | {key: torch.empty(0) for key in found["unexpected_keys"]}

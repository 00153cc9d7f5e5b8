"""LoRA adapters as peft saves them, merged into the weights of the model that they adapt. peft is not needed."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt.errors import InputError, summary

CONFIG = "adapter_config.json"
MERGE_IT = "Merge it with peft's merge_and_unload(), and convert what that saves."
# A part of an adapter of any kind, in any library's spelling.
ANY_PART = re.compile(
    r"(^|[._])lora[._]|(^|\.)((ia3|hada|lokr|b?oft|vera|vblora|hra|fourierft|randlora)_|modules_to_save\.)", re.I
)
# Not loralib's bare `lora_A`: those layers merge themselves in eval mode, and a checkpoint does not say if they have.
_PART = re.compile(
    r"(?P<layer>.+)\.lora_(?![AB]$)(embedding_)?(?P<part>A|B|magnitude_vector)"
    r"(\.(?!weight$|bias$)(?P<name>[^.]+))?(\.weight|\.(?P<bias>bias))?"
)
_SAVED = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
# The settings that are applied here, or that only steer training. Any other that is on changes the arithmetic.
_KNOWN = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias", "lora_dropout",
    "target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
    "init_lora_weights", "loftq_config", "eva_config", "corda_config", "lora_ga_config", "megatron_core",
    "qalora_group_size", "runtime_config", "ensure_weight_tying",
}  # fmt: skip
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others also change the base's weights
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.MultiheadAttention)


def config_in(folder: Path) -> dict[str, Any] | None:
    if not (file := folder / CONFIG).is_file():
        return None
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} could not be read ({summary(error)}). Save the adapter again.") from error


def layers_in(names: Collection[str]) -> list[str]:
    """The layers that these keys adapt."""
    return list(dict.fromkeys(match["layer"] for match in map(_PART.fullmatch, names) if match))


def lacks_base(names: Collection[str]) -> bool:
    """Whether these keys have an adapter without the weights that it adapts."""
    owners = {part for name in names if not _PART.fullmatch(name) for part in name.split(".")}
    return any(layer.removesuffix(".base_layer").rpartition(".")[2] not in owners for layer in layers_in(names))


def split(state: Mapping[str, Tensor], own: Collection[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The model's tensors, with peft's `modules_to_save` in their originals' place; and the factors that it lacks."""
    factors = {name: x for name, x in state.items() if name not in own and _PART.fullmatch(name)}
    saved = [name for name in state if name not in own and _SAVED.search(name)]
    if len({match[0] for name in saved if (match := _SAVED.search(name))}) > 1:
        raise _several()
    rest = {name: x for name, x in state.items() if name not in factors and name not in saved}
    return rest | {_SAVED.sub("", name): state[name] for name in saved}, factors


def _several() -> InputError:
    return InputError(
        "The checkpoint holds several adapters, and does not record which is active. Save the one that you want with "
        "peft's save_pretrained, and pass that folder."
    )


def require_lora(config: Mapping[str, Any], path: Path) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise InputError(f"The adapter in {path} is of the kind {kind}, and only LoRA is merged here. {MERGE_IT}")
    for key in config.keys() - _KNOWN:
        if config[key]:
            raise InputError(f"The adapter in {path} uses '{key}', which is not merged here. {MERGE_IT}")


@dataclass(frozen=True)
class Adapter:
    path: Path  # where it was found
    config: Mapping[str, Any]
    factors: Mapping[str, Tensor]
    with_base: bool  # the base's weights were saved from the adapted model, so its initialisation has changed them

    def merge_into(self, model: nn.Module, rename: Callable[[str], str]) -> int:
        """Returns the number of layers. `rename` gives the model's key for one that the adapter names."""
        if not isinstance(self.config.get("lora_alpha"), int | float):
            raise InputError(
                f"{self.path} holds a LoRA adapter, but not its scale. Put peft's {CONFIG} beside it; for plain LoRA, "
                '{"lora_alpha": ALPHA} is enough. Or name a file.py:factory that builds the model with its adapter.'
            )
        layers, modules = self._layers(), dict(model.named_modules(remove_duplicate=False))
        holders = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
        for name, parts in layers.items():
            layer: Any = modules.get(rename(f"{name}.weight").removesuffix(".weight"))
            weight = getattr(layer, "in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else "weight", None)
            if layer is None:
                raise InputError(
                    f"The adapter in {self.path} is for another model: {type(model).__name__} has no layer {name}. "
                    "Name the model that it was trained on."
                )
            # A subclass may do anything with its weight, as StdConv2d does. The adapter's sum goes around that.
            plain = _is_conv1d(layer) or type(layer).forward in (kind.forward for kind in _LAYERS)
            if not plain or not isinstance(weight, nn.Parameter):
                raise self._unmergeable(name, f"it is a {type(layer).__name__} that computes its weight or its result")
            if holders[id(weight)] > 1:
                raise self._unmergeable(name, "another layer shares its weight")
            parent = name.removesuffix(".out_proj")  # which takes the settings of its MultiheadAttention
            scale = self._scale(parent if parent in layers else name, len(parts["A"]))
            with torch.no_grad():
                rows = weight.T if isinstance(layer, nn.Embedding) or _is_conv1d(layer) else weight
                rows.copy_(self._merged(name, rows.double(), parts, scale))
                if "bias" in parts:
                    if layer.bias is None:
                        raise self._unmergeable(name, "it has no bias to take the adapter's")
                    layer.bias.copy_(layer.bias.double() + scale * parts["bias"])
        return len(layers)

    def _layers(self) -> dict[str, dict[str, Tensor]]:
        matches = list(filter(None, map(_PART.fullmatch, self.factors)))
        if len({match["name"] for match in matches}) > 1:
            raise _several()
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for match in matches:
            layers[match["layer"]][match["bias"] or match["part"]] = self.factors[match[0]].double()
        wanted = {"A", "B", *["magnitude_vector"] * bool(self.config.get("use_dora"))}
        for name, parts in layers.items():
            if wanted - parts.keys() or any(x.isnan().any() for x in parts.values()):
                raise InputError(f"The adapter in {self.path} is incomplete, or has NaN, at {name}. Save it again.")
        return layers

    def _scale(self, layer: str, rank: int) -> float:
        alphas = self.config.get("alpha_pattern") or {}
        alpha = next((alphas[key] for key in alphas if re.match(rf"(.*\.)?({key})$", layer)), self.config["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _merged(self, name: str, weight: Tensor, parts: Mapping[str, Tensor], scale: float) -> Tensor:
        """`weight` has a row for each output."""
        down, up, rank = parts["A"], parts["B"], len(parts["A"])
        if up.shape[:2] != (len(weight), rank) or down.shape[1:] != weight.shape[1:]:
            shapes = f"{list(up.shape)} and {list(down.shape)}"
            raise self._unmergeable(name, f"it is grouped, or another model's: its factors are {shapes}")
        start = True if self.with_base else self.config.get("init_lora_weights")
        if start == "pissa" and weight.dim() == 2:
            u, s, vh = torch.linalg.svd(weight, full_matrices=False)
            weight = weight - u[:, :rank] * s[:rank] @ vh[:rank]
        elif start == "olora" and weight.dim() == 2:
            q, r = torch.linalg.qr(weight)
            weight = weight - scale * q[:, :rank] @ r[:rank]
        elif start not in _PLAIN_STARTS:
            raise InputError(
                f"The adapter in {self.path} was started with {start}, which changed its base too. {MERGE_IT}"
            )
        weight = weight + scale * torch.tensordot(up.flatten(1), down, 1)
        if "magnitude_vector" in parts:  # DoRA
            gains = parts["magnitude_vector"].flatten() / weight.flatten(1).norm(dim=1)
            weight = weight * gains.view(-1, *[1] * (weight.dim() - 1))
        return weight

    def _unmergeable(self, layer: str, cause: str) -> InputError:
        return InputError(
            f"The adapter in {self.path} cannot be merged into {layer}, as {cause}. "
            "Name a file.py:factory that loads the model and its adapter with peft."
        )


def _is_conv1d(layer: nn.Module) -> bool:
    """transformers' linear layer with a transposed weight."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")

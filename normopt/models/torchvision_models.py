"""torchvision's models, named `NAME` or `NAME.WEIGHTS`. Its builders make another network when they load weights."""

import math
from collections.abc import Mapping
from typing import Any

import torchvision
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from normopt.errors import choose

_AUXILIARY = {"googlenet": ("aux1.", "aux2."), "inception_v3": ("AuxLogits.",)}
_LAST = ("fc2.bias", "fc.bias")  # of an auxiliary head
_EPS_ZERO = tuple(f"{name}_resnet50_fpn" for name in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet"))


def spelt(name: str) -> str:
    architecture, dot, version = name.partition(".")
    architecture = choose("torchvision model", architecture, torchvision.models.list_models())
    versions = torchvision.models.get_model_weights(architecture).__members__
    return f"{architecture}.{choose('weights version', version, versions, architecture)}" if dot else architecture


def weights_of(name: str) -> Any:
    architecture, _, version = name.partition(".")
    return torchvision.models.get_model_weights(architecture)[version or "DEFAULT"]


def _family(name: str) -> str:
    return torchvision.models.get_model_builder(name.partition(".")[0]).__module__.split(".")[2]


def build(
    name: str, published: bool, in_chans: int | None = None, frozen_eps: float | None = None, **arguments: Any
) -> nn.Module:
    """`frozen_eps` freezes the BatchNorms of a detector's backbone, as loading published weights does."""
    architecture, _, version = name.partition(".")
    if not published and _family(name) in ("detection", "segmentation"):
        arguments["weights_backbone"] = None  # otherwise the backbone is downloaded
    if not published and architecture in _AUXILIARY:
        arguments.setdefault("init_weights", False)
    if version and _family(name) == "vision_transformer":
        arguments.setdefault("image_size", weights_of(name).meta["min_size"][0])
    model = torchvision.models.get_model(architecture, weights=weights_of(name) if published else None, **arguments)
    if in_chans is not None:  # torchvision has no such argument; people replace the first convolution
        stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
        stem.in_channels = in_chans
        stem.weight = nn.Parameter(stem.weight.new_empty(stem.out_channels, in_chans, *stem.kernel_size))
        stem.reset_parameters()
    for path, norm in list(model.backbone.body.named_modules()) if frozen_eps is not None else ():
        if isinstance(norm, nn.BatchNorm2d | FrozenBatchNorm2d):
            frozen = FrozenBatchNorm2d(len(norm.weight), float(frozen_eps or 0))
            frozen.load_state_dict(norm.state_dict())
            model.backbone.body.set_submodule(path, frozen)
    return model


def arguments_of(model: nn.Module) -> dict[str, Any]:
    """Those that build this model again without its published weights."""
    flags = ("transform_input", "aux_logits", "image_size")
    arguments = {name: vars(model)[name] for name in flags if name in vars(model)}
    if getattr(model, "aux_classifier", None) is not None:
        arguments["aux_loss"] = True
    frozen = next((module for module in model.modules() if isinstance(module, FrozenBatchNorm2d)), None)
    if frozen is not None and hasattr(getattr(model, "backbone", None), "body"):
        arguments["frozen_eps"] = frozen.eps
    return arguments


def without_stale_heads(name: str, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Fine-tuning often replaces `fc` alone. The auxiliary heads, which only training runs, then fit no model."""
    heads = _AUXILIARY.get(name.partition(".")[0], ())
    counts = {state[key].shape for key in state if key == "fc.bias" or (key.startswith(heads) and key.endswith(_LAST))}
    if len(counts) < 2:
        return state, []
    notice = "The checkpoint's auxiliary heads have another class count than its fc, and are left out."
    return {key: tensor for key, tensor in state.items() if not key.startswith(heads)}, [notice]


def as_trained(
    name: str, model: nn.Module, state: Mapping[str, Tensor], given: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The arguments, beyond those given, that a checkpoint was trained with; and the doubts that it leaves."""
    architecture, _, version = name.partition(".")
    found: dict[str, Any] = {}
    doubts = {}
    if architecture in _AUXILIARY:
        found = {"transform_input": True, "aux_logits": any(key.startswith(_AUXILIARY[architecture]) for key in state)}
        doubts["transform_input"] = (
            "Built with transform_input=true, as the published weights and all that are fine-tuned from them need. "
            "A checkpoint does not record it: if this one was trained from scratch, pass "
            "--model-arg transform_input=false."
        )
    if _family(name) == "segmentation" and any(key.startswith("aux_classifier.") for key in state):
        found["aux_loss"] = True
    positions = state.get("encoder.pos_embedding")
    if _family(name) == "vision_transformer" and positions is not None and positions.dim() == 3:
        found["image_size"] = math.isqrt(positions.shape[1] - 1) * vars(model)["patch_size"]
    body = {key.rpartition(".")[2] for key in state if key.startswith("backbone.body.")}
    if _family(name) == "detection" and "running_var" in body and "num_batches_tracked" not in body:
        found["frozen_eps"] = 0.0 if architecture in _EPS_ZERO and weights_of(name).name == "COCO_V1" else 1e-5
        if architecture in _EPS_ZERO:
            doubts["frozen_eps"] = (
                "The frozen BatchNorms were built with eps=0, as the COCO weights and all that are fine-tuned from "
                "them have. A checkpoint does not record it: if this one started from an ImageNet backbone, pass "
                "--model-arg frozen_eps=1e-5."
            )
    # Naming a version says which weights the training started from.
    notices = [doubt for key, doubt in doubts.items() if key not in given and not version]
    return {key: value for key, value in found.items() if key not in given}, notices

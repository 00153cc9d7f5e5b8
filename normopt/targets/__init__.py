"""Where a model will run. Nothing outside this package tests a target's name."""

from typing import TYPE_CHECKING

from normopt.host.registry import Registry

if TYPE_CHECKING:
    from normopt.targets.base import Target

TARGETS: "Registry[type[Target]]" = Registry(
    cpu="normopt.targets.cpu:Cpu",
    cuda="normopt.targets.cuda.target:Cuda",
    tpu="normopt.targets.tpu.target:Tpu",
    onnx="normopt.targets.onnx:Onnx",
)

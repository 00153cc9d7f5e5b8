"""The export formats. Each writes a model to a file, and loads that file as a callable."""

from typing import TYPE_CHECKING

from normopt.host.registry import Registry

if TYPE_CHECKING:
    from normopt.formats.base import Format

FORMATS: "Registry[Format]" = Registry(
    native="normopt.formats.native.format:NATIVE",
    onnx="normopt.formats.onnx:ONNX",
    torchscript="normopt.formats.torchscript:TORCHSCRIPT",
    pt2="normopt.formats.pt2:PT2",
    stablehlo="normopt.formats.stablehlo:STABLEHLO",
    jax="normopt.formats.jax.format:JAX",
)

"""One file for each format: export a model, and load the file as a callable."""

from normopt.backends.base import Backend
from normopt.backends.onnx import ONNX
from normopt.backends.pt2 import PT2
from normopt.backends.stablehlo import STABLEHLO
from normopt.backends.torchscript import TORCHSCRIPT

BACKENDS: dict[str, Backend] = {"onnx": ONNX, "torchscript": TORCHSCRIPT, "pt2": PT2, "stablehlo": STABLEHLO}

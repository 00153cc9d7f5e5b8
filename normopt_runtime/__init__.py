"""Runs the models that normopt compiles. It needs numpy alone."""

from normopt_runtime.errors import BadFile, Declined, Refused
from normopt_runtime.interface import TensorSpec
from normopt_runtime.model import Model, load

__all__ = ["BadFile", "Declined", "Model", "Refused", "TensorSpec", "load"]

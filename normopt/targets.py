"""The targets, formats and dtypes by name. Imports nothing heavy, so that a misspelling is answered at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    formats: tuple[str, ...]  # written by default
    training_recipe: str
    needs_export: bool  # whether the files are the point, so that a module alone is a failure


TARGETS = {
    "cpu": Target(("pt2",), "train", needs_export=False),
    "cuda": Target(("pt2",), "train-cuda", needs_export=False),
    "tpu": Target(("pt2", "stablehlo"), "train-tpu", needs_export=True),
    "onnx": Target(("onnx",), "train-onnx", needs_export=True),
}
FORMATS = ("onnx", "torchscript", "pt2", "stablehlo")
# For each TPU: a slice of it, as the compiler names it, and the GiB of memory that one of its devices has.
TPUS = {
    "v3": ("v3:2x2", 16),
    "v4": ("v4:2x2x1", 32),
    "v5e": ("v5e:2x2", 16),
    "v5p": ("v5p:2x2x1", 95),
    "v6e": ("v6e:2x2", 32),
}
DTYPES = {
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
}

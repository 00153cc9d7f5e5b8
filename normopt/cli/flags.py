"""The arguments that several commands share."""

import ast
import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from normopt.conversion.options import TASKS, Options
from normopt.errors import InputError
from normopt.models.input_shapes import parse_shape
from normopt.targets import TARGETS
from normopt.targets.tpu import TPUS

_MODEL, _REWRITE, _CHECK, _TPU = "The model", "The rewrite", "The check", "For the tpu target"


def _option(flag: str, metavar: str | None, panel: str, text: str) -> Any:
    return Option(flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A timm name, hf-hub:ORG/NAME, torchvision:NAME, transformers:NAME, sample:NAME, file.py:factory, "
        "package.module:factory, a LoRA adapter's folder, or a whole model's file such as best.pt.",
    ),
]
Target = Annotated[str, Option("--target", "-t", metavar="|".join(TARGETS), help="Where the model will run.")]
Checkpoint = Annotated[Path | None, _option("--checkpoint", "FILE", _MODEL, "Your weights, instead of published ones.")]
CheckpointKey = Annotated[
    str | None, _option("--checkpoint-key", "KEY", _MODEL, "Which copy of the model to take, if it holds several.")
]
NoEma = Annotated[bool, _option("--no-ema", None, _MODEL, "Take the checkpoint's raw weights, not its EMA copy.")]
RandomWeights = Annotated[bool, _option("--random-weights", None, _MODEL, "Seeded weights; nothing is downloaded.")]
ModelArgs = Annotated[
    list[str] | None, _option("--model-arg", "KEY=VALUE", _MODEL, "A constructor argument. Repeatable.")
]
InputShapes = Annotated[
    list[str] | None,
    _option(
        "--input-shape",
        "SHAPE",
        _MODEL,
        "Once for each input, as 2,3,224,224 or pixel_mask=2,512,512:int64. Default: from the model's config.",
    ),
]
Method = Annotated[str | None, _option("--method", "NAME", _MODEL, "Convert this method in place of forward.")]
KeepOutputs = Annotated[
    list[str] | None, _option("--keep-output", "NAME", _MODEL, "Return only this output, such as logits. Repeatable.")
]
Mean = Annotated[str | None, _option("--mean", "R,G,B", _MODEL, "Subtracted from photos, for pixels from 0 to 1.")]
Std = Annotated[str | None, _option("--std", "R,G,B", _MODEL, "What photos are then divided by.")]
Labels = Annotated[
    Path | None, _option("--labels", "FILE", _MODEL, "Class names in the order of the outputs: one a line, or JSON.")
]
Recipe = Annotated[
    str | None, _option("--recipe", "NAME|FILE", _REWRITE, "The passes to run, instead of the target's.")
]
Skip = Annotated[list[str] | None, _option("--skip", "PASS", _REWRITE, "Leave out a pass. Repeatable.")]
Exclude = Annotated[
    list[str] | None, _option("--exclude", "GLOB", _REWRITE, "Leave the modules at these paths alone. Repeatable.")
]
Train = Annotated[bool, _option("--train", None, _REWRITE, "Only rewrites that keep training the same.")]
NoTune = Annotated[
    bool, _option("--no-tune", None, _REWRITE, "For cpu and cuda: time nothing, and keep every pass of the recipe.")
]
Dtype = Annotated[
    str | None, _option("--dtype", "NAME", _REWRITE, "float32, float16 or bfloat16. Default: the model's.")
]
Inputs = Annotated[
    Path | None, _option("--inputs", "FILE|DIR", _CHECK, "Also check on these images, or .npy, .npz or .safetensors.")
]
Rtol = Annotated[float | None, _option("--rtol", "X", _CHECK, "Error allowed, as a fraction of each output's scale.")]
Atol = Annotated[float | None, _option("--atol", "X", _CHECK, "Absolute error allowed, on top of --rtol.")]
Strict = Annotated[
    bool, _option("--strict", None, _TPU, "Fail on an operator that jax lacks, a fallback, a sync or a recompilation.")
]
NoAudit = Annotated[bool, _option("--no-audit", None, _TPU, "Do not look for what XLA cannot run.")]
Tpu = Annotated[
    str | None, _option("--tpu", "|".join(TPUS), _TPU, "Compile for this chip, and show the compiler's estimates.")
]
_FILES = "The files"
Dynamic = Annotated[
    list[str] | None,
    _option("--dynamic", "batch,height,width", _FILES, "The axes that the files must leave open; also depth."),
]
Opset = Annotated[int | None, _option("--opset", "N", _FILES, "For ONNX: 17 or more. Default: 20.")]
InputNames = Annotated[list[str] | None, _option("--input-name", "NAME", _FILES, "For ONNX: once for each input.")]
OutputNames = Annotated[list[str] | None, _option("--output-name", "NAME", _FILES, "For ONNX: once for each output.")]
EmbedPreprocessing = Annotated[
    bool, _option("--embed-preprocessing", None, _FILES, "Take uint8 images as N x H x W x C, and normalise them.")
]
_PRECISION = "Lower precision"
Precision = Annotated[
    str | None,
    _option("--precision", "int8|bf16|fp16", _PRECISION, "For the heavy layers. Inputs and outputs stay float32."),
]
Calibration = Annotated[
    Path | None,
    _option("--calibration", "FILE|DIR", _PRECISION, "About 100 typical images or arrays. int8 needs them."),
]
MinAgreement = Annotated[
    float | None, _option("--min-agreement", "0.98", _PRECISION, "The share of the task's answers that must stay.")
]
MinSnr = Annotated[
    float | None, _option("--min-snr", "DB", _PRECISION, "The least signal-to-noise ratio of an output.")
]
Task = Annotated[
    str | None, _option("--task", "NAME", _PRECISION, f"What the outputs mean: {', '.join(TASKS)}. Default: detected.")
]
Metric = Annotated[
    str | None, _option("--metric", "FILE.py:FUNCTION", _PRECISION, "Your function(model) -> float; higher is better.")
]
MaxDrop = Annotated[float | None, _option("--max-drop", "X", _PRECISION, "How far --metric may fall. Default: 1%.")]
Symmetric = Annotated[bool, _option("--symmetric", None, _PRECISION, "For ONNX: the int8 form that TensorRT takes.")]
Architecture = Annotated[
    str | None,
    Option("--model", metavar="MODEL", help="The original of a file, or the code of a bundle made from your own."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show libraries' warnings and logs, and tracebacks.")]


def as_options(given: dict[str, Any]) -> Options:
    """From a command's arguments, which are named as the options are, or as their opposites."""
    given = given | {name.removeprefix("no_"): not value for name, value in given.items() if name.startswith("no_")}
    shapes = [parse_shape(text) for text in given["input_shapes"] or ()]
    given |= {"input_shapes": shapes, "model_args": _arguments(given["model_args"])}
    names = [field.name for field in dataclasses.fields(Options)]
    return Options(**{name: given[name] for name in names if given.get(name) not in (None, [])})


def _arguments(texts: list[str] | None) -> dict[str, Any]:
    """Values are Python literals, true, false or none; anything else is a string."""
    arguments = {}
    for text in texts or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or not key.isidentifier():
            raise InputError(f"--model-arg must be KEY=VALUE, as in features_only=true, not '{text}'.")
        try:
            arguments[key] = ast.literal_eval(
                value.capitalize() if value.lower() in ("true", "false", "none") else value
            )
        except (ValueError, SyntaxError):
            arguments[key] = value
    return arguments

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from normopt.cli import options as o
from normopt.cli.tables import show
from normopt.cli.terminal import terminal
from normopt.errors import NormoptError, choose
from normopt.progress import step
from normopt.targets import DTYPES, FORMATS, TARGETS, TPUS


def _default_folder(model: str, target: str) -> Path:
    location, _, factory = model.rpartition(":")
    name = f"{Path(location).stem}-{factory}" if location.endswith(".py") else model
    return Path("converted", f"{re.sub(r'[^A-Za-z0-9_.]+', '-', name).strip('-.')}-{target}")


def convert(
    model: o.Model,
    target: o.Target = "cpu",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="The bundle. Default: converted/MODEL-TARGET.")
    ] = None,
    formats: Annotated[
        list[str] | None, Option("--format", metavar="NAME", help=f"{', '.join(FORMATS)}. Repeatable.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the bundle that is at --output.")] = False,
    checkpoint: o.Checkpoint = None,
    checkpoint_key: o.CheckpointKey = None,
    no_ema: o.NoEma = False,
    random_weights: o.RandomWeights = False,
    model_args: o.ModelArgs = None,
    input_shapes: o.InputShapes = None,
    recipe: o.Recipe = None,
    skip: o.Skip = None,
    exclude: o.Exclude = None,
    train: o.Train = False,
    dtype: o.Dtype = None,
    no_tune: o.NoTune = False,
    inputs: o.Inputs = None,
    rtol: o.Rtol = None,
    atol: o.Atol = None,
    strict: o.Strict = False,
    no_audit: o.NoAudit = False,
    tpu: o.Tpu = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Rewrite a model, check it, export it, check each file, and publish a bundle."""
    with terminal(as_json, verbose) as screen:
        target = choose("target", target, TARGETS)
        formats = [choose("format", name, FORMATS) for name in formats] if formats else None
        dtype = dtype and choose("dtype", dtype, DTYPES)
        tpu = tpu and choose("TPU", tpu, TPUS)
        shapes, arguments = o.parse_shapes(input_shapes), o.parse_arguments(model_args)
        destination, force = (output or _default_folder(model, target)).expanduser(), force or output is None
        try:
            with screen.working():
                with step(f"Loading {model}"):
                    from normopt import pipeline
                    from normopt.bundle.publish import require_available
                    from normopt.bundle.writing import resolve_formats
                    from normopt.models.data import UserInputs, stored_shape
                    from normopt.models.loading import load_model
                    from normopt.tpu.options import prepare_tpu
                    from normopt.verification.compare import Tolerance

                    # Whatever can be refused is refused before the slow steps.
                    resolved = pipeline.resolve_recipe(
                        target, recipe, train, skip or (), exclude or (), Tolerance(rtol, atol)
                    )
                    resolve_formats(target, formats)
                    require_available(destination, force)
                    prepare_tpu(target, not no_audit, strict, tpu)
                    if inputs and not shapes and (item := stored_shape(inputs)):
                        shapes = [(2, *item)]
                    loaded = load_model(
                        model,
                        checkpoint=checkpoint,
                        checkpoint_key=checkpoint_key,
                        ema=not no_ema,
                        random_weights=random_weights,
                        arguments=arguments,
                        input_shapes=shapes,
                    )
                    if inputs:
                        UserInputs(inputs, loaded.example, loaded.preprocessing)
                result = pipeline.convert_loaded(
                    loaded, target, resolved, train, dtype, tune=not no_tune, audit=not no_audit, strict=strict
                )
                result.save(destination, formats, force=force, inputs=inputs, tpu=tpu)
        except NormoptError as error:
            if error.report is not None:
                show(screen.out, error.report)
            raise
        show(screen.out, result.report)
        screen.document(result.report.to_dict())

from normopt.cli import options as o
from normopt.cli.tables import show
from normopt.cli.terminal import terminal
from normopt.errors import CheckFailed, choose
from normopt.progress import step
from normopt.targets import TARGETS, TPUS


def inspect(
    model: o.Model,
    target: o.Target = "cpu",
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
    strict: o.Strict = False,
    no_audit: o.NoAudit = False,
    tpu: o.Tpu = None,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Show what would be rewritten, and what would be kept and why. Writes nothing."""
    with terminal(as_json, verbose) as screen:
        target = choose("target", target, TARGETS)
        tpu = tpu and choose("TPU", tpu, TPUS)
        shapes, arguments = o.parse_shapes(input_shapes), o.parse_arguments(model_args)
        with screen.working():
            with step(f"Loading {model}"):
                from normopt import pipeline
                from normopt.models.loading import load_model
                from normopt.tpu.options import inspect_for_tpu, prepare_tpu
                from normopt.verification.compare import Tolerance

                resolved = pipeline.resolve_recipe(target, recipe, train, skip or (), exclude or (), Tolerance())
                prepare_tpu(target, not no_audit, strict, tpu)
                loaded = load_model(
                    model,
                    checkpoint=checkpoint,
                    checkpoint_key=checkpoint_key,
                    ema=not no_ema,
                    random_weights=random_weights,
                    arguments=arguments,
                    input_shapes=shapes,
                )
            rewritten, report = pipeline.inspect_loaded(loaded, target, resolved, train, dtype)
            if target == "tpu":
                inspect_for_tpu(loaded, rewritten, report, not no_audit, strict, tpu)
        show(screen.out, report, in_full=True)
        if not report.passed:
            raise CheckFailed(" ".join(report.failures()), report)
        unchecked = ("passed", "failures", "verdict", "files", "inputs", "problems", "bundle", "source")
        screen.document({key: value for key, value in report.to_dict().items() if key not in unchecked})

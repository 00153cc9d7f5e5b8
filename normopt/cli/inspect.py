from normopt.cli import flags
from normopt.cli.tables import show
from normopt.cli.terminal import terminal
from normopt.errors import CheckFailed
from normopt.host.progress import step


def inspect(
    model: flags.Model,
    target: flags.Target = "cpu",
    checkpoint: flags.Checkpoint = None,
    checkpoint_key: flags.CheckpointKey = None,
    no_ema: flags.NoEma = False,
    random_weights: flags.RandomWeights = False,
    model_args: flags.ModelArgs = None,
    input_shapes: flags.InputShapes = None,
    method: flags.Method = None,
    keep_outputs: flags.KeepOutputs = None,
    recipe: flags.Recipe = None,
    skip: flags.Skip = None,
    exclude: flags.Exclude = None,
    train: flags.Train = False,
    dtype: flags.Dtype = None,
    strict: flags.Strict = False,
    no_audit: flags.NoAudit = False,
    tpu: flags.Tpu = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Show what would be rewritten, and what would be kept and why. Writes nothing."""
    with terminal(as_json, verbose) as screen:
        options = flags.as_options(locals())
        with screen.working():
            with step(f"Loading {model}"):
                from normopt.conversion import pipeline

                loaded = pipeline.load_named(model, options)
            report = pipeline.inspect_loaded(loaded, options)
        show(screen.out, report, in_full=True)
        if not report.passed:
            raise CheckFailed(" ".join(report.failures()), report)
        unchecked = ("passed", "failures", "verdict", "files", "inputs", "problems", "bundle", "source", "coverage")
        screen.document({key: value for key, value in report.to_dict().items() if key not in unchecked})

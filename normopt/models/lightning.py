"""A Lightning checkpoint records the arguments that its module was built with. Lightning is not needed."""

import inspect
import re
from typing import Any

from normopt.errors import InputError
from normopt.models import sources
from normopt.models.checkpoint_files import Checkpoint
from normopt.models.pickles import Opaque, is_plain
from normopt.models.sources import Source

_FOR_TRAINING = re.compile(r"optim|sched|loss|criterion|metric|pathlib")  # in an object's name, or in its class's


def with_hyperparameters(source: Source, checkpoint: Checkpoint) -> tuple[Source, list[str]]:
    """A class gets each that it takes, as from `load_from_checkpoint`; a function only those with no default."""
    stored: Any = checkpoint.others.get("hyper_parameters")
    if source.kind != "code" or not isinstance(stored, dict):
        return source, []
    stored = dict(stored or stored.state or {} if isinstance(stored, Opaque) else stored)
    factory = sources.import_factory(source.name)
    parameters = inspect.signature(factory).parameters if inspect.isroutine(factory) or inspect.isclass(factory) else {}
    if (whole := checkpoint.others.get("hparams_name")) in parameters and whole != "kwargs":
        stored = {whole: stored}
    is_lightning = hasattr(factory, "load_from_checkpoint")
    takes_any = is_lightning and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    taken = {}
    for name, value in stored.items():
        own = parameters.get(name)
        wanted = (inspect.isclass(factory) or own.default is own.empty) if own else takes_any
        if not wanted or name in source.arguments or (str(name).startswith("_") and not own):
            continue
        if not is_plain(value):
            if (not own or own.default is not own.empty) and _FOR_TRAINING.search(
                f"{name} {getattr(value, 'origin', '')}"
            ):
                continue
            raise InputError(
                f"{source.name} was trained with an object as its argument '{name}', and loading that could run code. "
                "Name a function that builds the module with it, or pass a plain value with --model-arg."
            )
        if not own or value != own.default:
            taken[name] = value
    listed = ", ".join(map(str, taken))
    return source.with_arguments(taken), [f"Built with the checkpoint's hyperparameters: {listed}."] * bool(taken)

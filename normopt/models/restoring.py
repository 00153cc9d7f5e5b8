"""Build the model that a checkpoint was trained as, and load it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from normopt.errors import InputError
from normopt.graph.calls import Inputs
from normopt.graph.modules import duplicate
from normopt.models import (
    adapters,
    checkpoints,
    hugging_face,
    lightning,
    pickled_settings,
    sources,
    torchvision_models,
    unused,
)
from normopt.models.checkpoint_files import Checkpoint
from normopt.models.folders import printable
from normopt.models.input_shapes import Shape
from normopt.models.pickled_settings import Settings
from normopt.models.sources import Source

_WORDS = {"num_classes": "class count", "num_labels": "class count", "in_chans": "input channel count"}


@dataclass
class Restored:
    """A model in eval mode, with what is known of it before it has an example."""

    model: nn.Module
    source: Source  # with the arguments that were inferred
    weights: str | None  # where they came from, in words; None if they are yet to be seeded
    notices: list[str] = field(default_factory=list)
    origin: str = ""  # the checkpoint or the repository, for messages
    lacking: list[str] = field(default_factory=list)  # the keys that it has no weights for
    settings: Settings = field(default_factory=dict)  # those of a pickled model that this one does not share
    adapted: bool = False  # whether an adapter is merged into it
    place: str | None = None  # of a transformers model's processor
    shapes: Sequence[Shape] = ()  # of the inputs, where the MODEL's own file records them

    def completed(self, example: Inputs) -> Source:
        """Settle what only a call can show. Returns the source that builds the model as it then is."""
        pickled_settings.require_harmless(self.model, self.settings, example, self.origin)
        if not self.lacking:
            return self.source
        if (found := unused.leave_out(self.model, self.lacking, example)) is None:
            if not str(self.weights).startswith("published"):
                raise checkpoints.misfit({"missing": self.lacking}, self.origin)
            raise InputError(
                f"The weights of {self.origin} leave {len(self.lacking)} tensors of {self.source.name} random, such as "
                f"{self.lacking[0]}. Pass a --checkpoint that has them or --random-weights, or another class with "
                "--model-arg architectures=CLASS."
            )
        parts, outputs = found
        effect = f", and so is the output {checkpoints.some(outputs)}" if outputs else ". No output depends on it"
        self.notices.append(f"There are no weights for {checkpoints.some(parts)}, so that is left out{effect}.")
        return self.source.with_arguments({hugging_face.WITHOUT: parts})


def restore(source: Source, checkpoint: Checkpoint, key: str | None, ema: bool, given: Mapping[str, Any]) -> Restored:
    """`given` are the user's own arguments, which nothing overrides."""
    path, renames = checkpoint.path, source.kind == "transformers"
    cuts: tuple[str, ...] = ("features_only", "out_indices") if source.arguments.get("features_only") else ()
    cuts += ("num_classes",) if source.arguments.get("num_classes") == 0 else ()
    if cuts and source.kind == "timm":
        with contextlib.suppress(InputError):  # otherwise it was saved without its head, or is refused below
            arguments = {name: value for name, value in source.arguments.items() if name not in cuts}
            whole = restore(replace(source, arguments=arguments), checkpoint, key, ema, arguments)
            if not whole.settings:
                source = source.with_arguments({k: n for k, n in whole.source.arguments.items() if k == "in_chans"})
                model = sources.build(source)
                checkpoints.load_into(model, checkpoints.cut_down(whole.model, model), path)
                return replace(whole, model=model, source=source)
    source, notices = lightning.with_hyperparameters(source, checkpoint)
    model = sources.construct(source)
    stored, prefix, remarks = checkpoints.select(checkpoint, model, key, ema, renames)
    stored, factors = adapters.split(stored, model.state_dict())
    state = hugging_face.renamed(stored, model) if renames else stored
    inferred, counted = _inferred(source, model, state, given)
    if source.kind == "torchvision":
        stored, dropped = torchvision_models.without_stale_heads(source.name, state)
        arguments, doubts = torchvision_models.as_trained(source.name, model, stored, given)
        inferred, counted = inferred | arguments, counted + dropped + doubts
    if inferred:
        source = replace(source, arguments=hugging_face.with_overrides(source.arguments, inferred))
        model = sources.construct(source)
    state = hugging_face.renamed(stored, model) if renames and inferred else state if renames else stored
    notices += counted + remarks + checkpoints.load_into(model, state, path, partly=renames)
    notices += _merge(model, checkpoint, factors, with_base=True) if factors else []
    settings = pickled_settings.compare(model, checkpoint, prefix)
    weights, lacking = f"checkpoint {printable(path.name)}", checkpoints.lacking(model, state)
    return Restored(
        model, source, weights, notices + _enter_eval_mode(model), str(path), lacking, settings, bool(factors)
    )


def restore_adapter(base: Restored, adapter: Checkpoint, given: Mapping[str, Any]) -> Restored:
    """The base with the adapter merged, and with the layers that were trained whole in the place of its own."""
    model, source, path = base.model, base.source, adapter.path
    config = adapters.config_in(adapter.folder) or {}
    adapters.require_lora(config, path)
    if base.adapted or any(map(adapters.ANY_PART.search, model.state_dict())):
        raise InputError(f"{source.name} has an adapter already. To merge {path}, name its base alone.")
    tensors = {checkpoints.plain(name): x for name, x in adapter.tensors.items()}
    start = checkpoints.adapter_prefix(tensors, dict(model.named_modules(remove_duplicate=False))) or ""
    notices = checkpoints.passed_over([name for name in tensors if not name.startswith(start)], start, path)
    trained, factors = adapters.split({n.removeprefix(start): x for n, x in tensors.items() if n.startswith(start)}, ())
    rename = _renaming(model)
    trained = {rename(name): x for name, x in trained.items()}
    own = model.state_dict(keep_vars=True)
    state = {name: x.detach() for name, x in own.items() if name not in base.lacking} | trained
    for name, x in trained.items():
        for twin in (other for other in own if own[other] is own.get(name) and other != name):
            if not config.get("ensure_weight_tying") and not torch.equal(state[twin].to(x.dtype), x):
                raise InputError(f"The adapter in {path} unties {name} from {twin}. {adapters.MERGE_IT}")
            state[twin] = x
    inferred, counted = _inferred(source, model, trained, given)
    if inferred or "num_classes" in given:  # the base was built with the published head
        known = torchvision_models.arguments_of(model) if source.kind == "torchvision" else {}
        source = replace(source, arguments=hugging_face.with_overrides(source.arguments, known | inferred))
        model = sources.build(source)
    notices += counted + checkpoints.load_into(model, state, path, partly=source.kind == "transformers")
    notices += _merge(model, adapter, factors, with_base=False)
    checkpoints.refresh_caches(model)
    return replace(
        base, model=model, source=source, weights=f"{base.weights}, with a LoRA adapter", adapted=True,
        notices=base.notices + notices, origin=base.origin or str(path), lacking=checkpoints.lacking(model, state),
    )  # fmt: skip


def _renaming(model: nn.Module) -> Callable[[str], str]:
    return hugging_face.renaming(model) if hugging_face.is_model(model) else str


def _merge(model: nn.Module, checkpoint: Checkpoint, factors: Mapping[str, Tensor], with_base: bool) -> list[str]:
    config = adapters.config_in(checkpoint.folder) or {}
    adapters.require_lora(config, checkpoint.path)
    if any(module.state.get("merged_adapters") for module in checkpoint.modules().values()):
        return ["The pickled model's adapter is merged into its weights already."]
    count = adapters.Adapter(checkpoint.path, config, factors, with_base).merge_into(model, _renaming(model))
    return [f"The LoRA adapter is merged into {count} layer{'s' * (count != 1)}."]


def _inferred(
    source: Source, model: nn.Module, state: dict[str, Tensor], given: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    inferred = {name: size for name, size in _sizes(source, model, state).items() if size and name not in given}
    return inferred, [f"The checkpoint's {_WORDS[name]} is {n}: built with {name}={n}." for name, n in inferred.items()]


def _sizes(source: Source, model: Any, state: dict[str, Tensor]) -> dict[str, int | None]:
    """The class count and input channels of the checkpoint, where they are not the model's."""
    if source.kind in ("code", "file", "layers"):
        return {}
    own, stored = checkpoints.head_sizes(state, model) or (1, 0)
    if source.kind == "transformers":  # a detector has one output more, for no object
        return {"num_labels": max(0, model.config.num_labels + stored - own) if stored else None}
    classes = own
    if source.kind == "torchvision":  # a detector has several outputs for each class
        classes = len(torchvision_models.weights_of(source.name).meta.get("categories", ()))
    return {"in_chans": checkpoints.input_channels(state, model), "num_classes": stored * classes // own}


def _enter_eval_mode(model: nn.Module) -> list[str]:
    """Only after loading, since LoRA layers merge their adapters then. Returns a notice if the mode moves weights."""
    training, moved = model.training, []
    if any(
        type(module).train is not nn.Module.train for module in model.modules() if not hugging_face.is_model(module)
    ):
        twin = duplicate(model)
        twin.train(not training)
        other = twin.state_dict()
        moved = [
            name
            for name, x in model.state_dict().items()
            if isinstance(x, Tensor) and not (name in other and torch.equal(x, other[name]))
        ]
    model.eval()
    if not training and not moved:
        checkpoints.refresh_caches(model)
    taken, way = ("training", "model.eval()") if training else ("eval", "the model in training mode")
    return [
        f"{name} changes between training and eval mode, as when LoRA adapters merge, and a checkpoint does not "
        f"record its mode. It was taken as saved in {taken} mode; if it was not, have the factory return {way}."
        for name in moved[:1]
    ]

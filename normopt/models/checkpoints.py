"""Find a model's weights among the tensors of a checkpoint. A model is loaded whole or not at all."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normopt.errors import InputError, unknown
from normopt.models import adapters, reparametrized
from normopt.models.checkpoint_files import Checkpoint, require_no_unread

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PEFT_WRAPPERS = re.compile(
    r"(?<![^.])(base_model\.model|original_module)\.|(?<=\.)base_layer\.(?=weight$|bias$|in_proj|out_proj|$)"
)
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|EMA|Ema(?![a-z])|averaged")
_TRAINING_STATE = re.compile(
    r"optim|sched|scaler|rng|ModelCheckpoint|EarlyStopping|(^|\.)(opt\d*(_\w+)?|loops|best_\w+)(\.|$)"
    r"|(^|[._])(epoch|step|iter|loss|acc)\w*$"
)
_MMENGINE_COUNTER = "ema_state_dict.steps"
_LIGHTNING_RAW = "current_model_state."  # where WeightAveraging has put the average in the state_dict
_LAYERS = (nn.Conv2d, nn.Linear)
_COUNTERS = ("num_batches_tracked", "n_averaged")  # no output depends on them


def plain(key: str) -> str:
    """Without the parts that DataParallel, torch.compile, peft and the like add, at any depth."""
    return _PEFT_WRAPPERS.sub("", ".".join(part for part in key.split(".") if part not in _WRAPPERS))


def some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _slots(model: nn.Module) -> dict[str, str]:
    """The model's own keys, by their plain form."""
    return {plain(key): key for key in model.state_dict()}


class Selection(NamedTuple):
    tensors: dict[str, Tensor]  # by the model's keys, where it has them
    prefix: str  # in its plain form
    notices: list[str]


def select(checkpoint: Checkpoint, model: nn.Module, key: str | None, ema: bool, renames: bool = False) -> Selection:
    """The tensors under the one prefix that holds this model, and those of an adapter that is stored beside them.

    With `renames`, the caller knows other names for the keys, so none need match yet.
    """
    slots, path, modules = _slots(model), checkpoint.path, dict(model.named_modules(remove_duplicate=False))
    tensors = {plain(name): tensor for name, tensor in checkpoint.tensors.items() if name != _MMENGINE_COUNTER}
    layers = {name: modules.get(own.rpartition(".")[0], model) for name, own in slots.items()}
    tensors = reparametrized.joined(_with_named_ema(tensors, model), layers)
    votes, known = Counter[str](), slots.keys() | reparametrized.find(slots).keys()
    for name in tensors:
        votes.update(name[:n] for n in _starts(name) if name[n:] in known and not name.endswith(_COUNTERS))
    if not votes:
        require_no_unread(checkpoint)
        if renames:
            return Selection(tensors, "", [])
        raise InputError(
            f"{path} is for another architecture: none of its keys ({some(tensors)}) "
            f"matches the model's ({some(slots.values())})."
        )
    # An EMA copy may lack the buffers, and must then be reported, not passed over.
    prefixes = [
        p for p, n in votes.items() if n == max(votes.values()) or (_EMA.search(p) and 2 * n >= max(votes.values()))
    ]
    prefix, remarks = choose(prefixes, key, ema, checkpoint)
    if unread := [f"'{n}' ({origin})" for n, origin in checkpoint.unread.items() if not _TRAINING_STATE.search(n)]:
        remarks.append(
            f"The tensors inside the checkpoint's pickled {some(unread)} are not used, since loading an object "
            "could run code. If those are the weights that you want, save their state_dict."
        )
    if checkpoint.constants:
        remarks.append(
            f"{checkpoint.constants} tensors are constants in the TorchScript file's code, and are not used. "
            "To keep them, convert the file itself as the MODEL."
        )
    others = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    inside = {
        n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix) and not n.startswith(others)
    }
    outside = {n: t for n, t in tensors.items() if not n.startswith(tuple(prefixes)) and not n.endswith(_COUNTERS)}
    outside = {n: t for n, t in outside.items() if not _TRAINING_STATE.search(n)}
    inside, outside = _with_adapter(inside, outside, set(map(plain, modules)), path)
    remarks += passed_over(outside, prefix, path, adapted=True)
    inside = {slots.get(name, name): tensor for name, tensor in inside.items()}
    return Selection(reparametrized.parted(inside, model.state_dict()), prefix, remarks)


def passed_over(names: Collection[str], prefix: str, path: Path, adapted: bool = False) -> list[str]:
    """A notice of the tensors that are not the model's. `adapted`: any adapter among them is known to be another's."""
    names = [name for name in names if not name.endswith(_COUNTERS) and not _TRAINING_STATE.search(name)]
    if not adapted and any(map(adapters.ANY_PART.search, names)):
        raise InputError(f"{path} holds an adapter beside its model. Name the architecture, with --checkpoint {path}")
    return [f"The checkpoint's tensors outside '{prefix[:-1]}' are not used: {some(names)}."] * bool(names)


def _starts(name: str) -> list[int]:
    return [0, *(match.end() for match in re.finditer(r"\.", name))]


def adapter_prefix(names: Collection[str], modules: Collection[str]) -> str | None:
    """What comes before the model's own names, in the keys of an adapter."""
    layers = adapters.layers_in(names)
    for start in (layers[0][:n] for n in _starts(layers[0])) if layers else ():
        if all(layer.startswith(start) and layer.removeprefix(start) in modules for layer in layers):
            return start
    return None


def _with_adapter(
    inside: dict[str, Tensor], outside: dict[str, Tensor], modules: Collection[str], path: Path
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Move an adapter that has a prefix of its own to the model's. One that is not seen to be another's is refused."""
    # That of a wrapper's other part stands next to the weight that it adapts.
    adapted = {name.rpartition(".")[0] for name in outside if not adapters.ANY_PART.search(name)}
    stray = [
        name
        for name in outside
        if adapters.ANY_PART.search(name) and not any(name[: n - 1] in adapted for n in _starts(name)[-3:] if n)
    ]
    if not stray:
        return inside, outside
    start = adapter_prefix(stray, modules)
    moved = {n.removeprefix(start): t for n, t in outside.items() if start is not None and n.startswith(start)}
    differs = any(n in inside and not torch.equal(inside[n], t) for n, t in moved.items() if adapters.layers_in([n]))
    if start is None or differs or not all(name.startswith(start) for name in stray):
        raise InputError(
            f"{path} holds an adapter beside the model's weights ({some(stray)}), and it is not clear how that "
            f"applies. {adapters.MERGE_IT} For the model without it, save only the model's state_dict."
        )
    return inside | moved, {n: t for n, t in outside.items() if not n.startswith(start)}


def _with_named_ema(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Turn torch_ema's list of `shadow_params`, and mmcv's `ema_conv1_weight` buffers, into a whole EMA copy."""
    parameters = [plain(name) for name, _ in model.named_parameters()]
    shadows = [name for name in tensors if re.search(r"(^|\.)shadow_params\.\d+$", name)]
    flat = {f"ema_{name.replace('.', '_')}": name for name in _slots(model)}
    averaged = {flat[last]: name for name in tensors if (last := name.rpartition(".")[2]) in flat}
    averaged = dict(zip(parameters, shadows, strict=True)) if len(shadows) == len(parameters) else averaged
    rest = {name: tensor for name, tensor in tensors.items() if name not in set(averaged.values())} if averaged else {}
    prefixes = [name.removesuffix(parameters[0]) for name in rest if f".{name}".endswith(f".{parameters[0]}")]
    if not prefixes:
        return tensors
    prefix = min(prefixes, key=len)
    buffers = {f"ema.{name}": rest[prefix + name] for name in _slots(model) if prefix + name in rest}
    return rest | buffers | {f"ema.{name}": tensors[stored] for name, stored in averaged.items()}


def _openmmlab(checkpoint: Checkpoint) -> tuple[bool, str]:
    """Whether the averaged weights are under the plain keys, and the raw ones under the EMA's; and the reason."""
    keys = checkpoint.others.keys() | checkpoint.tensors.keys()
    if "ema_state_dict" in keys and keys & {"meta.mmengine_version", _MMENGINE_COUNTER}:
        return True, " mmengine swaps the two sets when it saves."
    if not any(re.fullmatch(r"(.*\.)?ema_\w+_weight", key) for key in checkpoint.tensors):
        return False, ""
    swapped = "meta.mmcv_version" in keys and not checkpoint.path.resolve().name.startswith("iter_")
    return swapped, (
        " mmcv swaps the plain keys with its ema_* buffers at the end of an epoch, and the file does not record "
        f"whether it has: it is taken as {'swapped' if swapped else 'not swapped'}."
    )


def choose(prefixes: list[str], key: str | None, ema: bool, checkpoint: Checkpoint) -> tuple[str, list[str]]:
    path = checkpoint.path
    if key is not None:
        wanted = plain(key.strip("."))
        fitting = [prefix for prefix in prefixes if prefix[:-1] == wanted or prefix.endswith(f".{wanted}.")]
        if len(fitting) != 1:
            raise unknown("key", key, (prefix[:-1] for prefix in prefixes), f"--checkpoint-key for {path}")
        return fitting[0], []
    averaged = [prefix for prefix in prefixes if _EMA.search(prefix) and "online" not in prefix]
    if any(prefix.startswith(_LIGHTNING_RAW) for prefix in prefixes):
        averaged = [prefix for prefix in prefixes if prefix.startswith("state_dict.")]
    raw = [prefix for prefix in prefixes if prefix not in averaged]
    swapped, reason = _openmmlab(checkpoint) if averaged and raw else (False, "")
    averaged, raw = (raw, averaged) if swapped else (averaged, raw)
    if not ema and not raw:
        raise InputError(f"{path} holds only EMA weights. Leave out --no-ema.")
    fitting = averaged if ema and averaged else raw
    if len(fitting) > 1:
        names = ", ".join(prefix[:-1] or "(top level)" for prefix in fitting)
        raise InputError(f"{path} holds several copies of the model: {names}. Choose one with --checkpoint-key.")
    taken = fitting[0][:-1] or "top level"
    if fitting is averaged:
        other = " --no-ema takes the others." if raw else ""
        return fitting[0], [f"Using the checkpoint's EMA weights ('{taken}').{reason}{other}"]
    remark = f"Using the checkpoint's raw weights ('{taken}').{reason} Without --no-ema, the others are taken."
    return fitting[0], [remark] if reason else []


def _misfits(state: dict[str, Tensor], model: nn.Module, axis: int) -> list[tuple[int, int] | None]:
    """For each layer, its weight's size along an axis and the checkpoint's, where they differ."""
    layers = [(m.weight, state.get(f"{n}.weight")) for n, m in model.named_modules() if isinstance(m, _LAYERS)]
    sizes = [(own.shape[axis], x.shape[axis]) if x is not None and x.dim() == own.dim() else None for own, x in layers]
    return [pair if pair and pair[0] != pair[1] else None for pair in sizes]


def input_channels(state: dict[str, Tensor], model: nn.Module) -> int | None:
    """The checkpoint's, where they are not the model's."""
    sizes = next(iter(_misfits(state, model, 1)), None)
    return sizes[1] if sizes else None


def head_sizes(state: dict[str, Tensor], model: nn.Module) -> tuple[int, int] | None:
    """The outputs of the model's class head and of the checkpoint's, where only such heads differ."""
    misfits = list(filter(None, _misfits(state, model, 0)))
    return misfits[-1] if misfits and not any(_misfits(state, model, 1)[1:]) else None


def lacking(model: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    """The model's tensors that these leave as they are. safetensors keeps one name for tied tensors."""
    own = model.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in state if name in own}
    return [name for name, x in own.items() if id(x) not in loaded and not name.endswith(_COUNTERS)]


def load_into(model: nn.Module, state: dict[str, Tensor], path: Path, partly: bool = False) -> list[str]:
    """Returns notices. With `partly`, the caller deals with what is `lacking`."""
    own = model.state_dict(keep_vars=True)
    # Older versions of a model saved these, and TorchScript does.
    derived = {f"{at}.{name}".lstrip("."): x for at, layer in model.named_modules() for name, x in held(layer).items()}
    problems = {
        "missing": [] if partly else lacking(model, state),
        "unexpected": [n for n in state if n not in own and n not in derived and not n.endswith(_COUNTERS)],
        "of another shape": [
            f"{n} {list(t.shape)} for {list(own[n].shape)}"
            for n, t in state.items()
            if n in own and t.shape != own[n].shape and not n.endswith(_COUNTERS)
        ],
    }
    if foreign := list(filter(adapters.ANY_PART.search, problems["unexpected"])):
        raise InputError(
            f"{path} holds an adapter that is not peft's LoRA ({some(foreign)}). Name a file.py:factory that builds "
            "the model with its adapter, or merge that with the library that made it."
        )
    if any(problems.values()):
        raise misfit(problems, path)
    floats = [name for name in state if name in own and own[name].is_floating_point()]
    if hollow := [name for name in floats if state[name].is_meta or not state[name].is_floating_point()]:
        raise InputError(f"{path} has quantised or empty tensors for {some(hollow)}. Pass the floating-point weights.")
    require_numbers({name: x for name, x in state.items() if name in own}, path)
    load_state(model, state)
    misshapen = [n for n, x in state.items() if n in derived and n not in own and not take(derived[n], x)]
    return [f"The model computes {some(misshapen)} itself, in another shape than the checkpoint's."] * bool(misshapen)


def misfit(problems: Mapping[str, Collection[str]], path: Path | str) -> InputError:
    found = [f"{len(names)} {kind} ({some(names)})" for kind, names in problems.items() if names]
    return InputError(
        f"{path} does not fit the model. Keys: {'; '.join(found)}. Name the architecture that it was trained as, "
        "with --model-arg KEY=VALUE for its constructor's arguments; --no-ema avoids an incomplete EMA copy."
    )


def require_numbers(state: Mapping[str, Tensor], path: Path) -> None:
    if broken := [name for name, tensor in state.items() if tensor.isnan().any()]:
        raise InputError(f"{path} has NaN in {some(broken)}. Use a checkpoint from before the training diverged.")


def held(layer: nn.Module) -> dict[str, Tensor]:
    """Its own buffers, and the tensors that are plain attributes."""
    return {name: x for name, x in (*layer._buffers.items(), *vars(layer).items()) if isinstance(x, Tensor)}


def take(own: Tensor, stored: Tensor) -> bool:
    """Copy into a tensor that the constructor computed, unless it is that one rounded. False if it does not fit."""
    if own.shape == stored.shape and not torch.equal(own.to(stored.dtype), stored):
        own.data = stored.detach().to(own.dtype, copy=True)
    return own.shape == stored.shape


def load_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load tensors that are known to fit. They go under the model's own layer versions, which some layers demand."""
    versioned = model.state_dict()
    for name in list(versioned):
        if name in state:
            versioned[name] = state[name]
        else:
            del versioned[name]
    model.load_state_dict(versioned, strict=False)


def refresh_caches(model: nn.Module) -> bool:
    """Enter eval mode anew, if the model has a `train` of its own, which may work something out from the weights."""
    if own := any(type(module).train is not nn.Module.train for module in model.modules()):
        model.train()
        model.eval()
    return own


def cut_down(whole: nn.Module, part: nn.Module) -> dict[str, Tensor]:
    """The tensors of a classifier that its headless form has, which timm may rename from `stages.0` to `stages_0`."""
    state = {name.replace("_", "."): tensor for name, tensor in whole.state_dict().items()}
    names = {name: name.replace("_", ".").removeprefix("model.") for name in part.state_dict()}
    return {name: state[stored] for name, stored in names.items() if stored in state}

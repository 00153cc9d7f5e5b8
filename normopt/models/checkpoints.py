"""Find a model's weights among the tensors of a checkpoint. A model is loaded whole or not at all."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor, nn

from normopt.errors import InputError, unknown
from normopt.models.checkpoint_files import Checkpoint, require_no_unread

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|EMA|Ema(?![a-z])|averaged")
_TRAINING_STATE = re.compile(r"opt|sched|scaler|rng")
_MMENGINE_COUNTER = "ema_state_dict.steps"
_LAYERS = (nn.Conv2d, nn.Linear)
_COUNTERS = ("num_batches_tracked", "n_averaged")  # no output depends on them


def _plain(key: str) -> str:
    """Without the parts that DataParallel, torch.compile and the like add, at any depth."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _slots(model: nn.Module) -> dict[str, str]:
    """The model's own keys, by their plain form."""
    return {_plain(key): key for key in model.state_dict()}


def select(
    checkpoint: Checkpoint, model: nn.Module, key: str | None, ema: bool, renames: bool = False
) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors under the one prefix that holds this model, by the model's keys; and what to tell the user.

    With `renames`, the caller knows other names for the keys, so none need match yet.
    """
    slots, path = _slots(model), checkpoint.path
    tensors = {_plain(name): tensor for name, tensor in checkpoint.tensors.items() if name != _MMENGINE_COUNTER}
    tensors = _with_named_ema(tensors, model)
    votes: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(match.end() for match in re.finditer(r"\.", name))]
        votes.update(name[:start] for start in starts if name[start:] in slots and not name.endswith(_COUNTERS))
    if not votes:
        require_no_unread(checkpoint)
        if renames:
            return tensors, []
        raise InputError(
            f"{path} is for another architecture: none of its keys ({_some(tensors)}) "
            f"matches the model's ({_some(slots.values())})."
        )
    # An EMA copy may lack the buffers, and must then be reported, not passed over.
    prefixes = [
        p for p, n in votes.items() if n == max(votes.values()) or (_EMA.search(p) and 2 * n >= max(votes.values()))
    ]
    prefix, remarks = _choose(prefixes, key, ema, checkpoint)
    if unread := [f"'{n}' ({origin})" for n, origin in checkpoint.unread.items() if not _TRAINING_STATE.search(n)]:
        remarks.append(
            f"The tensors inside the checkpoint's pickled {_some(unread)} are not used, since loading an object "
            "could run code. If those are the weights that you want, save their state_dict."
        )
    others = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    inside = {
        n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix) and not n.startswith(others)
    }
    if "." in prefix[:-1] or (prefix and not prefix.startswith(("state_dict", "model_state"))):
        parent = prefix[: prefix[:-1].rfind(".") + 1]
        ignored = [n for n in tensors if n.startswith(parent) and not n.startswith(tuple(prefixes))]
        if ignored := [n for n in ignored if not n.endswith(_COUNTERS) and not _TRAINING_STATE.search(n)]:
            remarks.append(f"The checkpoint's tensors outside '{prefix[:-1]}' are not used: {_some(ignored)}.")
    return {slots.get(name, name): tensor for name, tensor in inside.items()}, remarks


def _with_named_ema(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Turn torch_ema's list of `shadow_params`, and mmcv's `ema_conv1_weight` buffers, into a whole EMA copy."""
    parameters = [_plain(name) for name, _ in model.named_parameters()]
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
    keys = checkpoint.other_keys | checkpoint.tensors.keys()
    if "ema_state_dict" in keys and keys & {"meta.mmengine_version", _MMENGINE_COUNTER}:
        return True, " mmengine swaps the two sets when it saves."
    if not any(re.fullmatch(r"(.*\.)?ema_\w+_weight", key) for key in checkpoint.tensors):
        return False, ""
    swapped = "meta.mmcv_version" in keys and not checkpoint.path.resolve().name.startswith("iter_")
    return swapped, (
        " mmcv swaps the plain keys with its ema_* buffers at the end of an epoch, and the file does not record "
        f"whether it has: it is taken as {'swapped' if swapped else 'not swapped'}."
    )


def _choose(prefixes: list[str], key: str | None, ema: bool, checkpoint: Checkpoint) -> tuple[str, list[str]]:
    path = checkpoint.path
    if key is not None:
        wanted = _plain(key.strip("."))
        fitting = [prefix for prefix in prefixes if prefix[:-1] == wanted or prefix.endswith(f".{wanted}.")]
        if len(fitting) != 1:
            raise unknown("key", key, (prefix[:-1] for prefix in prefixes), f"--checkpoint-key for {path}")
        return fitting[0], []
    averaged = [prefix for prefix in prefixes if _EMA.search(prefix) and "online" not in prefix]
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
    misfit = next(iter(_misfits(state, model, 1)), None)
    return misfit[1] if misfit else None


def head_sizes(state: dict[str, Tensor], model: nn.Module) -> tuple[int, int] | None:
    """The outputs of the model's class head and of the checkpoint's, where only such heads differ."""
    misfits = list(filter(None, _misfits(state, model, 0)))
    return misfits[-1] if misfits and not any(_misfits(state, model, 1)[1:]) else None


def load_into(model: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    own = model.state_dict(keep_vars=True)
    # safetensors keeps one name for tied tensors.
    loaded = {id(own[name]) for name in state if name in own}
    derived = {name for name, _ in model.named_buffers()} - own.keys()  # older versions of a model saved these
    problems = {
        "missing": [n for n, t in own.items() if id(t) not in loaded and not n.endswith(_COUNTERS)],
        "unexpected": [n for n in state if n not in own and n not in derived and not n.endswith(_COUNTERS)],
        "of another shape": [
            f"{n} {list(t.shape)} for {list(own[n].shape)}"
            for n, t in state.items()
            if n in own and t.shape != own[n].shape and not n.endswith(_COUNTERS)
        ],
    }
    if found := [f"{len(names)} {kind} ({_some(names)})" for kind, names in problems.items() if names]:
        raise InputError(
            f"{path} does not fit the model. Keys: {'; '.join(found)}. Name the architecture that it was trained as, "
            "with --model-arg KEY=VALUE for its constructor's arguments; --no-ema avoids an incomplete EMA copy."
        )
    floats = [name for name in state if name in own and own[name].is_floating_point()]
    if hollow := [name for name in floats if state[name].is_meta or not state[name].is_floating_point()]:
        raise InputError(f"{path} has quantised or empty tensors for {_some(hollow)}. Pass the floating-point weights.")
    if broken := [name for name, tensor in state.items() if name in own and tensor.isnan().any()]:
        raise InputError(f"{path} has NaN in {_some(broken)}. Use a checkpoint from before the training diverged.")
    load_state(model, state)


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

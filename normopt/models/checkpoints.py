"""Find a model's weights among the tensors of a checkpoint. A model is loaded whole or not at all."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor, nn

from normopt.errors import InputError, unknown

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])|EMA|Ema(?![a-z])|averaged")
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
    tensors: dict[str, Tensor], model: nn.Module, key: str | None, ema: bool, path: Path
) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors under the one prefix that holds this model, by the model's keys; and what to tell the user."""
    slots = _slots(model)
    tensors = {_plain(name): tensor for name, tensor in tensors.items()}
    tensors = _with_named_ema(tensors, model)
    votes: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(match.end() for match in re.finditer(r"\.", name))]
        votes.update(name[:start] for start in starts if name[start:] in slots and not name.endswith(_COUNTERS))
    if not votes:
        raise InputError(
            f"{path} is for another architecture: none of its keys ({_some(tensors)}) "
            f"matches the model's ({_some(slots.values())})."
        )
    # An EMA copy may lack the buffers, and must then be reported, not passed over.
    prefixes = [
        p for p, n in votes.items() if n == max(votes.values()) or (_EMA.search(p) and 2 * n >= max(votes.values()))
    ]
    prefix, remarks = _choose(prefixes, key, ema, path)
    others = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    inside = {
        n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix) and not n.startswith(others)
    }
    if "." in prefix[:-1] or (prefix and not prefix.startswith(("state_dict", "model_state"))):
        parent = prefix[: prefix[:-1].rfind(".") + 1]
        ignored = [n for n in tensors if n.startswith(parent) and not n.startswith(tuple(prefixes))]
        if ignored := [n for n in ignored if not n.endswith(_COUNTERS) and not re.search(r"opt|sched|scaler|rng", n)]:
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


def _choose(prefixes: list[str], key: str | None, ema: bool, path: Path) -> tuple[str, list[str]]:
    if key is not None:
        wanted = _plain(key.strip("."))
        fitting = [prefix for prefix in prefixes if prefix[:-1] == wanted or prefix.endswith(f".{wanted}.")]
        if len(fitting) != 1:
            raise unknown("key", key, (prefix[:-1] for prefix in prefixes), f"--checkpoint-key for {path}")
        return fitting[0], []
    averaged = [prefix for prefix in prefixes if _EMA.search(prefix) and "online" not in prefix]
    raw = [prefix for prefix in prefixes if prefix not in averaged]
    if not ema and not raw:
        raise InputError(f"{path} holds only EMA weights. Leave out --no-ema.")
    fitting = averaged if ema and averaged else raw
    if len(fitting) > 1:
        names = ", ".join(prefix[:-1] or "(top level)" for prefix in fitting)
        raise InputError(f"{path} holds several copies of the model: {names}. Choose one with --checkpoint-key.")
    remark = f"Using the checkpoint's EMA weights ('{fitting[0][:-1]}')." + (
        " --no-ema takes the others." if raw else ""
    )
    return fitting[0], [remark] if fitting is averaged else []


def infer_sizes(state: dict[str, Tensor], model: nn.Module) -> dict[str, int]:
    """The class count and input channels of the checkpoint, where they are not the model's."""
    layers = [(f"{name}.weight", m.weight) for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    sizes = {}
    for argument, axis, (name, weight) in (
        (("in_chans", 1, layers[0]), ("num_classes", 0, layers[-1])) if layers else ()
    ):
        stored = state.get(name)
        if stored is not None and stored.dim() == weight.dim() and stored.shape[axis] != weight.shape[axis]:
            sizes[argument] = stored.shape[axis]
    return sizes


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


def cut_down(whole: nn.Module, part: nn.Module) -> dict[str, Tensor]:
    """The tensors of a classifier that its headless form has, which timm may rename from `stages.0` to `stages_0`."""
    state = {name.replace("_", "."): tensor for name, tensor in whole.state_dict().items()}
    names = {name: name.replace("_", ".").removeprefix("model.") for name in part.state_dict()}
    return {name: state[stored] for name, stored in names.items() if stored in state}

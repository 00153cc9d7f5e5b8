"""The original's weights, and the probes with its answers, as safetensors."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from normopt import trees
from normopt.bundle import attributes
from normopt.bundle.manifest import PROBES, WEIGHTS
from normopt.errors import InputError
from normopt.graph.calls import Inputs, Named, invoke
from normopt.graph.modules import cast, float_dtype, seeded
from normopt.host.privacy import is_local_path
from normopt.models.checkpoints import load_state, refresh_caches
from normopt.models.input_shapes import MOST_AXES
from normopt.ops import seals
from normopt.verification.compare import Expected

_PAIRS = " as real pairs"


def read(path: Path) -> dict[str, Tensor]:
    """What `save` was given."""
    return {
        name.removesuffix(_PAIRS): torch.view_as_complex(x) if name.endswith(_PAIRS) else x
        for name, x in safetensors.torch.load_file(path).items()
    }


def save(tensors: dict[str, Tensor], path: Path) -> None:
    dense = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        if tensor.dtype == torch.complex128:  # which it has no type for
            name, tensor = name + _PAIRS, torch.view_as_real(tensor)
        dense[name] = tensor
    # safetensors takes neither views nor two names for one tensor, and would make a sealed one copy its memory.
    own, seen = {}, set()
    for name, x in dense.items():
        is_sealed = x.numel() and seals.is_plain(x) and seals.is_sealed(x)
        address = seals.storage_address(x) if is_sealed else x.untyped_storage().data_ptr()
        x = torch.frombuffer(seals.memory(x), dtype=x.dtype).view(x.shape) if is_sealed else x
        own[name] = x.clone() if address in seen else x
        seen.add(address)
    try:
        safetensors.torch.save_file(own, path)
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # it is created for its owner alone


def _state(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def save_weights(model: nn.Module, folder: Path) -> None:
    save(_state(model), folder / WEIGHTS)


def _unfit(model: nn.Module, state: dict[str, Any]) -> list[str]:
    """A buffer may be sized, or set, only as the model trains. Such a one is given the stored shape here."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module._buffers.items():
            x = state.get(f"{path}.{name}".lstrip("."))
            if x is not None and not nn.parameter.is_lazy(buffer) and (buffer is None or buffer.shape != x.shape):
                module._buffers[name] = torch.zeros_like(x)
    own, stored = _state(model), {name: x for name, x in state.items() if isinstance(x, Tensor)}
    unfit = list(own.keys() ^ stored.keys())
    unfit += [n for n in own.keys() & stored.keys() if nn.parameter.is_lazy(own[n]) or own[n].shape != stored[n].shape]
    # Published torchvision detectors freeze their BatchNorms, which then have no counter.
    return sorted(name for name in unfit if not name.endswith("num_batches_tracked"))


def load_weights(model: nn.Module, state: dict[str, Any], example: Inputs | None = None) -> nn.Module:
    """Give an architecture these weights, in their dtypes. A call on `example` may have to make its layers first."""
    model.eval()  # first: the weights are those of eval mode, with any LoRA adapters merged
    if example and _unfit(model, state):
        with contextlib.suppress(Exception), torch.no_grad(), seeded():
            invoke(model, *trees.fresh(example, torch.get_default_dtype()))
    if unfit := _unfit(model, state):
        raise InputError(
            f"The bundle's weights do not fit {type(model).__name__}: {len(unfit)} keys differ, such as {unfit[0]}. "
            "Pass the architecture that was converted, with --model (model=)."
        )
    floats = {name: x for name, x in state.items() if isinstance(x, Tensor) and x.is_floating_point()}
    if floats and (dtype := max(floats.values(), key=Tensor.numel).dtype) != float_dtype(model):
        cast(model, dtype)
    for name, x in model.state_dict(keep_vars=True).items():
        if name in floats and x.is_floating_point() and x.dtype != floats[name].dtype:
            x.data = x.data.to(floats[name].dtype)
    load_state(model, state)
    if refresh_caches(model):
        load_state(model, state)  # LoRA adapters that were taken out and merged again have rounded the weights
    return model


def _encode(tree: Any, name: str, store: dict[str, Tensor]) -> Any:
    if isinstance(tree, Tensor):
        store[name] = tree
        return {"tensor": name}
    if isinstance(tree, Named):
        return {"named": [tree.method, _encode(tree.keywords, name, store)]}
    if type(tree) in (tuple, list):
        return {type(tree).__name__: [_encode(child, f"{name}.{i}", store) for i, child in enumerate(tree)]}
    if type(tree) is dict and all(isinstance(key, str) for key in tree):
        return {"dict": {key: _encode(child, f"{name}.{key}", store) for key, child in tree.items()}}
    if tree is None or isinstance(tree, int | float | str):
        return tree
    raise InputError(
        f"A bundle cannot store an input of type {type(tree).__name__}. "
        "Wrap the model so that it takes tensors, numbers and strings, alone or in tuples, lists and dicts."
    )


def _decode(tree: Any, store: dict[str, Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    [(kind, content)] = tree.items()
    if kind == "named":
        return Named(content[0], _decode(content[1], store))
    if kind == "dict":
        return {key: _decode(child, store) for key, child in content.items()}
    return (
        store[content] if kind == "tensor" else {"tuple": tuple, "list": list}[kind](_decode(c, store) for c in content)
    )


def _transient_buffers(model: nn.Module) -> dict[str, Tensor]:
    kept = model.state_dict().keys()
    return {f"buffer.{name}": buffer for name, buffer in model.named_buffers() if name not in kept}


class Stored(NamedTuple):
    """The manifest's description of `probes.safetensors`."""

    probes: dict[str, Any]
    state: dict[str, Any] | None


class State(NamedTuple):
    """What the original holds besides the tensors of its state_dict, by name."""

    buffers: dict[str, Tensor]
    extra: dict[str, Any]  # from `get_extra_state`
    attributes: dict[str, Any]


def load_state_of(table: dict[str, Any] | None, folder: Path) -> State:
    store = read(folder / PROBES)
    buffers = {name.removeprefix("buffer."): x for name, x in store.items() if name.startswith("buffer.")}
    state = State(buffers, *(dict(_decode(table[part], store)) if table else {} for part in ("extra", "attributes")))
    if not all(isinstance(leaf, Tensor) for _, leaf in trees.leaves(state.attributes)):
        raise ValueError("an attribute that is no tensor")
    return state


def _save_state(model: nn.Module, example: Inputs, store: dict[str, Tensor]) -> dict[str, Any] | None:
    extra = {}
    for name, value in model.state_dict().items():
        with contextlib.suppress(InputError):  # the constructor may reproduce it, which loading checks
            if name.endswith("_extra_state") and not isinstance(value, Tensor) and not _has_path(value):
                _encode(value, name, {})
                extra[name] = value
    state = {"extra": extra, "attributes": attributes.constants(model, example)}
    return {part: _encode(values, part, store) for part, values in state.items()} if any(state.values()) else None


def _has_path(tree: Any) -> bool:
    return any(isinstance(leaf, str) and is_local_path(leaf) for _, leaf in trees.leaves(tree))


def save_probes(probes: dict[str, Expected], model: nn.Module, folder: Path) -> Stored:
    """The model's tensors that are not in its state_dict go here too."""
    store = _transient_buffers(model)
    state = _save_state(model, trees.fresh(probes["example"].inputs, float_dtype(model)), store)
    table = {}
    for kind, probe in probes.items():
        store |= {f"{kind}.{name}": output for name, output in probe.outputs.items()}
        store |= {f"rounded.{kind}.{name}": output for name, output in probe.rounded.items()}
        store |= {f"runs.{kind}.{name}": rows for name, rows in (probe.runs() if probe.runs else {}).items()}
        outputs = {name: {"dtype": probe.dtypes[name], "rounding": probe.rounding[name]} for name in probe.outputs}
        table[kind] = {
            "inputs": _encode(probe.inputs, f"{kind}.input", store),
            "outputs": outputs,
            "outline": probe.outline,
            "cause": probe.cause,
        }
    save(store, folder / PROBES)
    return Stored(table, state)


def load_probes(table: dict[str, Any], folder: Path, dtype: torch.dtype) -> dict[str, Expected]:
    store = read(folder / PROBES)

    if any(x.dim() > MOST_AXES for x in store.values()):
        raise ValueError(f"a probe has more than the limit of {MOST_AXES} axes")

    def under(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): x for key, x in store.items() if key.startswith(prefix)}

    return {
        kind: Expected(
            _decode(probe["inputs"], store),
            {name: store[f"{kind}.{name}"] for name in probe["outputs"]},
            {name: float(output["rounding"]) for name, output in probe["outputs"].items()},
            {name: output["dtype"] for name, output in probe["outputs"].items()},
            probe["outline"],
            dtype,
            rounded=under(f"rounded.{kind}."),
            runs=runs.copy if (runs := under(f"runs.{kind}.")) else None,
            cause=probe.get("cause"),
        )
        for kind, probe in table.items()
    }

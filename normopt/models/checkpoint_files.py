"""Read the tensors out of a checkpoint, without running anything in it."""

import json
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError, summary
from normopt.graph.modules import stored_tensors
from normopt.models import pickles, programs
from normopt.models.pickles import Opaque

_IN_A_FOLDER = ("*.safetensors.index.json", "*.index.json", "*.safetensors", "pytorch_model.bin")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_TRAINERS = re.compile(r"optimizer|scheduler|scaler|rng_state|training_args")  # what transformers saves beside a model
_CONSTANTS = "constants.pkl"
USUAL_NAMES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json"))
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass
class Checkpoint:
    """Keys are joined by dots: `{"model": {"fc.bias": t}}` gives `model.fc.bias`."""

    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # the classes of pickled objects that hold tensors
    others: dict[str, Any] = field(default_factory=dict)  # all that is no tensor, containers and modules included
    constants: int = 0  # the tensors that are part of a TorchScript file's code

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def modules(self) -> dict[str, Opaque]:
        return {key: value for key, value in self.others.items() if pickles.is_module(value)}


def weights_in(folder: Path) -> list[Path]:
    """The checkpoints that go by the usual names, without an adapter's."""
    matches = ([file for file in sorted(folder.glob(name)) if file.name not in ADAPTER_FILES] for name in _IN_A_FOLDER)
    return next(filter(None, matches), [])


def adapter_in(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)


def beside_an_adapter(file: Path) -> InputError:
    return InputError(
        f"There is an adapter beside {file}, which may or may not have it merged. If that is its base, rename it "
        "model.safetensors or pytorch_model.bin. To convert either one alone, move the other away."
    )


def files_of(path: Path) -> list[Path]:
    """The files that hold the tensors: the one that is named, or the shards of an index. A folder may hold either."""
    if path.is_dir():
        found = weights_in(path) or list(filter(None, [adapter_in(path)]))
        if adapter_in(path) and not any(file.name in USUAL_NAMES for file in found):
            for file in sorted(path.iterdir()):
                if file.suffix in _SUFFIXES and file.name not in ADAPTER_FILES and not _TRAINERS.match(file.name):
                    raise beside_an_adapter(file)
        if len(found) != 1:
            raise InputError(f"{path} is a folder without one clear checkpoint. Name the file, or the shards' index.")
        path = found[0]
    head = _head(path)
    if _is_safetensors(head) or not head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return [path]
    try:
        shards = [path.parent / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a checkpoint, nor an index of shards with a 'weight_map'.") from error
    for shard in shards:
        if shard.parent != path.parent or not shard.is_file():
            raise InputError(f"{path} lists the shard {shard.name}, which is not beside it. Put all in one folder.")
    return shards


def read(path: Path) -> Checkpoint:
    checkpoint, files = Checkpoint(path), files_of(path)
    if files == [path] and re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\.", path.name):
        for index in path.parent.glob("*.index.json"):
            if path in files_of(index):
                raise InputError(f"{path} is one shard of several. Pass their index: --checkpoint {index}")
    for file in files:
        for key, value in _flatten(_load(file), ""):
            if isinstance(value, Tensor) and key:
                checkpoint.tensors[key] = value
            elif isinstance(value, Opaque) and _holds_tensors(value):
                checkpoint.unread[key] = value.origin
            else:
                checkpoint.others[key] = value
        if getattr(checkpoint.others.get(""), "origin", "").startswith("__torch__."):
            checkpoint.constants = sum(x.dim() > 0 for x in trees.tensors(pickles.load_torchscript(file, _CONSTANTS)))
    if not checkpoint.tensors:
        if checkpoint.constants:
            raise InputError(f"{path} is frozen TorchScript, whose weights have no names. Convert it as the MODEL.")
        require_no_unread(checkpoint)
        raise InputError(f"{path} holds no named tensors. Save it with torch.save(model.state_dict(), path).")
    return checkpoint


def require_no_unread(checkpoint: Checkpoint) -> None:
    for origin in checkpoint.unread.values():
        raise InputError(
            f"{checkpoint.path} holds a pickled {origin}, and loading that could run code, so it is refused. "
            "If you trust the file, load it yourself and save only its state_dict."
        )


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None


def _is_safetensors(head: bytes) -> bool:
    return head[7:9] == b"\0{"


def _load(path: Path) -> Any:
    head = _head(path)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` to fetch them.")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise InputError(f"{path} is a web page, not a checkpoint. Download the file itself.")
    if not head:
        raise InputError(f"{path} is empty. Save or download the checkpoint again.")
    if (program := None if _is_safetensors(head) else programs.kind_of(path)) == programs.PT2:
        module = programs.load(path, programs.PT2)
        paths = {layer: f"{name}." if name else "" for name, layer in module.named_modules()}
        held = {paths[layer] + name: x for (layer, name), x in stored_tensors(module).items()}
        return {name: x for name, x in held.items() if "lifted_tensor_" not in name}  # which are literals in the code
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if program:
                return pickles.load_torchscript(path)
            # safetensors cannot open a path that is not UTF-8.
            return safetensors.torch.load(file.read()) if _is_safetensors(head) else pickles.load(file)
    except InputError as error:
        raise InputError(f"{path} is refused: {error}.") from None
    except Exception as error:
        cause = "not a readable pickle" if isinstance(error, pickle.UnpicklingError) else summary(error)[:100]
        raise InputError(
            f"{path} is truncated, damaged or not a checkpoint ({cause}). Save or download it again."
        ) from error


def _holds_tensors(value: Opaque) -> bool:
    """Of an object whose tensors are not read."""
    found = (pickles.is_module(x) or isinstance(x, Tensor) for _, x in _flatten(value.state, ""))
    return not value and pickles.members(value) is None and any(found)


def _flatten(tree: Any, key: str, parents: tuple[int, ...] = (), room: int = 8) -> Iterator[tuple[str, Any]]:
    """A module gives the keys of its state_dict. `room` is how deep other containers may still nest."""
    yield key, tree
    if id(tree) in parents or len(parents) > 64:  # a pickle may contain itself
        return
    children: Any = pickles.members(tree) if isinstance(tree, Opaque) else None
    if children is None and room and isinstance(tree, Mapping | list | tuple):
        children, room = tree if isinstance(tree, Mapping) else dict(enumerate(tree)), room - 1
    for name, child in (children or {}).items():
        yield from _flatten(child, f"{key}.{name}" if key else str(name), (*parents, id(tree)), room)

"""Read a bundle, and rebuild its original."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import safetensors
from torch import nn

from normopt import trees
from normopt.bundle import attributes, tensors
from normopt.bundle.manifest import PROBES, ROUNDED, WEIGHTS, Manifest, damaged
from normopt.bundle.rounding import Rounding
from normopt.errors import CheckFailed, InputError
from normopt.formats import FORMATS
from normopt.formats.base import Written
from normopt.graph.calls import split
from normopt.graph.modules import cast, duplicate, snapshot
from normopt.models import labels, outputs, sources, transforms
from normopt.models.sources import Source
from normopt.verification.compare import DEFAULT_RTOL, Tolerance, dtype_name
from normopt.verification.judge import differences
from normopt.verification.verdict import Verdict

# A module, a function that returns one, or a MODEL argument such as "file.py:factory".
Architecture = nn.Module | Callable[[], nn.Module] | str | Source


class Bundle:
    """An opened bundle, whose probes are as they were written. Its weights are checked before they are read."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest = manifest = Manifest.read(self.folder)
        hasher = ThreadPoolExecutor(1)  # which works while the architecture is built
        self._altered_weights = hasher.submit(manifest.altered_files, self.folder, [WEIGHTS])
        hasher.shutdown(wait=False)
        if altered := manifest.altered_files(self.folder, [PROBES] + [ROUNDED] * bool(manifest.precision)):
            raise self._refusal(self._altered_weights.result() | altered)
        try:
            self.dtype = {dtype_name(dtype): dtype for dtype in DEFAULT_RTOL}[manifest.dtype]
            arguments, withheld = dict(manifest.source["arguments"]), list(manifest.source.get("withheld", ()))
            self.source = Source(manifest.source["kind"], manifest.source["name"], arguments, withheld)
            self._state = tensors.load_state_of(manifest.state, self.folder)
            self.recipe = dict(manifest.recipe)
            self.probes = tensors.load_probes(manifest.probes, self.folder, self.dtype)
            self.example = self.probes["example"].inputs
            self.preprocessing = transforms.from_table(manifest.preprocessing) if manifest.preprocessing else None
            self.labels = labels.as_names(manifest.labels)
            self._kept = list(map(str, manifest.keep_outputs or ()))
            self.exports = {name: Written.from_table(entry) for name, entry in manifest.exports.items()}
            self.rounding = (
                Rounding.load(manifest.precision or {}, self.folder) if manifest.format_version > 1 else None
            )
            if (ROUNDED in manifest.checksums) != bool(self.rounding):
                raise ValueError(f"its precision and {ROUNDED} do not go together")
            if self.rounding and self.rounding.drift.keys() != {"module", *self.exports}:
                raise ValueError("its precision does not cover each file")
            listed = {file.partition("/")[0] for file in manifest.checksums}
            for name, format in FORMATS.items():
                if (name in self.exports) != (format.path in listed):
                    raise ValueError(f"no {'checksum' if name in self.exports else 'export'} for {format.path}")
            if self.exports.keys() - FORMATS.keys() or self.source.kind not in sources.KINDS:
                raise ValueError("an unknown format or kind of source")
            if self.source.kind != "code" and ":" in self.source.name:
                raise ValueError("the source is not a plain architecture name")
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, safetensors.SafetensorError) as error:
            raise damaged(self.folder, error) from error

    def require_intact_weights(self) -> None:
        if altered := self._altered_weights.result():
            raise self._refusal(altered)

    def _refusal(self, altered: dict[str, str]) -> CheckFailed:
        return CheckFailed(f"{self.folder}: {' '.join(altered.values())}")

    def can_rebuild(self, model: Architecture | None) -> bool:
        return model is not None or self.source.kind != "code"

    def original(self, model: Architecture | None) -> nn.Module:
        """The original with its weights. Code that the manifest names is never imported."""
        if not self.can_rebuild(model):
            raise InputError(
                f"{self.folder} was made from your own code ({self.source.name}), which a bundle never runs by itself. "
                "Pass the architecture: --model file.py:factory, or normopt.load(bundle, model=...)."
            )
        if model is None:
            module = sources.build_blank(self.source)
        elif isinstance(model, str | Source):
            module = self._build(sources.parse(model) if isinstance(model, str) else model)
        else:
            module = duplicate(model) if isinstance(model, nn.Module) else model()
        if not isinstance(module, nn.Module):
            raise InputError(f"model= must be a torch.nn.Module or return one, not {type(module).__name__}.")
        for probe in self.probes.values():
            if not sources.may_call(module, probe.inputs, chosen=model is not None):
                raise InputError(
                    f"{self.folder} would call the model's '{split(probe.inputs)[2]}', which may do more than compute. "
                    "If you trust it, pass the architecture with --model (model=). A library's method gets no text."
                )
        self.require_intact_weights()
        weights = tensors.read(self.folder / WEIGHTS) | self._state.extra
        tensors.load_weights(module.cpu(), weights, self.example)
        rest, own = dict(self._state.attributes), dict(module.named_buffers())
        for name, buffer in self._state.buffers.items():
            if name in own and own[name].shape == buffer.shape:
                own[name].copy_(buffer)
            else:
                rest[name] = buffer
        outputs.restrict(module, split(self.example)[2], self._kept)
        # Only if need be: a cache that the model has made for itself goes with a key, which is not stored.
        if rest and not self._gives_stored_outputs(module):
            for name, value in rest.items():
                attributes.assign(module, name, trees.fresh(value))
        return module

    def _gives_stored_outputs(self, module: nn.Module) -> bool:
        return bool(Verdict.of(differences(cast(snapshot(module), self.dtype), self.probes.values(), Tolerance())))

    def _build(self, source: Source) -> nn.Module:
        stored = self.source.arguments if source.kind == self.source.kind else {}
        try:
            return sources.build_blank(replace(source, arguments=stored | source.arguments))
        except InputError as error:
            if lacking := [name for name in self.source.withheld if name not in source.arguments]:
                raise InputError(
                    f"{error}. The bundle does not hold its argument {lacking[0]}, which was a path. Give it to verify "
                    f"as --model-arg {lacking[0]}=PATH, or in Python as model=lambda: factory({lacking[0]}=PATH)."
                ) from error
            raise

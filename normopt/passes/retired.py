"""The passes of earlier releases whose work `compile` does. Stored recipes, zoos and baselines still name them."""

from collections.abc import Sequence
from typing import Any

from normopt.passes.cpu.compile import Compile

Step = tuple[str, dict[str, Any]]  # a pass's name and options

# With their options' defaults. An option that `compile` has too is carried over, and the others have no effect.
RETIRED: dict[str, dict[str, Any]] = {
    "fuse-squeeze-excite": {},
    "prepack-convs": {"fuse_activation": True, "engine": "auto", "winograd": True},
    "prepack-linears": {},
    "native-layers": {},
    "fuse-concat": {},
    "replay": {},
}
# These stood beside them, and live on for a GPU and for training. `compile` does their work too.
ABSORBED = ("channels-last", "native-norms", "fuse-blocks")
_FOR_A_GPU = ("conv-epilogue", "cuda-graphs")


def successor(name: str) -> str:
    """The pass that is skipped or counted under this name. The others that are retired were only parts of `compile`."""
    return Compile.name if name == "replay" else name


def upgraded(steps: Sequence[Step]) -> list[Step]:
    """A recipe's steps, with one `compile` at the end in place of all that it has taken over."""
    names = {name for name, _ in steps}
    if names.isdisjoint(RETIRED):
        return list(steps)
    if not names.isdisjoint(_FOR_A_GPU):
        return [(name, options) for name, options in steps if name not in RETIRED]
    winograd = all(options.get("winograd", True) for _, options in steps)
    kept = [(name, options) for name, options in steps if name not in (*RETIRED, *ABSORBED, Compile.name)]
    return [*kept, (Compile.name, {"winograd": winograd})]

"""Modules that a release had under another name. Its pickles still import them by that one."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "normopt.gpu": "normopt.targets.cuda",
    "normopt.gpu.layers": "normopt.layers.triton",
    "normopt.gpu.trials": "normopt.ops.trials",
    "normopt.guards.watch": "normopt.guards.released",
    "normopt.layers.reporting": "normopt.guards.released",
    "normopt.layers.onednn": "normopt.ops.onednn",
}


class Redirect(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])

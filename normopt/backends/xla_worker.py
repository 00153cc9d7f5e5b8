"""The child process of `stablehlo.py`: answers pickled requests on standard input. Imports nothing of normopt."""

import functools
import os
import pickle
import sys
from pathlib import Path
from typing import Any


def export(program: str, folder: str) -> None:
    import torch
    from torch_xla.stablehlo import save_as_stablehlo

    save_as_stablehlo(torch.export.load(program), Path(folder))


@functools.lru_cache(maxsize=1)
def _load(folder: str, token: bytes) -> Any:
    """`token` tells one loading from another: the same folder may hold another program later."""
    from torch_xla.stablehlo import StableHLOGraphModule

    module = StableHLOGraphModule.load(folder)
    for function in module._bundle.stablehlo_funcs:
        function.meta.output_pytree_spec = None  # decoding it can import any module that the file names
    return module


def run(folder: str, token: bytes, arrays: list[Any]) -> list[Any]:
    import torch

    return [output.cpu().numpy() for output in _load(folder, token)(*map(torch.from_numpy, arrays))]


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not end up among the answers
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, *arguments = pickle.load(sys.stdin.buffer)
        answer: tuple[Any, Any]
        try:
            answer = None, {"export": export, "run": run}[name](*arguments)  # type: ignore[operator]
        except OSError as error:
            answer = OSError(error.errno, error.strerror or str(error)), None
        except Exception as error:
            answer = f"torch-xla fails ({type(error).__name__}: {' '.join(str(error).split())[:200]})", None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()

"""What setuptools needs to put libnormopt.so and the extension into a wheel. Both wheels use it."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import library
from setuptools import Extension
from setuptools.command.build_ext import build_ext


def arguments(*, with_normopt: bool) -> dict[str, Any]:
    """For `setup`. normopt runs without the kernels too, on plain PyTorch, so its install goes on if they fail."""
    if sys.platform == "win32":
        sys.exit("normopt needs Linux. On Windows, install it in WSL 2.")

    class BuildLibrary(build_ext):
        def run(self) -> None:
            if with_normopt:
                self.folder_of("normopt.kernels").joinpath("stamp").write_text(library.stamp())
            folder = self.folder_of("normopt_runtime")
            try:
                library.build(folder)
            except (OSError, subprocess.CalledProcessError) as error:
                for name in library.LIBRARY, library.EXTENSION:  # of an earlier source
                    (folder / name).unlink(missing_ok=True)
                (self.warn if with_normopt else sys.exit)(
                    f"The kernels were not built ({error}). They need Linux, g++ and Python's headers."
                )

        def folder_of(self, package: str) -> Path:
            folder = Path(self.get_ext_fullpath(f"{package}.any")).parent
            folder.mkdir(parents=True, exist_ok=True)
            return folder

    return {
        "ext_modules": [Extension("normopt_runtime._binding", [], py_limited_api=True, optional=with_normopt)],
        "cmdclass": {"build_ext": BuildLibrary},
        "options": {"bdist_wheel": {"py_limited_api": "cp311"}},
    }

"""Builds the CPU kernels: one abi3 extension per instruction set, all from the same sources.

Every extension is optional. Where one does not build, the install succeeds and normopt uses the next one down, or
plain PyTorch. NORMOPT_SANITIZE=1 builds with AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import copy
import os
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

SOURCES = [Path("kernels", folder) for folder in ("cpu", "runtime", "python")]
OWN_SOURCES = {"portable": [], "avx2": [Path("kernels/cpu/x86")], "avx512": [Path("kernels/cpu/x86")]}
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}

# No -ffast-math: NaN and inf must propagate, and sums must keep their order.
COMPILE = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-fno-math-errno", "-ffp-contract=fast", "-fvisibility=hidden"]
COMPILE += ["-pthread"]
LINK = ["-pthread"]
if os.environ.get("NORMOPT_SANITIZE") == "1":
    LINK += ["-fsanitize=address,undefined"]
    COMPILE += [*LINK, "-O1", "-g1", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]

USES_DOT_PRODUCTS = 'void f() { asm("tilerelease"); asm("{vex} vpdpbusd %ymm0, %ymm1, %ymm2"); }\n'  # binutils 2.36


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        if "avx2" in INSTRUCTION_SETS and not self.builds(USES_DOT_PRODUCTS):
            for extension in self.extensions:
                extension.define_macros.append(("NORMOPT_OLD_ASSEMBLER", "1"))
        self.force = True  # an earlier build may have used other flags
        self.parallel = self.parallel or True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # The extensions compile the same files with different flags, so each needs its own object folder.
        command = copy.copy(self)
        command.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(command, extension)

    def builds(self, source: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text(source)
            try:
                self.compiler.compile([str(probe)], output_dir=folder)
            except (CCompilerError, ExecError):
                return False
        return True


setup(
    ext_modules=[
        Extension(
            f"normopt_runtime._cpu_{name}",
            sources=sorted(path.as_posix() for folder in SOURCES + OWN_SOURCES[name] for path in folder.glob("*.cpp")),
            depends=sorted(path.as_posix() for folder in SOURCES for path in folder.glob("*.h")),
            include_dirs=["kernels"],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("NORMOPT_MODULE", f"_cpu_{name}")],
            extra_compile_args=[*COMPILE, *flags],
            extra_link_args=[*LINK],
            language="c++",
            py_limited_api=True,
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

"""Compiles libnormopt.so and the Python extension over it. It needs g++ and ninja, and compiles only what has changed.

CXX, CXXFLAGS and LDFLAGS apply, so `CXX=aarch64-linux-gnu-g++` compiles for Arm. NORMOPT_SANITIZE=1 adds
AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KERNELS = ROOT / "kernels"
LIBRARY, EXTENSION, HEADER = "libnormopt.so", "_binding.abi3.so", "normopt.h"

# For each architecture: a build's name in kernels/cpu/microkernels.h, its flags, and the folder of its own code.
AVX2 = "-mavx2 -mfma -mf16c"
BUILDS = {
    "x86_64": {"avx512": (f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl", "x86"), "avx2": (AVX2, "x86")},
    "aarch64": {"neon": ("-DNORMOPT_NEON", "arm")},
}
# These files of cpu/ hold state of the whole process, or run before a build is chosen. They are compiled once.
SHARED = {"buffer", "crew", "host", "meter", "pages", "phases", "processor", "team"}

MOST_JOBS = 8  # each may take 1 GB, and a container sees all of its host's cores

# These override CXXFLAGS. No -ffast-math: NaN and inf must propagate, and sums must keep their order.
FLAGS = "-std=c++17 -O2 -DNDEBUG -fPIC -pthread -fno-fast-math -fno-math-errno -fno-lto -fvisibility=hidden -Wno-psabi"
# Exceptions pass from the library to the extension, so the two must share one unwinder.
NOT_WITH_EXTENSION = {"-static-libgcc", "-static-libstdc++"}
SANITIZE = "-fsanitize=address,undefined -O1 -g1 -fno-sanitize-recover=all -fno-omit-frame-pointer"
NEEDS_BINUTILS_2_36 = 'void f() { asm("tilerelease"); asm("{vex} vpdpbusd %ymm0, %ymm1, %ymm2"); }'
# Reading these would take a third of the time.
PRECOMPILED = """
#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>
#ifdef __AVX2__
#include <immintrin.h>
#endif
"""

# Each build is linked alone and keeps one symbol, its table. Otherwise the linker would take a function that several
# have, such as a template of the standard library, from any of them, and run AVX-512 where there is none.
RULES = """
rule precompile
  description = $out
  command = $cxx $cxxflags $flags -x c++-header $in -o $out
rule compile
  description = $out
  command = $cxx $cxxflags $flags -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule isolate
  description = $out
  command = $cxx -r -nostdlib -Wl,--force-group-allocation $in -o $out && $objcopy --keep-global-symbol=$table $out
rule link
  description = $out
  command = $cxx $cxxflags -shared $in $flags $ldflags -o $out
"""


def stamp() -> str:
    """A digest of the source. Parts that share types or trust each other compare theirs."""
    files = [*KERNELS.rglob("*.cpp"), *KERNELS.rglob("*.h"), *(ROOT / "normopt_runtime").glob("*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]


def build(destination: Path, *, extension: bool = True, only: Sequence[str] = ()) -> None:
    """Leaves the library, its header and the extension there. Raises OSError or CalledProcessError."""
    if sys.platform != "linux":
        raise OSError("it is linked as Linux does it")
    compiler, cxxflags, ldflags = (
        [word for word in shlex.split(text or "") if not (extension and word in NOT_WITH_EXTENSION)]
        for text in (os.environ.get("CXX") or "g++", os.environ.get("CXXFLAGS"), os.environ.get("LDFLAGS"))
    )
    machine, version, objcopy = (
        subprocess.check_output([*compiler, question], text=True).strip()
        for question in ("-dumpmachine", "-dumpversion", "-print-prog-name=objcopy")
    )
    sanitized = os.environ.get("NORMOPT_SANITIZE") == "1"
    folder = ROOT / "build" / "kernels" / f"{machine}-{version}{'-sanitized' * sanitized}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").unlink(missing_ok=True)
    (folder / "kernels").symlink_to(KERNELS)  # so that no command depends on where the checkout is
    flags = SANITIZE * sanitized
    if not _accepts(compiler, NEEDS_BINUTILS_2_36):
        flags += " -DNORMOPT_OLD_ASSEMBLER"
    if _accepts(compiler, "", "-fno-gnu-unique"):  # objcopy cannot hide such symbols
        flags += " -fno-gnu-unique"
    builds = {name: x for name, x in BUILDS.get(machine.partition("-")[0], {}).items() if not only or name in only}
    words = {"cxx": compiler, "cxxflags": cxxflags + FLAGS.split(), "ldflags": ldflags, "objcopy": [objcopy]}
    tools = "\n".join(f"{name} = {_escaped(shlex.join(value))}" for name, value in words.items())
    steps = "\n".join(_steps(folder, builds | {"portable": ("", "")}, flags))
    (folder / "build.ninja").write_text(f"{tools}\n{RULES}\n{steps}\n")

    names = [LIBRARY, EXTENSION][: 1 + extension]
    # pip's own comes first. Beside that one, an environment's ninja 1.11 would start itself without end.
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts")) or "ninja"
    subprocess.run([ninja, "-C", folder, f"-j{min(len(os.sched_getaffinity(0)), MOST_JOBS)}", *names], check=True)
    destination.mkdir(parents=True, exist_ok=True)
    for name in names:  # by a rename, since a process may be running the old one
        os.replace(shutil.copy(folder / name, destination / f"{name}.new"), destination / name)
    shutil.copy(KERNELS / "runtime" / HEADER, destination)


def _steps(folder: Path, builds: dict[str, tuple[str, str]], last_flags: str) -> list[str]:
    steps: list[str] = []

    def add(rule: str, output: str, inputs: str, **variables: str) -> str:
        steps.append(f"build {output}: {rule} {inputs}")
        steps.extend(f"  {name} = {_escaped(value)}" for name, value in variables.items())
        return output

    def compile_all(group: str, sources: list[Path], flags: str) -> str:
        flags = f"-Ikernels {flags} {last_flags}"
        header = folder / f"{group}.h"
        if not header.exists() or header.read_text() != PRECOMPILED:
            header.write_text(PRECOMPILED)
        precompiled = add("precompile", f"{header.name}.gch", header.name, flags=flags)
        objects = []
        for source in sources:
            # Only for those that use it, so that an edit does not compile everything again.
            defined = "".join(
                f" -D{name}={value}" for name, value in macros.items() if name.encode() in source.read_bytes()
            )
            path, own = source.relative_to(KERNELS), f"-include {header.name} {flags}{defined}"
            objects.append(add("compile", f"{group}/{path}.o", f"kernels/{path} | {precompiled}", flags=own))
        return " ".join(objects)

    def sources(name: str) -> list[Path]:
        return sorted((KERNELS / name).glob("*.cpp"))

    macros = {"NORMOPT_STAMP": f"'\"{stamp()}\"'", "NORMOPT_TABLES": ",".join(f"{name}_kernels" for name in builds)}
    linked = []
    for name, (flags, own) in builds.items():
        files = [file for file in sources("cpu") if file.stem not in SHARED] + (sources(f"cpu/{own}") if own else [])
        objects = compile_all(name, files, f"-O3 -ffp-contract=fast {flags} -DNORMOPT_TABLE={name}_kernels")
        linked.append(add("isolate", f"{name}.o", objects, table=f"{name}_kernels"))
    files = [file for file in sources("cpu") if file.stem in SHARED] + sources("runtime")
    shared = compile_all("shared", files, "-ffp-contract=off")

    exports = "kernels/runtime/exports.map"
    # Its threads sleep inside it, so it stays loaded.
    own = f"-Wl,-soname,{LIBRARY},--version-script={exports},-z,nodelete,-z,defs"
    add("link", LIBRARY, f"{shared} {' '.join(linked)} | {exports}", flags=f"{own} {last_flags}")
    include = shlex.quote(sysconfig.get_path("include"))
    objects = compile_all("python", sources("python"), f"-I{include} -DPy_LIMITED_API=0x030B0000")
    # With the older tag, the library beside it comes before any in LD_LIBRARY_PATH.
    add("link", EXTENSION, f"{objects} {LIBRARY}", flags=f"'-Wl,-rpath,$ORIGIN,--disable-new-dtags' {last_flags}")
    return steps


def _accepts(compiler: list[str], source: str, *flags: str) -> bool:
    command = [*compiler, *flags, "-x", "c++", "-c", "-", "-o", os.devnull]
    return subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0


def _escaped(text: str) -> str:
    return text.replace("$", "$$")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "destination",
        type=Path,
        nargs="?",
        help="for libnormopt.so and normopt.h; by default, the checkout gets the library and the extension",
    )
    parser.add_argument("--only", action="append", default=[], metavar="BUILD", help="besides `portable`")
    options = parser.parse_args()
    try:
        build(options.destination or ROOT / "normopt_runtime", extension=not options.destination, only=options.only)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The library was not built: {error}")
    if not options.destination:
        (KERNELS / "stamp").write_text(stamp())


if __name__ == "__main__":
    main()

"""Usage: extras.py EXTRA... [-- PIP OPTION...]

Installs what each of the project's extras needs, and prints the names of those that are now whole. An extra that the
package index lacks costs one line on standard error, and stops nothing.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def requirements(extras: dict[str, list[str]], name: str) -> list[str]:
    """Without the project itself, whose kernels pip would build again for each extra."""
    found = []
    for entry in extras[name]:
        inner = entry.removeprefix("normopt[").removesuffix("]")
        found += requirements(extras, inner) if entry.startswith("normopt[") else [entry]
    return found


def main(arguments: list[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    for name in arguments[:split]:
        needed = requirements(project["optional-dependencies"], name)
        if not any(not one.marker or one.marker.evaluate() for one in map(Requirement, needed)):
            print(f"Going on without the optional {name}, which is not for this system or Python", file=sys.stderr)
            continue
        command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments[split + 1 :], *needed]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 0:
            print(name)
        else:
            errors = [line.removeprefix("ERROR: ") for line in done.stderr.splitlines() if line.startswith("ERROR: ")]
            cause = errors[0] if errors else f"pip stopped with status {done.returncode}"
            print(f"Going on without the optional {name}, which pip cannot get: {cause}", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The C++ that shares out work, on its own. CXXFLAGS=-fsanitize=thread checks the stress test for data races."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels" / "cpu"
UNLIMITED = 2**31 - 1

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups, and threads in a fork's child")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    built = tmp_path_factory.mktemp("driver") / "driver"
    parts = "team", "crew", "host", "buffer", "pages"
    sources = [HERE / "team_driver.cpp", *(SOURCES / f"{name}.cpp" for name in parts)]
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {os.environ.get('CXXFLAGS', '')}")
    subprocess.run([*compiler, "-std=c++17", "-pthread", f"-I{SOURCES}", *sources, "-o", built], check=True)
    return built


@pytest.mark.parametrize("task", ["stress", "fork"])
def test_several_callers_at_once(driver, task):
    subprocess.run([driver, task], env={**os.environ, "NORMOPT_CORES": "8"}, check=True)


def version1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, UNLIMITED),
        ("0::/", {"cpu.max": "100000 0"}, UNLIMITED),
        ("0::/pod/box", {"pod/box/cpu.max": "5000 100000"}, 1),
        ("0::/pod/box", {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"other/cpu.max": "100000 100000"}, UNLIMITED),
        ("4:cpuset:/other\n3:cpu,cpuacct:/box\n0::/", version1("box", "400000") | version1("other", "100000"), 4),
        ("3:cpu:/path/on/the/host", version1(".", "150000"), 2),
        ("3:cpu:/", version1(".", "-1"), UNLIMITED),
        ("nonsense", {}, UNLIMITED),
    ],
)
def test_the_strictest_quota_counts(driver, tmp_path, membership, files, cores):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert int(subprocess.check_output([driver, "quota", tmp_path])) == cores

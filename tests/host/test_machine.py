import os

import pytest

from normopt.host import machine

V1 = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/\n1:name=systemd:/\n0::/\n"
V1_UNLIMITED = {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}
CASES = {
    "v2 in a container": ("0::/\n", {"memory.max": 5000, "cpu.max": "250000 100000"}, 5000, 3),
    "v2 without limits": ("0::/\n", {"memory.max": "max", "cpu.max": "max 100000"}, None, 64),
    "v2 under a slice": (
        "0::/ci.slice/job:1\n",
        {"ci.slice/memory.max": 5000, "ci.slice/job:1/memory.max": 9000, "ci.slice/job:1/cpu.max": "10000 100000"},
        5000,
        1,
    ),
    "v1 in a container": (
        V1,
        V1_UNLIMITED | {"memory/memory.limit_in_bytes": 5000, "cpu/cpu.cfs_quota_us": 4000},
        5000,
        4,
    ),
    "v1 on the host": (V1, V1_UNLIMITED | {"memory/docker/abc/memory.limit_in_bytes": 5000}, 5000, 64),
    "v1 without limits": (V1, V1_UNLIMITED, None, 64),
    "a quota above the cores": ("0::/\n", {"cpu.max": "9900000 100000"}, None, 64),
    "no cgroups": (None, {}, None, 64),
}


@pytest.mark.parametrize(("membership", "files", "memory", "processors"), CASES.values(), ids=CASES)
def test_limits(tmp_path, monkeypatch, membership, files, memory, processors):
    for name, text in (files | ({"membership": membership.strip()} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.memory() == (memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    assert machine.processors() == processors

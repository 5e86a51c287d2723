import math
import os
import platform
import subprocess
import sys

import pytest

from ppa import machine


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_a_v2_quota_on_an_ancestor_counts(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/job\n",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/pod/memory.max": "1000000\n",
    }
    root = system(tmp_path, files)
    assert (machine.cpu_quota(root), machine.usable_cpus(root)) == (0.5, 1)
    assert machine.usable_ram_bytes(root) == 1_000_000


@pytest.mark.parametrize(("quota", "cpus"), [("150000", 1.5), ("-1", math.inf)])
def test_a_v1_quota_counts(tmp_path, quota, cpus):
    files = {
        "proc/self/cgroup": "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    }
    assert machine.cpu_quota(system(tmp_path, files)) == cpus


@pytest.mark.skipif(not machine.can_pin(), reason="needs CPU affinity")
def test_usable_cpus_follow_affinity_which_is_then_restored():
    before = os.sched_getaffinity(0)
    with machine.pin_to_cpus(1):
        assert machine.usable_cpus() == 1
    assert os.sched_getaffinity(0) == before


def job(root, monkeypatch, cores, variable="LOCAL_RANK", quotas=None, seen=True):
    """A machine of 96 CPUs, on which each rank may use a range of them. This is rank 0."""
    files = {"proc/self/environ": "MASTER_PORT=1", "proc/self/cgroup": "0::/job/0\n"}
    for rank, allowed in enumerate(cores if seen else ()):
        # A rank, the script that pinned it, and another job's rank.
        for process, port, cpus in [(100, 1, allowed), (200, 1, range(96)), (300, 2, range(1))]:
            folder = f"proc/{process + rank}"
            files[f"{folder}/environ"] = f"{variable}={rank}\0MASTER_PORT={port}\0"
            files[f"{folder}/status"] = f"Cpus_allowed_list:\t{cpus[0]}-{cpus[-1]}\n"
            files[f"{folder}/cgroup"] = f"0::/job/{rank}\n"
    for group, cpus in (quotas or {}).items():
        files[f"sys/fs/cgroup/{group}/cpu.max"] = f"{cpus}00000 100000\n"
    monkeypatch.setenv(variable, "0")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores[0]), raising=False)
    monkeypatch.setattr(machine, "can_pin", lambda: True)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    return machine.cpus_for_rank(len(cores), system(root, files))


APART = [range(12 * rank, 12 * rank + 12) for rank in range(8)]


@pytest.mark.parametrize(
    ("cores", "options", "share"),
    [
        (APART, {}, 12),
        (APART, {"variable": "SLURM_LOCALID"}, 12),
        (APART, {"seen": False}, 12),
        ([range(96)] * 8, {}, 12),
        ([range(96)] * 8, {"seen": False}, 12),
        ([range(24)] * 8, {}, 3),
        ([range(48)] * 2 + [range(48, 96)] * 2, {}, 24),
        ([range(96)] * 8, {"quotas": {"job": 16}}, 2),
        ([range(96)] * 8, {"quotas": {"job/0": 6}}, 6),
        ([range(2)] * 8, {}, 1),
    ],
)
def test_cpus_are_divided_only_among_the_ranks_that_share_them(
    tmp_path, monkeypatch, cores, options, share
):
    assert job(tmp_path, monkeypatch, cores, **options) == share


def test_ranks_that_inherit_their_cores_share_them(tmp_path, monkeypatch):
    system(tmp_path, {f"proc/{os.getppid()}/status": "Cpus_allowed_list:\t0-11,12,13-23\n"})
    assert job(tmp_path, monkeypatch, [range(24)] * 8, seen=False) == 3


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's malloc")
def test_a_stages_temporary_arrays_are_not_mapped_afresh_for_every_sample():
    program = """
import resource, sys
from ppa import machine
if sys.argv[1] == "kept":
    machine.keep_freed_memory()
for sample in range(21):
    before = before if sample > 1 else resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    temporaries = [bytearray(2**20) for _ in range(8)]
    del temporaries
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    plain, kept = (
        int(subprocess.check_output([sys.executable, "-c", program, way]))
        for way in ("plain", "kept")
    )
    assert kept < plain / 20

import os

import psutil
import pytest

from mlcli.backends import threads
from tests.mock_cgroups import install_mock_cgroups

CORE_COUNT = 64  # CPUs i and i + 64 are the hardware threads of core i
ALL_CPUS = range(2 * CORE_COUNT)


@pytest.fixture
def set_limits(tmp_path, monkeypatch):
    """Mock a host, and return a function that sets the process's affinity and CPU quota."""
    monkeypatch.setattr(threads, "CPU_DIRECTORY", tmp_path)
    for cpu in ALL_CPUS:
        topology_directory = tmp_path / f"cpu{cpu}/topology"
        topology_directory.mkdir(parents=True)
        core = cpu % CORE_COUNT
        (topology_directory / "thread_siblings_list").write_text(f"{core},{core + CORE_COUNT}\n")

    def set_limits(cpus, quota="max"):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: set(cpus), raising=False)
        install_mock_cgroups("0::/\n", {"cpu.max": f"{quota} 100"}, tmp_path, monkeypatch)

    return set_limits


@pytest.mark.parametrize(
    ("cpus", "quota", "expected_count"),
    [
        (ALL_CPUS, "max", 16),
        ([0, 1, 2, 3], "max", 4),
        ([0, 1, 64, 65], "max", 2),
        (ALL_CPUS, 350, 3),
        (ALL_CPUS, 50, 1),
        ([0, 1], 800, 2),
    ],
)
def test_default_follows_physical_cores_affinity_and_quota(set_limits, cpus, quota, expected_count):
    set_limits(cpus, quota)
    assert threads.resolve_thread_count(None) == expected_count


@pytest.mark.parametrize(
    ("cpus_by_process", "quota", "expected_count"),
    [
        ([ALL_CPUS] * 8, "max", 8),
        ([ALL_CPUS] * 8, 1600, 2),
        ([range(16)] * 8, "max", 2),
        ([range(6)] * 6, "max", 1),
        ([range(start, start + 8) for start in range(0, 64, 8)], "max", 8),
        ([range(32)] * 4 + [range(32, 64)] * 4, "max", 8),
    ],
)
def test_processes_divide_only_shared_cores(set_limits, cpus_by_process, quota, expected_count):
    cores_by_process = []
    for cpus in cpus_by_process:
        set_limits(cpus, quota)
        cores_by_process.append(threads.list_available_cores())
    assert threads.compute_default_thread_count(cores_by_process) == expected_count


def test_default_without_topology_is_physical_core_count(tmp_path, monkeypatch):
    install_mock_cgroups(None, {}, tmp_path, monkeypatch)
    monkeypatch.setattr(threads, "CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 12)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12 if logical else 6)
    assert threads.resolve_thread_count(None) == 6

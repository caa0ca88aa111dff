import math

import psutil
import pytest

from mlcli.errors import InputError
from mlcli.utils import cgroups, memory
from tests.mock_cgroups import install_mock_cgroups

V1_MEMBERSHIP = "5:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected_cores"),
    [
        (None, {}, math.inf),
        ("0::/\n", {}, math.inf),
        ("0::/\n", {"cpu.max": "max 100000"}, math.inf),
        ("0::/\n", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a:b/c\n", {"a:b/cpu.max": "100000 50000", "a:b/c/cpu.max": "400000 100000", "d/cpu.max": "1 1"}, 2),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (V1_MEMBERSHIP, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (V1_MEMBERSHIP, {"cpu/docker/abc/cpu.cfs_quota_us": "50", "cpu/docker/abc/cpu.cfs_period_us": "100"}, 0.5),
    ],
)
def test_cpu_quota_is_minimum_over_ancestors(membership, files, expected_cores, tmp_path, monkeypatch):
    install_mock_cgroups(membership, files, tmp_path, monkeypatch)
    assert cgroups.read_cpu_quota() == expected_cores


@pytest.mark.parametrize(
    ("membership", "files", "expected_bytes"),
    [
        (None, {}, None),
        ("0::/\n", {"memory.max": "max"}, None),
        ("0::/job/step\n", {"job/memory.max": "1000000", "job/step/memory.max": "max"}, 1_000_000),
        (V1_MEMBERSHIP, {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        (V1_MEMBERSHIP, {"memory/docker/abc/memory.limit_in_bytes": "2000000"}, 2_000_000),
    ],
)
def test_memory_check_follows_quota(membership, files, expected_bytes, tmp_path, monkeypatch):
    install_mock_cgroups(membership, files, tmp_path, monkeypatch)
    monkeypatch.setattr(memory, "get_total_memory", memory.get_total_memory.__wrapped__)  # without the cache
    limit = expected_bytes or psutil.virtual_memory().total
    memory.require_memory(limit, "One batch", "")
    with pytest.raises(InputError, match="One batch needs"):
        memory.require_memory(limit + 1, "One batch", "")

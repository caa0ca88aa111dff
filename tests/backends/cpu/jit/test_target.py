import platform
from pathlib import Path

import pytest

from mlcli.backends.cpu.jit import target
from tests.backends.cpu.helpers import run_python

CPU_TESTS = Path(__file__).parent.parent

requires_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="requires x86")


@pytest.mark.parametrize(
    ("cpu_name", "cpu_features", "expected_lanes"),
    [pytest.param("haswell", "+avx,+avx2,+fma", 8, marks=requires_x86), ("generic", "", 4)],
)
def test_operations_are_correct_on_another_target_cpu(cpu_name, cpu_features, expected_lanes):
    environment = {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": cpu_features}
    process = run_python("-c", "from mlcli.backends.cpu.jit import target; print(target.LANES)", **environment)
    assert process.stdout == f"{expected_lanes}\n"

    test_paths = [CPU_TESTS / "ops", CPU_TESTS / "runtime" / "test_runtime.py"]
    assert " passed" in run_python("-m", "pytest", "-q", *test_paths, **environment).stdout


@pytest.mark.parametrize(
    ("text", "kibibytes"), [("256K\n", 512), ("1280K\n", 1024), ("4096K\n", 2048), ("4096K", 2048)]
)
def test_l2_size_is_clamped_to_a_power_of_two(tmp_path, text, kibibytes):
    size_file = tmp_path / "size"
    size_file.write_text(text)
    assert target.read_l2_cache_bytes(size_file) == kibibytes * 1024

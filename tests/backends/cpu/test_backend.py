import pytest

from tests.backends.cpu.helpers import TRAINING_SCRIPT, run_python


@pytest.mark.parametrize("module", ["numba", "llvmlite"])
def test_missing_compiler_falls_back_to_numpy_backend(module):
    process = run_python("-c", f"import sys; sys.modules['{module}'] = None" + TRAINING_SCRIPT)
    assert process.stdout.startswith("numpy")
    assert "Numba cannot be loaded" in process.stderr

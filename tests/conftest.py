import logging
import sys
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from mlcli import InputError
from mlcli.backends import open_backend
from mlcli.cli import main
from tests import fake_cupy
from tests.helpers import write_digits

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("quick"), derandomize=False, max_examples=400)
settings.load_profile("quick")


@pytest.fixture
def fake_gpu(monkeypatch):
    """Makes device "cuda" run on the host, under CuPy's rules. Returns the fake module cupy."""
    cupy = fake_cupy.create_cupy_module()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.delitem(sys.modules, "cupyx", raising=False)  # a lazy module of the real CuPy, which would see the fake
    monkeypatch.setitem(sys.modules, "nvmath.bindings", types.SimpleNamespace(cublas=fake_cupy.create_cublas_module()))
    monkeypatch.setattr("mlcli.backends.cuda.ptx.compile_to_ptx", fake_cupy.kernels.retarget_to_host)
    return cupy


GPU_PARAMETERS = ["fake_gpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def select_device(request):
    """Return the device name for `request.param`. Skips the test if that is a real GPU and none is available."""
    if request.param == "fake_gpu":
        request.getfixturevalue("fake_gpu")
        return "cuda"
    if request.param == "cuda":
        try:
            open_backend("cuda")
        except InputError as error:
            pytest.skip(str(error))
    return request.param


device = pytest.fixture(select_device, name="device", params=["cpu", "numpy", *GPU_PARAMETERS])
gpu = pytest.fixture(select_device, name="gpu", params=GPU_PARAMETERS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def log_records(caplog):
    caplog.set_level(logging.INFO, "mlcli")
    return caplog


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working directory with a small idx dataset in digits/ and a config for it in small.yaml."""
    monkeypatch.chdir(tmp_path)
    write_digits(tmp_path / "digits")
    (tmp_path / "small.yaml").write_text(
        """\
data: {source: idx, path: digits, validation: 0.2}
model:
  layers:
    - conv2d: {filters: 4, kernel: 3, activation: relu}
    - maxpool2d: 2
    - flatten
    - dropout: 0.1
    - dense: {units: 3, name: head}
train: {lr: 2e-2, batch_size: 16, epochs: 3}
"""
    )
    return tmp_path


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Runs `mlcli` in this process, checks its exit status, and returns what it printed."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["mlcli", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, captured
        return captured

    return run


@pytest.fixture
def run_mlcli(workspace, run_cli):
    """`run_cli` in the `workspace`."""
    return run_cli

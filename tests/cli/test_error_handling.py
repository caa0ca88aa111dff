import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mlcli.utils import progress
from tests.cli.helpers import NUMPY_OPTIONS

SWEEP = ("sweep", "small.yaml", *NUMPY_OPTIONS)

needs_posix_pipes = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["trian"], "Error: No such command 'trian'. Did you mean 'train'?"),
        (["--bad"], "Error: No such option: --bad"),
        (["eval"], "Error: Missing argument 'RUN'."),
        (["bench"], "Commands:"),
        (["train", "small.yaml", "--epochs", "3"], "Example: mlcli train mnist train.epochs=10"),
        (["train", "small.yaml", "--threads", "0"], "Error: --threads must be greater than or equal to 1, not '0'."),
        (["train", "small.yaml", "--threads", "x"], "Error: --threads must be an integer, not 'x'."),
        (["poem", "--top-p", "x"], "Error: --top-p must be a number, not 'x'."),
        (["poem", "--top-p", "0"], "Error: --top-p must be greater than 0, not '0'."),
        (["poem", "--top-p", "3"], "Error: --top-p must be less than or equal to 1, not '3'."),
        (["sample", "run", "--length", "1000001"], "--length must be less than or equal to 1000000, not '1000001'."),
        (["poem", "--script", "x"], "Error: --script: 'x' is not one of"),
    ],
)
def test_usage_error_exits_with_status_2(arguments, expected_message, run_mlcli):
    captured = run_mlcli(*arguments, status=2)
    assert expected_message in captured.err
    assert captured.out == ""


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["train", "smal.yaml"], "Did you mean 'small.yaml'"),
        (["train", "small.yaml", "train.epoch=3"], "Did you mean 'epochs'"),
        (["train", "small.yaml", "model.layers.conv2d_0.kernel=30"], "small.yaml, line 4"),
        (["train", "small.yaml", "data.path=nowhere"], "nowhere does not exist"),
        (["train", "small.yaml", "--device", "tpu"], "Unknown device 'tpu'"),
        (["train", "digits/t10k-labels-idx1-ubyte"], "t10k-labels-idx1-ubyte"),
        (["eval", "digits"], "not a run"),
        (["predict", "run", "x.npy", "--csv", "--json"], "--csv and --json are mutually exclusive"),
        (["init", "--label", "price"], "--label applies to the config for your data"),
        (["import", "model.onnx", "--mean", "a,b"], "--mean must be numbers separated by commas, not 'a,b'"),
        (["layers", "conv"], "Did you mean 'conv2d'"),
        (["layers", "sgdd"], "Did you mean 'sgd'"),
        (["layers", "--markdown", "--json"], "cannot be combined with KIND or --json"),
        (["bench", "matmul", "--size", "9999999", "9999999", "9"], "GB of memory"),
        (["bench", "matmul", "--dtype", "float8"], "Unknown dtype"),
        (["bench", "conv", "--groups", "5"], "must divide"),
        ([*SWEEP, "train.epochs=1,2", "train.lrr=1,2"], "Did you mean 'lr'"),
        ([*SWEEP, "model.layers.head.unit=3,4"], "Did you mean 'units'"),
        ([*SWEEP, "data.validation=0.2,0"], "ranked on validation"),
        ([*SWEEP, "seed=1,2", "--random", "0"], "from 1 to"),
        ([*SWEEP, "seed=1,2", "--dir", "small.yaml"], "cannot hold trials"),
        ([*SWEEP, "seed=1,2", "data.path=nowhere"], "does not exist"),
        (["runs", "nowhere"], "does not exist"),
        (["compare", "digits"], "not a run"),
        (["report", "digits", "--output", "small.yaml"], "not an HTML file"),
        (["report", "digits", "--output", "nowhere/a.html"], "does not exist"),
        (["report", "digits", "--device", "tpu"], "Unknown device"),
    ],
)
def test_invalid_input_exits_with_status_2_and_writes_nothing(arguments, expected_message, run_mlcli, workspace):
    captured = run_mlcli(*arguments, status=2)
    assert expected_message in captured.err
    assert captured.out == ""
    assert sorted(path.name for path in workspace.iterdir()) == ["digits", "small.yaml"]


def test_truncated_data_file_exits_with_status_2(run_mlcli):
    path = Path("digits/train-images-idx3-ubyte.gz")
    path.write_bytes(path.read_bytes()[:2000])
    stderr = run_mlcli("train", "small.yaml", status=2).err
    assert "train-images-idx3-ubyte.gz: The compressed file is truncated" in stderr


def test_divergence_exits_with_status_1(run_mlcli):
    assert "diverged at step 2" in run_mlcli("train", "small.yaml", "train.lr=1e30", status=1).err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_exits_with_status_130_and_ends_all_tasks(signal_number, run_mlcli, monkeypatch):
    monkeypatch.setattr("mlcli.report.html.write_report", lambda *_, **__: signal.raise_signal(signal_number))
    assert run_mlcli("report", "runs", status=130).err.endswith("Interrupted.\n")
    assert progress.get_active_tasks() == []


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGHUP")
@pytest.mark.parametrize(("handler", "expected_status"), [(signal.SIG_DFL, 130), (signal.SIG_IGN, 0)])
def test_sighup_interrupts_unless_it_is_ignored(handler, expected_status, run_mlcli, monkeypatch, request):
    previous_handler = signal.signal(signal.SIGHUP, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous_handler))
    monkeypatch.setattr("mlcli.cli.commands.data._print_datasets", lambda *_: signal.raise_signal(signal.SIGHUP))
    run_mlcli("data", "list", status=expected_status)
    assert signal.getsignal(signal.SIGHUP) == handler


def run_with_closed_pipe(stream_name, *arguments):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb") as pipe:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream_name: pipe}
        return subprocess.run([sys.executable, "-m", "mlcli", *arguments], text=True, **streams)


@needs_posix_pipes
@pytest.mark.parametrize("arguments", [["--help"], ["runs"], ["runs", "--json"]])
def test_closed_stdout_exits_silently_with_status_141(arguments, workspace):
    process = run_with_closed_pipe("stdout", *arguments)
    assert process.returncode == 141
    assert process.stderr == ""


@needs_posix_pipes
def test_training_continues_when_stderr_is_closed(workspace):
    process = run_with_closed_pipe("stderr", "train", "small.yaml", *NUMPY_OPTIONS, "--json")
    assert process.returncode == 0
    assert json.loads(process.stdout)["steps"] == 24

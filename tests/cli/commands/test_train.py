import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import NUMPY_OPTIONS


def test_result_goes_to_stdout_and_plain_progress_to_stderr(run_mlcli):
    captured = run_mlcli("train", "small.yaml", "train.epochs=2", "--json", "--threads", "1")
    document = json.loads(captured.out)
    assert list(document) == ["run", "steps", "seconds", "test", "baseline", "validation"]
    assert document["steps"] == 16
    assert "epoch 2/2" in captured.err
    assert "\x1b" not in captured.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs a controlling terminal")
def test_closing_the_terminal_saves_a_checkpoint(workspace):
    terminal_fd, child_fd = os.openpty()
    # With `login_tty` it is the controlling terminal, so closing it sends SIGHUP and makes writes fail with EIO.
    script = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.executable, sys.argv[1:])"
    arguments = [sys.executable, "-m", "mlcli", "train", "small.yaml", "train.epochs=1000000", *NUMPY_OPTIONS]
    with subprocess.Popen([sys.executable, "-c", script, *arguments], stdin=child_fd) as process:
        while process.poll() is None and not Path("runs/small/checkpoints/best.safetensors").exists():
            if select.select([terminal_fd], [], [], 0.01)[0]:
                os.read(terminal_fd, 65536)
        os.close(child_fd)
        os.close(terminal_fd)
    metadata = json.loads(Path("runs/small/run.json").read_text())
    assert process.returncode == 130
    assert metadata["error"].startswith(f"Saved at step {metadata['steps']}.")

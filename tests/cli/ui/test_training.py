import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mlcli.cli.ui.training import LogDisplay

REFRESH_EVERY_STEP_SCRIPT = """
import sys

from mlcli.cli import main
from mlcli.cli.ui.training import LiveDisplay

LiveDisplay.refresh_interval_seconds = 0
sys.stderr.isatty = lambda: True
main()
"""


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_live_display_works_in_a_terminal_without_utf8(encoding, workspace):
    environment = os.environ | {"PYTHONIOENCODING": encoding, "FORCE_COLOR": "1", "TERM": "xterm"}
    command = [sys.executable, "-c", REFRESH_EVERY_STEP_SCRIPT, "train", "small.yaml"]
    process = subprocess.run(command, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr
    assert b"samples/s" in process.stderr


def test_smoothed_loss_excludes_the_steps_before_a_restart(capsys):
    display = LogDisplay()
    display.refresh_interval_seconds = 0
    progress = SimpleNamespace(
        seconds=0.0, sample_count=0, epoch=1, epochs=1, steps_per_epoch=2, total_steps=2, worker_stats=()
    )
    for loss in (9.0, 1.0):
        progress.step = 0
        display.on_train_begin(progress)
        progress.batch_statistics = {"loss": loss}
        for step in (1, 2):
            progress.step = step
            display.on_step_end(progress)
    assert capsys.readouterr().err.splitlines()[-1] == "epoch 1/1  step 2/2  loss 1.0000"

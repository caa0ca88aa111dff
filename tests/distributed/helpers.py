import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import mlcli
from tests.helpers import assert_close

REPOSITORY_PATH = Path(mlcli.__file__).parent.parent

# Everything that sharding must get right: batchnorm, dropout, augmentation, momentum, clipping and a partial batch.
# 120 samples in batches of 13 make 10 steps per epoch, and the last batch has 3 samples.
STRESS_OVERRIDES = [
    "model.layers=[conv2d: {filters: 4, kernel: 3}, batchnorm, relu, maxpool2d: 2, flatten, dropout: 0.3,"
    " dense: 8, batchnorm, tanh, dense: 3]",
    "data.augment={crop: 1, flip: true, cutout: 2}",
    "train={optimizer: {sgd: {momentum: 0.9}}, lr: 0.02, batch_size: 13, epochs: 2, clip_norm: 1}",
]


class CallAfterEpoch(mlcli.Callback):
    """Calls `action` once, at the end of `epoch`, while the workers are blocked."""

    def __init__(self, epoch, action):
        self.epoch = epoch
        self.action = action
        self.was_called = False

    def on_epoch_end(self, progress):
        if progress.epoch == self.epoch and not self.was_called:
            self.was_called = True
            self.action()


def run_python(script, *arguments):
    """Run `script` in a new interpreter that imports this checkout, and return its exit status."""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_PATH)}
    return subprocess.run([sys.executable, "-c", script, *arguments], env=environment).returncode


def find_workers(processes):
    """Return the worker processes, without their watchdogs, in the order in which they were started."""
    worker_arguments = (["-m", "mlcli.distributed"], ["-m", "mlcli.sweeps"])
    workers = [process for process in processes if process.info["cmdline"][-2:] in worker_arguments]
    return sorted(workers, key=lambda worker: worker.ppid())


def find_worker_on_host(host, processes):
    return next(worker for worker in find_workers(processes) if worker.info["environ"].get("FAKE_HOST_NAME") == host)


def read_metadata(run):
    return json.loads(Path(run, "run.json").read_text())


def read_last_checkpoint(run):
    return load_file(Path(run, "checkpoints/last.safetensors"))


def read_metrics(run):
    """Return the rows of metrics.jsonl, with their times set to 0."""
    return [json.loads(line) | {"seconds": 0} for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def assert_runs_close(run, expected_run):
    """Assert that the checkpoints, logged metrics and test metrics are equal up to rounding."""
    tensors = read_last_checkpoint(run)
    expected_tensors = read_last_checkpoint(expected_run)
    assert tensors.keys() == expected_tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_allclose(tensor, expected_tensors[name], rtol=0, atol=1e-4, err_msg=name)

    rows = [*read_metrics(run), read_metadata(run)["test"] or {}]
    expected_rows = [*read_metrics(expected_run), read_metadata(expected_run)["test"] or {}]
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row.keys() == expected_row.keys()
        for key in row.keys() - {"kind"}:
            assert_close(row[key], expected_row[key])


def assert_runs_identical(run, expected_run):
    np.testing.assert_equal(read_last_checkpoint(run), read_last_checkpoint(expected_run))
    assert read_metrics(run) == read_metrics(expected_run)

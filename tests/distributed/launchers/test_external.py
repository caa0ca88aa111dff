"""Training under the user's own mpiexec."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli import Workers
from tests.distributed.helpers import (
    STRESS_OVERRIDES,
    assert_runs_close,
    assert_runs_identical,
    read_metadata,
    read_metrics,
)

pytestmark = pytest.mark.usefixtures("fake_hosts")  # for the environment that each rank inherits


def run_mpiexec(home_directories, python_arguments, arguments_by_rank=None):
    """Run Python with one rank in each of `home_directories`. `arguments_by_rank` follow the common arguments."""
    command = [str(Path(sysconfig.get_path("scripts"), "mpiexec"))]
    for rank, home in enumerate(home_directories):
        if rank > 0:
            command.append(":")
        command += ["-n", "1", "-wdir", str(home), "-env", "HOME", str(home), sys.executable, *python_arguments]
        command += arguments_by_rank[rank] if arguments_by_rank else []
    environment = os.environ | {"FI_TCP_IFACE": "lo", "MPIR_CVAR_CH4_NETMOD": "ofi"}
    return subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )


def test_mpiexec_matches_a_single_process_and_only_rank_zero_writes(fake_hosts, workspace):
    arguments = ["-m", "mlcli", "train", "small.yaml", *STRESS_OVERRIDES, "--json"]
    process = run_mpiexec([workspace, fake_hosts / "b"], arguments)
    assert process.returncode == 0, process.stderr
    run = json.loads(process.stdout)["run"]
    assert len(read_metadata(run)["workers"]["machines"]) == 2
    assert_runs_close(run, mlcli.train("small.yaml", STRESS_OVERRIDES).run)
    assert not (fake_hosts / "b" / "runs").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_status", "expected_message"),
    [(["train.epoch=1"], 2, "Did you mean"), (["train.optimizer=sgd", "train.lr=1e30"], 1, "diverged")],
)
def test_error_is_reported_once(overrides, expected_status, expected_message, workspace):
    process = run_mpiexec([workspace, workspace], ["-m", "mlcli", "train", "small.yaml", *overrides])
    assert process.returncode == expected_status, process.stderr
    assert process.stderr.count(expected_message) == 1, process.stderr


@pytest.mark.parametrize(
    ("second_command", "expected_message"),
    [
        (["train", "small.yaml", "train.lr=0.1"], "Rank 1 has overrides=['train.lr=0.1'], but rank 0 has overrides=[]"),
        (["resume", "runs/small"], "Rank 1 has command=resume"),
    ],
)
def test_different_commands_are_rejected(second_command, expected_message, workspace):
    process = run_mpiexec([workspace, workspace], ["-m", "mlcli"], [["train", "small.yaml"], second_command])
    assert process.returncode == 2, process.stderr
    assert process.stderr.count(expected_message) == 1, process.stderr
    assert not Path("runs").exists()


def test_rank_that_does_not_train_ends_the_job(workspace):
    commands = [["train", "small.yaml", "--timeout", "2"], ["runs"]]
    process = run_mpiexec([workspace, workspace], ["-m", "mlcli"], commands)
    assert process.returncode != 0
    assert "Not every rank has started training after 2 s" in process.stderr
    assert not Path("runs").exists()


def test_bound_ranks_use_all_their_cores(workspace):
    script = """
import math, os, mlcli.cli
from mlcli.backends import threads
from mlcli.utils import cgroups
threads.list_available_cores = lambda: [["0", "1", "2"], ["3", "4"]][int(os.environ["PMI_RANK"])]
cgroups.read_cpu_quota = lambda: math.inf
mlcli.cli.main()
"""
    arguments = ["-c", script, "train", "small.yaml", "train.epochs=1", "--device", "numpy"]
    process = run_mpiexec([workspace, workspace], arguments)
    assert process.returncode == 0, process.stderr
    assert [machine["threads"] for machine in read_metadata("runs/small")["workers"]["machines"].values()] == [3, 2]


def test_rank_with_another_version_is_reported(workspace):
    script = """
import os, mlcli, mlcli.cli
if os.environ["PMI_RANK"] == "1":
    mlcli.__version__ = "0.0.1"
mlcli.cli.main()
"""
    process = run_mpiexec([workspace, workspace], ["-c", script, "train", "small.yaml"])
    assert process.returncode == 2, process.stderr
    assert process.stderr.count("#2 has mlcli 0.0.1") == 1, process.stderr
    assert not Path("runs").exists()


def test_local_sgd_stops_at_a_synchronization_and_resumes_exactly(workspace):
    overrides = [*STRESS_OVERRIDES, "train.optimizer=adam", "train.checkpoint_every=3"]
    script = f"""
import signal, mlcli
class Interrupt(mlcli.Callback):
    def on_step_end(self, progress):
        if progress.step == 13:
            signal.raise_signal(signal.SIGTERM)
workers = mlcli.Workers(shares="3,1", average_every=4)
mlcli.train("small.yaml", {overrides}, run="interrupted", threads=1, workers=workers, callbacks=[Interrupt()])
"""
    assert "Saved at step 16" in run_mpiexec([workspace, workspace], ["-c", script]).stderr
    mlcli.resume("interrupted", threads=1, workers=Workers(2, shares="3,1"))
    expected = mlcli.train("small.yaml", overrides, threads=1, workers=Workers(2, shares="3,1", average_every=4))
    assert_runs_identical("interrupted", expected.run)


@pytest.mark.parametrize("batch_size", [5, 1])  # with 1, rank 0 has no rows in any batch
def test_local_sgd_averages_a_metric_with_several_statistics(batch_size, workspace, rng):
    x = rng.random((40, 3), np.float32)
    np.savez("table.npz", x=x, y=x.sum(axis=1))
    overrides = [
        "data={source: npz, path: table.npz}",
        "model.layers=[dense: 1]",
        "train={optimizer: sgd, lr: 0, loss: mse, metrics: [error_variance, mae], epochs: 2}",
        f"train.batch_size={batch_size}",
    ]
    script = f"""
import sys, mlcli
class ErrorVariance(mlcli.Metric):
    name = "error_variance"
    def compute_statistics(self, batch):
        return [batch.compute_mean_error(lambda error: error * error), batch.compute_mean_error(lambda error: error)]
    def compute_result(self, means):
        mean_square, mean = means
        return mean_square - mean**2
class CheckScoreNames(mlcli.Callback):
    def on_step_end(self, progress):
        assert list(progress.batch) == ["loss", "error_variance", "mae"], progress.batch
workers = mlcli.Workers(shares="1,3", average_every=3)
mlcli.train("small.yaml", {overrides}, run="actual", device="numpy", workers=workers, callbacks=[CheckScoreNames()])
mlcli.train("small.yaml", {overrides}, run="expected", device="numpy")
"""
    process = run_mpiexec([workspace, workspace], ["-c", script])
    assert process.returncode == 0, process.stderr

    # With lr=0 the weights are constant, so each epoch's scores equal those of a single process.
    rows = [row for row in read_metrics("actual") if row["kind"] == "epoch"]
    expected_rows = [row for row in read_metrics("expected") if row["kind"] == "epoch"]
    assert len(rows) == 2
    assert expected_rows[0]["error_variance"] > 0.01
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert row == pytest.approx(expected_row, abs=1e-5)


def test_layer_that_mixes_samples_is_rejected(workspace):
    script = """
import mlcli, mlcli.cli
class Reverse(mlcli.layers.Layer):
    kind = "reverse"
    mixes_samples = True
    def forward(self, ctx, x):
        return x[::-1]
mlcli.cli.main()
"""
    arguments = ["-c", script, "train", "small.yaml", "model.layers=[flatten, reverse, dense: 3]"]
    process = run_mpiexec([workspace, workspace], arguments)
    assert process.returncode == 2, process.stderr
    assert process.stderr.count("mixes the samples") == 1, process.stderr
    assert not Path("runs").exists()


def test_slow_rank_gets_a_smaller_share_that_survives_resuming(workspace):
    script = """
import os, time, mlcli
class Delay(mlcli.layers.Layer):
    kind = "delay"
    def forward(self, ctx, x):
        time.sleep(0.005 * len(x) * int(os.environ["PMI_RANK"]))
        return x
    def backward(self, ctx, dy):
        return dy
class StopWhenRebalanced(mlcli.Callback):
    def on_step_end(self, progress):
        _, slow_share = progress.current_shares.values()
        progress.stop = slow_share < 0.3
class StopImmediately(mlcli.Callback):
    def on_train_begin(self, progress):
        progress.stop = True
if os.path.exists("run"):
    mlcli.resume("run", ["train.epochs=101"], workers=mlcli.Workers(), callbacks=[StopImmediately()])
else:
    overrides = ["model.layers=[flatten, delay, dense: 3]", "train.epochs=100"]
    mlcli.train("small.yaml", overrides, run="run", workers=mlcli.Workers(), callbacks=[StopWhenRebalanced()])
"""

    def run_script_and_read_shares():
        process = run_mpiexec([workspace, workspace], ["-c", script])
        assert process.returncode == 0, process.stderr
        return [(entry["step"], *entry["shares"].values()) for entry in read_metadata("run")["shares"]]

    history_after_training = run_script_and_read_shares()
    assert history_after_training[0] == (0, 0.5, 0.5)
    _, _, final_slow_share = history_after_training[-1]
    assert final_slow_share < 0.3
    history_after_resuming = run_script_and_read_shares()
    assert history_after_resuming == history_after_training

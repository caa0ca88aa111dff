"""`--hosts`, through a fake ssh."""

import shutil
import sys
from pathlib import Path

import pytest

import mlcli
from mlcli import InputError, Workers
from tests.distributed.helpers import (
    REPOSITORY_PATH,
    STRESS_OVERRIDES,
    CallAfterEpoch,
    assert_runs_close,
    find_worker_on_host,
    read_metadata,
)
from tests.helpers import write_digits


def install_mlcli_copy(home):
    """Copy the package to a host, with the interpreter `./old python` that imports it. Return the copy's path."""
    package_path = home / "old" / "mlcli"
    shutil.copytree(
        REPOSITORY_PATH / "mlcli", package_path, ignore=shutil.ignore_patterns("*.safetensors", "__pycache__")
    )
    python_path = home / "old python"
    python_path.write_text(f'#!/bin/sh\nPYTHONPATH=old exec {sys.executable} "$@"\n')
    python_path.chmod(0o755)
    return package_path


def test_hosts_need_no_shared_file_system_and_are_not_inherited(fake_hosts, log_records):
    run = mlcli.train("small.yaml", STRESS_OVERRIDES, workers=Workers(hosts="b,local,c", shares="1,2,1")).run
    assert read_metadata(run)["shares"][0]["shares"] == {"local": 0.5, "b": 0.25, "c": 0.25}
    assert_runs_close(run, mlcli.train("small.yaml", STRESS_OVERRIDES).run)
    assert [path.name for path in fake_hosts.glob("*/*")] == ["digits", "digits"]

    mlcli.resume(run, ["train.epochs=3"])  # run.json must never decide where ssh connects
    assert "add --hosts b,local,c" in log_records.text
    assert read_metadata(run)["workers"] is None


def test_startup_error_names_every_host_that_cannot_start(fake_hosts, run_cli):
    init_path = install_mlcli_copy(fake_hosts / "b") / "__init__.py"
    init_path.write_text(init_path.read_text().replace(mlcli.__version__, "0.0.1"))
    stderr = run_cli("train", "small.yaml", "--hosts", "b=./old python,c=$(touch ran),down", status=2).err
    assert "b has mlcli 0.0.1" in stderr
    assert "c cannot start mlcli" in stderr
    assert "down cannot be reached (ssh: connect to host down port 22: No route to host)" in stderr
    assert not Path("runs").exists()
    assert not list(fake_hosts.glob("*/ran"))


def test_host_with_another_module_layout_reports_a_version_mismatch(fake_hosts):
    (install_mlcli_copy(fake_hosts / "b") / "distributed" / "watchdog.py").unlink()
    with pytest.raises(InputError, match="b has another version of mlcli"):
        mlcli.train("small.yaml", workers=Workers(hosts=["b=./old python"]))


@pytest.mark.parametrize("command", [["train", "small.yaml"], ["sweep", "small.yaml", "train.lr=0.01,0.02"]])
def test_startup_error_names_every_host_with_different_data(command, fake_hosts, run_cli):
    write_digits(fake_hosts / "b" / "digits", lambda labels: labels[::-1])
    shutil.rmtree(fake_hosts / "c" / "digits")
    stderr = run_cli(*command, "--hosts", "b,c", status=2).err
    assert f"b has different data in {fake_hosts / 'b' / 'digits'}" in stderr
    assert f"c cannot load the job: {fake_hosts / 'c' / 'digits'} does not exist" in stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("host", ["b;touch ran", "$(touch ran)", "-oProxyCommand=touch ran", "b c", "", "b=-c"])
def test_host_name_with_shell_or_option_syntax_raises_input_error(host, fake_hosts):
    with pytest.raises(InputError, match="is not a host"):
        mlcli.train("small.yaml", workers=Workers(hosts=["c", host]))


def test_training_restarts_without_an_unresponsive_host(fake_hosts, list_test_processes, log_records):
    suspend_b = CallAfterEpoch(1, lambda: find_worker_on_host("b", list_test_processes()).suspend())
    workers = Workers(hosts="local,b,c", timeout=5)
    result = mlcli.train("small.yaml", STRESS_OVERRIDES, workers=workers, callbacks=[suspend_b])
    assert "b has not responded for 5 s. Restarting from step 10 with local, c." in log_records.text
    assert_runs_close(result.run, mlcli.train("small.yaml", STRESS_OVERRIDES).run)

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.helpers import assert_contains_all, train_run, update_run_metadata


def test_missing_default_directory_is_not_an_error(run_mlcli):
    assert "no runs" in run_mlcli("runs").out


def test_killed_and_damaged_runs_are_listed_in_natural_order(run_mlcli, run_json):
    first_run = train_run()
    for name in ("small-2", "small-10", "small-11", "small-12", "sweep/[red]"):
        shutil.copytree(first_run, f"runs/{name}")
    update_run_metadata("runs/small-2", status="running")
    Path("runs/small-10/run.json").write_text('{"status": "fini')
    update_run_metadata("runs/small-11", test={"loss": [1]})
    Path("runs/small-12/run.json").unlink()

    entries = run_json("runs")["runs"]
    assert [entry["status"] for entry in entries] == ["finished", "killed", "damaged", "damaged", "damaged", "finished"]
    assert entries[0]["steps"] == 24
    assert entries[0]["test"] == json.loads((first_run / "run.json").read_text())["test"]
    accuracy = f"{entries[0]['test']['accuracy']:.2%}"
    assert_contains_all(run_mlcli("runs").out, "[red]", "mlcli resume", accuracy, "6 runs")


def test_listing_imports_no_heavy_module(workspace):
    train_run()
    script = "import sys; from mlcli.cli.commands.runs import run_runs_command; run_runs_command(); print(*sys.modules)"
    tokens = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "finished" in tokens
    assert not {"numpy", "pydantic"}.intersection(tokens)


@pytest.mark.skipif(sys.platform == "win32", reason="file names cannot contain control characters")
@pytest.mark.parametrize("command", ["runs", "compare"])
def test_control_characters_in_a_run_name_are_escaped(command, run_mlcli):
    update_run_metadata(train_run(run="runs/a\x1b[2J"), status="interrupted")
    stdout = run_mlcli(command, "runs").out
    assert "\x1b[2J" not in stdout
    assert "a\\x1b[2J" in stdout

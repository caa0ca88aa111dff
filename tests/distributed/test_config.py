from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--workers", "0"], "greater than or equal to 1"),
        (["--workers", "2", "--hosts", "b"], "not both"),
        (["--workers", "2", "--shares", "1,2,3"], "a number for each of worker 1, worker 2"),
        (["--workers", "2", "--shares", "1,0"], "positive number"),
        (["--average-every", "4"], "Add --workers or --hosts"),
    ],
)
def test_invalid_worker_options_exit_with_status_2(options, expected_message, workspace, run_cli):
    pytest.importorskip("mpi4py")
    assert expected_message in run_cli("train", "small.yaml", *options, status=2).err
    assert not Path("runs").exists()

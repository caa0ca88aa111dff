"""Fixtures for tests that start worker processes. All traffic stays on the loopback interface."""

import os
import shutil
import sys
import uuid

import psutil
import pytest

from mlcli.backends.cpu.jit import cache
from tests.distributed.helpers import REPOSITORY_PATH

# Runs the remote command in $FAKE_HOSTS_DIRECTORY/NAME, which is that host's home directory. A host without one is
# unreachable. `ssh -G` resolves the name "local" to this host, and any other to an address that is never contacted.
FAKE_SSH_SCRIPT = """\
import os, sys
*options, host = sys.argv[1 : sys.argv.index("--") + 2]
home = os.path.join(os.environ["FAKE_HOSTS_DIRECTORY"], host)
if "-G" in options:
    print("hostname", "127.0.0.1" if host == "local" else "192.0.2.1")
elif not os.path.isdir(home):
    print(f"ssh: connect to host {host} port 22: No route to host", file=sys.stderr)
    sys.exit(255)
else:
    os.chdir(home)
    print("Welcome to", host, flush=True)
    os.environ.update(HOME=home, SSH_CONNECTION="127.0.0.1 1 127.0.0.1 22", FAKE_HOST_NAME=host)
    os.execv("/bin/sh", ["sh", "-c", sys.argv[-1]])
"""


@pytest.fixture(autouse=True)
def list_test_processes(monkeypatch):
    """A function that lists the test's direct and indirect subprocesses. The test fails if any outlives it."""
    test_id = uuid.uuid4().hex
    monkeypatch.setenv("STARTED_BY_TEST", test_id)

    def list_processes():
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("STARTED_BY_TEST") == test_id and process.pid != os.getpid()
        ]

    yield list_processes

    _, leaked_processes = psutil.wait_procs(list_processes(), timeout=30)
    for process in leaked_processes:
        process.kill()
    assert [process.info["cmdline"] for process in leaked_processes] == []


@pytest.fixture
def fake_hosts(workspace, monkeypatch):
    """Install a fake ssh with the hosts b and c, and return the parent of their home directories.

    Each host has its own copy of the data, and nothing else from the workspace.
    """
    pytest.importorskip("mpi4py")
    ssh_path = workspace / "bin" / "ssh"
    ssh_path.parent.mkdir()
    ssh_path.write_text(f"#!{sys.executable}\n{FAKE_SSH_SCRIPT}")
    ssh_path.chmod(0o755)
    hosts_directory = workspace / "hosts"
    for name in ("b", "c"):
        shutil.copytree(workspace / "digits", hosts_directory / name / "digits")
    cache_root = cache.get_kernel_cache_directory().parent.parent
    monkeypatch.setenv("MLCLI_CACHE", str(cache_root))  # keeps the compiled kernels when HOME changes
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_PATH))
    monkeypatch.setenv("PATH", f"{ssh_path.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_HOSTS_DIRECTORY", str(hosts_directory))
    monkeypatch.setenv("HOME", str(workspace))
    return hosts_directory

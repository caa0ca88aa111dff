"""Resolving `--workers` and `--hosts` to a list of workers, and building the command that starts each one."""

import collections
import dataclasses
import ipaddress
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from mlcli.distributed.config import Workers
from mlcli.errors import InputError

LOOPBACK_ADDRESS = "127.0.0.1"
WATCHDOG_MODULE = "mlcli.distributed.watchdog"
_CONNECT_TIMEOUT = 10  # seconds

# [USER@]NAME[=PYTHON]. No part may begin with "-", which ssh or the remote shell would read as an option.
_HOST_PATTERN = re.compile(
    r"(?P<login>(\w[\w.-]*@)?(?P<name>\w[\w.-]*))(=(?P<python>[^\x00-\x1f-][^\x00-\x1f]*))?", re.ASCII
)


@dataclass(frozen=True)
class WorkerSpec:
    """Where and how to start one worker."""

    name: str  # unique within a job
    ssh_login: str | None = None  # [USER@]NAME, or None for this host
    python: str = sys.executable

    @property
    def is_remote(self) -> bool:
        return self.ssh_login is not None

    def build_command(self, module: str, timeout: float) -> list[str]:
        """Return the command that runs the worker `module` under a watchdog."""
        # A local pipe always closes when the supervisor dies, so a local watchdog needs no timeout.
        watchdog_timeout = str(timeout) if self.is_remote else "inf"
        command = [self.python, "-P", "-m", WATCHDOG_MODULE, watchdog_timeout, module]
        if self.ssh_login is None:
            return command
        connect_timeout = int(min(_CONNECT_TIMEOUT, timeout - 1))
        ssh_options = ["-4", "-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={connect_timeout}"]
        return ["ssh", *ssh_options, "--", self.ssh_login, f"exec {shlex.join(command)}"]

    def build_environment(self) -> dict[str, str]:
        """Return the command's environment. It has no PMI variables, so the worker joins no enclosing MPI job."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("PMI_", "PMIX_"))}
        if not self.is_remote:  # a local worker imports the same modules as this process
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        return environment


def resolve_worker_specs(workers: Workers) -> list[WorkerSpec]:
    """Return the workers in the order given. This host always takes part, and comes first if it is not listed."""
    if not workers.hosts:
        return [WorkerSpec(f"worker {index + 1}") for index in range(workers.count or 1)]
    host_matches = [_parse_host(host) for host in workers.hosts]
    if not shutil.which("ssh"):
        raise InputError("--hosts requires the ssh command, which is not on PATH. Install the OpenSSH client.")
    specs = [_create_host_spec(host_match) for host_match in host_matches]
    if all(spec.is_remote for spec in specs):
        specs.insert(0, WorkerSpec(socket.gethostname()))
    names = make_names_unique(spec.name for spec in specs)
    return [dataclasses.replace(spec, name=name) for spec, name in zip(specs, names, strict=True)]


def make_names_unique(names: Iterable[str]) -> list[str]:
    """Number repeated names: a, b, a becomes a, b, a#2."""
    counts = collections.Counter[str]()
    unique_names = []
    for name in names:
        counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return unique_names


def abbreviate_home(path: str) -> str:
    """Replace a leading home directory with `~`, because the home directory differs between hosts."""
    if Path(path).is_relative_to(Path.home()):
        return f"~/{Path(path).relative_to(Path.home())}"
    return path


def find_network_interface(address: str) -> str | None:
    """Return the name of this host's interface with the IP `address`, or None if it has none."""
    if ipaddress.ip_address(address).is_loopback:
        address = LOOPBACK_ADDRESS
    for interface, interface_addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in interface_addresses):
            return interface
    return None


def _parse_host(host: str) -> re.Match[str]:
    if host_match := _HOST_PATTERN.fullmatch(host):
        return host_match
    raise InputError(
        f"{host!r} in --hosts is not a host name. Write NAME or USER@NAME, and put ports and keys in ~/.ssh/config."
    )


def _create_host_spec(host_match: re.Match[str]) -> WorkerSpec:
    name = host_match["name"]
    login = host_match["login"]
    if _is_local_host(login, name):
        return WorkerSpec(name)
    python = host_match["python"] or abbreviate_home(sys.executable)
    return WorkerSpec(name, login, python.removeprefix("~/"))  # ssh starts in the home directory


def _is_local_host(login: str, name: str) -> bool:
    ssh_config = _read_ssh_config(login)
    try:
        address = socket.gethostbyname(ssh_config.get("hostname", name))
    except OSError, UnicodeError:  # ssh reports the invalid name when the worker starts
        return False
    is_tunnel = ipaddress.ip_address(address).is_loopback and ssh_config.get("port", "22") != "22"
    return find_network_interface(address) is not None and not is_tunnel


def _read_ssh_config(login: str) -> dict[str, str]:
    """Return the user's effective ssh options for `login`. `ssh -G` opens no connection."""
    result = subprocess.run(["ssh", "-G", "--", login], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    options = {}
    for line in result.stdout.splitlines():
        key, _, value = line.partition(" ")
        options[key] = value
    return options

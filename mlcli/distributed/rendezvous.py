"""Joining worker processes that are already running into one MPI world.

MPI_Init exchanges the ranks' addresses through a process manager, in the PMI-1 wire protocol: lines of `key=value`
fields that access a key-value store and a barrier. The supervisor serves that protocol itself, because mpiexec listens
on every network interface, needs the same paths on every host, and cannot report which worker was lost.
"""

import collections
import contextlib
import importlib.metadata
import itertools
import os
import socket
import threading
from collections.abc import Hashable, Mapping, Sequence

from mlcli.distributed.hosts import find_network_interface
from mlcli.distributed.protocol import RankEnvironment

_MAX_VALUE_LENGTH = 1024
_MAX_LINE_LENGTH = 4096
_CONSTANT_REPLIES = {
    "init": "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1",
    "get_maxes": f"cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={_MAX_VALUE_LENGTH}",
    "get_appnum": "cmd=appnum rc=0 appnum=0",
    "finalize": "cmd=finalize_ack rc=0",
}


def get_mpi_versions() -> dict[str, str]:
    """Return the MPICH version by name, or an empty dict if mpi4py or mpich is missing. Neither is imported."""
    try:
        importlib.metadata.version("mpi4py")
        return {"MPICH": importlib.metadata.version("mpich")}
    except importlib.metadata.PackageNotFoundError:
        return {}


class Rendezvous:
    """A PMI server that accepts one connection for each rank, and then stops listening.

    Args:
        host_keys: A value that identifies the host of each rank. Ranks on one host must be adjacent; they communicate
            through shared memory.
        supervisor_addresses: For each rank, the address of this host to which it connects. No other is listened on.

    Attributes:
        rank_environments: The argument for `apply_rank_environment`, by rank.
    """

    def __init__(self, host_keys: Sequence[Hashable], supervisor_addresses: Sequence[str]) -> None:
        local_sizes = collections.Counter(host_keys)
        self._world_size = len(host_keys)
        self._store_name = f"mlcli_{os.urandom(8).hex()}"  # MPICH derives the name of its shared memory from it
        self._store = {"PMI_process_mapping": _format_process_mapping(list(local_sizes.values()))}
        self._barrier = threading.Barrier(self._world_size)
        self._listeners: list[socket.socket] = []
        self.rank_environments: list[RankEnvironment] = []
        for rank, (host_key, address) in enumerate(zip(host_keys, supervisor_addresses, strict=True)):
            listener = socket.create_server((address, 0))
            self._listeners.append(listener)
            threading.Thread(target=self._serve_rank, args=(rank, listener), daemon=True).start()
            self.rank_environments.append(
                {
                    "PMI_PORT": f"{address}:{listener.getsockname()[1]}",
                    "PMI_ID": str(rank),
                    "MPI_LOCALNRANKS": str(local_sizes[host_key]),
                    "MPI_LOCALRANKID": str(rank - host_keys.index(host_key)),
                }
            )

    def close(self) -> None:
        """End the threads that wait for a connection or at the barrier. The others end with their workers."""
        self._barrier.abort()
        for listener in self._listeners:
            with contextlib.suppress(OSError):  # it is already closed if its rank has connected
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _serve_rank(self, rank: int, listener: socket.socket) -> None:
        # After an error the connection closes, and the supervisor learns of the failure from the worker.
        with contextlib.suppress(OSError, KeyError, ValueError, threading.BrokenBarrierError):
            with listener:
                connection, _ = listener.accept()
            with connection, connection.makefile(encoding="ascii") as stream:
                while line := stream.readline(_MAX_LINE_LENGTH):
                    request = dict(field.split("=", 1) for field in line.split())
                    connection.sendall(f"{self._handle_request(rank, request)}\n".encode())

    def _handle_request(self, rank: int, request: Mapping[str, str]) -> str:
        """Return the reply. Raises KeyError for a command that MPI_Init and MPI_Finalize do not use."""
        match request["cmd"]:
            case "initack":
                return f"cmd=initack\ncmd=set size={self._world_size}\ncmd=set rank={rank}\ncmd=set debug=0"
            case "get_my_kvsname":
                return f"cmd=my_kvsname rc=0 kvsname={self._store_name}"
            case "put":
                self._store[request["key"]] = request["value"]
                return "cmd=put_result rc=0"
            case "get" if request["key"] in self._store:
                return f"cmd=get_result rc=0 value={self._store[request['key']]}"
            case "get":
                return "cmd=get_result rc=1"
            case "barrier_in":
                self._barrier.wait()
                return "cmd=barrier_out rc=0"
            case command:
                return _CONSTANT_REPLIES[command]


def apply_rank_environment(environment: RankEnvironment, worker_address: str) -> None:
    """Set the environment variables with which this worker joins the world. Call it before MPI is initialized.

    The worker listens only on the interface of `worker_address`: the loopback interface, or its end of an ssh
    connection, because that route is known to work.
    """
    os.environ.update(environment)
    os.environ.update(
        MPIR_CVAR_CH4_NETMOD="ofi", FI_PROVIDER="tcp", FI_TCP_IFACE=find_network_interface(worker_address) or ""
    )


def _format_process_mapping(rank_counts: Sequence[int]) -> str:
    """Describe the number of ranks on each host as blocks of (first host, host count, ranks per host)."""
    blocks = []
    first_host = 0
    for rank_count, hosts in itertools.groupby(rank_counts):
        host_count = len(list(hosts))
        blocks.append(f"({first_host},{host_count},{rank_count})")
        first_host += host_count
    return f"(vector,{','.join(blocks)})"

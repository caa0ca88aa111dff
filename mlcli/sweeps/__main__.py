"""The entry point of a sweep worker: `python -m mlcli.sweeps`."""

from mlcli.distributed.channel import WorkerConnection


def main() -> None:
    # Heartbeats start before the heavy imports, which can take longer than the timeout on a slow host.
    connection = WorkerConnection()

    from mlcli.distributed.worker import run_worker
    from mlcli.sweeps.worker import serve_trials

    run_worker(connection, serve_trials)


if __name__ == "__main__":
    main()

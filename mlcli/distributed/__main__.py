"""The entry point of a training worker: `python -m mlcli.distributed`."""

from mlcli.distributed.channel import WorkerConnection


def main() -> None:
    # Heartbeats start before the heavy imports, which can take longer than the timeout on a slow host.
    connection = WorkerConnection()

    from mlcli.distributed.worker import run_worker, serve_training

    run_worker(connection, serve_training)


if __name__ == "__main__":
    main()

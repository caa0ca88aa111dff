"""Data-parallel training over MPI.

With `--workers` or `--hosts`, the process that runs the command is the *supervisor*. It does not train: it starts the
workers, monitors them and runs the callbacks.

    supervisor <--JSON lines--> [ssh] <--> watchdog <--> worker <--MPI--> other workers

Under the user's own `mpiexec` or `srun` there is no supervisor, and rank 0 runs the command.

    config          the `Workers` options
    launchers/      `SubprocessLauncher` (the supervisor) and `ExternalLauncher` (under `mpiexec`)
    hosts, pool     where workers run; starting, monitoring and stopping their processes
    protocol        the messages
    channel         their transport
    watchdog        the parent process of each worker
    worker, job     a worker's main function; the job description, startup checks and model replica
    rendezvous      joining running workers into one MPI world
    startup_timeout a timeout for MPI_Init under an external launcher
    communicator    the MPI collectives
    strategies      the training step: gradient all-reduce or local SGD
    load_balancer   each worker's share of a batch
"""

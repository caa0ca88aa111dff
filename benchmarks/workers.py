"""Measure the training step time on several workers, against a baseline with one thread per process.

    python -m benchmarks.workers scaling mnist resnet            # two one-thread workers against one
    python -m benchmarks.workers slow mnist resnet               # one of two workers at half speed (Linux, as root)
    python -m benchmarks.workers busy mnist resnet               # one of two shares its core with a busy loop (Linux)
    python -m benchmarks.workers hosts mnist resnet --hosts b    # this host and b, with all-reduce and with local SGD

Each variant trains on MNIST through `mlcli.train`. The variants are interleaved, and the results are medians of the
rounds. The first variant is the baseline.
"""

import argparse
import logging
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

import mlcli
from mlcli import Workers

WORKLOAD_DIRECTORY = Path(__file__).with_name("workloads")
WARMUP_SECONDS = 1.5  # in which steps are captured and the shares converge
AVERAGE_EVERY = 32

# Scripts that take half of a core. "slow" preempts it for 200 µs in every 400, which to a training step looks like a
# slower CPU. The OS schedules the "busy" loop in time slices of milliseconds.
CONTENTION_SCRIPTS = {
    "busy": "while True: pass",
    "slow": """
import os, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
while True:
    while time.perf_counter() % 4e-4 < 2e-4: pass
    time.sleep(4e-4 - time.perf_counter() % 4e-4)
""",
}


class Variant(NamedTuple):
    workers: Workers | None = None
    callbacks: tuple[mlcli.Callback, ...] = ()


class StepTimer(mlcli.Callback):
    """Times the steps for `duration` seconds after the warm-up, then stops training.

    It samples only at multiples of `average_every`, so that the measurement covers whole local SGD periods.
    """

    def __init__(self, duration, average_every):
        self.duration = duration
        self.average_every = average_every
        self.steps = []
        self.times = []

    def on_step_end(self, progress):
        if progress.seconds <= WARMUP_SECONDS or progress.stop or progress.step % self.average_every:
            return
        self.steps.append(progress.step)
        self.times.append(progress.seconds)
        progress.stop = progress.seconds > self.times[0] + self.duration

    def compute_mean_step_time(self):
        return (self.times[-1] - self.times[0]) / (self.steps[-1] - self.steps[0])


class CoreContention(mlcli.Callback):
    """Pins two workers to one core each, and runs `script` on the second worker's core."""

    def __init__(self, script):
        self.script = script

    def on_train_begin(self, progress):
        descendants = psutil.Process().children(recursive=True)
        first_worker, second_worker = (
            process for process in descendants if process.cmdline()[-2:] == ["-m", "mlcli.distributed"]
        )
        first_core, second_core = psutil.Process().cpu_affinity()[:2]
        self.competing_process = psutil.Popen([sys.executable, "-c", self.script])
        first_worker.cpu_affinity([first_core])
        second_worker.cpu_affinity([second_core])
        self.competing_process.cpu_affinity([second_core])

    def on_train_end(self, progress):
        self.competing_process.kill()
        if self.competing_process.wait() > 0:
            sys.exit("The competing process failed. The slow scenario needs root.")


def measure_step_time(workload, variant, duration):
    """Return the mean seconds per step, including the checkpoints between epochs."""
    timer = StepTimer(duration, variant.workers.average_every if variant.workers else 1)
    with tempfile.TemporaryDirectory() as run_directory:
        mlcli.train(
            WORKLOAD_DIRECTORY / f"{workload}.yaml",
            ["data={source: mnist, validation: 0}", "train.epochs=1000"],
            run=run_directory,
            threads=1,
            workers=variant.workers,
            callbacks=[*variant.callbacks, timer],
        )
    return timer.compute_mean_step_time()


def create_variants(scenario, hosts):
    """Return the variants to compare by name, with the baseline first."""
    if scenario in CONTENTION_SCRIPTS:
        callbacks = (CoreContention(CONTENTION_SCRIPTS[scenario]),)
        return {shares: Variant(Workers(2, shares=shares), callbacks) for shares in ("equal", "auto")}
    if scenario == "scaling":
        return {"one": Variant(), "two": Variant(Workers(2))}
    return {
        "one": Variant(),
        "all-reduce": Variant(Workers(hosts=hosts)),
        "local-sgd": Variant(Workers(hosts=hosts, average_every=AVERAGE_EVERY)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenario", choices=["scaling", *CONTENTION_SCRIPTS, "hosts"])
    parser.add_argument("workloads", nargs="+", choices=["mnist", "lenet", "resnet"])
    parser.add_argument("--hosts", default=())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="the measured time per variant and round")
    options = parser.parse_args()
    logging.disable(logging.WARNING)

    variants = create_variants(options.scenario, options.hosts)
    baseline_name = next(iter(variants))
    for workload in options.workloads:
        step_times = {name: [] for name in variants}
        for _ in range(options.rounds):
            for name, variant in variants.items():
                step_times[name].append(measure_step_time(workload, variant, options.seconds))
        medians = {name: statistics.median(times) for name, times in step_times.items()}
        columns = [
            f"{name} {median * 1e3:.1f} ms ({medians[baseline_name] / median:.2f}×)" for name, median in medians.items()
        ]
        print(f"{workload:8}", *columns, sep="  ", flush=True)


if __name__ == "__main__":
    main()

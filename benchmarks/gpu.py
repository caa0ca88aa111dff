"""Check and time device "cuda" on a machine with a GPU, and time the CPU workloads on all its cores.

    python -m benchmarks.gpu
    python -m benchmarks.gpu steps threads

It needs the extras `dev` and `cuda13` (or `cuda12`), and a PyTorch that was built for CUDA. The stage `poem` downloads
the Tang corpus unless `mlcli data add` has stored it. Every stage has a timeout, and together they are under 8 minutes.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mlcli import InputError
from mlcli.backends import open_backend

ROOT = Path(__file__).parents[1]
WORKLOADS = sorted(ROOT.glob("benchmarks/workloads/*.yaml"))
THREAD_COUNTS = (2, 4, 8, 16)
STAGE_TIMEOUTS = {"tests": 90, "mnist": 30, "poem": 50, "steps": 80, "threads": 220}  # seconds


def list_stage_arguments(stage, run_directory):
    """Return the arguments of `python -m` for `stage`, or None if this machine cannot run it."""
    core_count = psutil.cpu_count(logical=False)
    time_workloads = ["benchmarks.step", *WORKLOADS, "--rounds", "3", "--seconds", "0.2"]
    thread_counts = [str(count) for count in THREAD_COUNTS if count <= psutil.cpu_count()]
    return {
        "tests": ["pytest", "-q", "-m", "gpu", "-n", str(min(core_count, 8))],
        "mnist": ["mlcli", "train", "mnist", "--device", "cuda", "--run", run_directory],
        "poem": ["mlcli", "train", "poem", "train.epochs=1", "--device", "cuda", "--run", run_directory],
        "steps": [*time_workloads, "--device", "cuda"],
        "threads": [*time_workloads, "--threads", *thread_counts] if len(thread_counts) > 1 else None,
    }[stage]


def run_stage(stage):
    """Return whether the stage passed or was skipped."""
    print(f"== {stage}", flush=True)
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as run_directory:
        arguments = list_stage_arguments(stage, run_directory)
        if arguments is None:
            print("skipped: fewer than 4 CPUs")
            return True
        try:
            process = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, timeout=STAGE_TIMEOUTS[stage])
        except subprocess.TimeoutExpired:
            print(f"timed out after {STAGE_TIMEOUTS[stage]} s", flush=True)
            return False
    print(f"exit status {process.returncode} after {time.perf_counter() - start_time:.0f} s", flush=True)
    return process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", choices=STAGE_TIMEOUTS, help="by default all")
    stages = parser.parse_args().stages or STAGE_TIMEOUTS
    try:
        print(open_backend("cuda").describe()["gpu"], flush=True)  # without one, pytest would skip and pass
    except InputError as error:
        sys.exit(str(error))
    failed_stages = [stage for stage in stages if not run_stage(stage)]
    if failed_stages:
        sys.exit(f"failed: {', '.join(failed_stages)}")


if __name__ == "__main__":
    main()

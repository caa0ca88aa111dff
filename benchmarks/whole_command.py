"""Time `mlcli train mnist-fast` from start to exit on five seeds, beside the same recipe in tuned PyTorch.

python -m benchmarks.whole_command
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks.step import PEER_ENVIRONMENT

SEEDS = range(5)


class RunResult(NamedTuple):
    seconds: float
    accuracy: float


def time_module(arguments, environment):
    start_time = time.perf_counter()
    command = [sys.executable, "-m", *arguments]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    return RunResult(time.perf_counter() - start_time, json.loads(process.stdout)["test"]["accuracy"])


def time_frameworks(seed):
    with tempfile.TemporaryDirectory() as run_directory:
        options = [f"seed={seed}", "--threads", "2", "--run", run_directory, "--json"]
        mlcli_result = time_module(["mlcli", "train", "mnist-fast", *options], {})
    return {"mlcli": mlcli_result, "torch": time_module(["benchmarks.torch_mnist_fast", str(seed)], PEER_ENVIRONMENT)}


def main():
    time_frameworks(SEEDS[0])  # fills the kernel and page caches
    rounds = [time_frameworks(seed) for seed in SEEDS]
    median_seconds = {}
    for framework in ("mlcli", "torch"):
        results = [results_by_framework[framework] for results_by_framework in rounds]
        median_seconds[framework] = statistics.median(result.seconds for result in results)
        print(f"{framework}: {median_seconds[framework]:.2f} s,", *(f"{result.accuracy:.2%}" for result in results))
    print(f"speedup {median_seconds['torch'] / median_seconds['mlcli']:.2f}×")


if __name__ == "__main__":
    main()

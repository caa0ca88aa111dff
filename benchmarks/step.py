"""Time the training step of configs beside the same models in tuned PyTorch, and print the speedups.

    python -m benchmarks.step mnist
    python -m benchmarks.step lenet train.batch_size=256 --threads 1 2
    python -m benchmarks.step benchmarks/models/*.yaml --task predict
    python -m benchmarks.step benchmarks/workloads/*.yaml train.batch_size=1 --onnxruntime

Each framework runs in its own process. They are timed alternately, so that all see the same host load.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# An allocator that keeps freed memory more than doubles PyTorch's speed on some models.
PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SPIN_DOWN_SECONDS = 0.25  # for the previous framework's threads to stop busy-waiting


class Measurement(NamedTuple):
    seconds: float  # the median of one call
    peak_bytes: int


def start_timing_process(framework, config, overrides, thread_count, options):
    """Start `benchmarks.peers`, and return it once it has warmed up."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    if framework != "mlcli":
        environment |= PEER_ENVIRONMENT
    if options.avx2:
        environment |= AVX2_ENVIRONMENT
    arguments = [framework, options.task, str(thread_count), options.device, config, *overrides]
    command = [sys.executable, "-m", "benchmarks.peers", *arguments]
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    if process.stdout.readline().strip() != "ready":
        sys.exit(f"{framework} could not run {config}")
    return process


def measure_frameworks(frameworks, config, overrides, thread_count, options):
    """Return a `Measurement` for each of `frameworks`."""
    if options.device == "cpu":  # fill the kernel cache, so that the compiler's memory is not measured
        start_timing_process("mlcli", config, overrides, thread_count, options).communicate()
    processes = [start_timing_process(framework, config, overrides, thread_count, options) for framework in frameworks]
    histories = [[] for _ in processes]
    for _ in range(options.rounds):
        for process, history in zip(processes, histories, strict=True):
            time.sleep(SPIN_DOWN_SECONDS)
            print(options.seconds, file=process.stdin, flush=True)
            history.append(Measurement(*json.loads(process.stdout.readline())))
    for process in processes:
        process.communicate()
    return [
        Measurement(statistics.median(entry.seconds for entry in history), history[-1].peak_bytes)
        for history in histories
    ]


def print_comparison(frameworks, configs, overrides, thread_count, options):
    """The speedup is that of the first of `frameworks` over the fastest of the others."""
    time_headers = [f"{framework + ' ms':>14}" for framework in frameworks]
    memory_headers = [f"{framework + ' MB':>14}" for framework in frameworks]
    print(f"{f'{thread_count} threads':20}", *time_headers, "speedup", *memory_headers)
    speedups = []
    for config in configs:
        measurements = measure_frameworks(frameworks, config, overrides, thread_count, options)
        speedups.append(min(peer.seconds for peer in measurements[1:]) / measurements[0].seconds)
        time_cells = [f"{entry.seconds * 1e3:14.3f}" for entry in measurements]
        memory_cells = [f"{entry.peak_bytes / 1e6:14.0f}" for entry in measurements]
        print(f"{Path(config).stem:20}", *time_cells, f"{speedups[-1]:6.2f}×", *memory_cells, flush=True)
    if len(speedups) > 1:
        print(f"geometric mean {statistics.geometric_mean(speedups):.2f}×, lowest {min(speedups):.2f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="configs, and KEY=VALUE overrides for all of them")
    parser.add_argument("--task", choices=["train", "predict"], default="train")
    parser.add_argument("--threads", type=int, nargs="+", default=[2], help="one table for each count")
    parser.add_argument("--device", choices=["cpu", "numpy", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="for each framework in each round")
    parser.add_argument("--avx2", action="store_true", help="limit every framework to AVX2")
    parser.add_argument("--keras", action="store_true", help="add Keras on TensorFlow and on JAX, for the workloads")
    parser.add_argument("--onnxruntime", action="store_true", help="time prediction beside ONNX Runtime instead")
    options = parser.parse_args()
    configs = [argument for argument in options.configs if "=" not in argument]
    overrides = [argument for argument in options.configs if "=" in argument]
    frameworks = ["mlcli", "torch"]
    if options.keras:
        frameworks += ["tensorflow", "jax"]
    if options.onnxruntime:
        frameworks = ["mlcli", "onnxruntime"]
        options.task = "predict"
    for thread_count in options.threads:
        print_comparison(frameworks, configs, overrides, thread_count, options)


if __name__ == "__main__":
    main()

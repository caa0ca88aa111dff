"""Project the speedup on up to 64 identical hosts, from costs measured on this host and assumed network links.

    python -m benchmarks.projection mnist resnet poem

Measured: the one-thread step time for each shard size, the bytes to all-reduce, and the number of batchnorm
all-reduces per step.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np

from benchmarks.workers import AVERAGE_EVERY, WORKLOAD_DIRECTORY
from mlcli.bench.timing import measure_after_warmup
from mlcli.inspection.random_inputs import build_graph_from_config, build_model_from_graph, create_random_batch
from mlcli.runs.config import read_config

HOST_COUNTS = (2, 4, 8, 16, 32, 64)


class NetworkLink(NamedTuple):
    latency: float  # seconds, one way
    bandwidth: float  # bytes per second
    is_shared_medium: bool  # all hosts use one channel, and each byte crosses it twice, through the access point

    def estimate_all_reduce_time(self, byte_count, host_count):
        """Model recursive halving and doubling: 2 log₂ N rounds, in which each host sends the buffer about twice."""
        transferred_bytes = 2 * (host_count - 1) / host_count * byte_count
        if self.is_shared_medium:
            transferred_bytes *= 2 * host_count
        return 2 * self.estimate_small_all_reduce_time(host_count) + transferred_bytes / self.bandwidth

    def estimate_small_all_reduce_time(self, host_count):
        """Model a latency-bound all-reduce: log₂ N rounds."""
        return math.log2(host_count) * self.latency


LINKS = {
    "gigabit": NetworkLink(latency=1e-4, bandwidth=940e6 / 8, is_shared_medium=False),
    "Wi-Fi": NetworkLink(latency=2e-3, bandwidth=200e6 / 8, is_shared_medium=True),
}


class StepCosts(NamedTuple):
    shard_sizes: dict[int, int]  # rows, by host count
    compute_times: dict[int, float]  # seconds, by host count
    gradient_bytes: int
    state_bytes: int  # weights, optimizer state and batchnorm statistics, which local SGD averages
    small_all_reduce_count: int

    def project_speedup(self, link, host_count, average_every):
        if average_every == 1:
            communication_time = link.estimate_all_reduce_time(self.gradient_bytes, host_count)
            communication_time += self.small_all_reduce_count * link.estimate_small_all_reduce_time(host_count)
        else:
            communication_time = link.estimate_all_reduce_time(self.state_bytes, host_count) / average_every
        return self.compute_times[1] / (self.compute_times[host_count] + communication_time)


def measure_step_costs(workload):
    config = read_config(WORKLOAD_DIRECTORY / f"{workload}.yaml")
    graph = build_graph_from_config(config)
    model = build_model_from_graph(config, graph, "cpu", 1)
    x, y = create_random_batch(graph, config.train, np.random.default_rng(0))

    def measure_compute_time(row_count):
        return measure_after_warmup(lambda: model.train_step(x[:row_count], y[:row_count]), 1.0)

    shard_sizes = {host_count: math.ceil(config.train.batch_size / host_count) for host_count in (1, *HOST_COUNTS)}
    batchnorm_count = sum(node.layer.uses_batch_statistics for node in graph.nodes)
    return StepCosts(
        shard_sizes,
        compute_times={host_count: measure_compute_time(row_count) for host_count, row_count in shard_sizes.items()},
        gradient_bytes=model.network.store.flat_gradients.nbytes,
        state_bytes=sum(array.nbytes for array in model.trainer.get_mutable_arrays()),
        small_all_reduce_count=2 * batchnorm_count,  # one in each pass
    )


def print_projection(workload, costs):
    """Print the measured costs, and one Markdown table row per link and averaging period."""
    compute_times = ", ".join(
        f"{costs.shard_sizes[host_count]} rows {seconds * 1e3:.3g} ms"
        for host_count, seconds in costs.compute_times.items()
    )
    traffic = f"{costs.gradient_bytes / 1e6:.2f} MB and {costs.small_all_reduce_count} small all-reduces per step"
    print(f"{workload}: {compute_times}; {traffic}")
    for link_name, link in LINKS.items():
        for average_every in (1, AVERAGE_EVERY):
            speedups = [f"{costs.project_speedup(link, host_count, average_every):.2g}" for host_count in HOST_COUNTS]
            print(f"| {workload} | {link_name} | {average_every} | {' | '.join(speedups)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=[path.stem for path in WORKLOAD_DIRECTORY.glob("*.yaml")])
    options = parser.parse_args()
    print(f"| Workload | Link | Average every | {' | '.join(map(str, HOST_COUNTS))} |")
    for workload in options.workloads:
        print_projection(workload, measure_step_costs(workload))


if __name__ == "__main__":
    main()

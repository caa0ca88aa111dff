"""Profiling a model on random data: the time of a training step, of a prediction, and of each layer."""

import collections
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mlcli.bench.timing import make_synchronous, measure_after_warmup, measure_median_seconds
from mlcli.graph.ir import Graph, Node
from mlcli.inspection.random_inputs import build_graph_from_config, build_model_from_graph, create_random_batch
from mlcli.model import Model
from mlcli.runs.config import RunConfig
from mlcli.utils.shapes import N

# For each of the three measurements: training step, prediction and layers.
TIME_BUDGET_SECONDS = 1.5

Stage = Node | str  # a node of the fused graph, or another part of a training step, such as "optimizer"


class LayerTiming(NamedTuple):
    """The time of one layer, fused group of layers, or other stage of a training step.

    Attributes:
        operation: The layer's kind, or the kinds of all layers of a fused group. Empty for other stages.
        gflops: GFLOP/s over both passes, counting the operations of the direct algorithm. None for a stage without
            matrix multiplications.
        time_fraction: The stage's fraction of the time of all stages.
    """

    name: str
    operation: str
    forward_seconds: float
    backward_seconds: float
    gflops: float | None
    time_fraction: float


class ModelProfile(NamedTuple):
    batch_size: int
    step_seconds: float  # measured without the per-layer timers
    predict_seconds: float
    gflops: float
    layer_timings: list[LayerTiming]


def profile_model(config: RunConfig, device: str = "cpu", threads: int | None = None) -> ModelProfile:
    """Time the config's model on one random batch of `train.batch_size` samples."""
    graph = build_graph_from_config(config)
    batch_size = config.train.batch_size
    *inputs, labels = create_random_batch(graph, config.train, np.random.default_rng(config.seed))
    x = inputs[0] if len(inputs) == 1 else inputs

    model = build_model_from_graph(config, graph, device, threads)
    run_step = make_synchronous(lambda: model.train_step(x, labels), model.ops)
    step_seconds = measure_after_warmup(run_step, TIME_BUDGET_SECONDS)
    predict_seconds = measure_after_warmup(lambda: model.predict(x, batch_size), TIME_BUDGET_SECONDS)

    # The timers are captured with the training step, so they need a model that has not run one yet.
    model = build_model_from_graph(config, graph, device, threads)
    stage_seconds = _measure_stages(model, lambda: model.train_step(x, labels))
    total_seconds = sum(sum(seconds.values()) for seconds in stage_seconds.values())

    batch_scale = batch_size / N if config.model.batched else 1  # the graph's shapes have the placeholder batch size N
    timings = []
    total_flops = 0.0
    for stage, seconds in stage_seconds.items():
        flops = _count_training_flops(model.network.graph, stage) * batch_scale
        timings.append(_create_layer_timing(stage, seconds, flops, total_seconds))
        total_flops += flops
    return ModelProfile(batch_size, step_seconds, predict_seconds, total_flops / step_seconds / 1e9, timings)


def _measure_stages(model: Model, train_step: Callable[[], Any]) -> dict[Stage, dict[str, float]]:
    """Return the median seconds of each stage by direction ("forward" or "backward"), in order of execution."""
    durations: dict[tuple[Stage, str], list[float]] = collections.defaultdict(list)
    stage_start = 0.0

    def add_timer(stage: Stage, direction: str) -> None:
        def record_duration() -> tuple[()]:
            nonlocal stage_start
            model.ops.synchronize()
            durations[stage, direction].append(time.perf_counter() - stage_start)
            stage_start = time.perf_counter()
            return ()

        model.ops.python(record_duration)

    def run_timed_step() -> None:
        nonlocal stage_start
        stage_start = time.perf_counter()
        train_step()

    model.network.observer = add_timer
    run_timed_step()
    durations.clear()  # the first step includes planning and compilation
    measure_median_seconds(run_timed_step, TIME_BUDGET_SECONDS)

    stage_seconds: dict[Stage, dict[str, float]] = collections.defaultdict(dict)
    for (stage, direction), stage_durations in durations.items():
        stage_seconds[stage][direction] = statistics.median(stage_durations)
    return stage_seconds


def _count_training_flops(graph: Graph, stage: Stage) -> int:
    """Count the FLOPs of a stage's matrix multiplications in the forward and backward pass."""
    if not isinstance(stage, Node):
        return 0
    upstream_nodes, _ = graph.find_dependencies(stage.inputs)
    needs_input_gradient = any(node.parameters for node in upstream_nodes)
    matmul_count = 3 if needs_input_gradient else 2  # the output, the weight gradient and the input gradient
    input_shapes = [graph.shapes[value] for value in stage.inputs]
    return 2 * matmul_count * stage.layer.count_multiply_adds(*input_shapes)


def _create_layer_timing(
    stage: Stage, seconds_by_direction: dict[str, float], flops: float, total_seconds: float
) -> LayerTiming:
    forward_seconds = seconds_by_direction.get("forward", 0.0)
    backward_seconds = seconds_by_direction.get("backward", 0.0)
    seconds = forward_seconds + backward_seconds
    gflops = flops / seconds / 1e9 if flops else None
    name = stage.path if isinstance(stage, Node) else stage
    operation = stage.layer.get_type_name() if isinstance(stage, Node) else ""
    return LayerTiming(name, operation, forward_seconds, backward_seconds, gflops, seconds / total_seconds)

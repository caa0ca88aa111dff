"""The process in which `benchmarks.step` times one framework.

    python -m benchmarks.peers FRAMEWORK TASK THREAD_COUNT DEVICE CONFIG [KEY=VALUE ...]

It prints "ready" after the warm-up. For each line on stdin, a time budget in seconds, it then prints the JSON list
[median seconds per call, peak resident bytes]. Peer frameworks are imported lazily, so that they do not add to each
other's memory.
"""

import functools
import json
import os
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

from mlcli.backends import open_backend
from mlcli.bench.timing import make_synchronous, measure_median_seconds
from mlcli.graph.network import Network
from mlcli.inspection.random_inputs import build_graph_from_config, build_model_from_graph, create_random_batch
from mlcli.runs.config import read_config
from mlcli.training.inference import EVALUATION_BATCH_SIZE
from mlcli.training.objective import Objective

WARMUP_CALL_COUNT = 3


def create_mlcli_tasks(config, graph, batch, thread_count, device):
    """Use the public API, so that validating and copying the batch are timed too."""
    *inputs, labels = batch
    x = inputs[0] if len(inputs) == 1 else inputs
    model = build_model_from_graph(config, graph, device, thread_count)
    if device == "cuda":  # the batch is already on the GPU, as it is in a run and for PyTorch
        device_batch = [model.ops.constant(array) for array in batch]
        train_step = functools.partial(model.trainer.step, device_batch, config.train.base_lr)
    else:
        train_step = functools.partial(model.train_step, x, labels)
    # Predict in one batch, as the peers do. The default would split a larger one.
    predict_batch_size = len(labels) if len(labels) > EVALUATION_BATCH_SIZE else None
    return {"train": make_synchronous(train_step, model.ops), "predict": lambda: model.predict(x, predict_batch_size)}


def create_torch_tasks(config, graph, batch, thread_count, device):
    """Use channels-last tensors that are converted beforehand, fused Adam and in-place ReLU."""
    import torch

    from tests.torch_reference import TorchReference, to_tensor

    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)
    torch.set_default_device("cuda" if device == "cuda" else "cpu")
    torch.backends.cudnn.benchmark = True
    reference = TorchReference(graph, create_initial_weights(graph))
    tensors = [torch.tensor(array) if array.dtype.kind == "i" else to_tensor(array) for array in batch]
    train_step = reference.build_train_step(config.train)  # it reads the loss, which synchronizes with a GPU
    forward = reference.build_forward(graph.outputs, training=False)

    @torch.inference_mode()
    def predict():
        return [output.cpu() for output in forward(*tensors)]

    return {"train": lambda: train_step(*tensors), "predict": predict}


def create_keras_tasks(keras_backend, config, graph, batch, thread_count, device):
    """Keras ignores `thread_count` and uses every available core. JAX compiles the step; TensorFlow runs a graph."""
    os.environ |= {"KERAS_BACKEND": keras_backend, "TF_CPP_MIN_LOG_LEVEL": "3"}  # read when Keras is imported
    from benchmarks.keras_reference import build_keras_model

    x, labels = batch
    if x.ndim == 4:
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))  # NCHW to NHWC
    logits_id = Objective(graph, config.train).terms[0].loss_input
    model = build_keras_model(graph, logits_id, x.shape[1:])
    return {"train": lambda: model.train_on_batch(x, labels), "predict": lambda: model.predict_on_batch(x)}


def create_onnxruntime_tasks(config, graph, batch, thread_count, device):
    """Run the exported model with all of ONNX Runtime's graph optimizations. There is no training task."""
    import onnxruntime

    from mlcli import export_onnx

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3  # errors only
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.onnx")
        export_onnx(build_model_from_graph(config, graph, "numpy"), model_path)
        session = onnxruntime.InferenceSession(model_path, options)
    input_feed = {}
    for model_input, array in zip(session.get_inputs(), batch, strict=False):  # the labels are left over
        dtype = np.int64 if "int" in model_input.type else np.float32
        input_feed[model_input.name] = array.astype(dtype)
    return {"predict": lambda: session.run(None, input_feed)}


def create_initial_weights(graph):
    store = Network(graph, open_backend("numpy"), seed=0, fused=False).store
    return store.export_arrays(store.values)


# By framework. Each returns the functions to time, by task name.
TASK_FACTORIES = {
    "mlcli": create_mlcli_tasks,
    "torch": create_torch_tasks,
    "tensorflow": functools.partial(create_keras_tasks, "tensorflow"),
    "jax": functools.partial(create_keras_tasks, "jax"),
    "onnxruntime": create_onnxruntime_tasks,
}


def get_peak_memory_bytes():
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max_rss if sys.platform == "darwin" else max_rss * 1024  # macOS counts bytes, and Linux KiB


def main():
    framework, task_name, thread_count, device, config_name, *overrides = sys.argv[1:]
    config = read_config(config_name, overrides)
    graph = build_graph_from_config(config)
    batch = create_random_batch(graph, config.train, np.random.default_rng(0))
    tasks = TASK_FACTORIES[framework](config, graph, batch, int(thread_count), device)
    run_task = tasks[task_name]
    for _ in range(WARMUP_CALL_COUNT):
        run_task()
    print("ready", flush=True)
    for line in sys.stdin:
        seconds = measure_median_seconds(run_task, float(line))
        print(json.dumps([seconds, get_peak_memory_bytes()]), flush=True)


if __name__ == "__main__":
    main()

"""Train small neural networks fast on an ordinary CPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlcli import layers
    from mlcli.api import resume, train
    from mlcli.bench.convolution import benchmark_convolution
    from mlcli.bench.matmul import benchmark_matmul
    from mlcli.commands import add_dataset, benchmark_model, fetch_dataset, list_datasets, summarize_config
    from mlcli.data.config import DataSource, LanguageModelSource, SupervisedSource, TabularSource
    from mlcli.distributed.config import Workers
    from mlcli.errors import InputError, TrainingError
    from mlcli.generation.poetry.generator import write_poems
    from mlcli.generation.sampling import sample
    from mlcli.inspection.gradcheck import gradcheck
    from mlcli.inspection.reference import list_layers
    from mlcli.inspection.schema import build_config_schema
    from mlcli.interop.importer import import_onnx
    from mlcli.interop.onnx.exporter import export_onnx
    from mlcli.model import Model, Sequential
    from mlcli.report.html import write_report
    from mlcli.runs.comparison import compare_runs
    from mlcli.runs.summary import list_runs
    from mlcli.sweeps.runner import sweep
    from mlcli.training.callbacks import Callback
    from mlcli.training.metrics import Metric
    from mlcli.training.optimizers import Optimizer
    from mlcli.workflows.evaluate import evaluate
    from mlcli.workflows.load import load
    from mlcli.workflows.pack import pack_run
    from mlcli.workflows.predict import predict
    from mlcli.workflows.scaffold import copy_shipped_configs, generate_config

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "DataSource",
    "InputError",
    "LanguageModelSource",
    "Metric",
    "Model",
    "Optimizer",
    "Sequential",
    "SupervisedSource",
    "TabularSource",
    "TrainingError",
    "Workers",
    "add_dataset",
    "benchmark_convolution",
    "benchmark_matmul",
    "benchmark_model",
    "build_config_schema",
    "compare_runs",
    "copy_shipped_configs",
    "evaluate",
    "export_onnx",
    "fetch_dataset",
    "generate_config",
    "gradcheck",
    "import_onnx",
    "layers",
    "list_datasets",
    "list_layers",
    "list_runs",
    "load",
    "pack_run",
    "predict",
    "resume",
    "sample",
    "summarize_config",
    "sweep",
    "train",
    "write_poems",
    "write_report",
]

_DEFINING_MODULES = {
    "Callback": "mlcli.training.callbacks",
    "DataSource": "mlcli.data.config",
    "InputError": "mlcli.errors",
    "LanguageModelSource": "mlcli.data.config",
    "Metric": "mlcli.training.metrics",
    "Model": "mlcli.model",
    "Optimizer": "mlcli.training.optimizers",
    "Sequential": "mlcli.model",
    "SupervisedSource": "mlcli.data.config",
    "TabularSource": "mlcli.data.config",
    "TrainingError": "mlcli.errors",
    "Workers": "mlcli.distributed.config",
    "add_dataset": "mlcli.commands",
    "benchmark_convolution": "mlcli.bench.convolution",
    "benchmark_matmul": "mlcli.bench.matmul",
    "benchmark_model": "mlcli.commands",
    "build_config_schema": "mlcli.inspection.schema",
    "compare_runs": "mlcli.runs.comparison",
    "copy_shipped_configs": "mlcli.workflows.scaffold",
    "evaluate": "mlcli.workflows.evaluate",
    "export_onnx": "mlcli.interop.onnx.exporter",
    "fetch_dataset": "mlcli.commands",
    "generate_config": "mlcli.workflows.scaffold",
    "gradcheck": "mlcli.inspection.gradcheck",
    "import_onnx": "mlcli.interop.importer",
    "list_datasets": "mlcli.commands",
    "list_layers": "mlcli.inspection.reference",
    "list_runs": "mlcli.runs.summary",
    "load": "mlcli.workflows.load",
    "pack_run": "mlcli.workflows.pack",
    "predict": "mlcli.workflows.predict",
    "resume": "mlcli.api",
    "sample": "mlcli.generation.sampling",
    "summarize_config": "mlcli.commands",
    "sweep": "mlcli.sweeps.runner",
    "train": "mlcli.api",
    "write_poems": "mlcli.generation.poetry.generator",
    "write_report": "mlcli.report.html",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first access, so that the command line starts without loading NumPy or pydantic."""
    if name == "layers":
        return importlib.import_module("mlcli.layers")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'mlcli' has no attribute '{name}'")
    return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""Jobs that cannot be distributed, and the thread count of workers."""

import math
from pathlib import Path
from typing import ClassVar
from unittest import mock

import pytest

import mlcli
from mlcli import InputError
from mlcli.distributed.job import resolve_worker_threads
from mlcli.layers import Layer
from mlcli.training.optimizers import SGD
from tests.config.helpers import isolate_registry

pytest.importorskip("mpi4py")


def test_cuda_with_several_workers_raises_input_error(workspace, fake_gpu):
    with pytest.raises(InputError, match="CPUs only"):
        mlcli.train("small.yaml", workers=2, device="cuda")
    assert not Path("runs").exists()


def test_model_that_mixes_samples_raises_input_error(workspace):
    with pytest.raises(InputError, match="mixes the samples"):
        mlcli.train("small.yaml", ["model.layers=[flatten, softmax: {axis: 0}, dense: 3]"], workers=2)
    assert not Path("runs").exists()


@pytest.fixture
def custom_classes():
    """Classes as a user's script defines them. Each is rejected before it computes anything."""
    with isolate_registry(Layer), isolate_registry(mlcli.Optimizer), mock.patch.dict(mlcli.Metric.registry):

        class Passthrough(Layer):
            kind: ClassVar = "passthrough"

            def forward(self, ctx, x):
                return x

        class AlwaysMixing(Passthrough):
            kind: ClassVar = "always_mixing"
            mixes_samples: ClassVar = True

        class MixingInTraining(Passthrough):
            kind: ClassVar = "mixing_in_training"

            def depends_on_other_samples(self, input_shapes, training):
                return training

        class CustomSGD(SGD):
            kind: ClassVar = "custom_sgd"

        class CustomMetric(mlcli.Metric):
            name = "custom_metric"

        yield


@pytest.mark.usefixtures("workspace", "custom_classes")
@pytest.mark.parametrize("kind", ["always_mixing", "mixing_in_training"])
def test_custom_layer_that_mixes_samples_raises_input_error(kind):
    with pytest.raises(InputError, match="mixes the samples"):
        mlcli.train("small.yaml", [f"model.layers=[flatten, {kind}, dense: 3]"], workers=2)
    assert not Path("runs").exists()


@pytest.mark.usefixtures("workspace", "custom_classes")
@pytest.mark.parametrize(
    ("override", "expected_name"),
    [
        ("model.layers=[flatten, passthrough, dense: 3]", "layer passthrough_0"),
        ("train.optimizer=custom_sgd", "class CustomSGD"),
        ("train.metrics=custom_metric", "class CustomMetric"),
    ],
)
def test_custom_class_with_subprocess_workers_suggests_mpiexec(override, expected_name):
    with pytest.raises(InputError, match=f"cannot import the custom {expected_name}.*mpiexec"):
        mlcli.train("small.yaml", [override], workers=2)
    assert not Path("runs").exists()


@pytest.mark.parametrize(("core_count", "worker_count", "expected_threads"), [(64, 8, 8), (64, 2, 16), (2, 4, 1)])
def test_local_workers_divide_all_cores(core_count, worker_count, expected_threads, monkeypatch):
    for module in ("mlcli.backends.threads", "mlcli.distributed.job"):
        monkeypatch.setattr(f"{module}.list_available_cores", lambda: list(map(str, range(core_count))))
    monkeypatch.setattr("mlcli.utils.cgroups.read_cpu_quota", lambda: math.inf)
    assert resolve_worker_threads(None, worker_count) == expected_threads

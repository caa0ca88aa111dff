import pytest

from mlcli import Model
from mlcli.backends.cpu.backend import CpuBackend
from tests.helpers import assert_close
from tests.strategies import randomize_weights

# The convolutions, the GRU and the dense layer use the weight cache. The residual convolutions have enough weights for
# the threads to split the output channels.
LAYERS = [
    {"conv2d": {"filters": 96, "padding": 1, "groups": 4}},
    {"residual": [{"conv2d": {"filters": 150, "padding": 1}}, {"conv2d": {"filters": 96, "padding": 1}}, "batchnorm"]},
    {"reshape": [-1, 48]},
    {"gru": {"units": 40, "sequences": False}},
    {"dense": 70},
]


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("image_size", [3, 12])
def test_weight_cache_is_refreshed_after_each_kind_of_update(image_size, rng):
    config = {"input": [8, image_size, image_size], "layers": LAYERS}
    cpu_model = Model.from_config(config, device="cpu", threads=2)
    reference_model = Model.from_config(config, device="numpy", threads=2)
    x = rng.standard_normal((2, 8, image_size, image_size))
    new_weights = randomize_weights(cpu_model.state_dict(), rng)
    updates = [
        lambda model: model.compile("sgd", lr=0.1),
        lambda model: model.load_state_dict(new_weights),
        lambda model: model.train_step(x, [0, 1]),
        lambda model: model.forward(3 * x, training=True),  # updates batchnorm's running statistics
    ]
    for update in updates:
        update(cpu_model)
        update(reference_model)
        for batch in (x, x[:1]):
            assert_close(cpu_model.predict(batch), reference_model.predict(batch))


@pytest.mark.usefixtures("guard_pages")
def test_several_chunks_per_thread_match_numpy(monkeypatch, rng):
    monkeypatch.setattr("mlcli.backends.cpu.runtime.runtime._MIN_CYCLES_PER_EXTRA_CHUNK", 1)
    # The first dense layer is split by rows, and the second by columns.
    layers = [{"conv2d": 8}, {"reshape": [-1, 16]}, {"dense": 20}, "flatten", {"dense": 1100}]
    x = rng.standard_normal((35, 3, 12, 12))
    dy = rng.standard_normal((35, 1100))
    results = []
    for device in ("cpu", "numpy"):
        model = Model.from_config({"input": [3, 12, 12], "layers": layers}, device=device, threads=2)
        y = model.forward(x, training=True)
        results.append([y, *model.backward(dy), *model.gradients().values()])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_captures_share_the_memory_of_their_results():
    ops = CpuBackend(1)
    captured_functions = [ops.capture(lambda size=size: ops.fill(ops.empty((size,)), 1)) for size in range(100, 120)]
    assert len({function().ctypes.data for function in captured_functions}) == 1

import pytest

from mlcli.bench.model import profile_model
from mlcli.runs.config import read_config


def test_profile_times_each_stage_and_omits_the_input_gradient(fake_clock, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("model: {input: [4], layers: [dense: 3, relu, dense: 2]}\ntrain: {batch_size: 5}")
    result = profile_model(read_config(path), "numpy", threads=1)

    timings = {timing.name: timing for timing in result.layer_timings}
    assert list(timings) == ["dense_0", "relu_0", "dense_1", "loss", "optimizer"]
    assert timings["relu_0"].gflops is None
    assert sum(timing.time_fraction for timing in result.layer_timings) == pytest.approx(1)

    first_layer_flops = 2 * (2 * 5 * 4 * 3)  # the output and the weight gradient
    second_layer_flops = 3 * (2 * 5 * 3 * 2)  # also the input gradient
    assert result.step_seconds == fake_clock.tick_seconds
    assert result.gflops == pytest.approx((first_layer_flops + second_layer_flops) / result.step_seconds / 1e9)

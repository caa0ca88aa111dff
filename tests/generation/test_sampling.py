import numpy as np
import pytest

import mlcli
from mlcli import layers as L
from mlcli.data.tokenizer import START_TOKEN
from mlcli.generation.sampling import IncrementalDecoder, SamplingOptions, sample_top_p
from tests.helpers import assert_close

SAMPLE_COUNT = 20_000


@pytest.mark.parametrize(
    ("probabilities", "temperature", "top_p", "expected_frequencies"),
    [
        ([0.1, 0.6, 0.3], 1, 1, [0.1, 0.6, 0.3]),
        ([0.1, 0.6, 0.3], 1, 0.8, [0, 2 / 3, 1 / 3]),
        ([0.1, 0.6, 0.3], 0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
        ([0.1, 0.6, 0.3], 0, 1, [0, 1, 0]),
        ([0.4, 0.2, 0.4], 1, 1, [0.4, 0.2, 0.4]),  # equal weights
    ],
)
def test_frequencies_follow_temperature_and_top_p(probabilities, temperature, top_p, expected_frequencies, rng):
    logits = np.tile(np.log(np.float32(probabilities)), (SAMPLE_COUNT, 1))
    token_ids = sample_top_p(logits, SamplingOptions(temperature=temperature, top_p=top_p), rng)
    frequencies = np.bincount(token_ids, minlength=3) / SAMPLE_COUNT
    np.testing.assert_allclose(frequencies, expected_frequencies, atol=0.012)


class CumulativeSum(L.Layer):
    mixes_time_steps = True

    def forward(self, ctx, x):
        return x.cumsum(axis=1)


def test_decoder_matches_a_full_forward_pass_if_a_custom_layer_mixes_time_steps():
    layers = [{"embedding": {"dim": 4, "vocab": 9}}, CumulativeSum(), {"dense": 9}]
    model = mlcli.Sequential(layers, input=[8], device="numpy").compile()
    decoder = IncrementalDecoder(model, sequence_count=1)
    for token_id in (5, 7, 4):
        decoder.append_tokens(token_id)
    logits = model.predict(np.array([[START_TOKEN, 5, 7, 4]]))[:, -1]
    assert_close(decoder.predict_log_probs(), logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


@pytest.mark.parametrize("layers", [[{"lstm": 6}, {"gru": 5}], ["positions", {"gru": 5}]], ids=["states", "window"])
def test_interleaved_decoders_match_full_forward_passes(layers, device, rng):
    layers = [{"embedding": {"dim": 4, "vocab": 9}}, *layers, {"dense": 9}]
    model = mlcli.Sequential(layers, input=[8], device=device).compile()
    decoders = [IncrementalDecoder(model, sequence_count=3) for _ in range(2)]
    for _ in range(4):
        for decoder in decoders:
            decoder.select_sequences(rng.integers(0, 3, 3))
            for _ in range(rng.integers(1, 3)):
                decoder.append_tokens(rng.integers(0, 9, 3))
            token_ids = np.insert(decoder.get_sequences(), 0, START_TOKEN, axis=1)
            logits = model.predict(token_ids[:, -8:])[:, -1]
            assert_close(decoder.predict_log_probs(), logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

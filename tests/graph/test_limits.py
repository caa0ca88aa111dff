"""Small model configs that would expand to an unbounded amount of time or memory."""

import numpy as np
import pytest

from mlcli import InputError, Model, Sequential
from mlcli.config.yaml import parse_yaml


def create_block_chain_yaml(argument):
    """Return 41 blocks. Each passes `argument`, an expression in its own argument `$x`, to the next one."""
    blocks = [f"b{index}: {{args: {{x: 1}}, layers: [b{index + 1}: {{x: {argument}}}]}}" for index in range(40)]
    blocks.append("b40: {args: {x: 1}, layers: [relu]}")
    return f"blocks: {{{', '.join(blocks)}}}\nlayers: [b0: {{x: []}}]"


@pytest.mark.parametrize(
    ("model_yaml", "expected_message"),
    [
        pytest.param(
            "layers: [parallel: {branches: [[], []], merge: none, repeat: 40}]",
            "limit of 200,000 inputs and outputs",
            id="output count",
        ),
        pytest.param("layers: [tile: {tiles: 2000000000, repeat: 50}]", "limit of .* elements", id="element count"),
        pytest.param(create_block_chain_yaml("[$x, $x, $x]"), "Blocks expand", id="block argument size"),
        pytest.param(create_block_chain_yaml(f"{'[' * 200}$x{']' * 200}"), "Blocks expand", id="block argument depth"),
        pytest.param(
            f"layers: [dense: [&a {'a' * 500_000}{', *a' * 100_000}]]", "500,000 values", id="aliases of a long string"
        ),
    ],
)
def test_unbounded_expansion_raises_input_error(model_yaml, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Model.from_config(parse_yaml(f"input: [2]\n{model_yaml}", "model"), device="numpy", threads=1).build()


def test_pooling_window_that_exceeds_memory_raises_input_error(device):
    model = Sequential([{"maxpool2d": {"kernel": 2_000_000, "padding": 1_000_000}}], device=device)
    with pytest.raises(InputError, match="the kernel size or the padding"):
        model.predict(np.ones((1, 1, 8, 8)))

import pytest

from mlcli.graph.config import ModelConfig


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{"embedding": 4}], True),
        ([[[{"embedding": 4}], "relu"]], True),
        (["flatten", {"embedding": 4}], False),
        ([[], {"dense": 4}], False),
    ],
)
def test_takes_token_ids_follows_first_layer_through_sequential_containers(layers, expected):
    assert ModelConfig.from_mapping({"layers": layers}).takes_token_ids == expected

import pytest

from mlcli.errors import InputError
from mlcli.sweeps.search_space import expand_grid, parse_search_space, sample_points


@pytest.mark.parametrize(
    ("text", "expected_values"),
    [
        ("1e-3, 0.1,1e-3", ["1e-3", "0.1"]),
        ("[3,3],[5, 1]", ["[3,3]", "[5, 1]"]),
        ("adam,{sgd: {momentum: 0.9, nesterov: true}}", ["adam", "{sgd: {momentum: 0.9, nesterov: true}}"]),
        ("'春,秋',../digits", ["'春,秋'", "../digits"]),
    ],
)
def test_values_are_split_at_commas_outside_brackets_and_quotes(text, expected_values):
    assert parse_search_space([f"key={text}"]) == {"key": expected_values}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["a"], "a key and its values"),
        (["a=1", "a=2"], "given twice"),
        (["a=[1,2"], "brackets"),
        (["a=3..1"], "low < high; got low=3, high=1"),
        (["a=log:0..1"], "above 0"),
        (["a=1..3"], "--random"),
        (["a=1..3,7"], "one range or a list"),
        ([f"{key}=1,2,3,4,5,6" for key in "abcd"], "1,296 trials"),
    ],
)
def test_invalid_grid_raises_input_error(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        expand_grid(parse_search_space(arguments))


def test_sampled_values_follow_their_distributions():
    points = sample_points(parse_search_space(["lr=log:1e-5..1e-1", "rate=0.1..0.5", "units=1..3"]), 400, seed=0)
    assert {point["units"] for point in points} == {"1", "2", "3"}
    assert all(0.1 <= float(point["rate"]) <= 0.5 for point in points)
    learning_rates = [float(point["lr"]) for point in points]
    assert all(1e-5 <= lr <= 0.1 for lr in learning_rates)
    assert 160 < sum(lr < 1e-3 for lr in learning_rates) < 240  # 1e-3 is the log-uniform median


def test_sampling_depends_on_the_seed_but_not_on_key_order_or_count():
    space = parse_search_space(["a=0.0..1", "b=x,y"])
    reversed_space = dict(reversed(space.items()))
    points = sample_points(space, 3, seed=1)
    assert sample_points(reversed_space, 5, seed=1)[:3] == points
    assert sample_points(space, 3, seed=2) != points


def test_sampling_a_small_space_yields_each_point_once():
    assert sorted(point["b"] for point in sample_points({"b": ["x", "y"]}, 5, seed=0)) == ["x", "y"]

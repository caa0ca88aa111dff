"""Fuzz tests of config files, overrides and sweep arguments."""

import json
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mlcli.config.loading import get_shipped_configs
from mlcli.config.yaml import dump_yaml, parse_yaml
from mlcli.errors import InputError
from mlcli.layers import Layer
from mlcli.runs.config import read_config
from mlcli.sweeps.runner import plan_sweep
from tests.fuzz.harness import assert_acceptance_rate, reduce_example_count, run_command
from tests.fuzz.mutations import (
    EDGE_NUMBERS,
    EDGE_STRINGS,
    edge_values,
    iterate_entries,
    list_keys,
    mutate_text,
    mutate_tree,
)
from tests.fuzz.seed_corpus import CONFIGS, DATA_PATHS, write_yaml

YAML_TOKENS = [*"[]{}:,-?#&*!|>'\"%\t\n\r\x85\ufeff", "\n---\n", "&a ", "*a", "<<: ", "!!", "\nextends: "]
YAML_TOKENS += ["\\U", "\\0", "9" * 5000]
YAML_TEXTS = {source: dump_yaml(config) for source, config in CONFIGS.items()}
YAML_TEXTS |= {name: path.read_text("utf-8") for name, path in get_shipped_configs().items()}
SEED_FIELD_NAMES = {key for _, key in iterate_entries(CONFIGS) if isinstance(key, str)}
KEY_SEGMENTS = sorted(SEED_FIELD_NAMES | {"0", "-1", "init_from", "run"})


def iterate_override_keys(tree):
    """Yield the dotted key of every value in nested dicts and lists."""
    for key in list_keys(tree):
        yield str(key)
        for child_key in iterate_override_keys(tree[key]):
            yield f"{key}.{child_key}"


sources = st.sampled_from(sorted(CONFIGS))
mutated_yaml_texts = st.sampled_from(list(YAML_TEXTS.values())).flatmap(lambda text: mutate_text(text, YAML_TOKENS))

valid_keys = st.sampled_from(
    [*iterate_override_keys(CONFIGS["idx"]), "model.head", "model.residual_0.wide_0", "train.init_from"]
)
extended_keys = st.tuples(valid_keys, st.sampled_from(KEY_SEGMENTS + EDGE_STRINGS)).map(".".join)
override_keys = valid_keys | extended_keys
yaml_fragments = st.lists(st.sampled_from(YAML_TOKENS + EDGE_STRINGS + KEY_SEGMENTS), max_size=2).map("".join)
override_values = edge_values.map(json.dumps) | yaml_fragments

# An arbitrary value rarely has the type of an arbitrary key, so numeric fields also get a strategy of their own.
numeric_keys = st.sampled_from(
    ["seed", "data.limit", "data.augment.crop", "model.head.units", "train.lr", "train.batch_size", "train.clip_norm"]
)
number_values = st.integers(1, 9).map(str) | st.sampled_from(EDGE_NUMBERS).map(str)
overrides = st.one_of(
    st.builds("{}={}".format, override_keys, override_values), st.builds("{}={}".format, numeric_keys, number_values)
)

sweep_keys = st.sampled_from(["train.lr", "seed", "data.validation", "name"]) | override_keys
range_bounds = st.sampled_from([*EDGE_NUMBERS, -1e308])
sweep_ranges = st.builds("{}{}..{}".format, st.sampled_from(["", "log:"]), range_bounds, range_bounds)
sweep_lists = st.lists(override_values, max_size=3).map(",".join)
number_lists = st.lists(number_values, min_size=1, max_size=3).map(",".join)
sweep_arguments = st.one_of(
    st.builds("{}={}".format, sweep_keys, sweep_lists | sweep_ranges),
    st.builds("{}={}".format, numeric_keys, number_lists),
)

# Configs reject null characters, and "<<" is YAML's merge key.
storable_strings = st.text().filter(lambda text: "\0" not in text and text != "<<")
storable_keys = storable_strings | st.sampled_from(["1", "1.0", "null"])
storable_scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**17), 10**17),
    st.floats(allow_nan=False, allow_infinity=False),
    storable_strings,
)
storable_values = st.recursive(
    storable_scalars, lambda children: st.lists(children) | st.dictionaries(storable_keys, children), max_leaves=6
)


@st.composite
def generate_layer_spec(draw):
    """Generate a layer of any kind, with numbers in its required fields and in up to two others."""
    kind = draw(st.sampled_from(sorted(Layer.registry)))
    layer_class = Layer.registry[kind]
    sizes = st.sampled_from([1, 2, 2, 3]) | st.sampled_from(EDGE_NUMBERS)
    required_fields = {name: draw(sizes) for name, field in layer_class.model_fields.items() if field.is_required()}
    field_names = st.sampled_from(layer_class.get_field_names())
    other_fields = draw(st.dictionaries(field_names, sizes | st.lists(sizes, max_size=4), max_size=2))
    return {kind: required_fields | other_fields}


def summarize_yaml(text):
    """The `data` section is overridden, so that no dataset is downloaded or read."""
    Path("fuzzed.yaml").write_text(text, "utf-8")
    return run_command("summary", "fuzzed.yaml", "data=", "model.input=[1, 28, 28]")


def run_config_commands(config):
    write_yaml("fuzzed.yaml", config)
    return [
        run_command("summary", "fuzzed.yaml"),
        run_command("train", "fuzzed.yaml", "train.epochs=2", "--run", "run"),
        run_command("eval", "run"),
    ]


def write_layer_config(source, layer_spec):
    layers = [layer_spec, "flatten", {"dense": 3}]
    write_yaml("fuzzed.yaml", {"data": CONFIGS[source]["data"], "model": {"layers": layers}})


@given(storable_values)
@example("a\x85b")
def test_dump_and_parse_round_trip(value):
    assert parse_yaml(dump_yaml([value]), "text") == [value]


@given(mutated_yaml_texts)
def test_mutated_yaml_does_not_crash(temporary_workspace, text):
    with temporary_workspace():
        summarize_yaml(text)


@pytest.mark.parametrize("name", ["images", "mnist", "lenet"])
def test_unmutated_yaml_is_accepted(temporary_workspace, name):
    with temporary_workspace():
        assert summarize_yaml(YAML_TEXTS[name])


def test_mutated_yaml_often_parses():
    assert_acceptance_rate(mutated_yaml_texts, lambda text: parse_yaml(text, "text"))


@given(sources, st.data())
@reduce_example_count
def test_mutated_config_does_not_crash(temporary_workspace, source, data):
    config = data.draw(mutate_tree(CONFIGS[source]))
    with temporary_workspace(DATA_PATHS[source]):
        run_config_commands(config)


@pytest.mark.parametrize("source", CONFIGS)
def test_unmutated_config_is_accepted(temporary_workspace, source):
    with temporary_workspace(DATA_PATHS[source]):
        assert all(run_config_commands(CONFIGS[source]))


def test_mutated_config_is_often_valid(temporary_workspace):
    def write_and_read(config):
        write_yaml("fuzzed.yaml", config)
        read_config("fuzzed.yaml")

    with temporary_workspace():
        assert_acceptance_rate(sources.flatmap(lambda source: mutate_tree(CONFIGS[source])), write_and_read)


@given(st.sampled_from(["idx", "npz"]), generate_layer_spec())
def test_generated_layer_does_not_crash(temporary_workspace, source, layer_spec):
    with temporary_workspace(DATA_PATHS[source]):
        write_layer_config(source, layer_spec)
        run_command("train", "fuzzed.yaml")


@pytest.mark.parametrize("source", ["idx", "npz"])
def test_valid_layer_is_accepted(temporary_workspace, source):
    with temporary_workspace(DATA_PATHS[source]):
        write_layer_config(source, {"relu": {}})
        assert run_command("train", "fuzzed.yaml")


def test_generated_layer_is_often_valid(temporary_workspace):
    def write_and_read(layer_spec):
        write_layer_config("idx", layer_spec)
        read_config("fuzzed.yaml")

    with temporary_workspace():
        assert_acceptance_rate(generate_layer_spec(), write_and_read)


@given(st.lists(overrides, min_size=1, max_size=3))
def test_generated_overrides_do_not_crash(temporary_workspace, arguments):
    with temporary_workspace("idx.yaml", "digits"):
        run_command("summary", "idx.yaml", "--", *arguments)


def test_valid_override_is_accepted(temporary_workspace):
    with temporary_workspace("idx.yaml", "digits"):
        assert run_command("summary", "idx.yaml", "--", "model.residual_0.wide_0.a=2")


def test_generated_override_is_often_valid(corpus_directory):
    assert_acceptance_rate(overrides, lambda override: read_config(corpus_directory / "idx.yaml", [override]))


@given(sweep_arguments, st.sampled_from([None, 2]))
def test_sweep_argument_gives_valid_trials_or_a_located_error(temporary_workspace, argument, trial_count):
    key = argument.partition("=")[0]
    with temporary_workspace("idx.yaml"):
        try:
            sweep = plan_sweep("idx.yaml", [argument], random_trial_count=trial_count)
        except InputError as error:
            assert error.location is not None or key in error.message
            return
        assert sweep.trials
        for trial in sweep.trials:
            (override,) = trial.overrides
            assert override.startswith(f"{key}=")
            read_config("idx.yaml", [override])


def test_generated_sweep_argument_is_often_valid(temporary_workspace):
    with temporary_workspace("idx.yaml"):
        assert_acceptance_rate(
            sweep_arguments, lambda argument: plan_sweep("idx.yaml", [argument], random_trial_count=1)
        )

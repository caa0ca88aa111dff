import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mlcli import InputError
from mlcli.config.yaml import FlowMapping, dump_yaml, parse_yaml
from mlcli.inspection.random_inputs import build_graph_from_config
from tests.config.helpers import MODEL_YAML, create_model_yaml

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**15), 10**15),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(st.characters(codec="utf-8", exclude_characters="\0")),
)
KEYS = st.sampled_from(["a", "no", "1e3"])


@given(st.recursive(SCALARS, lambda children: st.lists(children) | st.dictionaries(KEYS, children)))
def test_dump_and_parse_round_trip(value):
    assert parse_yaml(dump_yaml({"value": value}), "test") == {"value": value}


def test_null_character_is_rejected():
    with pytest.raises(InputError, match="null character"):
        parse_yaml(dump_yaml({"value": "a\0"}), "test")


def test_flow_mapping_is_dumped_on_one_line():
    assert dump_yaml([FlowMapping(kernel=[1, 2])]) == "- {kernel: [1, 2]}\n"


def test_scientific_notation_is_a_number(load_config):
    assert load_config(MODEL_YAML + "train: {lr: 1e-4}").train.lr == 1e-4
    assert load_config(MODEL_YAML, "train.lr=1e-4").train.lr == 1e-4


@pytest.mark.parametrize("name_yaml", ['"695e0514"', "695e0514", "no", "007", "1e3", "true", "2027-01-02"])
def test_name_stays_a_string_after_saving_and_loading(name_yaml, load_config):
    expected_name = name_yaml.strip('"')
    config = load_config(f"name: {name_yaml}\ndata: {{source: mnist}}\n{MODEL_YAML}")
    saved_text = dump_yaml(config.to_resolved_config())
    assert config.name == expected_name
    assert load_config(saved_text).name == expected_name
    assert yaml.safe_load(saved_text)["name"] == expected_name


def test_saving_preserves_the_order_of_block_arguments(load_config):
    text = """\
    data: {source: mnist}
    model:
      input: [5]
      blocks: {wide: {args: {units: null, activation: relu}, layers: [dense: {units: $units, activation: $activation}]}}
      layers: [wide: 7]
    """
    reloaded = load_config(dump_yaml(load_config(text).to_resolved_config()))
    assert list(reloaded.model.blocks["wide"].args) == ["units", "activation"]
    assert build_graph_from_config(reloaded).parameters["wide_0.dense_0.weight"].shape == (7, 5)


def test_merge_key_copies_only_missing_entries(load_config):
    text = create_model_yaml("conv2d: &base {filters: 2, kernel: 1}", "conv2d: {<<: *base, filters: 5}")
    config = load_config(text, "model.layers.0.kernel=3")
    assert [(layer.filters, layer.kernel) for layer in config.model.layers] == [(2, (3, 3)), (5, (1, 1))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_endings_are_detected(encoding, newline, load_config):
    text = f"# 手写数字的分类实验\nname: 实验一\n{MODEL_YAML}".replace("\n", newline)
    config = load_config(text, file_name="my configs/a b.yaml", encoding=encoding)
    assert config.name == "实验一"
    assert config.model.to_config() == load_config(MODEL_YAML).model.to_config()

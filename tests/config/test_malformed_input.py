"""Config text, paths and command-line arguments with malformed syntax or characters that cannot be stored."""

import sys
from pathlib import Path

import pytest

from mlcli import InputError
from mlcli.config.yaml import parse_yaml
from mlcli.runs.config import read_config
from mlcli.sweeps.search_space import parse_search_space
from tests.config.helpers import MODEL_YAML, create_model_yaml

UNDECODABLE_BYTE = "\udcff"  # the surrogate escape of 0xFF in a file name or an argument


def test_null_character_error_names_its_line():
    with pytest.raises(InputError, match="line 2: No name or path"):
        parse_yaml('input: [2]\nlayers: ["a\\0"]', "model")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["model.blocks.wide.args=5", "model.residual_0.wide_0.a=1"], "no short form"),
        (["model.layers.0000000009=relu"], "no item '0000000009'"),
        ([f"data.{UNDECODABLE_BYTE}=1"], "KEY=VALUE"),
    ],
)
def test_malformed_override_raises_input_error(overrides, expected_message, load_config):
    text = create_model_yaml("residual: [wide: 4]")
    text += "  blocks: {wide: {args: {a: 2}, layers: [conv2d: {filters: $a, kernel: 1}]}}"
    with pytest.raises(InputError, match=expected_message):
        load_config(text, *overrides)


@pytest.mark.parametrize("argument", ["seed=]:", "seed=],]", "seed=1],[2", f"{UNDECODABLE_BYTE}=1,2"])
def test_malformed_sweep_argument_raises_input_error(argument):
    with pytest.raises(InputError, match="values"):
        parse_search_space([argument])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require valid Unicode in file names")
def test_data_path_that_is_not_utf8_raises_input_error(tmp_path):
    config_path = tmp_path / UNDECODABLE_BYTE / "config.yaml"
    config_path.parent.mkdir()
    config_path.write_text(MODEL_YAML + "data: {source: csv, path: table.csv}")
    with pytest.raises(InputError, match="not UTF-8"):
        read_config(config_path)


@pytest.mark.parametrize(("encoding", "expects_warning"), [("cp1252", True), ("utf-8", False)])
def test_ambiguous_config_encoding_prints_a_warning(encoding, expects_warning, run_mlcli):
    Path("small.yaml").write_bytes("# Köln\nmodel:\n  input: [4]\n  layers: [relu]".encode(encoding))
    stderr = run_mlcli("summary", "small.yaml").err
    assert ("is read as" in stderr) == expects_warning

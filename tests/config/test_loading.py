import pytest

from mlcli import InputError
from mlcli.config.loading import load_config_file, load_config_text
from tests.config.helpers import MODEL_YAML


def test_extends_and_model_files_resolve_paths_from_their_own_directory(load_config, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/net.yaml").write_text("input: [3]\nlayers: [dense: 2]\n")
    (tmp_path / "base/base.yaml").write_text(
        "name: base\nmodel: net.yaml\ndata: {source: idx, path: files}\n"
        "train: {epochs: 7, optimizer: {sgd: {momentum: 0.9}}}\n"
    )
    text = "extends: ../base/base.yaml\ntrain: {batch_size: 5, optimizer: {adam: {eps: 0.1}}}\n"
    config = load_config(text, "data.test=held_out", file_name="derived/child.yaml")
    assert config.name == "child"
    assert config.train.epochs == 7
    assert config.train.batch_size == 5
    assert config.train.optimizer.kind == "adam"
    assert config.data.path.resolve() == tmp_path / "base/files"
    assert config.data.test == tmp_path / "held_out"
    assert config.model.layers[0].units == 2


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        (MODEL_YAML + "train: {optimizer: {sgd: {lr: 0.1}}}", ["train.lr=0.5"]),
        (MODEL_YAML + "train: {lr: 0.1}", ["train.optimizer.lr=0.5"]),
        ("extends: lenet\ntrain: {optimizer: {sgd: {lr: 0.5}}}", []),
    ],
)
def test_last_learning_rate_takes_effect(text, overrides, load_config):
    assert load_config(text, *overrides).train.base_lr == 0.5


def test_new_data_source_does_not_inherit_the_path(tmp_path):
    (tmp_path / "base.yaml").write_text("data: {source: idx, path: files, limit: 5}")
    config = load_config_text("extends: base.yaml\ndata: {source: mnist}", "text", tmp_path)
    assert config == {"data": {"source": "mnist", "limit": 5}}


def test_file_and_text_load_the_same_config(tmp_path):
    text = "extends: lenet\ndata: {source: idx, path: files}\ntrain: {optimizer: {sgd: {lr: 0.5}}}"
    (tmp_path / "config.yaml").write_text(text)

    expected = load_config_file(tmp_path / "config.yaml")
    assert expected["data"]["path"] == str(tmp_path / "files")
    assert load_config_text(text, "text", tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        ("seed: 1\nextends: lenett", r"^job, line 2: Cannot find the config file lenett\. Did you mean 'lenet'"),
        ("[1, 2]", r"^job: A config must be a mapping"),
    ],
)
def test_errors_in_text_name_its_source(text, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        load_config_text(text, "job")

import pytest

from mlcli import InputError
from mlcli.runs.config import parse_config, read_config

TEXT = """\
name: example
data: {source: csv, path: table.csv}
model: {layers: [{dense: 2}]}
train: {optimizer: {sgd: {lr: 0.5}}}
"""


def test_text_gives_the_same_config_as_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.yaml").write_text(TEXT)
    overrides = ["model.layers.dense_0.units=3"]
    expected = read_config("example.yaml", overrides).to_resolved_config()
    assert parse_config(TEXT, overrides).to_resolved_config() == expected


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(TEXT + "epochs: 2", r"config, line 5: .*as train\.epochs"), ("[1]", "config: A config must be a mapping")],
)
def test_errors_in_text_name_the_source(content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_config(content)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ("accuracy",)),
        (["train.loss=mse"], ("mae",)),
        (["train.loss=identity"], ()),
        (["train.metrics=[]"], ()),
        (["data.source=text"], ("perplexity",)),
        (["data.source=text", "train.loss.label_smoothing=0.1"], ("accuracy",)),
    ],
)
def test_default_metrics_follow_the_task(overrides, expected):
    assert parse_config(TEXT, overrides).metric_names == expected

"""A data source defined outside mlcli works in every workflow."""

import json
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli.data.config import DataSource, SupervisedSource
from mlcli.data.partitioning import SplitRows
from mlcli.data.recipes import SuggestedField
from mlcli.runs.config import read_config
from mlcli.workflows.scaffold import generate_config
from tests.data.helpers import NUMPY_OPTIONS, load_classification_splits

CONFIG = """\
data: {source: words, path: train.words, separator: "|"}
model: {layers: [dense: 2]}
train: {lr: 0.1, epochs: 10}
"""


@pytest.fixture(autouse=True)
def word_source(empty_workspace):
    class WordSource(SupervisedSource):
        """Lines of `word|label`. A word's features are its letter counts."""

        kind = "words"
        separator: str = "|"

        @classmethod
        def recognizes_path(cls, path):
            return path.suffix == ".words"

        def read_split(self, path, split, metadata):
            if split != "train":
                return None
            rows = [line.split(self.separator) for line in path.read_text().splitlines()]
            return [word for word, _ in rows], np.array([label for _, label in rows])

        def read_prediction_inputs(self, path, metadata):
            words = path.read_text().split()
            return words, words

        def fit_encoder(self, inputs, train_rows):
            return {"alphabet": sorted({letter for row in train_rows for letter in inputs[row]})}

        def encode_inputs(self, inputs, encoder):
            return np.array([[word.count(letter) for letter in encoder["alphabet"]] for word in inputs], np.float32)

        def suggest_fields(self, metadata):
            return [SuggestedField("separator", self.separator, "between word and label")]

    lines = [f"{'a' * (1 + n % 4)}e|vowels\n{'k' * (1 + n % 4)}t|consonants\n" for n in range(40)]
    Path("train.words").write_text("".join(lines))
    yield WordSource
    del DataSource.registry["words"]


def test_user_source_trains_evaluates_resumes_and_predicts():
    Path("words.yaml").write_text(CONFIG)
    result = mlcli.train("words.yaml", **NUMPY_OPTIONS)
    assert result.test["accuracy"] == 1
    assert read_config(result.run / "config.yaml").data.separator == "|"
    assert json.loads((result.run / "run.json").read_text())["data"]["source_state"] == {"alphabet": list("aekt")}

    assert mlcli.evaluate(result.run, **NUMPY_OPTIONS).scores == pytest.approx(result.test)
    Path("other.words").write_text("eaz|vowels\nkttk|vowels\n")
    assert mlcli.evaluate(result.run, data="other.words", **NUMPY_OPTIONS).scores["accuracy"] == 0.5
    assert mlcli.resume(result.run, ["train.epochs=20"]).steps == 2 * result.steps

    Path("train.words").unlink()
    Path("new.txt").write_text("ktk aae")
    predictions = mlcli.predict(result.run, "new.txt", **NUMPY_OPTIONS)
    assert predictions.inputs == ["ktk", "aae"]
    assert predictions.labels == ["consonants", "vowels"]


def test_init_recognizes_user_source(word_source):
    config_path = generate_config("train.words").path
    assert isinstance(read_config(config_path).data, word_source)
    assert 'separator: "|"  # between word and label' in config_path.read_text()


def test_fields_of_user_source_are_validated():
    Path("words.yaml").write_text(CONFIG)
    with pytest.raises(mlcli.InputError, match="Did you mean 'separator'"):
        read_config("words.yaml", ["data.seperator=x"])
    with pytest.raises(mlcli.InputError, match="'separator' is for the source words"):
        read_config("words.yaml", ["data.source=npz"])


def test_source_can_replace_the_default_split(word_source, monkeypatch):
    def split_chronologically(self, data, strata, fractions, seed, metadata):
        return SplitRows(*np.split(np.arange(len(strata)), [70, 75]))

    monkeypatch.setattr(word_source, "split_rows", split_chronologically)
    assert load_classification_splits("words", "train.words").test.rows.tolist() == [75, 76, 77, 78, 79]

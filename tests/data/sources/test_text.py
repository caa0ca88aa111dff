from dataclasses import replace
from pathlib import Path

import pytest

import mlcli
from mlcli import InputError
from mlcli.data.config import TextSource
from mlcli.data.splits import DataRequirements


@pytest.fixture
def text_run(workspace):
    Path("text.txt").write_text("the quick brown fox\n" * 200)
    overrides = [
        "data={source: text, path: text.txt, length: 30}",
        "model.layers=[embedding: 16, gru: 32, dense: vocab]",
        "train.epochs=12",
    ]
    return mlcli.train("small.yaml", overrides).run


@pytest.mark.parametrize("line_end", ["\r", "\r\n"])
def test_line_ends_become_newlines(line_end, workspace):
    Path("lines.txt").write_bytes(f"to be{line_end}".encode() * 50)
    assert TextSource(path="lines.txt").load_splits(0, DataRequirements()).metadata.characters.count("\r") == 0


def test_run_of_format_1_keeps_a_lone_carriage_return(workspace):
    # A vertical tab has the token ID that the release gave to the carriage return.
    source = TextSource(path="lines.txt")
    Path("lines.txt").write_bytes(b"to\vbe\n" * 50)
    expected = source.load_splits(0, DataRequirements())
    Path("lines.txt").write_bytes(b"to\rbe\n" * 50)
    splits = source.load_splits(0, DataRequirements(), replace(expected.metadata, rules_version=1))
    assert splits.train.labels.tolist() == expected.train.labels.tolist()


def test_stated_encoding_is_used_for_the_training_text_and_yields_to_unicode_elsewhere(workspace):
    Path("train.txt").write_bytes("м ж\n".encode("cp1251"))
    Path("test.txt").write_bytes("ж м\n".encode())
    source = TextSource(path="train.txt", test="test.txt", encoding="cp1251")
    assert source.read_documents(Path("train.txt")) + source.read_test_documents() == ["м ж\n", "ж м\n"]


def test_end_of_each_file_is_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("0123456789")
    (tmp_path / "b.md").write_text("abcdefghij")
    corpus = TextSource(path=tmp_path, validation=0.2, test=0.1).split_corpus(0)
    assert corpus.train == ["0123456", "abcdefg"]
    assert corpus.validation == ["78", "hi"]
    assert corpus.test == ["9", "j"]


def test_text_model_reproduces_its_text_and_survives_packing(text_run):
    assert mlcli.sample(mlcli.load(text_run), "the q", 24, temperature=0) == "the quick brown fox\nthe quick"
    packed_size = sum(path.stat().st_size for path in mlcli.pack_run(text_run, "packed").rglob("*.*"))
    assert packed_size < (text_run / "checkpoints/best.safetensors").stat().st_size
    expected_scores = mlcli.evaluate(text_run, data="text.txt").scores
    assert mlcli.evaluate("packed", data="text.txt").scores == pytest.approx(expected_scores, abs=1e-3)


def test_text_model_rejects_poem_generation_and_predict(text_run):
    with pytest.raises(InputError, match="too few fitting characters"):
        mlcli.write_poems(mlcli.load(text_run))
    with pytest.raises(InputError, match="language model"):
        mlcli.predict(text_run, "text.txt")


def test_sampling_from_an_image_classifier_raises_input_error(workspace):
    with pytest.raises(InputError, match="not trained on characters"):
        mlcli.sample(mlcli.load(mlcli.train("small.yaml").run))

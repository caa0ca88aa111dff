import json
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli import InputError
from mlcli.data.config import PoemSource
from mlcli.data.dataset import IGNORE_INDEX
from mlcli.data.sources.poems import clean_poem, parse_poems
from mlcli.data.tokenizer import END_TOKEN, START_TOKEN, Tokenizer
from tests.generation.checker import find_rule_violations

FIRST_POEM = "甲乙丙丁戊，己庚辛壬癸。子丑寅卯辰，巳午未申酉。"
SECOND_POEM = "金木水火土，東南西北中。一二三四五，六七八九十。"
POEMS = [FIRST_POEM, SECOND_POEM]
FILE_CONTENTS = {
    "one-per-line.txt": f"{FIRST_POEM}\n{SECOND_POEM}\n{FIRST_POEM}\n",
    "titled.txt": f"其一：{FIRST_POEM}\r\n其二：{SECOND_POEM}",
    "stanzas.TXT": f"題目\n某人\n{FIRST_POEM[:12]}\n{FIRST_POEM[12:]}\n\n\n{SECOND_POEM[:12]}\n{SECOND_POEM[12:]}\n",
    "unpunctuated.txt": "\n\n".join(poem.replace("，", "\n").replace("。", "\n") for poem in POEMS),
    "corpus.json": json.dumps([{"paragraphs": [poem[:12], poem[12:]]} for poem in POEMS], ensure_ascii=False),
}


@pytest.fixture(scope="module")
def generated_poems():
    """Poems from the shipped model, so that the tests need no corpus."""
    poems = mlcli.write_poems(n=150, form="wujue", seed=0, script="traditional")
    return ["{}，{}。{}，{}。".format(*poem.lines) for poem in poems]


def split_poems(directory, poems, **fields):
    (directory / "poems.txt").write_text("\n".join(poems), encoding="utf-8")
    return PoemSource(path=directory, validation=0.2, **fields).split_corpus(0)


@pytest.mark.parametrize(
    ("raw_text", "expected_text"),
    [
        ("甲乙（一作「丙（丁）」），戊己。（見《某書》〖二冊〗。）。", "甲乙，戊己。"),
        ("甲[乙]丙，[二]丁戊己。", "甲乙丙，丁戊己。"),
        ("甲乙, 丙丁.", "甲乙，丙丁。"),
        ("甲乙\n丙丁\n戊己", "甲乙，丙丁。戊己。"),
    ],
)
def test_cleaning_removes_notes_and_normalizes_punctuation(raw_text, expected_text):
    assert clean_poem(raw_text).text == expected_text


@pytest.mark.parametrize("raw_text", ["甲□丙，丁戊己。", "甲{乙/丙}，丁戊。", "（只有按語。）。"])
def test_cleaning_rejects_incomplete_poems(raw_text):
    assert clean_poem(raw_text) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gb18030", "utf-16"])
@pytest.mark.parametrize("file_name", FILE_CONTENTS)
def test_file_layouts_and_encodings_give_the_same_poems(file_name, encoding, tmp_path):
    (tmp_path / file_name).write_bytes(FILE_CONTENTS[file_name].encode(encoding))
    assert PoemSource(path=tmp_path).read_documents(tmp_path) == POEMS


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_empty_line_separates_poems_with_any_newline(newline):
    content = newline.join(["白日依山尽，", "黄河入海流。", "", "床前明月光，", "疑是地上霜。"])
    assert len(list(parse_poems(content, Path("poems.txt")))) == 2


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [("a.txt", "Roses are red.", "no poems"), ("a.json", "[1]", "Entry 1"), ("a.json", "[", "not valid JSON")],
)
def test_file_without_poems_raises_input_error(file_name, content, expected_message, tmp_path):
    path = tmp_path / file_name
    path.write_text(content)
    with pytest.raises(InputError, match=expected_message):
        PoemSource(path=path).read_documents(path)


def test_sequences_contain_each_character_once_and_are_batched_by_length(rng):
    documents = [FIRST_POEM, SECOND_POEM[:12], FIRST_POEM * 3]
    tokenizer = Tokenizer.fit(POEMS * 2)
    dataset = PoemSource(path=Path(), length=40).create_dataset(documents, tokenizer)
    inputs, labels = dataset.arrays
    assert (inputs[:, 0] == START_TOKEN).all()
    assert tokenizer.decode(labels.ravel()) == "".join(documents)
    assert (labels == END_TOKEN).sum() == len(documents)

    batches = [dataset.get_batch(indices) for indices in dataset.create_batch_indices(8, rng)]
    assert sorted(batch_inputs.shape for batch_inputs, _ in batches) == [(1, 17), (1, 25), (2, 41)]
    assert sum((batch_labels != IGNORE_INDEX).sum() for _, batch_labels in batches) == (labels != IGNORE_INDEX).sum()


def test_split_of_a_poem_does_not_depend_on_other_poems(generated_poems, tmp_path):
    full_corpus = split_poems(tmp_path, generated_poems)
    partial_corpus = split_poems(tmp_path, generated_poems[:70] * 2)
    assert set(partial_corpus.validation) == set(full_corpus.validation) & set(generated_poems[:70])
    assert len(partial_corpus.train) + len(partial_corpus.validation) == 70


def test_extra_poems_extend_only_training_and_exclude_held_out_variants(generated_poems, tmp_path):
    regular_corpus = split_poems(tmp_path, generated_poems)
    irregular_poem = FIRST_POEM + SECOND_POEM[:12]
    held_out_variant = regular_corpus.validation[0] + FIRST_POEM[:12]
    corpus = split_poems(tmp_path, [*generated_poems, irregular_poem, held_out_variant], regular=True, extra=True)
    assert corpus.validation == regular_corpus.validation
    assert corpus.tokenizer.characters == regular_corpus.tokenizer.characters
    assert irregular_poem in corpus.train
    assert held_out_variant not in corpus.train


@pytest.mark.parametrize("config_name", ["poem", "poet", "poem-attention"])
def test_shipped_config_trains_on_user_poems_and_generates_valid_poem(config_name, generated_poems, workspace):
    Path("poems.txt").write_text("\n".join(generated_poems), encoding="utf-8")
    overrides = [
        "data.source=poems",
        "data.path=poems.txt",
        "data.validation=0.1",
        "train.epochs=3",
        "train.batch_size=16",
    ]
    result = mlcli.train(config_name, overrides)
    model = mlcli.load(result.run, device="numpy")
    assert result.validation["perplexity"] == pytest.approx(np.exp(result.validation["loss"]))
    assert result.validation["perplexity"] < len(model.tokenizer) / 2
    (poem,) = mlcli.write_poems(model, start="風", form="wujue", seed=0)
    assert find_rule_violations("wujue", poem.lines) == []

import itertools
import json
import os
import subprocess
import sys

import pytest

import mlcli
from mlcli import InputError
from mlcli.generation.poetry.generator import SHIPPED_MODEL_DIRECTORY, PoemGenerator
from mlcli.generation.poetry.request import PoemRequest
from mlcli.generation.poetry.rhymes import load_rhyme_table
from tests.generation.checker import FORM_SHAPES, LEVEL_GROUPS, find_rule_violations, to_simplified


@pytest.fixture(scope="module")
def generate_poems():
    generator = PoemGenerator(mlcli.load(SHIPPED_MODEL_DIRECTORY, device="numpy"))

    def generate(seed=0, **options):
        return list(generator.generate_poems(PoemRequest(seed=seed, **options)))

    return generate


@pytest.mark.parametrize("form", FORM_SHAPES)
@pytest.mark.parametrize("temperature", [0, 0.8, 3])
def test_poems_satisfy_the_rules(form, temperature, generate_poems):
    for poem in generate_poems(form=form, n=6, script="traditional", temperature=temperature):
        assert poem.form == form
        assert find_rule_violations(form, poem.lines) == [], poem
        assert all(line[-1] in LEVEL_GROUPS[poem.rhyme] for line in poem.lines[1::2])


@pytest.mark.parametrize(
    ("options", "expected_prefix", "expect_simplified"),
    [
        ({"start": "风"}, "风", True),
        ({"start": "風"}, "風", False),
        ({"start": "风", "script": "traditional"}, "風", False),
        ({"start": "風", "script": "simplified"}, "风", True),
        ({"start": " 床前 明月光, 疑"}, "床前明月光疑", True),
        ({"start": "氪"}, "氪", True),  # not in the vocabulary
    ],
)
def test_poem_begins_with_start_in_the_expected_script(options, expected_prefix, expect_simplified, generate_poems):
    (poem,) = generate_poems(**options, form="五律")
    text = "".join(poem.lines)
    assert text.startswith(expected_prefix)
    assert len(text) == 40
    assert text.isalpha()
    assert (to_simplified(text) == text) == expect_simplified


def test_irregular_start_is_kept_and_later_lines_satisfy_the_rules(generate_poems):
    for poem in generate_poems(start="春風吹花開", n=4):
        assert poem.lines[0] == "春風吹花開"
        assert find_rule_violations("wujue", poem.lines, first_checked_line=1) == []


@pytest.mark.parametrize(("acrostic", "line_count"), [("生日快樂", 4), ("風雲", 4), ("春夏秋冬，風花雪月", 8)])
def test_acrostic_sets_the_first_character_of_each_line(acrostic, line_count, generate_poems):
    for poem in generate_poems(acrostic=acrostic, n=3):
        assert "".join(line[0] for line in poem.lines).startswith(acrostic.replace("，", ""))
        assert len(poem.lines) == line_count
        assert find_rule_violations(poem.form, poem.lines) == []


@pytest.mark.parametrize("rhyme", ["尤", "十一尤", "下平十一尤", "楼"])
def test_rhyme_is_a_group_name_or_a_member(rhyme, generate_poems):
    assert generate_poems(rhyme=rhyme)[0].rhyme == "下平十一尤"


@pytest.mark.parametrize(
    ("rhymes", "expected_group"),
    [
        (["征", "声", "聲", "下平声八庚"], "下平八庚"),
        (["徵"], "下平十蒸"),
        (["听", "聽"], "下平九青"),
        (["机", "機", "饑"], "上平五微"),
        (["于", "涂"], "上平七虞"),
        (["干", "乾"], "上平十四寒"),
    ],
)
def test_rhyme_character_selects_the_group_of_its_usual_reading(rhymes, expected_group):
    assert {load_rhyme_table().find_group(rhyme) for rhyme in rhymes} == {expected_group}


@pytest.mark.parametrize(
    ("start", "expected_start"),
    [
        ("泪始干", "淚始乾"),
        ("春蚕到死丝方尽，蜡炬成灰泪始干", "春蠶到死絲方盡蠟炬成灰淚始乾"),
        ("万里长征人未还", "萬里長征人未還"),
        ("征人", "征人"),
        ("白发", "白髮"),
        ("朝发", "朝發"),
        ("干戈", "干戈"),
        ("绕树", "繞樹"),
        ("日历", "日曆"),
        ("能干", "能幹"),
        ("干部", "幹部"),
        ("准备", "準備"),
        ("复习", "複習"),
        ("泪不干", "淚不乾"),
    ],
)
@pytest.mark.parametrize("free", [False, True])
def test_ambiguous_simplified_characters_are_converted_in_context(start, expected_start, free, generate_poems):
    (poem,) = generate_poems(start=start, script="traditional", free=free)
    assert "".join(poem.lines).startswith(expected_start)


def test_seed_determines_the_poem(generate_poems):
    poems = generate_poems(seed=5)
    assert generate_poems(seed=5) == poems
    assert generate_poems(seed=6) != poems


def test_poems_are_distinct_and_may_contain_reduplicated_words(generate_poems):
    poems = generate_poems(n=40, form="qijue")
    assert len({tuple(poem.lines) for poem in poems}) == 40
    lines = [line for poem in poems for line in poem.lines]
    assert any(left == right for line in lines for left, right in itertools.pairwise(line))


def test_free_poem_keeps_the_start_and_has_no_rhyme(generate_poems):
    for poem in generate_poems(start="春", free=True, n=3):
        assert poem.lines[0].startswith("春")
        assert poem.rhyme is None


def test_free_poem_with_a_form_has_its_shape_but_not_its_tones(generate_poems):
    poems = generate_poems(form="qilv", free=True, n=8, temperature=1.5, script="traditional")
    assert any("tones" in find_rule_violations("qilv", poem.lines) for poem in poems)
    assert all(len("".join(poem.lines)) == 56 for poem in poems)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"start": "spring"}, "not 's'"),
        ({"start": "床前明月光，", "form": "qijue"}, "lines of 5"),
        ({"start": "春" * 57}, "'start' has 57 characters, which is too long"),
        ({"acrostic": "春" * 5, "form": "wujue"}, "'acrostic' has 5 characters, which is too long"),
        ({"start": "春", "acrostic": "秋"}, "Line 1"),
        ({"form": "haiku"}, "wujue"),
        ({"rhyme": "月"}, "not a level-tone rhyme"),
        ({"n": 0}, "'n'"),
        ({"top_p": 0}, "'top_p'"),
    ],
)
def test_invalid_request_raises_input_error(options, expected_message, generate_poems):
    with pytest.raises(InputError, match=expected_message):
        generate_poems(**options)


def test_shipped_model_is_at_most_8_megabytes():
    assert sum(path.stat().st_size for path in SHIPPED_MODEL_DIRECTORY.rglob("*") if path.is_file()) <= 8_000_000


def run_poem_command_without_llvm(encoding, *options):
    """Run `mlcli poem --start 春` with the given default encoding, and return its output as UTF-8."""
    script = "import sys; sys.modules['llvmlite'] = None; from mlcli.cli import main; main()"
    command = [sys.executable, "-c", script, "poem", "--start", "春", *options]
    process = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": encoding}, capture_output=True)
    assert process.stderr == b""
    assert process.returncode == 0
    return process.stdout.decode()


@pytest.mark.parametrize("encoding", ["cp1252", "gbk"])
def test_redirected_poem_is_utf8(encoding):
    assert run_poem_command_without_llvm(encoding).startswith("春")


def test_json_output_is_lossless_on_any_console():
    (poem,) = json.loads(run_poem_command_without_llvm("cp1252", "--json"))["poems"]
    assert poem["lines"][0].startswith("春")

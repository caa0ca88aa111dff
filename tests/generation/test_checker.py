import pytest

from tests.generation.checker import find_rule_violations

VALID_POEM = ["白日依山盡", "黃河入海流", "欲窮千里目", "更上一層樓"]  # Wang Zhihuan, eighth century


def test_classical_poem_has_no_violations():
    assert find_rule_violations("wujue", VALID_POEM) == []


@pytest.mark.parametrize(
    ("line_index", "replacement", "expected_violation"),
    [
        (0, "白日依山", "shape"),
        (3, "更上一層臺", "rhyme"),
        (3, "更上一層流", "repeated rhyme word"),
        (3, "更上高層樓", "tones"),  # ends in three level tones
        (1, "白河入海流", "tones"),  # an isolated level tone
        (2, "欲盡千山目", "tones"),  # differs from the end of the previous couplet
        (2, "欲窮千山目", "tones"),  # the even positions do not alternate
    ],
)
def test_checker_detects_violation(line_index, replacement, expected_violation):
    lines = list(VALID_POEM)
    lines[line_index] = replacement
    assert find_rule_violations("wujue", lines) == [expected_violation]

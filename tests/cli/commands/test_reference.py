import pytest

from tests.cli.helpers import DOCS_DIRECTORY


@pytest.mark.parametrize(
    ("arguments", "expected_text"), [([], "stochasticpool2d"), (["Conv2D"], "dilation"), (["sgd"], "nesterov")]
)
def test_layers_command_lists_kinds_and_their_fields(arguments, expected_text, run_mlcli):
    assert expected_text in run_mlcli("layers", *arguments).out


@pytest.mark.parametrize("arguments", [["avgpool2d"], ["--markdown"]])
def test_field_descriptions_are_printed(arguments, run_mlcli, run_json):
    (entry,) = run_json("layers", "avgpool2d")["layers"]
    first_words = entry["fields"]["count_padding"]["description"].split()[:3]  # a narrow terminal wraps the rest
    assert " ".join(first_words) in run_mlcli("layers", *arguments).out


def test_name_in_two_registries_is_described_twice(run_json):
    assert [entry["kind"] for entry in run_json("layers", "constant")["layers"]] == ["constant", "constant"]


def test_reference_page_is_up_to_date(run_mlcli):
    stored_page = (DOCS_DIRECTORY / "layers.md").read_text(encoding="utf-8")
    assert run_mlcli("layers", "--markdown").out == stored_page, (
        "docs/layers.md is out of date. Regenerate it with `mlcli layers --markdown > docs/layers.md`."
    )

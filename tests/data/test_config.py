import subprocess
import sys
from pathlib import Path

import pytest

from mlcli import InputError
from mlcli.data import datasets
from mlcli.data.augmentation import Augmentation
from mlcli.data.config import CsvSource, DataSource, TangSource, Task, detect_source_class
from mlcli.runs.config import read_config


def read_data_section(text):
    Path("config.yaml").write_text(f"model: {{layers: [relu]}}\ndata: {text}\n")
    return read_config("config.yaml").data


def test_source_field_selects_the_class():
    assert type(DataSource(source="CSV", path="table.csv")) is CsvSource
    assert CsvSource(path="table.csv").to_config() == {"source": "csv", "path": "table.csv"}


def test_named_datasets_are_exactly_the_built_in_sources_without_path():
    source_classes = DataSource.get_source_classes()
    assert {name for name, source in source_classes.items() if not source.requires_path} == set(datasets.DATASET_NAMES)


def test_only_text_sources_fix_the_task():
    assert TangSource().fixed_task is Task.LANGUAGE_MODELING
    assert CsvSource(path="table.csv").fixed_task is None


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("\n  label: y\n  source: cvs", 4, "Unknown data source 'cvs'. Did you mean 'csv'"),
        ("\n  source: csv\n  path: a\n  lable: y", 5, "Did you mean 'label'"),
        ("\n  source: csv\n  path: a\n  decimal: x", 5, "'decimal'"),
        ("{label: y}", 2, "'source'"),
        ("{source: csv}", 2, "source 'csv' requires 'path'"),
        (
            "{source: npz, path: a, label: y}",
            2,
            "'label' is for the source csv or excel or jsonl or parquet, but the source is npz",
        ),
        ("{source: mnist, size: 0}", 2, "'size' is for the source images"),
        ("{source: text, path: a, regular: true}", 2, "'regular' is for the source poems or tang"),
        ("{source: tang, extra: true}", 2, "extra=true requires regular=true"),
        ("{source: tang, augment: flip}", 2, "does not support 'augment'"),
        ("{source: tang, task: regress}", 2, "does not support task=regress"),
    ],
)
def test_invalid_section_raises_input_error_with_line(text, line, expected_message, empty_workspace):
    with pytest.raises(InputError, match=expected_message) as error:
        read_data_section(text)
    assert error.value.location.line == line


def test_inherited_field_of_another_source_can_be_disabled():
    config = read_config("poem", ["data.source=text", "data.path=book.txt", "data.regular=false", "data.size=null"])
    section = config.to_resolved_config()["data"]
    assert section["regular"] is False
    assert "size" not in section
    assert DataSource.from_mapping(section).to_config(include_defaults=True) == section


@pytest.mark.parametrize("settings_class", [*DataSource.get_source_classes().values(), Augmentation])
def test_every_field_has_a_description(settings_class):
    assert [name for name, field in settings_class.model_fields.items() if not field.description] == []


def test_base_class_lists_the_fields_of_all_sources():
    assert {"path", "label", "size", "length", "regular"} <= set(DataSource.get_field_names())
    assert set(DataSource.model_json_schema()["properties"]) == set(DataSource.get_field_names())
    assert "size" not in CsvSource.get_field_names()


@pytest.mark.parametrize(
    ("file", "path", "expected_source"),
    [
        ("a.NPZ", "a.NPZ", "npz"),
        ("a.dat", "a.dat", "csv"),
        ("digits/train-images-idx3-ubyte", "digits", "idx"),
        ("pets/1.jpg", "pets", "images"),
    ],
)
def test_source_is_detected_from_path(file, path, expected_source, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    assert detect_source_class(tmp_path / path).kind == expected_source


def test_pillow_and_polars_are_not_imported_at_startup():
    code = "import sys, mlcli.cli; from mlcli import train; print({'PIL', 'polars'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.stdout == "set()\n"

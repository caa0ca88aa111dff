from pathlib import Path

import pytest

import mlcli
from mlcli import InputError
from tests.data.helpers import CLEAN_CSV, NUMPY_OPTIONS, write_image_classes

pytestmark = pytest.mark.usefixtures("workspace")


def test_loaded_model_has_the_classes_of_its_run_and_no_tokenizer():
    model = mlcli.load(mlcli.train("small.yaml", **NUMPY_OPTIONS).run, **NUMPY_OPTIONS)
    assert model.classes == [0, 1, 2]
    assert model.tokenizer is None


def test_run_without_config_raises_input_error():
    run = mlcli.train("small.yaml", **NUMPY_OPTIONS).run
    (run / "config.yaml").unlink()
    with pytest.raises(InputError, match=r"has no config\.yaml"):
        mlcli.load(run)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["model.input=[1, 9, 9]"], r"\[1, 8, 8\], but the model declares \[\[1, 9, 9\]\]. Remove the declaration\."),
        (["model.input=[1, 9, 9]", "data={source: images, path: pets}"], r"or set data\.size"),
        (["model.layers.head.units=1", "train.loss=bce"], "bce supports two classes, but the data has 3"),
        (["data={source: csv, path: table.csv, label: size}", "model.layers=[dense: 2]"], "set train.loss to mse"),
    ],
    ids=["input shape", "image size", "bce", "numeric label"],
)
def test_model_that_does_not_fit_the_data_raises_input_error(overrides, expected_message):
    write_image_classes(Path("pets"), 5)
    Path("table.csv").write_text(CLEAN_CSV, "utf-8")
    with pytest.raises(InputError, match=expected_message):
        mlcli.train("small.yaml", overrides, **NUMPY_OPTIONS)

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import ExifTags, Image, ImageDraw

import mlcli
from mlcli import InputError
from mlcli.workflows.scaffold import generate_config
from tests.data.helpers import CLEAN_CSV, NUMPY_OPTIONS, write_image_classes

pytestmark = pytest.mark.usefixtures("workspace")


def train_generated_config(data_path, epochs):
    return mlcli.train(generate_config(data_path).path, [f"train.epochs={epochs}"], **NUMPY_OPTIONS).run


def test_regression_predictions_and_metrics_are_in_target_units(rng, device):
    rows = "".join(f"{n},{x},{5e5 + 1e5 * x},{x / 100}\n" for n, x in enumerate(rng.normal(size=200)))
    Path("homes.csv").write_text(f"id,area,price,tax\n{rows}")
    config_path = generate_config("homes.csv", "configs", label=["price", "tax"]).path
    run = mlcli.train(config_path, ["train.epochs=20"], device=device, threads=1).run

    table = np.loadtxt("homes.csv", delimiter=",", skiprows=1)
    predictions = mlcli.predict(run, "homes.csv", **NUMPY_OPTIONS)
    errors = np.abs(predictions.values - table[:, 2:])
    assert predictions.columns == ["price", "tax"]
    assert (errors.mean(axis=0) < [1e4, 1e-3]).all()
    scores = mlcli.evaluate(run, data="homes.csv", device=device, threads=1).scores
    assert scores["mae"] == pytest.approx(errors.mean(), rel=1e-2)
    model_outputs = mlcli.load(run, **NUMPY_OPTIONS).predict(table[:, 1:2])
    assert model_outputs == pytest.approx(predictions.values, rel=1e-4, abs=1e-6)


def test_date_features_capture_trend_and_weekday_with_the_stored_date_order():
    rows = ["day,sold"]
    for index, day in enumerate(np.arange("2022-01-01", "2024-01-01", dtype="datetime64[D]").tolist()):
        weekend_bonus = 200 if day.weekday() > 4 else 0
        rows.append(f"{day:%d/%m/%Y},{index + weekend_bonus}")
    Path("sales.csv").write_text("\n".join(rows))
    run = train_generated_config("sales.csv", epochs=30)
    Path("new.csv").write_text("day\n06/01/2023\n2023-01-07\n")  # ambiguous without the stored order
    assert mlcli.predict(run, "new.csv", **NUMPY_OPTIONS).values.ravel() == pytest.approx([370, 571], abs=30)


def test_wrong_file_type_error_names_the_type():
    write_image_classes(Path("pets"), 5)
    Path("table.csv").write_text(CLEAN_CSV, "utf-8")
    Path("table.zip").touch()
    image_run = train_generated_config("pets", epochs=1)
    table_run = train_generated_config("table.csv", epochs=1)
    for run, path, file_type in (
        (table_run, "pets/[red]/0.JPG", "an image"),
        (table_run, "pets", "a directory"),
        (table_run, "table.zip", "an archive"),
        (image_run, "table.csv", "a table"),
    ):
        with pytest.raises(InputError, match=f"The path is {file_type}, but the run was trained on"):
            mlcli.predict(run, path, **NUMPY_OPTIONS)
        with pytest.raises(InputError, match=f"The path is {file_type}, but the source"):
            mlcli.evaluate(run, data=path, **NUMPY_OPTIONS)


def test_class_directory_names_are_output_as_literal_text(run_cli):
    write_image_classes(Path("pets/train"), 12)
    write_image_classes(Path("pets/test"), 2)
    run_cli("init", "--data", "pets")
    run = mlcli.train("pets.yaml", **NUMPY_OPTIONS).run
    assert mlcli.evaluate(run, **NUMPY_OPTIONS).confusion[:, :2].tolist() == [[2, 0], [0, 2]]
    assert mlcli.evaluate(run, data="pets/train", **NUMPY_OPTIONS).sample_count == 24

    def run_predict(*options):
        return run_cli("predict", str(run), "pets/test", "--device", "numpy", *options).out

    assert run_predict("--csv").splitlines()[1].split(",")[1] == "'=1+1"
    labels = [row["label"] for row in json.loads(run_predict("--json"))["predictions"]]
    assert labels == ["=1+1", "=1+1", "[red]", "[red]"]
    assert " [red] " in run_predict()


def test_mnist_run_classifies_a_rotated_dark_drawing(run_cli, monkeypatch):
    monkeypatch.setenv("MLCLI_DATA", "none")
    run = mlcli.train("mnist-mlp", ["data.limit=10000", "train.epochs=2"], **NUMPY_OPTIONS).run
    image = Image.new("RGBA", (400, 300), "white")
    ImageDraw.Draw(image).line([(40, 60), (150, 55), (80, 240)], "navy", 6)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90° clockwise
    image.rotate(90, expand=True).save("seven.png", exif=exif)

    output = run_cli("predict", str(run), "seven.png", "--json", "--device", "numpy")
    assert json.loads(output.out)["predictions"][0]["label"] == 7
    assert "inverted" in output.err


def test_integer_labels_are_reported_as_values_not_indices():
    letters = np.arange(260) % 26 + 1
    np.savez("letters.npz", x=np.eye(27)[letters], y=letters)
    run = train_generated_config("letters.npz", epochs=20)
    assert mlcli.predict(run, "letters.npz", **NUMPY_OPTIONS).labels == letters.tolist()
    assert mlcli.evaluate(run, **NUMPY_OPTIONS).classes == list(range(1, 27))


def test_single_npy_sample_gets_string_label_and_object_arrays_are_rejected(rng):
    x = rng.normal(size=(100, 3))
    np.savez("points.npz", x=x, y=np.where(x[:, 0] > 0, "right", "left"))
    run = train_generated_config("points.npz", epochs=20)
    np.save("one.npy", [-2.0, 0, 0])
    assert mlcli.predict(run, "one.npy", **NUMPY_OPTIONS).labels == ["left"]

    np.savez("objects.npz", x=np.array([{}]), y=[1])
    with pytest.raises(InputError, match="Python objects"):
        mlcli.predict(run, "objects.npz", **NUMPY_OPTIONS)


def test_data_frame_is_predicted_like_its_file_and_input_columns_precede_default_columns(rng):
    frame = pl.DataFrame({"label": rng.choice(["p", "q"], 60), "x": rng.normal(size=60), "kind": ["a", "b"] * 30})
    frame.write_csv("table.csv")
    run = mlcli.train(generate_config("table.csv", label="kind").path, ["train.epochs=1"], **NUMPY_OPTIONS).run
    expected = mlcli.predict(run, "table.csv", **NUMPY_OPTIONS)
    predictions = mlcli.predict(run, frame.select("x", "label"), **NUMPY_OPTIONS)
    np.testing.assert_array_equal(predictions.values, expected.values)
    assert predictions.select_columns(["label", "kind"]) == {"label": frame["label"].to_list(), "kind": expected.labels}


def test_model_saved_after_training_on_a_data_frame_matches_columns_by_name(rng):
    frame = pl.DataFrame({"x": rng.normal(size=60), "z": rng.normal(size=60)})
    model = mlcli.Sequential([mlcli.layers.Dense(2)], device="numpy").compile("adam", "cross_entropy")
    model.fit(frame, np.arange(60) % 2)
    model.save("saved")
    expected_labels = model.predict(frame).argmax(axis=1).tolist()
    assert mlcli.predict("saved", frame.select("z", "x"), **NUMPY_OPTIONS).labels == expected_labels

    frame.select("z", "x", extra=pl.col("x") * 2, label=pl.Series(expected_labels)).write_csv("table.csv")
    Path("tune.yaml").write_text(
        "{data: {source: csv, path: table.csv}, model: {layers: [dense: 2]}, train: {init_from: saved, lr: 1e-9}}"
    )
    run = mlcli.train("tune.yaml", **NUMPY_OPTIONS).run
    assert mlcli.predict(run, "table.csv", **NUMPY_OPTIONS).labels == expected_labels

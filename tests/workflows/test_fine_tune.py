from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mlcli
from mlcli import InputError, Model
from tests.data.helpers import NUMPY_OPTIONS
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("workspace")

NO_UPDATES = ["train.lr=0", "train.epochs=1"]


def train_and_load(*overrides):
    run = mlcli.train("small.yaml", overrides, **NUMPY_OPTIONS).run
    return run, mlcli.load(run, **NUMPY_OPTIONS)


def test_matching_parameters_are_loaded_and_skipped_ones_stay_initial(log_records):
    run, pretrained = train_and_load()
    _, initial = train_and_load(*NO_UPDATES)
    _, model = train_and_load(*NO_UPDATES, f"train.init_from={{run: {run.as_posix()}, skip: head}}")
    np.testing.assert_array_equal(model.state_dict()["conv2d_0.weight"], pretrained.state_dict()["conv2d_0.weight"])
    np.testing.assert_array_equal(model.state_dict()["head.weight"], initial.state_dict()["head.weight"])
    assert "conv2d_0. New: head." in log_records.text


def test_run_without_matching_parameter_raises_input_error():
    run, _ = train_and_load()
    with pytest.raises(InputError, match="shares no parameter name"):
        train_and_load("model.layers=[flatten, dense: 3]", f"train.init_from={run}")


def test_token_rows_follow_their_characters_into_a_new_vocabulary():
    Path("first.txt").write_text("aaabbc" * 50)
    Path("second.txt").write_text("zzzzcccaab" * 50)
    layers = "model.layers=[embedding: 4, dense: vocab]"
    second_data = "data={source: text, path: second.txt}"
    run, pretrained = train_and_load(layers, "data={source: text, path: first.txt}")
    _, initial = train_and_load(layers, second_data, *NO_UPDATES)
    _, model = train_and_load(layers, second_data, *NO_UPDATES, f"train.init_from={run}")

    def get_embeddings(language_model, text):
        return language_model.state_dict()["embedding_0.weight"][language_model.tokenizer.encode(text)]

    np.testing.assert_array_equal(get_embeddings(model, "abc"), get_embeddings(pretrained, "abc"))
    np.testing.assert_array_equal(get_embeddings(model, "z"), get_embeddings(initial, "z"))


def test_only_the_new_head_is_trained_if_the_other_layers_are_frozen(log_records):
    batchnorm_override = "model.layers.1={sequential: [batchnorm, maxpool2d]}"
    source_run = mlcli.train("small.yaml", [batchnorm_override]).run
    overrides = [
        batchnorm_override,
        "model.layers.head.units=5",
        "train.optimizer=adamw",
        "train.freeze=[conv2d_0, sequential_0]",
    ]
    with pytest.raises(InputError, match=r"skip: \[head\]"):
        mlcli.train("small.yaml", [*overrides, f"train.init_from={source_run}"])

    result = mlcli.train("small.yaml", [*overrides, f"train.init_from={{run: {source_run}, skip: [head]}}"])
    source_weights = mlcli.load(source_run).state_dict()
    tuned_weights = mlcli.load(result.run).state_dict()
    changed_names = [name for name in tuned_weights if not np.array_equal(source_weights[name], tuned_weights[name])]
    assert changed_names == ["head.weight", "head.bias"]
    assert "conv2d_0, sequential_0.batchnorm_0. New: head." in log_records.text
    assert result.test["accuracy"] == 1


def test_gradients_pass_through_a_frozen_batchnorm(device, rng):
    layers = [{"conv2d": 3}, "batchnorm", "tanh", "flatten", {"dense": 2}]
    model = Model.from_config({"input": [1, 4, 4], "layers": layers}, device=device)
    model.compile("sgd", "mse", lr=0, freeze="batchnorm_0")
    x = rng.random((5, 1, 4, 4))
    y = rng.random((5, 2))
    weights = model.state_dict()
    assert model.train_step(x, y) == pytest.approx(model.evaluate(x, y)["loss"])
    gradients = model.gradients()

    def compute_loss(bias_offset):
        model.load_state_dict(weights | {"conv2d_0.bias": weights["conv2d_0.bias"] + bias_offset})
        return model.evaluate(x, y)["loss"]

    epsilon = 1e-2
    central_difference = (compute_loss(epsilon) - compute_loss(-epsilon)) / (2 * epsilon)
    assert_close(gradients["conv2d_0.bias"].sum(), central_difference)
    assert not gradients["batchnorm_0.weight"].any()
    with pytest.raises(InputError, match="Did you mean 'conv2d_0'"):
        model.compile(freeze="conv2d").train_step(x, [0] * 5)


def train_arrays(name, x, y, layers, *overrides):
    np.savez(f"{name}.npz", x=x, y=y)
    data = f"data={{source: npz, path: {name}.npz}}"
    return train_and_load(data, f"model.layers={layers}", *overrides)


@pytest.mark.parametrize("skip", ["[]", "[head]", "[body]"])
def test_loaded_layers_keep_their_input_and_target_scaling(skip, rng):
    layers = "[dense: {units: 4, name: body}, dense: {units: 1, name: head}]"
    x = rng.normal(size=(60, 3))
    run, pretrained = train_arrays("old", x, x.sum(axis=1), layers, "train.loss=mse")
    init_from = f"train.init_from={{run: {run.as_posix()}, skip: {skip}}}"
    tuned_run, tuned = train_arrays("new", x + 5, x.sum(axis=1) + 15, layers, "train.loss=mse", init_from, *NO_UPDATES)
    assert (tuned.input_scaler.mean == pretrained.input_scaler.mean) == (skip != "[body]")
    assert (tuned.target_scaler == pretrained.target_scaler) == (skip != "[head]")
    if skip == "[]":
        assert_close(tuned.predict(x), pretrained.predict(x))
    assert mlcli.resume(tuned_run, ["train.epochs=2"]).steps > 0


def test_loaded_head_keeps_the_units_of_absent_classes(rng):
    layers = "[dense: {units: 3, name: head}]"
    x = rng.normal(size=(60, 3))
    labels = np.array(["a", "b", "c"])[x.argmax(axis=1)]
    run, _ = train_arrays("old", x, labels, layers)
    _, tuned = train_arrays("new", x[labels != "a"], labels[labels != "a"], layers, f"train.init_from={run}")
    assert tuned.classes == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"classes such as \['z'\].*skip: \[head\]"):
        train_arrays("other", x, np.where(labels == "a", "z", labels), layers, f"train.init_from={run}")


def test_imported_classifier_keeps_its_class_order_and_image_shape(rng):
    classes = ["red", "green", "blue"]
    classifier = mlcli.Sequential(["globalavgpool", {"dense": {"units": 3, "name": "head"}}], device="numpy")
    classifier.build((3, 8, 8))
    classifier.load_state_dict({"head.weight": 10 * np.eye(3), "head.bias": np.zeros(3)})
    mlcli.export_onnx(classifier, "colors.onnx")
    for channel, name in enumerate(classes):
        Path("colors", name).mkdir(parents=True)
        for index in range(10):
            pixels = rng.integers(50, size=(12, 12, 3), dtype=np.uint8)
            pixels[..., channel] += 200
            Image.fromarray(pixels).save(f"colors/{name}/{index}.png")

    def fine_tune(run):
        overrides = ["data={source: images, path: colors}", f"train.init_from={run}", *NO_UPDATES]
        return mlcli.train(run / "config.yaml", overrides, **NUMPY_OPTIONS)

    result = fine_tune(mlcli.import_onnx("colors.onnx", classes=classes))
    assert result.test["accuracy"] == 1
    assert mlcli.predict(result.run, "colors/red/0.png", **NUMPY_OPTIONS).labels == ["red"]
    assert mlcli.evaluate(result.run, **NUMPY_OPTIONS).scores == pytest.approx(result.test)
    with pytest.raises(InputError, match="--classes"):
        fine_tune(mlcli.import_onnx("colors.onnx"))


def write_table(name, columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.mark.parametrize("label_names", [["kind"], ["cost", "weight"]])
def test_loaded_layers_keep_the_columns_categories_and_labels_of_a_table(label_names, rng):
    x = rng.normal(size=(80, 2)).round(3)
    towns = rng.choice(["Bern", "Oslo", "Rome"], 80)
    labels = {"kind": np.where(x[:, 0] > 0, "up", "down"), "cost": x[:, 0] * 50, "weight": x[:, 1] + 9}
    columns = {"a": x[:, 0], "b": x[:, 1], "town": towns} | {name: labels[name] for name in label_names}
    write_table("old.csv", columns)
    write_table("new.csv", {name: values[towns != "Bern"] for name, values in reversed(columns.items())})
    old_config = mlcli.generate_config("old.csv", label=label_names).path
    run = mlcli.train(old_config, ["train.epochs=2"], **NUMPY_OPTIONS).run

    overrides = ["data={source: csv, path: new.csv}", f"train.init_from={run}", *NO_UPDATES]
    result = mlcli.train(old_config, overrides, **NUMPY_OPTIONS)
    expected = mlcli.predict(run, "old.csv", **NUMPY_OPTIONS)
    assert_close(mlcli.predict(result.run, "old.csv", **NUMPY_OPTIONS).values, expected.values)
    assert mlcli.evaluate(result.run, **NUMPY_OPTIONS).scores == pytest.approx(result.test)

    write_table("new.csv", {name: values for name, values in columns.items() if name != "b"})
    with pytest.raises(InputError, match="'b'"):
        mlcli.train(old_config, overrides, **NUMPY_OPTIONS)


def test_new_category_and_missing_column_of_a_table_are_reported(log_records):
    Path("table.yaml").write_text("{data: {source: csv, path: table.csv}, model: {layers: [dense: 2]}}")
    rows = "".join(f"{index / 3},{['Oslo', 'Rome'][index % 2]},{'ab'[index % 2]}\n" for index in range(40))
    Path("table.csv").write_text(f"size,city,label\n{rows}")
    overrides = [f"train.init_from={mlcli.train('table.yaml', **NUMPY_OPTIONS).run}"]

    Path("table.csv").write_text(f"size,city,label\n{rows.replace('Rome', 'Lima')}")
    mlcli.train("table.yaml", overrides, **NUMPY_OPTIONS)
    assert "'Lima' in column 'city' is new" in log_records.text

    Path("table.csv").write_text(f"size,town,label\n{rows}")
    with pytest.raises(InputError, match=r"no column 'city'.*train\.init_from\.skip"):
        mlcli.train("table.yaml", overrides, **NUMPY_OPTIONS)

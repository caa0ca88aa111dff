"""Data frames, Pillow images, and arrays with their channels last."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

import mlcli
from mlcli import InputError, Sequential
from tests.cli.helpers import train_run
from tests.model.test_model import IMAGES, LABELS, create_classifier

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
def test_loaded_model_reads_a_data_frame_like_the_file(read_csv, rng):
    rows = [
        f"{index % 7 or ''},{['Paris', 'Lyon', ''][index % 3]},2024-03-{1 + index % 28:02},{rng.normal()}"
        for index in range(90)
    ]
    Path("homes.csv").write_text("\n".join(["rooms,city,listed,price", *rows]))
    Path("homes.yaml").write_text("{data: {source: csv, path: homes.csv, task: regress}, model: {layers: [dense: 1]}}")
    run = train_run(config="homes.yaml")
    frame = read_csv("homes.csv")
    model = mlcli.load(run, device="numpy")
    expected = mlcli.predict(run, "homes.csv", device="numpy").values
    np.testing.assert_allclose(model.predict(frame[["listed", "price", "city", "rooms"]]), expected, atol=1e-6)
    with pytest.raises(InputError, match="city"):
        model.predict(frame[["rooms", "listed"]])


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_sequential_matches_the_columns_that_it_was_trained_on(create_frame, rng):
    x = rng.normal(size=(20, 2))
    model = Sequential([{"dense": 1}], device="numpy").compile("sgd", "mse")
    model.fit(create_frame({"a": x[:, 0], "b": x[:, 1]}), x[:, 0])
    reordered = create_frame({"note": ["text"] * 20, "b": x[:, 1], "a": x[:, 0]})
    for candidate in (model, mlcli.load(model.save("saved"), device="numpy")):
        np.testing.assert_allclose(candidate.predict(reordered), model.predict(x), atol=1e-6)
    with pytest.raises(InputError, match=r"lacks the columns \['b'\]"):
        model.predict(create_frame({"a": x[:, 0]}))


def test_loaded_model_reads_images_like_files(rng):
    run = train_run()
    images = [Image.fromarray(rng.integers(0, 256, shape, np.uint8)) for shape in [(8, 8), (20, 30, 3), (9, 9, 4)]]
    paths = [f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    exponentials = np.exp(mlcli.load(run, device="numpy").predict(images))
    expected = mlcli.predict(run, paths, device="numpy").values
    np.testing.assert_allclose(exponentials / exponentials.sum(axis=1, keepdims=True), expected, atol=1e-6)


@pytest.mark.parametrize("x", [IMAGES[:, None], IMAGES[:, None] / 255], ids=["uint8", "unit range"])
def test_sequential_scales_images_like_its_training_data(x):
    model = create_classifier(device="numpy")
    model.fit(x, LABELS)
    images = [Image.fromarray(image).convert("RGB") for image in IMAGES[:5]]
    for candidate in (model, mlcli.load(model.save("saved"), device="numpy")):
        np.testing.assert_allclose(candidate.predict(images), model.predict(x[:5]), atol=1e-6)


@pytest.mark.parametrize("declared_input", [None, (3, 32, 32)])
def test_channels_last_error_shows_the_transpose(declared_input):
    model = create_classifier(input=declared_input, device="numpy")
    x = np.zeros((4, 32, 32, 3))
    with pytest.raises(InputError, match=r"x\.transpose\(0, 3, 1, 2\)"):
        model.fit(x, LABELS[:4])
    assert len(model.fit(x.transpose(0, 3, 1, 2), LABELS[:4])["loss"]) == 1


def test_declared_input_allows_a_shape_that_looks_channels_last():
    model = Sequential(["flatten", {"dense": 3}], input=(32, 32, 3), device="numpy").compile()
    assert len(model.fit(np.zeros((4, 32, 32, 3)), LABELS[:4])["loss"]) == 1

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageDraw

import mlcli
from mlcli import InputError
from mlcli.data.config import ImageSource
from mlcli.data.sources.images import loading
from mlcli.data.sources.images.decoding import decode_image
from mlcli.data.sources.images.mnist_style import convert_to_mnist_style
from tests.data.helpers import NUMPY_OPTIONS, list_cache_entries, load_classification_splits

pytestmark = pytest.mark.usefixtures("empty_workspace")


def test_rotated_dark_drawing_becomes_upright_centered_light_strokes():
    image = Image.new("RGBA", (400, 300))
    ImageDraw.Draw(image).line([(20, 40), (200, 40)], "black", 4)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90° clockwise
    image.save("one.png", exif=exif)

    strokes, conversions = convert_to_mnist_style(decode_image(Path("one.png")), (1, 28, 28), 20 / 28)
    left, top, right, bottom = strokes.getbbox()
    assert conversions[0] == "inverted to light on dark"
    assert bottom - top == 20
    assert 11 <= left < right <= 17


def write_images(counts_by_directory, suffix=".png"):
    """Write distinct RGB images to each directory below root/."""
    rng = np.random.default_rng(0)
    for name, count in counts_by_directory.items():
        Path("root", name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(Path("root", name, f"{index}{suffix}"))


def write_gray_classes(low, high, dtype, suffix=".tif"):
    """Write the classes "dark" and "light", whose values lie in the lowest and the highest fifth of the range."""
    rng = np.random.default_rng(0)
    for name, offset in (("dark", 0), ("light", 0.8)):
        Path("root", name).mkdir(parents=True)
        for index in range(10):
            values = (low + (high - low) * (offset + 0.2 * rng.random((8, 8)))).astype(dtype)
            path = Path("root", name, f"{index}{suffix}")
            if suffix == ".tif":
                tifffile.imwrite(path, values)
            else:
                Image.fromarray(values).save(path)


def train_linear_model():
    Path("config.yaml").write_text(
        "data: {source: images, path: root}\nmodel: {layers: [flatten, dense: 2]}\ntrain: {lr: 0.05, epochs: 5}"
    )
    mlcli.train("config.yaml", run="run", **NUMPY_OPTIONS)


def get_split_sizes(splits):
    return [len(dataset or ()) for dataset in (splits.train, splits.validation, splits.test)]


def read_prediction_pixels(path, metadata):
    return ImageSource(path="root").load_prediction_inputs(Path(path), metadata).dataset.inputs[0]


SPLIT_COUNTS = {"train": 10, "val": 7, "test": 3}
COUNTS_WITH_SPLITS = {f"{split}/{name}": count for split, count in SPLIT_COUNTS.items() for name in ("blue", "red")}


@pytest.mark.parametrize(
    ("fields", "expected_sizes"),
    [
        ({}, [20, 14, 6]),
        ({"validation": 0}, [20, 0, 6]),
        ({"test": 0, "validation": 0.1}, [20, 14, 0]),
        ({"test": "root/val", "validation": 0.1}, [18, 2, 14]),
    ],
)
def test_validation_directory_is_the_validation_split(fields, expected_sizes):
    write_images(COUNTS_WITH_SPLITS)
    assert get_split_sizes(load_classification_splits("images", "root", **fields)) == expected_sizes


def test_directory_that_the_config_overrides_is_reported_and_can_be_evaluated(log_records):
    write_images(COUNTS_WITH_SPLITS)
    metadata = load_classification_splits("images", "root", test=0.2).metadata
    assert f"Left out 6 images in {Path('root/test')}: data.test is 0.2." in log_records.text
    assert len(ImageSource(path="root", test=0.2).load_evaluation_data(Path("root"), metadata, "test")) == 6


def test_validation_directory_is_the_test_split_if_the_test_directory_is_unlabeled():
    write_images({"train/a": 10, "train/b": 10, "val/a": 2, "val/b": 2, "test": 9})
    assert get_split_sizes(load_classification_splits("images", "root", validation=0.1)) == [18, 2, 4]


@pytest.mark.parametrize("suffix", [".avif", ".HEIC", ".heif", ".jp2", ".tga"])
def test_newer_formats_are_read(suffix):
    write_images({"a": 3, "b": 3}, suffix)
    assert sum(get_split_sizes(load_classification_splits("images", "root"))) == 6


@pytest.mark.parametrize("min_cached_files", [1, 1000])
def test_corrupt_files_are_named_and_other_files_are_counted(min_cached_files, log_records, monkeypatch):
    monkeypatch.setattr(loading, "MIN_CACHED_FILES", min_cached_files)
    write_images({"a": 10, "b": 10})
    Path("root/a/0.png").write_bytes(Path("root/a/0.png").read_bytes()[:80])
    Path("root/b/3.png").write_text("<html>")
    for name in ("README.txt", "a/1.txt", "b/scan.dcm", ".DS_Store"):
        Path("root", name).touch()
    expected_texts = [str(Path("root/a/0.png")), str(Path("root/b/3.png")), ".txt: 2, .dcm: 1", "1 hidden file"]

    for _ in range(2):  # the second time may be a cache hit
        log_records.clear()
        splits = load_classification_splits("images", "root")
        assert [log_records.text.count(text) for text in expected_texts] == [1, 1, 1, 1]
    expected_files = [f"root/{name}/{index}.png" for name in "ab" for index in range(10)]
    expected_files = [file for file in expected_files if file not in ("root/a/0.png", "root/b/3.png")]
    expected_pixels = [np.asarray(Image.open(file)).transpose(2, 0, 1) for file in expected_files]
    np.testing.assert_array_equal(splits.train.inputs[0], expected_pixels)
    assert splits.train.labels.tolist() == [0] * 9 + [1] * 9

    description = ImageSource(path="root").describe_data(splits.metadata)
    left_out = "\n".join(row[0] for row in dict(description)["Left out"])
    assert all(text in left_out for text in expected_texts)

    log_records.clear()
    inputs = ImageSource(path="root").load_prediction_inputs(Path("root"), splits.metadata)
    assert list(map(Path, inputs.names)) == list(map(Path, expected_files))
    np.testing.assert_array_equal(inputs.dataset.inputs[0], expected_pixels)
    assert all(text in log_records.text for text in expected_texts)


def test_directory_of_corrupt_files_raises_input_error():
    write_images({"a": 1, "b": 1})
    for path in Path("root").rglob("*.png"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match="No image in root can be read"):
        load_classification_splits("images", "root")


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix"),
    [
        (0, 4095, "u2", ".png"),
        (29_000, 29_500, "u2", ".tif"),
        (-1000, 1000, "i2", ".tif"),
        (-100, 100, "i1", ".tif"),
        (0, 250, "i4", ".tif"),
        (0, 4e9, "u4", ".tif"),
        (700, 3400, "f4", ".tif"),
        (-3e-9, 1e-9, "f8", ".tif"),
    ],
)
def test_one_pixel_range_is_stored_and_applied_by_predict(low, high, dtype, suffix):
    write_gray_classes(low, high, dtype, suffix)
    splits = load_classification_splits("images", "root")
    pixels = splits.train.inputs[0]
    assert pixels[10:].min() - pixels[:10].max() > 0.35
    np.testing.assert_array_equal(read_prediction_pixels("root", splits.metadata), pixels)

    train_linear_model()
    shutil.move("root", "moved")
    for name in ("dark", "light"):  # one file alone has another range than the dataset
        assert mlcli.predict("run", f"moved/{name}/0{suffix}", **NUMPY_OPTIONS).labels == [name]


def test_unscaled_16_bit_array_raises_input_error():
    write_gray_classes(0, 4095, "u2")
    train_linear_model()
    with pytest.raises(InputError, match="Pixels go up to 4000"):
        mlcli.load("run", **NUMPY_OPTIONS).predict(np.full((1, 1, 8, 8), 4000, np.uint16))


def test_values_outside_the_pixel_range_are_clipped_with_a_warning(log_records):
    write_gray_classes(0, 4095, "u2")
    metadata = load_classification_splits("images", "root").metadata
    tifffile.imwrite("bright.tif", np.full((8, 8), 60_000, np.uint16))
    assert (read_prediction_pixels("bright.tif", metadata) == 1).all()
    assert "bright.tif: values from 60000 to 60000 are clipped to the training range of 0 to 4095" in log_records.text


@pytest.mark.parametrize(("new_maximum", "expected_range"), [(1000, [0, 4095]), (65535, [0, 65535])])
def test_fine_tuning_keeps_the_pixel_range_unless_it_would_clip(new_maximum, expected_range):
    write_gray_classes(0, 4095, "u2")
    train_linear_model()
    shutil.rmtree("root")
    write_gray_classes(0, new_maximum, "u2")
    mlcli.train("config.yaml", ["train.init_from=run"], run="tuned", **NUMPY_OPTIONS)
    assert json.loads(Path("tuned/run.json").read_text())["data"]["source_state"]["pixel_range"] == expected_range


def test_16_bit_images_among_8_bit_images_keep_their_brightness():
    write_gray_classes(100, 140, "u1", ".png")
    expected = load_classification_splits("images", "root").train.inputs[0] / 255
    for path in Path("root").glob("*/[0-4].png"):
        Image.fromarray(np.asarray(Image.open(path)).astype(np.uint16) * 257).save(path)
    np.testing.assert_allclose(load_classification_splits("images", "root").train.inputs[0], expected, atol=1e-6)


def test_normalized_images_among_16_bit_images_keep_their_brightness():
    write_gray_classes(0, 65535, "u2")
    expected = load_classification_splits("images", "root").train.inputs[0]
    for path in Path("root").glob("*/[0-4].tif"):
        tifffile.imwrite(path, tifffile.imread(path).astype(np.float32) / 65535)
    np.testing.assert_allclose(load_classification_splits("images", "root").train.inputs[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("training_white", "training_dtype", "value", "dtype", "expected"),
    [
        (65535, "u2", 0.75, "f4", 0.75),
        (1, "f4", 49151, "u2", 0.75),
        (65535, "u2", 1, "u2", 1 / 65535),  # a dark image, in the training units
        (4095, "f4", 0.75, "f4", 0.75 / 4095),  # likewise
    ],
)
def test_image_has_its_own_scale_only_if_its_units_must_differ(training_white, training_dtype, value, dtype, expected):
    write_gray_classes(0, training_white, training_dtype)
    metadata = load_classification_splits("images", "root").metadata
    tifffile.imwrite("image.tif", np.full((20, 20), value, dtype))
    np.testing.assert_allclose(read_prediction_pixels("image.tif", metadata), expected, rtol=1e-4)


def test_eval_counts_the_clipped_images(log_records):
    write_gray_classes(0, 4095, "u2")
    train_linear_model()
    Path("new/dark").mkdir(parents=True)
    tifffile.imwrite("new/dark/1.tif", np.full((8, 8), 20_000, np.uint16))
    mlcli.evaluate("run", data="new", **NUMPY_OPTIONS)
    assert "Clipped 1 image to the training range of 0 to 4095" in log_records.text


@pytest.mark.parametrize(("white", "dtype"), [(1, "f4"), (255, "i4"), (4095, "u2"), (65535, "u2")])
def test_high_depth_image_is_scaled_for_a_run_on_8_bit_images(white, dtype):
    write_gray_classes(0, 255, "u1", ".png")
    metadata = load_classification_splits("images", "root").metadata
    expected = np.asarray(Image.open("root/light/0.png"))
    tifffile.imwrite("image.tif", (expected * (white / 255)).astype(dtype))
    np.testing.assert_allclose(read_prediction_pixels("image.tif", metadata)[0, 0], expected, atol=1)


@pytest.mark.parametrize("white", [4095, 65535])
def test_dark_high_depth_image_stays_dark_for_a_run_on_8_bit_images(white):
    write_gray_classes(0, 255, "u1", ".png")
    metadata = load_classification_splits("images", "root").metadata
    tifffile.imwrite("image.tif", np.full((8, 8), white // 5, np.uint16))
    assert (read_prediction_pixels("image.tif", metadata) == 255 // 5).all()


@pytest.mark.parametrize("pixel_range", [[1, 1], [0], "wide", None])
def test_damaged_pixel_range_raises_input_error(pixel_range):
    write_gray_classes(0, 4095, "u2")
    train_linear_model()
    content = json.loads(Path("run/run.json").read_text())
    content["data"]["source_state"]["pixel_range"] = pixel_range
    Path("run/run.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="pixel_range"):
        mlcli.predict("run", "root", **NUMPY_OPTIONS)


def create_upright_pixels():
    """Return (16, 24, 3): red and blue blocks on white, which no rotation or flip preserves."""
    pixels = np.full((16, 24, 3), 255, np.uint8)
    pixels[:8, :8] = (255, 0, 0)
    pixels[8:, :16] = (0, 0, 255)
    return pixels


def save_variant(variant, path):
    pixels = create_upright_pixels()
    image = Image.fromarray(pixels)
    options = {"quality": 100, "subsampling": "4:4:4", "chroma": 444}
    if variant == "rotated":
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        image = image.transpose(Image.Transpose.ROTATE_90)
        options["exif"] = exif.tobytes()
    elif variant in ("alpha", "transparent palette"):
        is_background = (pixels == 255).all(axis=2, keepdims=True)
        image = Image.fromarray(np.where(is_background, 0, np.dstack([pixels, np.full((16, 24), 255, np.uint8)])))
        image = image if variant == "alpha" else image.quantize()
    else:
        image = image.convert(variant)
    image.save(path, **({"exif": options.get("exif", b"")} if path.suffix == ".tif" else options))


@pytest.mark.parametrize(
    ("variant", "suffix"),
    [
        *[("rotated", suffix) for suffix in (".jpg", ".png", ".tif", ".avif", ".heic")],
        *[("alpha", suffix) for suffix in (".png", ".gif", ".tif", ".avif", ".heic")],
        ("transparent palette", ".png"),
        *[("P", suffix) for suffix in (".png", ".bmp", ".tif")],
        *[("CMYK", suffix) for suffix in (".jpg", ".tif")],
    ],
)
def test_train_and_predict_see_the_upright_opaque_rgb_image(variant, suffix):
    for name in ("a", "b"):
        Path("root", name).mkdir(parents=True)
        save_variant(variant, Path("root", name, f"image{suffix}"))
    splits = load_classification_splits("images", "root", validation=0, test=0)
    expected = create_upright_pixels().transpose(2, 0, 1)
    np.testing.assert_allclose(splits.train.inputs[0][0], expected, atol=4)
    np.testing.assert_array_equal(read_prediction_pixels("root", splits.metadata), splits.train.inputs[0])

    preprocessor = ImageSource(path="root").create_image_preprocessor(splits.metadata)
    with Image.open(f"root/a/image{suffix}") as image:
        np.testing.assert_array_equal(preprocessor.convert_images([image])[0], splits.train.inputs[0][0])


def test_run_of_format_1_keeps_its_layout_and_suffixes():
    write_images(COUNTS_WITH_SPLITS)
    write_images({"train/red": 2}, ".avif")
    metadata = replace(load_classification_splits("images", "root").metadata, rules_version=1)
    source = ImageSource(path="root")
    assert len(source.read_split(Path("root"), "train", metadata)[1]) == 20
    assert source.read_split(Path("root"), "validation", metadata) is None


@pytest.mark.parametrize(("mode", "value", "expected"), [("I;16", 4095, 15), ("F", 1.0, 255), ("F", 100.0, 100)])
def test_run_of_format_1_keeps_its_bit_depth_rules(mode, value, expected):
    write_images({"a": 5, "b": 5})
    metadata = replace(load_classification_splits("images", "root").metadata, rules_version=1)
    Image.new(mode, (8, 8), value).save("image.tif")
    assert (read_prediction_pixels("image.tif", metadata) == expected).all()


@pytest.mark.skipif(sys.platform == "win32", reason="a memory-mapped file cannot be deleted")
def test_decoded_images_are_cached_until_a_file_changes(monkeypatch):
    monkeypatch.setattr(loading, "MIN_CACHED_FILES", 2)
    files = [Path("1.png"), Path("2.png")]
    for path in files:
        Image.new("L", (5, 5), 9).save(path)

    def read_pixels():
        return loading.read_images(Path(), files, (1, 4, 4)).byte_images

    original_images = read_pixels()
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        np.testing.assert_array_equal(read_pixels(), original_images)

    Image.new("L", (50, 50)).save(files[0])
    assert not read_pixels()[0].any()
    assert len(list_cache_entries()) == 1
    assert (original_images == 9).all()  # the memory map outlives its evicted entry

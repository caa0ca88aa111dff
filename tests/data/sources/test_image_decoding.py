import struct
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

import mlcli
from mlcli import InputError
from mlcli.data.sources.images.decoding import decode_image, resize_to_array
from mlcli.data.sources.images.files import describe_other_paths, scan_directory
from mlcli.data.sources.images.pixel_range import PixelRange, choose_pixel_range
from tests.data.helpers import NUMPY_OPTIONS, write_image_classes

pytestmark = pytest.mark.usefixtures("empty_workspace")


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks require a privilege")
def test_symlinks_are_followed_and_cycles_are_rejected():
    for name in ("a", "b"):
        Path(name).mkdir()
        Image.new("L", (2, 2)).save(f"{name}/image.png")
    Path("a/b").symlink_to("../b")
    assert len(scan_directory(Path("a")).list_images()) == 2

    Path("b/a").symlink_to("../a")
    with pytest.raises(InputError, match="leads back"):
        scan_directory(Path("a")).list_images()


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks require a privilege")
@pytest.mark.parametrize("target", ["missing.png", "link.png"])
def test_broken_symlink_is_named(target):
    Path("link.png").symlink_to(target)
    assert describe_other_paths(scan_directory(Path()).other_paths) == [
        "link.png: a broken link, or not a regular file"
    ]


def test_corrupt_exif_tag_is_ignored_or_raises_input_error():
    """Which of the two happens depends on the Pillow version."""
    header = b"MM\0*" + struct.pack(">IH", 8, 1)  # big-endian TIFF with one tag
    tag = struct.pack(">HHII", ExifTags.Base.Orientation, 3, 84, 6 << 16)  # 84 uint16 values, past the end of the file
    Image.new("RGB", (2, 2)).save("image.webp", exif=header + tag + bytes(4))
    try:
        assert decode_image(Path("image.webp")).size == (2, 2)
    except InputError as error:
        assert "Cannot read the image" in error.message


def test_lab_image_converts_to_grayscale():
    Image.new("LAB", (2, 2), (255, 128, 128)).save("image.tif")
    assert resize_to_array(decode_image(Path("image.tif")), (1, 2, 2)).min() >= 254


@pytest.mark.parametrize("dtype", ["i1", "u2", ">u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("layout", ["gray", "contig", "separate", "pages"])
def test_tiff_values_are_decoded_exactly(dtype, layout, rng):
    channel_count = 1 if layout == "gray" else 3
    expected = rng.integers(0 if "u" in dtype else -100, 100, (channel_count, 5, 6)).astype(dtype)
    if layout in ("contig", "separate"):
        samples = expected.transpose(1, 2, 0) if layout == "contig" else expected
        tifffile.imwrite("image.tif", samples, photometric="rgb", planarconfig=layout, compression="lzw")
    else:
        tifffile.imwrite("image.tif", expected.squeeze(), photometric="minisblack")
    np.testing.assert_array_equal(decode_image(Path("image.tif")), expected)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_png_keeps_its_low_bits(channel_count, rng):
    expected = rng.integers(0, 4096, (5, 6, channel_count), np.uint16)
    Path("image.png").write_bytes(imagecodecs.png_encode(expected))
    np.testing.assert_array_equal(decode_image(Path("image.png")), expected.transpose(2, 0, 1))


def test_min_is_white_tiff_is_inverted():
    tifffile.imwrite("image.tif", np.array([[0, 65535]], np.uint16), photometric="miniswhite")
    assert decode_image(Path("image.tif")).tolist() == [[[65535, 0]]]


def test_missing_pixels_take_the_lowest_value():
    values = np.array([[np.nan, -9999, -np.inf, np.finfo(np.float32).min, 5, 7]], np.float32)
    tifffile.imwrite("image.tif", values, extratags=[(tifffile.TIFF.TAGS["GDAL_NODATA"], "s", 0, "-9999")])
    assert decode_image(Path("image.tif")).tolist() == [[[5, 5, 5, 5, 5, 7]]]


@pytest.mark.parametrize(("values", "expected"), [([-9999, 5, 7], [5, 5, 7]), ([-20000, -9999], [-20000, -9999])])
def test_undeclared_missing_value_is_recognized_only_as_the_minimum(values, expected):
    tifffile.imwrite("image.tif", np.array([values], np.int16))
    assert decode_image(Path("image.tif")).ravel().tolist() == expected


@pytest.mark.parametrize(("foreground", "expected"), [(1000, [1000, 65535]), (65535, [65535, 0])])
def test_16_bit_transparency_becomes_a_contrasting_background(foreground, expected):
    gray_and_alpha = np.array([[[foreground, 65535], [7, 0]]], np.uint16)
    Path("image.png").write_bytes(imagecodecs.png_encode(gray_and_alpha))
    assert decode_image(Path("image.png")).ravel().tolist() == expected


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_high_depth_orientation_matches_pillow(orientation, suffix):
    values = np.arange(12, dtype=np.uint16).reshape(3, 4)
    reference = Image.fromarray(values.astype(np.uint8))
    reference.getexif()[ExifTags.Base.Orientation] = orientation
    path = Path("image").with_suffix(suffix)
    Image.fromarray(values).save(path, exif=reference.getexif().tobytes())
    np.testing.assert_array_equal(decode_image(path)[0], ImageOps.exif_transpose(reference))


def test_high_depth_grayscale_conversion_matches_pillow(rng):
    image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
    values = np.asarray(image, np.float32).transpose(2, 0, 1)
    np.testing.assert_allclose(resize_to_array(values, (1, 4, 4)), resize_to_array(image, (1, 4, 4)), atol=1.5)


def test_multispectral_tiff_raises_input_error():
    tifffile.imwrite("image.tif", np.ones((8, 8, 13), np.uint16), photometric="minisblack", planarconfig="contig")
    with pytest.raises(InputError, match="13 bands"):
        decode_image(Path("image.tif"))


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_truncated_tiff_raises_input_error(compression, rng):
    tifffile.imwrite("image.tif", rng.random((64, 64), np.float32), compression=compression, rowsperstrip=8)
    Path("image.tif").write_bytes(Path("image.tif").read_bytes()[:-3000])
    with pytest.raises(InputError, match="Cannot read the image"):
        decode_image(Path("image.tif"))


def test_decompression_bomb_is_rejected_before_decoding():
    content = bytearray(imagecodecs.png_encode(np.zeros((1, 1), np.uint16)))
    content[16:24] = struct.pack(">II", 50_000, 50_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("image.png").write_bytes(content)
    Image.new("F", (1, 1)).save("image.tif")
    with tifffile.TiffFile("image.tif", mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[name].overwrite(50_000)
    Image.new("1", (1, 200_001)).save("narrow.png")
    for name in ("image.png", "image.tif", "narrow.png"):
        with pytest.raises(InputError, match="exceeds"):
            decode_image(Path(name))


@pytest.mark.parametrize(
    ("low", "high", "expected_range"),
    [
        (0.1, 0.9, (0, 1)),
        (-0.01, 1.02, (0, 1)),
        (40, 210, (0, 255)),
        (100, 4000, (0, 4095)),
        (0, 65535, (0, 65535)),
        (29_000, 31_000, (29_000, 31_000)),
        (1e-6, 5e-6, (1e-6, 5e-6)),
        (-1024, 3071, (-1024, 3071)),
        (-1, 1, (-1, 1)),
        (0, 1e9, (0, 1e9)),
        (7, 7, (7, 14)),
    ],
)
def test_pixel_range_is_a_standard_one_only_if_the_values_fill_it(low, high, expected_range):
    assert choose_pixel_range(PixelRange(low, high), min_coverage=0.25) == PixelRange(*expected_range)


def test_excessive_image_size_raises_input_error():
    write_image_classes(Path("images"), images_per_class=4)
    Path("config.yaml").write_text("data: {source: images, path: images}\nmodel: {layers: [globalavgpool]}")
    with pytest.raises(InputError, match="limit is 8,192"):
        mlcli.train("config.yaml", ["data.size=30000"], **NUMPY_OPTIONS)

import io
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mlcli.data.sources import npz
from mlcli.errors import InputError
from tests.data.helpers import is_memory_mapped, load_classification_splits

pytestmark = pytest.mark.usefixtures("empty_workspace")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.asfortranarray, lambda x: x > 99, lambda x: x.astype(">f8")],
    ids=["c order", "fortran order", "bool", "big-endian"],
)
def test_large_array_is_memory_mapped_with_the_saved_values(save, convert, lower_size_limits, rng):
    lower_size_limits()
    x = convert(rng.integers(0, 256, (50, 3, 8, 8), np.uint8))
    save("data.npz", x=x, y=np.arange(50) % 2)
    inputs, _ = npz.read_split(Path("data.npz"), "train")
    assert is_memory_mapped(inputs)
    np.testing.assert_array_equal(inputs, x)


def test_large_array_is_never_fully_in_memory(lower_size_limits):
    lower_size_limits(block_bytes=50_000)
    x = np.zeros((20_000, 32, 32, 3), np.uint8)
    np.savez_compressed("data.npz", x=x, y=np.arange(len(x)) % 2)
    tracemalloc.start()
    load_classification_splits("npz", "data.npz")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < x.nbytes / 5


def write_archive_with_huge_header(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())


@pytest.mark.parametrize(
    ("write_file", "expected_message"),
    [
        (lambda path: np.savez(path, x=[[0.0], [1], [np.nan]], y=[0, 1, 0]), r"x\[2\] contains NaN"),
        (lambda path: np.savez(path, x=np.ones((3, 2)), y=[0, 1]), r"y has shape \(2,\)"),
        (lambda path: path.write_text("x,y"), "damaged"),
        (write_archive_with_huge_header, "truncated"),
    ],
    ids=["nan", "missing label", "text file", "huge header"],
)
def test_invalid_file_error_names_the_path_and_cause(write_file, expected_message):
    path = Path("data.npz")
    write_file(path)
    with pytest.raises(InputError, match=rf"data\.npz: .*{expected_message}"):
        npz.read_split(path, "train")


@pytest.mark.parametrize(
    ("stored_shape", "sample_count"), [((8, 8), 1), ((1, 8, 8), 1), ((5, 8, 8), 5), ((5, 8, 8, 1), 5)]
)
def test_prediction_arrays_are_reshaped_to_the_sample_shape(stored_shape, sample_count):
    np.save("x.npy", np.zeros(stored_shape, np.uint8))
    names, inputs = npz.read_prediction_arrays(Path("x.npy"), (1, 8, 8))
    assert inputs.shape == (sample_count, 1, 8, 8)
    assert names[-1] == f"x.npy[{sample_count - 1}]"


def test_validation_arrays_are_the_validation_split(rng):
    x = rng.random((60, 2))
    y = np.arange(60) % 2
    np.savez("splits.npz", x_train=x[:40], y_train=y[:40], x_val=x[40:], y_val=y[40:])
    splits = load_classification_splits("npz", "splits.npz")
    np.testing.assert_array_equal(splits.validation.inputs[0], x[40:])
    assert len(splits.train) + len(splits.test) == 40


def test_class_that_only_the_test_arrays_have_is_rejected_with_working_advice(rng):
    x = rng.random((30, 2))
    np.savez("splits.npz", x_train=x, y_train=np.arange(30) % 2, x_test=x + 1, y_test=np.arange(30) % 3)
    with pytest.raises(InputError, match=r"label 2 .* test data, or set data\.test=0"):
        load_classification_splits("npz", "splits.npz")
    assert len(load_classification_splits("npz", "splits.npz", test=0).train) == 30

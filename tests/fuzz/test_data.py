"""Fuzz tests of the file formats of the data sources."""

import ast
import datetime
import gzip
import io
import json
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import polars as pl
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from PIL import ExifTags, Image

from mlcli.data.sources import npz
from mlcli.data.sources.images.decoding import decode_image
from mlcli.data.sources.poems import clean_poem
from mlcli.runs.config import read_config
from tests.data.helpers import load_classification_splits
from tests.fuzz.harness import assert_acceptance_rate, reduce_example_count, run_command
from tests.fuzz.mutations import mutate_bytes, mutate_text, mutate_tree
from tests.fuzz.seed_corpus import (
    CONFIGS,
    IMAGE_PATH,
    POEM_RECORDS,
    POEMS,
    TABLE_HEADER,
    TABLE_TEXT,
    create_table_row,
    format_table,
    write_yaml,
)
from tests.helpers import IDX_TYPE_CODES, encode_idx, make_digits

SAMPLE_COUNT = 12

sample_counts = st.sampled_from([SAMPLE_COUNT] * 4 + [0, 1, 2])
sample_shapes = st.one_of(
    numpy_strategies.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3), st.sampled_from([(), (2,), (3, 2)])
)


def write_classifier_config(source, path):
    """Write fuzzed.yaml with a model for samples of any shape and up to 30 classes."""
    layers = [{"reshape": [-1]}, {"dense": 30}]
    write_yaml("fuzzed.yaml", {"data": {"source": source, "path": path}, "model": {"layers": layers}})


def run_dataset_commands(path, trained_run, *init_options):
    """Train a new model on `path`, whose stem must be "fuzzed", and apply `trained_run` to it."""
    return [
        run_command("init", "--data", path, *init_options),
        run_command("train", "fuzzed.yaml", "train.epochs=1"),
        run_command("predict", trained_run, path),
        run_command("eval", trained_run, "--data", path),
    ]


# IDX files

IDX_ARRAYS = {
    f"{split}-{suffix}-ubyte": array
    for split in ("train", "t10k")
    for suffix, array in zip(("images-idx3", "labels-idx1"), make_digits(SAMPLE_COUNT), strict=True)
}
IDX_FILES = {file_name: encode_idx(array) for file_name, array in IDX_ARRAYS.items()}


@st.composite
def mutate_idx_files(draw):
    """Generate IDX_FILES with one file mutated, before or after compression, or replaced by another array."""
    file_name = draw(st.sampled_from(list(IDX_FILES)))
    original = IDX_FILES[file_name]
    shapes = st.builds(lambda count, shape: (count, *shape), sample_counts, sample_shapes)
    dtypes = st.sampled_from(sorted(IDX_TYPE_CODES))
    contents = st.one_of(
        numpy_strategies.arrays(dtypes, shapes).map(encode_idx),
        numpy_strategies.arrays(dtypes, IDX_ARRAYS[file_name].shape).map(encode_idx),
        mutate_bytes(original),
        mutate_bytes(original).map(gzip.compress),
        mutate_bytes(gzip.compress(original, mtime=0)),
    )
    return IDX_FILES | {file_name: draw(contents)}


def write_files(contents):
    for file_name, content in contents.items():
        Path(file_name).write_bytes(content)


def train_on_idx_files(contents):
    write_files(contents)
    write_classifier_config("idx", ".")
    return run_command("train", "fuzzed.yaml")


@given(mutate_idx_files())
def test_mutated_idx_file_does_not_crash(temporary_workspace, contents):
    with temporary_workspace():
        train_on_idx_files(contents)


def test_unmutated_idx_files_are_accepted(temporary_workspace):
    with temporary_workspace():
        assert train_on_idx_files(IDX_FILES)


def test_mutated_idx_files_often_load(temporary_workspace):
    def write_and_load(contents):
        write_files(contents)
        load_classification_splits("idx", ".")

    with temporary_workspace():
        assert_acceptance_rate(mutate_idx_files(), write_and_load)


# NumPy archives

NPY_HEADER_TOKENS = [*"(),'{}[]-0", "True", "<U0", "V0", "O", "-1", "None", "9" * 30]
NPY_HEADER_START = 10  # after the magic string, the version and the header length
NPY_HEADER_LENGTH = 117  # with its padding, but without the final newline
COMPRESSIONS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def create_valid_arrays(sample_count):
    return {"x": np.ones((sample_count, 3, 2)), "y": np.arange(sample_count) % 2}


def encode_npy_members(arrays):
    members = {}
    for name, array in arrays.items():
        file = io.BytesIO()
        np.save(file, array)
        members[f"{name}.npy"] = file.getvalue()
    return members


def encode_zip(members, compression):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)  # a ZipInfo has a fixed timestamp
    return file.getvalue()


NPY_MEMBERS = encode_npy_members(create_valid_arrays(20))


@st.composite
def generate_arrays(draw):
    """Generate `x` and `y` of equal length. Each is valid, or has an arbitrary dtype and sample shape."""
    sample_count = draw(sample_counts)
    dtypes = st.one_of(
        st.sampled_from([*"?bBhiqQefdg", ">f4", ">i2"]),
        numpy_strategies.scalar_dtypes(),
        st.sampled_from(["U2", "S2", "i,f"]),
    )
    arbitrary_arrays = numpy_strategies.arrays(dtypes, sample_shapes.map(lambda shape: (sample_count, *shape)))
    valid_arrays = create_valid_arrays(sample_count)
    return {name: draw(arbitrary_arrays | st.just(array)) for name, array in valid_arrays.items()}


@st.composite
def mutate_archive(draw):
    """Generate the bytes of an npz file with a mutated zip structure or with mutated npy headers."""
    compression = draw(st.sampled_from(COMPRESSIONS))
    if draw(st.booleans()):
        # Mutations favor the start of their input, and a zip file's central directory is at its end.
        reversed_archive = encode_zip(NPY_MEMBERS, compression)[::-1]
        return draw(mutate_bytes(reversed_archive))[::-1]

    members = dict(NPY_MEMBERS)
    header_end = NPY_HEADER_START + NPY_HEADER_LENGTH
    for name in draw(st.lists(st.sampled_from(list(members)), min_size=1, unique=True)):
        content = members[name]
        header = content[NPY_HEADER_START:header_end].decode().rstrip()
        mutated_fields = mutate_tree(ast.literal_eval(header)).map(repr)
        mutated_header = draw(mutated_fields | mutate_text(header, NPY_HEADER_TOKENS)).encode()
        padded_header = mutated_header[:NPY_HEADER_LENGTH].ljust(NPY_HEADER_LENGTH)
        members[name] = content[:NPY_HEADER_START] + padded_header + content[header_end:]
    return encode_zip(members, compression)


def run_archive_commands(content, trained_run):
    Path("fuzzed.npz").write_bytes(content)
    write_classifier_config("npz", "fuzzed.npz")
    return [run_command("summary", "fuzzed.yaml"), run_command("predict", trained_run, "fuzzed.npz")]


@given(generate_arrays())
@reduce_example_count
def test_generated_arrays_do_not_crash(corpus_directory, temporary_workspace, arrays):
    with temporary_workspace():
        np.savez("fuzzed.npz", **arrays)
        run_dataset_commands("fuzzed.npz", corpus_directory / "runs/npz")


def test_valid_arrays_are_accepted(corpus_directory, temporary_workspace):
    with temporary_workspace():
        np.savez("fuzzed.npz", **create_valid_arrays(SAMPLE_COUNT))
        assert all(run_dataset_commands("fuzzed.npz", corpus_directory / "runs/npz"))


def test_generated_arrays_often_load(temporary_workspace):
    def write_and_read(arrays):
        np.savez("fuzzed.npz", **arrays)
        npz.read_split(Path("fuzzed.npz"), "train")

    with temporary_workspace():
        assert_acceptance_rate(generate_arrays(), write_and_read)


@given(mutate_archive())
def test_mutated_archive_does_not_crash(corpus_directory, temporary_workspace, content):
    with temporary_workspace():
        run_archive_commands(content, corpus_directory / "runs/npz")


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_unmutated_archive_is_accepted(corpus_directory, temporary_workspace, compression):
    with temporary_workspace():
        assert all(run_archive_commands(encode_zip(NPY_MEMBERS, compression), corpus_directory / "runs/npz"))


def test_inputs_of_mutated_archive_often_load(temporary_workspace):
    def write_and_read(content):
        Path("fuzzed.npz").write_bytes(content)
        npz.read_inputs(Path("fuzzed.npz"))

    with temporary_workspace():
        assert_acceptance_rate(mutate_archive(), write_and_read, min_rate=0.05)


# Tables

NUMBER_CELLS = [
    "",
    "NA",
    "inf",
    "-nan",
    "1e308",
    "-1e308",
    "1e-320",
    "1e39",
    "9" * 30,
    "1,234",
    "(5)",
    "١٢",
    "5%",
    "2 kg",
]
DATE_CELLS = ["1/2/2024", "13/1/24", "0000-01-01", "9999-12-31 23:59:60", "2024-02-30", "2024-13", "25:61", "9:30"]
STRING_CELLS = ["a", "A", "^.*$", "*", "line", "value", "[/]", "x" * 999]
EDGE_CELLS = NUMBER_CELLS + DATE_CELLS + STRING_CELLS
CSV_TOKENS = [*',;\t|"\n\r\0\ufeff', '""', "\n\n", *EDGE_CELLS]
TABLE_ENCODINGS = ["utf-8", "utf-16", "gb18030"]
LABEL_COLUMNS = ["price", "kind"]


@st.composite
def mutate_table_cells(draw):
    """Generate CSV text in which one to three column ranges are filled with edge cases."""
    rows = [list(TABLE_HEADER), *(create_table_row(index, f"${index + 1}.50") for index in range(24))]
    for _ in range(draw(st.integers(1, 3))):
        column_index = draw(st.integers(0, len(TABLE_HEADER) - 1))
        start = draw(st.integers(0, len(rows) - 1))
        end = start + draw(st.sampled_from([1, 12, 24]))
        cells = draw(st.lists(st.sampled_from(EDGE_CELLS), min_size=1, max_size=3))
        for offset, row in enumerate(rows[start:end]):
            row[column_index] = cells[offset % len(cells)]
    row_count = draw(st.sampled_from([len(rows)] * 3 + [2, 4]))
    text = format_table(rows[:row_count], delimiter=draw(st.sampled_from(";\t,")))
    return text.removesuffix("\n")


mutated_tables = mutate_table_cells() | mutate_text(TABLE_TEXT, CSV_TOKENS)


@given(mutated_tables, st.sampled_from(TABLE_ENCODINGS), st.sampled_from(LABEL_COLUMNS))
@reduce_example_count
def test_mutated_table_does_not_crash(corpus_directory, temporary_workspace, text, encoding, label):
    with temporary_workspace():
        Path("fuzzed.csv").write_bytes(text.encode(encoding))
        run_dataset_commands("fuzzed.csv", corpus_directory / "runs/csv", "--label", label)


@pytest.mark.parametrize(("encoding", "label"), [("utf-8", "price"), ("utf-16", "kind"), ("cp1252", "kind")])
def test_unmutated_table_is_accepted(corpus_directory, temporary_workspace, encoding, label):
    with temporary_workspace():
        Path("fuzzed.csv").write_bytes(TABLE_TEXT.encode(encoding))
        assert all(run_dataset_commands("fuzzed.csv", corpus_directory / "runs/csv", "--label", label))


def encode_table(text, suffix):
    """Convert comma-separated `text` to the content of a file with `suffix`."""
    if suffix == ".csv.gz":
        return gzip.compress(text.encode(), mtime=0)
    frame = pl.read_csv(text.encode(), try_parse_dates=True)
    file = io.BytesIO()
    {".parquet": frame.write_parquet, ".xlsx": frame.write_excel, ".jsonl": frame.write_ndjson}[suffix](file)
    return file.getvalue()


TABLE_SUFFIXES = [".csv.gz", ".parquet", ".xlsx", ".jsonl"]
TYPED_COLUMNS = {
    pl.Float64: st.floats(),
    pl.Int64: st.integers(-(2**63), 2**63 - 1),
    pl.Boolean: st.booleans(),
    pl.String: st.sampled_from(EDGE_CELLS),
    pl.Datetime: st.datetimes(),
    pl.Time: st.times(),
    pl.Duration: st.timedeltas(datetime.timedelta(days=-999), datetime.timedelta(days=999)),
    pl.List(pl.Int8): st.lists(st.integers(0, 9), max_size=2),
    pl.Null: st.none(),
}


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_unmutated_table_file_is_accepted(corpus_directory, temporary_workspace, suffix):
    with temporary_workspace():
        Path(f"fuzzed{suffix}").write_bytes(encode_table(TABLE_TEXT, suffix))
        assert all(run_dataset_commands(f"fuzzed{suffix}", corpus_directory / "runs/csv"))


@given(st.data(), st.sampled_from(TABLE_SUFFIXES))
@reduce_example_count
def test_mutated_table_file_does_not_crash(corpus_directory, temporary_workspace, data, suffix):
    with temporary_workspace():
        Path(f"fuzzed{suffix}").write_bytes(data.draw(mutate_bytes(encode_table(TABLE_TEXT, suffix))))
        run_dataset_commands(f"fuzzed{suffix}", corpus_directory / "runs/csv")


@given(st.data(), st.sampled_from(TABLE_HEADER), st.sampled_from(list(TYPED_COLUMNS)))
@reduce_example_count
def test_column_of_any_type_does_not_crash(corpus_directory, temporary_workspace, data, name, dtype):
    frame = pl.read_csv(TABLE_TEXT.encode())
    values = data.draw(st.lists(st.none() | TYPED_COLUMNS[dtype], min_size=1, max_size=4)) * len(frame)
    with temporary_workspace():
        frame.with_columns(pl.Series(name, values[: len(frame)], dtype)).write_parquet("fuzzed.parquet")
        run_dataset_commands("fuzzed.parquet", corpus_directory / "runs/csv")


def test_mutated_table_often_loads(temporary_workspace):
    def write_and_load(text):
        Path("fuzzed.csv").write_bytes(text.encode())
        load_classification_splits("csv", "fuzzed.csv", label="kind")

    with temporary_workspace():
        assert_acceptance_rate(mutated_tables, write_and_load, example_count=25)


# Images

IMAGE_MODES = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "JPEG": ["L", "RGB", "CMYK"],
    "GIF": ["P"],
    "BMP": ["1", "P", "RGB"],
    "AVIF": ["RGB", "RGBA"],
    "HEIF": ["RGB", "RGBA", "I;16"],
    "JPEG2000": ["RGB", "I;16"],
    "TGA": ["P", "RGBA"],
    "WEBP": ["RGB", "RGBA"],
    "TIFF": ["1", "L", "P", "PA", "RGB", "RGBA", "CMYK", "LAB", "YCbCr", "I", "I;16", "F"],
    "PPM": ["1", "L", "RGB", "I;16", "F"],
}
FORMATS_AND_MODES = [(image_format, mode) for image_format, modes in IMAGE_MODES.items() for mode in modes]


def encode_image(image_format, mode, size):
    """Return a file with random pixels and EXIF tags."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.XResolution] = 72.0
    exif[ExifTags.Base.Make] = "maker"
    image = Image.frombytes(mode, size, np.random.default_rng(0).bytes(1200))
    file = io.BytesIO()
    image.save(file, image_format, exif=exif.tobytes())
    return file.getvalue()


@st.composite
def generate_image_file(draw):
    image_format, mode = draw(st.sampled_from(FORMATS_AND_MODES))
    size = draw(st.sampled_from([(9, 7), (1, 1), (1, 300), (8, 8)]))
    return encode_image(image_format, mode, size)


@st.composite
def generate_high_depth_file(draw):
    """Generate a TIFF file with arbitrary values of any numeric type, or a 16-bit PNG file."""
    shape = draw(st.sampled_from([(9, 7), (1, 1), (9, 7, 2), (9, 7, 3), (9, 7, 4)]))
    if draw(st.booleans()):
        return imagecodecs.png_encode(draw(numpy_strategies.arrays(np.uint16, shape)))
    values = draw(numpy_strategies.arrays(st.sampled_from([*"bhHiIqQefdF"]), shape))
    file = io.BytesIO()
    photometric = draw(st.sampled_from(["minisblack", "miniswhite", "rgb"] if shape[2:] > (2,) else ["minisblack"]))
    tifffile.imwrite(file, values, photometric=photometric, compression=draw(st.sampled_from([None, "lzw", "zlib"])))
    return file.getvalue()


image_files = generate_image_file() | generate_high_depth_file()
mutated_image_files = image_files.flatmap(mutate_bytes)


def run_image_commands(content, trained_run):
    Path(IMAGE_PATH).write_bytes(content)
    return [run_command("init", "--data", "images"), run_command("predict", trained_run, IMAGE_PATH)]


@given(image_files | mutated_image_files)
def test_generated_image_does_not_crash(corpus_directory, temporary_workspace, content):
    with temporary_workspace("images"):
        run_image_commands(content, corpus_directory / "runs/idx")


@pytest.mark.parametrize("image_format", IMAGE_MODES)
def test_unmutated_image_is_accepted(corpus_directory, temporary_workspace, image_format):
    content = encode_image(image_format, IMAGE_MODES[image_format][0], (9, 7))
    with temporary_workspace("images"):
        assert all(run_image_commands(content, corpus_directory / "runs/idx"))


def test_mutated_image_often_decodes(temporary_workspace):
    def write_and_open(content):
        Path("fuzzed.png").write_bytes(content)
        decode_image(Path("fuzzed.png"))

    with temporary_workspace():
        assert_acceptance_rate(mutated_image_files, write_and_open)


# Text corpora

POEM_TOKENS = [*"，。？（）〖〗[]{}□《》：\n\r\t\u3000\ufeff𠀀", "\n\n", "[1]", "。。", "春" * 200]
CORPUS_FILES = {
    "fuzzed.json": json.dumps(POEMS, ensure_ascii=False),
    "fuzzed.txt": "\n\n".join("\n".join(couplets) for couplets in POEMS),
}
TEXT_SOURCES = ["poems", "text"]

# Pairs of a file name and its text.
mutated_corpora = st.one_of(
    st.tuples(st.just("fuzzed.json"), mutate_tree(POEM_RECORDS[:8]).map(json.dumps)),
    *(st.tuples(st.just(file_name), mutate_text(text, POEM_TOKENS)) for file_name, text in CORPUS_FILES.items()),
)


def write_corpus_and_config(file_name, text, source, sequence_length=24):
    Path(file_name).write_text(text, "utf-8")
    data_config = {"source": source, "path": file_name, "length": sequence_length, "validation": 0.3}
    write_yaml("fuzzed.yaml", CONFIGS["poems"] | {"data": data_config, "train": {"batch_size": 500}})


@given(mutate_text("\n".join(POEMS[0]), POEM_TOKENS))
def test_clean_poem_is_idempotent(raw_text):
    poem = clean_poem(raw_text)
    if poem is not None:
        assert clean_poem(poem.text) == (poem.text, True)


@given(mutated_corpora, st.sampled_from(TEXT_SOURCES), st.sampled_from([1, 5, 24]))
@reduce_example_count
def test_mutated_corpus_does_not_crash(temporary_workspace, corpus, source, sequence_length):
    file_name, text = corpus
    with temporary_workspace():
        write_corpus_and_config(file_name, text, source, sequence_length)
        run_command("train", "fuzzed.yaml")


@pytest.mark.parametrize("source", TEXT_SOURCES)
@pytest.mark.parametrize("file_name", CORPUS_FILES)
def test_unmutated_corpus_is_accepted(temporary_workspace, file_name, source):
    with temporary_workspace():
        write_corpus_and_config(file_name, CORPUS_FILES[file_name], source)
        assert run_command("train", "fuzzed.yaml")


def test_mutated_corpus_often_loads(temporary_workspace):
    def write_and_load(corpus):
        file_name, text = corpus
        write_corpus_and_config(file_name, text, "poems")
        read_config("fuzzed.yaml").load_splits()

    with temporary_workspace():
        assert_acceptance_rate(mutated_corpora, write_and_load)

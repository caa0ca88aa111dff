"""The catalog of named datasets: descriptions, mirrors, files and checksums."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from urllib.parse import quote

from mlcli.errors import InputError, suggest_names

_IDX_FILE_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_MAX_IDX_FILE_BYTES = 50_000_000
_MAX_TANG_FILE_BYTES = 2_000_000
_MAX_LISTED_FILES = 6  # in an error message


@dataclass(frozen=True)
class DatasetFile:
    """One file of a named dataset.

    Attributes:
        name: Its name on the mirrors and on disk.
        max_bytes: An upper bound on its size, compressed or not. For a file without a checksum, the exact size.
        sha256: The checksum of the file as published.
        uncompressed_sha256: For a `.gz` file, the checksum of the decompressed content.
    """

    name: str
    max_bytes: int
    sha256: str | None = None
    uncompressed_sha256: str | None = None


@dataclass(frozen=True)
class NamedDataset:
    """A catalog entry.

    Attributes:
        mirrors: Base URLs, each ending in a slash, in the order in which they are tried.
        archive: The archive that contains `files`, if the mirrors serve that instead of the individual files.
        offline_hint: Another way to obtain the files, shown when the download fails.
    """

    name: str
    description: str
    credit: str
    license: str
    mirrors: tuple[str, ...]
    files: tuple[DatasetFile, ...]
    archive: DatasetFile | None = None
    offline_hint: str = ""


def _create_idx_files(
    gzip_checksums: Sequence[str], uncompressed_checksums: Sequence[str] = ()
) -> tuple[DatasetFile, ...]:
    """Create the four files of an MNIST-style dataset from checksums in the order of `_IDX_FILE_NAMES`."""
    return tuple(
        DatasetFile(name, _MAX_IDX_FILE_BYTES, sha256, uncompressed_sha256)
        for name, sha256, uncompressed_sha256 in zip_longest(_IDX_FILE_NAMES, gzip_checksums, uncompressed_checksums)
    )


def _read_tang_files() -> tuple[DatasetFile, ...]:
    lines = Path(__file__).with_name("tang.sha256").read_text(encoding="ascii").splitlines()
    return tuple(DatasetFile(name, _MAX_TANG_FILE_BYTES, sha256) for sha256, name in map(str.split, lines))


_MNIST = NamedDataset(
    name="mnist",
    description="70,000 handwritten digits, 28×28",
    credit="LeCun, Cortes and Burges",
    license="CC BY-SA 3.0",
    mirrors=("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
    files=_create_idx_files(
        gzip_checksums=[
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ],
        uncompressed_checksums=[
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ],
    ),
)

_FASHION_MNIST = NamedDataset(
    name="fashion-mnist",
    description="70,000 garments, 28×28",
    credit="Xiao, Rasul and Vollgraf, Zalando",
    license="MIT",
    mirrors=(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    files=_create_idx_files(
        gzip_checksums=[
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ],
        uncompressed_checksums=[
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ],
    ),
    offline_hint="Debian's package dataset-fashion-mnist also contains these files.",
)

_KMNIST = NamedDataset(
    name="kmnist",
    description="70,000 cursive hiragana, 28×28",
    credit="Clanuwat and others, CODH",
    license="CC BY-SA 4.0",
    mirrors=("http://codh.rois.ac.jp/kmnist/dataset/kmnist/",),
    files=_create_idx_files(
        gzip_checksums=[
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ]
    ),
)

_CIFAR10_FILE_NAMES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR10_BATCH_BYTES = 30_730_000  # 10,000 records of one label byte and 3 × 32 × 32 pixel bytes
_CIFAR10 = NamedDataset(
    name="cifar10",
    description="60,000 color photos, 32×32",
    credit="Krizhevsky, Nair and Hinton",
    license="no stated license",
    mirrors=("https://www.cs.toronto.edu/~kriz/",),
    files=tuple(DatasetFile(name, _CIFAR10_BATCH_BYTES) for name in _CIFAR10_FILE_NAMES),
    archive=DatasetFile(
        "cifar-10-binary.tar.gz", 200_000_000, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
    ),
)

_TANG_COMMIT = "99ebbef7e1345c0985c44b9fd96a3f9e776f117b"
_TANG = NamedDataset(
    name="tang",
    description="57,607 Tang poems",
    credit="The chinese-poetry project",
    license="MIT",
    mirrors=(f"https://raw.githubusercontent.com/chinese-poetry/chinese-poetry/{_TANG_COMMIT}/{quote('全唐诗')}/",),
    files=_read_tang_files(),
    offline_hint="`npm pack chinese-poetry@2.0.1` also gives an archive that contains these files.",
)

DATASETS = {dataset.name: dataset for dataset in (_MNIST, _FASHION_MNIST, _KMNIST, _CIFAR10, _TANG)}


def get_dataset(name: str) -> NamedDataset:
    """Return the catalog entry for `name`, in any letter case, or raise `InputError`."""
    if name.lower() not in DATASETS:
        raise InputError(f"Unknown dataset '{name}'. {suggest_names(name, DATASETS)}")
    return DATASETS[name.lower()]


def format_file_names(files: Sequence[DatasetFile]) -> str:
    """Join the names of `files` for a message, abbreviating a long list."""
    names = [file.name for file in files]
    if len(names) <= _MAX_LISTED_FILES:
        return ", ".join(names)
    return f"{', '.join(names[:3])}, ..., {names[-1]} ({len(names)} files)"

"""The `data` section of a config, which is an instance of a `DataSource` subclass.

Importing this module registers the built-in sources. Import the base classes from here, so that a user's source is
registered after them and takes precedence over a built-in source of the same name.
"""

from pathlib import Path

from mlcli.data.sources.arrays import Cifar10Source, FashionMnistSource, IdxSource, KmnistSource, MnistSource, NpzSource
from mlcli.data.sources.base import DataSource, Task
from mlcli.data.sources.images.source import ImageSource
from mlcli.data.sources.poems import PoemSource, TangSource
from mlcli.data.sources.supervised import SupervisedSource
from mlcli.data.sources.tabular.file_sources import CsvSource, ExcelSource, JsonLinesSource, ParquetSource
from mlcli.data.sources.tabular.source import TabularSource
from mlcli.data.sources.text import LanguageModelSource, TextSource

__all__ = [
    "Cifar10Source",
    "CsvSource",
    "DataSource",
    "ExcelSource",
    "FashionMnistSource",
    "IdxSource",
    "ImageSource",
    "JsonLinesSource",
    "KmnistSource",
    "LanguageModelSource",
    "MnistSource",
    "NpzSource",
    "ParquetSource",
    "PoemSource",
    "SupervisedSource",
    "TabularSource",
    "TangSource",
    "Task",
    "TextSource",
    "detect_source_class",
    "find_source_class",
]


def find_source_class(path: Path) -> type[DataSource] | None:
    """Return the first registered source that recognizes `path`, if any does."""
    source_classes = sorted(DataSource.get_source_classes().values(), key=lambda source_class: source_class.is_generic)
    return next((source_class for source_class in source_classes if source_class.recognizes_path(path)), None)


def detect_source_class(path: Path) -> type[DataSource]:
    """Return the source that recognizes `path`, or else `images` for a directory and `csv` for a file."""
    return find_source_class(path) or (ImageSource if path.is_dir() else CsvSource)

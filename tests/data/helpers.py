"""Small datasets on disk, shared by the tests of data sources and workflows."""

from pathlib import Path

import numpy as np
from PIL import Image

from mlcli.data.config import DataSource
from mlcli.data.splits import DataRequirements

NUMPY_OPTIONS = {"device": "numpy", "threads": 1}

# 40 rows: a numeric column, a categorical column, and two balanced classes.
CLEAN_CSV = "size,town,kind\n" + "".join(f"{n}.5,{['北京', '上海'][n % 2]},{'ab'[n // 20]}\n" for n in range(40))


def load_classification_splits(source, path, stored_metadata=None, **fields):
    return DataSource(source=source, path=path, **fields).load_splits(0, DataRequirements("classify"), stored_metadata)


def load_csv_splits(text, encoding="utf-8", stored_metadata=None, **fields):
    """Write `text` to table.csv in the working directory, and load it."""
    Path("table.csv").write_bytes(text.encode(encoding))
    return load_classification_splits("csv", "table.csv", stored_metadata, **fields)


def write_image_classes(root, images_per_class):
    """Write two classes whose names a spreadsheet would run as a formula, or a terminal would read as markup."""
    for class_name, color in (("=1+1", (200, 30, 30)), ("[red]", (30, 30, 200))):
        (root / class_name).mkdir(parents=True)
        (root / class_name / "Thumbs.db").write_text("not an image")
        for index in range(images_per_class):
            Image.new("RGB", (10 + index % 3, 12), color).save(root / class_name / f"{index}.JPG", "JPEG")


def is_memory_mapped(array):
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and is_memory_mapped(array.base))


def list_cache_entries():
    return {path for path in Path("cache/prepared").iterdir() if path.is_dir()}

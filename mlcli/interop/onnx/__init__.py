"""ONNX import and export. Importing this package raises `InputError` if the `onnx` package is not installed.

Export: `exporter.py` visits the model's layers, each of which adds its nodes to a `Writer` (`writer.py`).
Import: `loader.py` validates the file, and `translator.py` passes each node (`node.py`) to its operator's reader.
`ops/` holds the writer and reader functions for each family of layers.
"""

import importlib.util

from mlcli.errors import InputError

if importlib.util.find_spec("onnx") is None:
    raise InputError('ONNX support needs the package onnx. In the mlcli directory, run: pip install ".[onnx]"')

"""Model import and export.

An import has three stages, of which only the first depends on the file format:

1. A `ModelFormat` (`model_format.py`) translates the file into a graph of mlcli layers (`ir.py`).
2. `config_emitter.py` turns that graph into the `model` section of a config, and a state dict.
3. `importer.py` adds the data and training settings, and writes the run directory.

`onnx/` holds everything that needs the `onnx` package. `writing.py` is the public API for exporting custom layers.
"""

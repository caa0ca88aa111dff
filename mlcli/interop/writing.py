"""Public API for exporting custom layers to ONNX."""

from mlcli.interop.onnx.writer import Writer, writes

__all__ = ["Writer", "writes"]

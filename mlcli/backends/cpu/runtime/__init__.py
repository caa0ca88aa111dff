"""Execution of kernel calls: memory, the thread pool, and command buffers that replay without Python."""

"""The CUDA backend: CuPy holds the arrays, elementwise functions compile to PTX, and a step becomes a CUDA graph."""

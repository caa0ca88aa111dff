"""The optimized CPU backend: `ops` plans calls to `kernels`, `jit` compiles the kernels and `runtime` executes them."""

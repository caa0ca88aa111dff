"""Code generation for elementwise functions, shared by the CPU and CUDA backends: trace, loop nest, LLVM IR."""

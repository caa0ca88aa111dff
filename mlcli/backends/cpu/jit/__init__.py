"""Just-in-time compilation of kernels to machine code, with an on-disk cache."""

"""The benchmarks that `mlcli bench` runs: matrix multiplication, convolution, and the layers of a model."""

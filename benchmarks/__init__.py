"""Benchmark scripts. Run them from the root of a checkout, for example `python -m benchmarks.step mnist`."""

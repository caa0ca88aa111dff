"""Planners, which split each operation among threads and into cache-sized kernel calls.

A `plan_*` function returns the kernel calls of one thread and runs nothing. A `run_*` function partitions an operation
among threads and runs it on the `CpuRuntime`.
"""

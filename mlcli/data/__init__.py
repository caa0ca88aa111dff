"""Data sources, dataset splits, normalization and batching."""

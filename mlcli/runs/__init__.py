"""Runs on disk: their configs, metadata, checkpoints and metric logs."""

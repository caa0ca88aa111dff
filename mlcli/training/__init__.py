"""Losses, metrics, optimizers, learning-rate schedules, the training step and the training loop."""

from mlcli.training import split_metrics  # noqa: F401 (registers its metrics)

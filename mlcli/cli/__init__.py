"""The `mlcli` command line interface."""

from mlcli.cli.app import main

__all__ = ["main"]

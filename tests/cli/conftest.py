import json

import pytest


@pytest.fixture
def run_json(run_mlcli):
    """Run `mlcli` with --json in the workspace, and return the parsed document."""

    def run(*arguments, status=0):
        return json.loads(run_mlcli(*arguments, "--json", status=status).out)

    return run


@pytest.fixture
def short_benchmarks(monkeypatch):
    """Set the time budgets of `mlcli bench` to zero, so that each measurement runs as few times as possible."""
    monkeypatch.setattr("mlcli.bench.matmul.TIME_BUDGET_SECONDS", 0)
    monkeypatch.setattr("mlcli.bench.matmul.COOLDOWN_SECONDS", 0)
    monkeypatch.setattr("mlcli.bench.convolution.TIME_BUDGET_SECONDS", 0)
    monkeypatch.setattr("mlcli.bench.model.TIME_BUDGET_SECONDS", 0)

import pytest


@pytest.fixture(autouse=True)
def use_empty_workspace(empty_workspace):
    """Every test in this directory writes its tables to the working directory."""

import textwrap
from pathlib import Path

import pytest

from mlcli.inspection.random_inputs import build_graph_from_config
from mlcli.runs.config import read_config


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    """Return a function that writes YAML to a file, loads it with overrides, and checks that its graph builds."""
    monkeypatch.chdir(tmp_path)

    def write_and_load(text, *overrides, file_name="config.yaml", encoding="utf-8"):
        path = Path(file_name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(textwrap.dedent(text).encode(encoding))
        config = read_config(file_name, overrides)
        build_graph_from_config(config)
        return config

    return write_and_load

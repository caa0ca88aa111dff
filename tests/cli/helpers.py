import json
from pathlib import Path

from mlcli import train

NUMPY_OPTIONS = ("--device", "numpy", "--threads", "1")
DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def train_run(*overrides, config="small.yaml", run=None):
    """Train in the working directory, and return the run directory."""
    return train(config, overrides, run=run, device="numpy", threads=1).run


def train_language_model(text, source="text"):
    Path("corpus.txt").write_text(text, encoding="utf-8")
    data_config = {"source": source, "path": "corpus.txt"}
    if source == "text":
        data_config["length"] = 16
    Path("language.yaml").write_text(
        f"data: {json.dumps(data_config)}\n"
        "model: {layers: [embedding: {dim: 8}, dense: {units: vocab}]}\n"
        "train: {epochs: 1}\n"
    )
    return train_run(config="language.yaml")


def update_run_metadata(run, **changes):
    path = Path(run, "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_contains_all(text, *expected_substrings):
    assert [substring for substring in expected_substrings if substring not in text] == []

"""`train.class_weights`, against PyTorch's losses and scikit-learn's balanced weights."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli import InputError
from mlcli.data.dataset import IGNORE_INDEX
from mlcli.inspection.random_inputs import build_graph_from_config, build_model_from_graph, create_random_batch
from mlcli.runs.config import read_config
from tests.helpers import assert_close

TABLE_CONFIG = """\
data: {source: csv, path: table.csv, label: kind, drop: [even, small]}
model: {layers: [dense: 2]}
train:
  lr: 0.1
  class_weights: balanced
"""


def assert_step_matches_pytorch(device, logits, labels, loss, class_weights, compute_loss):
    """The model is an identity matrix, so its inputs are the logits."""
    torch = pytest.importorskip("torch")
    unit_count = logits.shape[-1]
    model = mlcli.Sequential([{"dense": unit_count}], input=logits.shape[1:], device=device, threads=1)
    model.load_state_dict({"dense_0.weight": np.eye(unit_count), "dense_0.bias": np.zeros(unit_count)})
    model.compile("sgd", loss, lr=0, class_weights=class_weights)
    weight = torch.eye(unit_count, dtype=torch.float64, requires_grad=True)
    expected = compute_loss(torch, torch.tensor(logits) @ weight.T, torch.tensor(labels))
    expected.backward()
    for _ in range(2):  # a capture and a replay
        assert_close(model.train_step(logits, labels), expected.item(), 1e-5)
        assert_close(model.gradients()["dense_0.weight"], weight.grad, 1e-5)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_with_padding_matches_pytorch(smoothing, device, rng):
    labels = rng.integers(0, 4, (5, 3))
    labels[1:3, 2] = IGNORE_INDEX

    def compute_loss(torch, logits, labels):
        weight = torch.tensor([0.2, 1, 7, 1], dtype=torch.float64)
        return 3 * torch.nn.functional.cross_entropy(logits.mT, labels, weight, label_smoothing=smoothing)

    loss = {"cross_entropy": {"label_smoothing": smoothing, "weight": 3}}
    assert_step_matches_pytorch(device, rng.normal(0, 3, (5, 3, 4)), labels, loss, {0: 0.2, "2": 7}, compute_loss)


def test_bce_of_one_label_matches_pytorch(device, rng):
    def compute_loss(torch, logits, labels):
        weight = torch.where(labels == 1, 6, 0.5)
        return 2 * torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels, weight)

    logits = rng.normal(0, 3, (9, 1))
    labels = np.arange(9.0) % 2
    assert_step_matches_pytorch(device, logits, labels, {"bce": {"weight": 2}}, {0: 0.5, 1: 6}, compute_loss)


def test_bce_of_several_labels_matches_pytorch(device, rng):
    def compute_loss(torch, logits, labels):
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, pos_weight=torch.tensor([1, 6]))

    assert_step_matches_pytorch(device, rng.normal(0, 3, (9, 2)), rng.random((9, 2)), "bce", {1: 6}, compute_loss)


@pytest.mark.parametrize(("loss", "unit_count", "class_count"), [("cross_entropy", 4, 3), ("bce", 1, 2)])
def test_balanced_weights_match_scikit_learn(loss, unit_count, class_count, rng):
    class_weight = pytest.importorskip("sklearn.utils.class_weight")
    x = rng.random((50, 2))
    y = np.minimum(rng.geometric(0.7, 50) - 1, class_count - 1)
    model = mlcli.Sequential([{"dense": unit_count}], device="numpy").compile(loss=loss, class_weights="balanced")
    with pytest.raises(InputError, match="Call fit first"):
        model.train_step(x, y)
    model.fit(x, y)
    expected = class_weight.compute_class_weight("balanced", classes=np.arange(class_count), y=y)
    assert_close(model.trainer.objective.class_weights[:class_count], expected, 1e-12)
    assert copy.deepcopy(model).train_step(x, y) == model.train_step(x, y)


@pytest.fixture
def table(workspace, rng):
    rows = [f"{rng.random()},{'common' if index % 5 else 'rare'},{index % 2},{int(index < 9)}" for index in range(100)]
    Path("table.csv").write_text("\n".join(["x,kind,even,small", *rows]))
    Path("table.yaml").write_text(TABLE_CONFIG)


def read_stored_weights(run):
    return json.loads(Path(run, "run.json").read_text())["data"].get("class_weights")


def test_run_stores_the_balanced_weights_and_reports_unweighted_scores(table):
    contexts = []
    result = mlcli.train("table.yaml", device="numpy", on_setup=contexts.append)
    splits = contexts[0].splits
    counts = np.bincount(splits.train.take_rows(splits.train.labels).astype(int))
    assert_close(read_stored_weights(result.run), counts.sum() / (2 * counts), 1e-12)

    model = mlcli.load(result.run, device="numpy")
    assert read_stored_weights(model.save("saved")) == read_stored_weights(result.run)
    assert model.compile().evaluate(splits.test) == result.test
    assert mlcli.train("table.yaml", ["train.class_weights=null"], device="numpy").baseline == result.baseline


def test_resume_applies_the_stored_weights_and_rejects_damaged_ones(table):
    def store_weights(run, weights):
        metadata = json.loads(Path(run, "run.json").read_text())
        metadata["data"]["class_weights"] = weights
        Path(run, "run.json").write_text(json.dumps(metadata))

    run = mlcli.train("table.yaml", device="numpy").run
    store_weights(run, [2.0])
    with pytest.raises(InputError, match="class_weights must be 2 positive numbers"):
        mlcli.resume(run, ["train.epochs=2"])
    store_weights(run, [2.0, 3.0])
    contexts = []
    mlcli.resume(run, ["train.epochs=2"], on_setup=contexts.append)
    assert contexts[0].model.trainer.objective.class_weights == [2, 3]


def test_mapping_refers_to_class_names_or_label_columns(table):
    run = mlcli.train("table.yaml", ["train.class_weights={rare: 4}"], device="numpy").run
    assert read_stored_weights(run) == [1, 4]
    assert read_stored_weights(mlcli.load(run, device="numpy").save("saved")) == [1, 4]
    multi_label = ["data.label=[even, small]", "data.drop=kind", "train.loss=bce"]
    run = mlcli.train("table.yaml", [*multi_label, "train.class_weights={even: 3}"], device="numpy").run
    assert read_stored_weights(run) == [3, 1]
    even_weight, small_weight = read_stored_weights(mlcli.train("table.yaml", multi_label, device="numpy").run)
    assert 0.7 < even_weight < 1.4 < 7 < small_weight


def test_benchmark_on_random_labels_ignores_class_weights(table):
    config = read_config("table.yaml", ["train.class_weights={rare: 4}"])
    graph = build_graph_from_config(config)
    batch = create_random_batch(graph, config.train, np.random.default_rng(0))
    assert build_model_from_graph(config, graph, "numpy").train_step(*batch) > 0


def test_yaml_boolean_names_a_class(table):
    Path("table.csv").write_text(Path("table.csv").read_text().replace("rare", "TRUE").replace("common", "FALSE"))
    run = mlcli.train("table.yaml", ["train.class_weights={TRUE: 4}"], device="numpy").run
    assert read_stored_weights(run) == [1, 4]


@pytest.mark.parametrize(
    ("value", "overrides", "message"),
    [
        ("{raer: 2}", [], "unknown class 'raer'.*rare"),
        ("{rare: 0}", [], "must be a number from"),
        ("{rare: high}", [], "must be a number from"),
        ("[1, 2]", [], "must be 'balanced', or a mapping"),
        ("balanced", ["train.metrics=perplexity"], "cannot be combined with the metric perplexity"),
        ("balanced", ["data.label=x", "train.loss=mse", "model.layers=[dense: 1]"], "needs the loss cross_entropy"),
    ],
)
def test_invalid_class_weights_are_rejected_with_their_line(value, overrides, message, table):
    Path("table.yaml").write_text(TABLE_CONFIG.replace("balanced", value))
    with pytest.raises(InputError, match=message) as error:
        mlcli.train("table.yaml", overrides, run="run", device="numpy")
    assert "table.yaml, line 5" in str(error.value)
    assert not Path("run").exists()

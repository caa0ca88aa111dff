"""The public interface of `Model` and `Sequential`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mlcli import InputError, Model, Sequential
from mlcli import layers as L
from tests.helpers import assert_close, make_digits

IMAGES, LABELS = make_digits(101)
X = IMAGES[:, None] / 255
X_WITH_NAN = X.copy()
X_WITH_NAN[7] = np.nan


def create_classifier(**options):
    layers = [
        L.Conv2D(6, 3, activation="relu"),
        L.MaxPool2D(2),
        L.Flatten(),
        L.Dropout(0.2),
        L.Dense(3, activation="softmax"),
    ]
    return Sequential(layers, **options).compile("adam", "cross_entropy", ["accuracy"], lr=0.02)


def test_fit_reduces_the_loss_and_evaluate_agrees_with_predict(device):
    model = create_classifier(device=device)
    history = model.fit(X, LABELS, batch_size=16, epochs=6, validation_data=(X[:20], LABELS[:20]))
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["loss"][-1] < history["loss"][0] / 4
    probabilities = model.predict(X, batch_size=30)
    expected = {"loss": -np.log(probabilities[np.arange(101), LABELS]).mean(), "accuracy": 1}
    scores = model.evaluate(X, LABELS, batch_size=100)  # the last batch has one sample
    assert scores == pytest.approx(expected, abs=1e-5)


def test_trained_weights_are_determined_by_the_seed():
    def train_weights(**options):
        model = create_classifier(**options)
        model.fit(X, LABELS, batch_size=16, epochs=2)
        return model.state_dict()["dense_0.weight"]

    np.testing.assert_array_equal(train_weights(threads=2), train_weights(threads=2))
    assert_close(train_weights(threads=3), train_weights(device="numpy"))
    assert np.abs(train_weights(seed=1) - train_weights()).max() > 0.01


def test_arguments_and_results_share_no_memory_with_the_model(device):
    model = create_classifier(device=device)
    x = X[:8].astype(np.float32)
    y = model.forward(x, training=True)
    x[...] = 0  # the backward pass must use the values of the forward pass
    results = [
        y,
        *model.backward(np.eye(8, 3)),
        model.predict(X[:8]),
        *model.state_dict().values(),
        *model.gradients().values(),
    ]
    copies = [array.copy() for array in results]
    assert model.gradients()["conv2d_0.weight"].any()
    model.train_step(X[8:16], LABELS[8:16])
    model.predict(X[8:16])
    np.testing.assert_equal(results, copies)


def test_backward_requires_an_unused_training_forward_pass():
    model = create_classifier(input=(1, 8, 8))
    dy = np.ones((2, 3))

    def assert_backward_is_rejected():
        with pytest.raises(InputError, match="backward needs a forward"):
            model.backward(dy)

    assert_backward_is_rejected()

    model.forward(X[:2])
    assert_backward_is_rejected()

    model.forward(X[:2], training=True)
    model.backward(dy)
    assert_backward_is_rejected()

    model.forward(X[:2], training=True)
    model.train_step(X[:2], LABELS[:2])
    assert_backward_is_rejected()


def test_backward_rejects_a_gradient_of_another_shape():
    model = create_classifier()
    model.forward(X[:3], training=True)
    with pytest.raises(InputError, match=r"\[\(3, 3\)\]"):
        model.backward(np.ones((2, 3)))


def test_manual_passes_are_correct_when_interleaved_with_other_calls(rng):
    def run_passes(model, x, dy):
        model.forward(X[:7], training=True)  # never followed by a backward pass
        y = model.forward(x, training=True)
        model.predict(X)
        return [y, *model.backward(dy), *model.gradients().values()]

    model = create_classifier(device="cpu")
    reference_model = create_classifier(device="numpy")
    for batch_size in (5, 9, 5, 5, 9):
        x = rng.random((batch_size, 1, 8, 8))
        dy = rng.standard_normal((batch_size, 3))
        for actual, expected in zip(run_passes(model, x, dy), run_passes(reference_model, x, dy), strict=True):
            assert_close(actual, expected)


def test_load_state_dict_is_atomic():
    source = create_classifier(input=(1, 8, 8), seed=1, device="numpy")
    model = create_classifier(input=(1, 8, 8))
    weights = source.state_dict()
    predictions_before = model.predict(X)
    with pytest.raises(InputError, match=r"dense_0\.bias.*\(3,\) in the model"):
        model.load_state_dict(weights | {"dense_0.bias": np.ones(4)})
    with pytest.raises(InputError, match="Did you mean"):
        model.load_state_dict(weights | {"dense.bias": 1})
    np.testing.assert_array_equal(model.predict(X), predictions_before)
    model.load_state_dict(weights)
    assert_close(model.predict(X), source.predict(X))


def test_model_with_several_inputs_and_outputs_trains_and_predicts(device, rng):
    layers = ["concat", {"dense": {"units": 1, "name": "linear"}}, {"tanh": {"name": "activated"}}]
    config = {"inputs": {"a": [2], "b": [3]}, "layers": layers, "outputs": ["linear", "activated"]}
    model = Model.from_config(config, device=device).compile("adam", "mse", ["mae"], lr=0.05)
    a = rng.standard_normal((300, 2))
    b = rng.standard_normal((300, 3))
    y = a[:, 0] - 2 * b[:, 2]
    model.fit([a, b], y, batch_size=20, epochs=20)
    linear, activated = model.predict({"b": b, "a": a})
    assert_close(activated, np.tanh(linear))
    assert model.evaluate([a, b], y)["mae"] == pytest.approx(np.abs(linear[:, 0] - y).mean(), abs=1e-6)
    assert_close(linear[:, 0], y, 0.01)


def test_parameter_names_follow_nesting_and_repetition():
    blocks = {"pair": {"args": {"n": None}, "layers": [{"dense": {"units": "$n", "repeat": 2, "bias": False}}]}}
    dense = {"dense": {"units": 3, "bias": False}}
    layers = [
        {"pair": 4},
        {"residual": {"name": "r", "layers": [dense], "shortcut": [dense]}},
        {"parallel": [dense, [dense]]},
    ]
    assert list(Model.from_config({"input": [2], "blocks": blocks, "layers": layers}).state_dict()) == [
        "pair_0.dense_0.0.weight",
        "pair_0.dense_0.1.weight",
        "r.dense_0.weight",
        "r.shortcut.dense_0.weight",
        "parallel_0.dense_0.weight",
        "parallel_0.sequential_0.dense_0.weight",
    ]


@pytest.mark.parametrize(
    ("x", "y", "expected_message"),
    [
        (X, LABELS[:-1], "same number of samples"),
        (X[:0], LABELS[:0], "no samples"),
        (X, None, "needs labels"),
        (X, LABELS + 1, "label 3 is not a class index from 0 to 2"),
        (X, LABELS - 1.0, "label -1"),
        (X, np.eye(3)[LABELS], "argmax"),
        (X, LABELS.astype(str), "array of numbers"),
        (X[:, 0], LABELS, r"must have the shape \(N, 1, 8, 8\)"),
        (X.transpose(0, 2, 3, 1), LABELS, r"Images are \(N, C, H, W\)"),
        (X[:, :, :6], LABELS, "built for inputs"),
        (X_WITH_NAN, LABELS, "Sample 7 holds NaN"),
    ],
)
def test_invalid_data_raises_input_error_and_leaves_the_model_unchanged(x, y, expected_message, device):
    model = create_classifier(input=(1, 8, 8), device=device)
    predictions_before = model.predict(X)
    with pytest.raises(InputError, match=expected_message):
        model.fit(x, y, batch_size=101)
    np.testing.assert_array_equal(model.predict(X), predictions_before)


def test_concurrent_predictions_equal_sequential_ones():
    model = create_classifier(input=(1, 8, 8))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, np.split(X[:100], 50)))
    assert_close(np.concatenate(results), model.predict(X[:100]))


def test_predict_does_not_split_samples_that_a_layer_mixes(rng):
    model = Sequential([{"softmax": {"axis": 0}}])
    assert_close(model.predict(rng.random((300, 4))).sum(axis=0), np.ones(4))


def test_model_without_a_batch_axis_treats_the_arrays_as_one_sample(rng):
    config = {"inputs": {"a": [300, 4], "b": [4, 2]}, "batched": False, "layers": ["matmul", {"dense": 1}]}
    model = Model.from_config(config).compile("sgd", "mse", lr=0)
    x = rng.random((300, 4))
    inputs = [x, x[:4, :2]]
    y = x[:, :1]
    loss = model.train_step(inputs, y)
    assert model.evaluate(inputs, y)["loss"] == loss
    assert model.fit(inputs, y)["loss"] == [loss]


INVALID_CALLS = {
    "seed": lambda: create_classifier(seed=None),
    "threads": lambda: create_classifier(threads=1.5),
    "epochs": lambda: create_classifier().fit(X, LABELS, epochs=0),
    "validation_data": lambda: create_classifier().fit(X, LABELS, validation_data=0.1),
    "callbacks": lambda: create_classifier().fit(X, LABELS, callbacks=[print]),
    "lr_given_twice": lambda: create_classifier().compile({"sgd": {"lr": 1}}, lr=2),
    "weights": lambda: create_classifier(input=(1, 8, 8)).load_state_dict(None),
    "transposed_image": lambda: create_classifier(input=(1, 8, 10)).predict(np.ones((1, 1, 10, 8))),
    "state_name": lambda: Sequential([L.LSTM(2)]).step(np.ones((1, 1, 1)), {"gru_0": np.ones((1, 1, 2))}),
    "state_shape": lambda: Sequential([L.LSTM(2)]).step(np.ones((1, 1, 1)), {"lstm_0": np.ones((1, 1, 2))}),
    "layer_name": lambda: Sequential([L.Residual([L.Sequential(["relu"], name="shortcut")], ["relu"])]).predict([[1]]),
}


@pytest.mark.parametrize("case", INVALID_CALLS)
def test_invalid_argument_raises_input_error(case):
    with pytest.raises(InputError):
        INVALID_CALLS[case]()

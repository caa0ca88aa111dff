"""Keras models of the benchmark workloads, on the backend that KERAS_BACKEND names.

Images are channels-last, which is the fast layout in Keras.
"""

import keras
from keras import layers


def create_conv2d(layer):
    """The workloads pad either not at all or to the input's size."""
    padding = "same" if any(layer.padding) else "valid"
    return layers.Conv2D(layer.filters, layer.kernel, layer.stride, padding, use_bias=layer.bias)


# By layer kind. They cover only the kinds and fields that benchmarks/workloads/ uses.
LAYER_FACTORIES = {
    "batchnorm": lambda layer: layers.BatchNormalization(),
    "conv2d": create_conv2d,
    "dense": lambda layer: layers.Dense(layer.units, use_bias=layer.bias),
    "dropout": lambda layer: layers.Dropout(layer.rate),
    "eltwise": lambda layer: layers.Add(),
    "embedding": lambda layer: layers.Embedding(layer.vocab, layer.dim),
    "flatten": lambda layer: layers.Flatten(),
    "globalavgpool": lambda layer: layers.GlobalAveragePooling2D(),
    "lstm": lambda layer: layers.LSTM(layer.units, return_sequences=layer.sequences),
    "maxpool2d": lambda layer: layers.MaxPooling2D(layer.kernel, layer.stride),
    "relu": lambda layer: layers.ReLU(),
}


def build_keras_model(graph, logits_id, sample_shape):
    """Return a model that computes the value `logits_id` of `graph`, compiled with Adam and cross-entropy."""
    (input_id,) = graph.inputs.values()
    tensors = {input_id: keras.Input(sample_shape)}
    nodes, _ = graph.find_dependencies([logits_id])
    for node in nodes:
        keras_layer = LAYER_FACTORIES[node.layer.kind](node.layer)
        inputs = [tensors[value_id] for value_id in node.inputs]
        tensors[node.outputs[0]] = keras_layer(inputs if len(inputs) > 1 else inputs[0])
    model = keras.Model(tensors[input_id], tensors[logits_id])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model

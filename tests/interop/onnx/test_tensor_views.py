"""Random chains of operators that move, merge and split the batch axis match ONNX Runtime after the import."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import event, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.helpers import assert_close
from tests.interop.onnx.helpers import import_proto, run_onnxruntime


class GraphValue(NamedTuple):
    name: str
    shape: tuple[int, ...]


class ChainBuilder:
    """Builds an ONNX graph in which each node consumes the output of the previous one."""

    def __init__(self, draw, input_shape):
        self.draw = draw
        self.rng = np.random.default_rng(0)
        self.nodes = []
        self.initializers = []
        self.values = [GraphValue("x", input_shape)]

    @property
    def shape(self):
        """The shape of the last value."""
        return self.values[-1].shape

    def add_node(self, operator, output_shape, *other_inputs, reverse_inputs=False, **attributes):
        """Apply `operator` to the last value and `other_inputs`, each of which is a value's name or a constant."""
        input_names = [self.values[-1].name]
        for other_input in other_inputs:
            input_names.append(other_input if isinstance(other_input, str) else self.add_initializer(other_input))
        if reverse_inputs:
            input_names.reverse()
        output = GraphValue(f"v{len(self.nodes)}", tuple(output_shape))
        self.nodes.append(helper.make_node(operator, input_names, [output.name], **attributes))
        self.values.append(output)

    def add_initializer(self, array):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def draw_choice(self, *choices):
        return self.draw(st.sampled_from(choices))

    def draw_axis(self):
        return self.draw_choice(*reversed(range(len(self.shape))))  # shrinks toward the last axis

    def get_resized_shape(self, axis, size):
        shape = list(self.shape)
        shape[axis] = size
        return shape

    def create_constant(self, *shape):
        return self.rng.uniform(0.5, 1.5, shape).astype(np.float32)

    def add_transpose(self):
        axis_order = self.draw(st.permutations(range(len(self.shape))))
        self.add_node("Transpose", [self.shape[axis] for axis in axis_order], perm=axis_order)

    def add_reshape(self):
        remaining_size = math.prod(self.shape)
        shape = []
        for _ in range(self.draw_choice(1, 2, 3)):
            divisors = [size for size in range(1, 25) if remaining_size % size == 0]
            shape.append(self.draw_choice(*divisors))
            remaining_size //= shape[-1]
        shape.append(remaining_size)
        self.add_node("Reshape", shape, shape)

    def add_constant_arithmetic(self):
        omitted_rank = self.draw_choice(*reversed(range(len(self.shape) + 1)))
        constant = self.create_constant(*(self.draw_choice(1, size) for size in self.shape[omitted_rank:]))
        operator = self.draw_choice("Add", "Sub", "Mul")
        self.add_node(operator, self.shape, constant, reverse_inputs=self.draw_choice(False, True))

    def add_skip_connection(self):
        other = self.draw_choice(*(value for value in self.values if can_broadcast(value.shape, self.shape)))
        operator = self.draw_choice("Add", "Sub", "Mul", "Max", "Min")
        self.add_node(operator, np.broadcast_shapes(other.shape, self.shape), other.name)

    def add_matmul(self):
        """Multiply by a constant matrix, or compute xᵀ x."""
        if self.draw_choice(True, False):
            self.add_node("MatMul", self.get_resized_shape(-1, 3), self.create_constant(self.shape[-1], 3) - 1)
            return
        x = self.values[-1]
        rank = len(x.shape)
        *leading_sizes, row_count, column_count = x.shape
        axis_order = [*range(rank - 2), rank - 1, rank - 2]
        self.add_node("Transpose", (*leading_sizes, column_count, row_count), perm=axis_order)
        self.add_node("MatMul", (*leading_sizes, column_count, column_count), x.name)

    def add_softmax(self):
        self.add_node("Softmax", self.shape, axis=self.draw_axis())

    def add_reduction(self):
        axis = self.draw_axis()
        operator = self.draw_choice("ReduceMean", "ReduceMax", "ReduceL1")
        self.add_node(operator, self.get_resized_shape(axis, 1), [axis])

    def add_slice(self):
        axis = self.draw_axis()
        start, stop = sorted(self.draw(st.permutations(range(self.shape[axis] + 1)))[:2])
        self.add_node("Slice", self.get_resized_shape(axis, stop - start), [start], [stop], [axis])

    def add_concat(self):
        axis = self.draw_axis()
        other_input = self.draw_choice(self.values[-1].name, np.ones(self.shape, np.float32))
        output_shape = self.get_resized_shape(axis, 2 * self.shape[axis])
        self.add_node("Concat", output_shape, other_input, reverse_inputs=self.draw_choice(False, True), axis=axis)

    def build_proto(self):
        graph_input, graph_output = (
            helper.make_tensor_value_info(value.name, TensorProto.FLOAT, value.shape)
            for value in (self.values[0], self.values[-1])
        )
        graph = helper.make_graph(self.nodes, "chain", [graph_input], [graph_output], self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


OPERATIONS = [
    ChainBuilder.add_transpose,
    ChainBuilder.add_reshape,
    ChainBuilder.add_constant_arithmetic,
    ChainBuilder.add_skip_connection,
    ChainBuilder.add_matmul,
    ChainBuilder.add_softmax,
    ChainBuilder.add_reduction,
    ChainBuilder.add_slice,
    ChainBuilder.add_concat,
]


def can_broadcast(shape, other_shape):
    """Return whether two shapes have the same rank and broadcast against each other."""
    if len(shape) != len(other_shape):
        return False
    return all(size == other or 1 in (size, other) for size, other in zip(shape, other_shape, strict=True))


@settings(max_examples=12 * settings.default.max_examples)
@given(data=st.data())
def test_random_chain_matches_onnxruntime(data):
    batch_size = data.draw(st.sampled_from([1, 2, 5]))
    sample_shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3))
    input_shape = (batch_size, *sample_shape)
    builder = ChainBuilder(data.draw, input_shape)
    for add_operation in data.draw(st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=6)):
        add_operation(builder)
    proto = builder.build_proto()

    model = import_proto(proto)
    event(f"batched: {model.config.batched}")
    # If the static first axis was imported as a batch, the model must also be correct on two such batches at once.
    batch_count = 2 if model.config.batched else 1
    batches = [builder.rng.standard_normal(input_shape) for _ in range(batch_count)]
    expected = np.concatenate([run_onnxruntime(proto, batch)[0] for batch in batches])
    assert_close(model.forward(np.concatenate(batches)), expected)

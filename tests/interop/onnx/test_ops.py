"""Operator readers against the conformance cases of the onnx package.

Each case either gives the expected outputs, or is rejected with an error that names the actual cause.
"""

import copy
import re
import warnings

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import mlcli.interop.onnx.ops  # noqa: F401 (registers the operator readers)
from mlcli import InputError
from mlcli.interop.onnx.node import OPERATOR_READERS
from tests.helpers import as_tuple
from tests.interop.onnx.helpers import import_proto

SUPPORTED_INPUT_TYPES = {
    *(TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BOOL),
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
}


def collect_cases():
    """Return the cases that use at least one operator with a reader."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [case for case in cases if any(node.op_type in OPERATOR_READERS for node in case.model.graph.node)]


def convert_to_arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def generate_variants(case):
    """Yield (proto, inputs) for the original case, and for variants that the importer is more likely to support.

    Weights must be constants, so a variant keeps one of the first two inputs and turns the others into initializers.
    It also keeps only the first output.
    """
    inputs = convert_to_arrays(case.data_sets[0][0])
    yield case.model, inputs
    if not all(isinstance(x, np.ndarray | np.generic) for x in inputs):
        return
    for kept_index, kept_input in enumerate(inputs[:2]):
        proto = copy.deepcopy(case.model)
        del proto.graph.output[1:]
        for index, (value_info, array) in enumerate(zip(proto.graph.input, inputs, strict=True)):
            if index != kept_index:
                proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value_info.name))
        yield proto, [kept_input]


def assert_expected_outputs(case, proto, outputs):
    expected_outputs = convert_to_arrays(case.data_sets[0][1])[: len(proto.graph.output)]
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert actual.shape == expected.shape, case.name
        rtol = max(case.rtol, 4 * np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=max(case.atol, 1e-5), err_msg=case.name)


def is_justified_import_error(message, graph):
    """Return whether `message` names an input that really is invalid, or only nodes and outputs of `graph`."""
    input_types = {value_info.name: value_info.type.tensor_type for value_info in graph.input}
    if match := re.match(r"Input (\S+) is not a tensor of floats or integers", message):
        return input_types[match[1]].elem_type not in SUPPORTED_INPUT_TYPES
    if match := re.match(r"Input (\S+) has an axis of size 0", message):
        return any(dimension.dim_value == 0 for dimension in input_types[match[1]].shape.dim)
    header, *lines = message.split("\n  ")
    is_node_list = header.startswith("The model has nodes that mlcli does not support.") and len(lines) > 0
    return is_node_list and all(is_justified_reason(line, graph) for line in lines)


def is_justified_reason(line, graph):
    """Return whether a line "<reason>: <names>" names graph outputs, or nodes with the operator that it reports."""
    reason, _, joined_names = line.rpartition(": ")
    names = set(joined_names.split(", "))
    if reason.startswith("An output "):
        return names <= {value_info.name for value_info in graph.output}
    reported_operator = reason.split()[0].rpartition(".")[2]  # without the domain
    operators = {"Add", "Where"} if reason.startswith("A causal mask ") else {reported_operator}
    return names <= {node.name or f"node {index}" for index, node in enumerate(graph.node) if node.op_type in operators}


def test_conformance_cases_match_or_are_rejected_with_their_cause():
    verified_operators = set()
    unjustified_errors = {}
    for case in collect_cases():
        for proto, inputs in generate_variants(case):
            operators = {node.op_type for node in proto.graph.node}
            try:
                model = import_proto(proto)
            except InputError as error:
                if not is_justified_import_error(str(error), proto.graph):
                    unjustified_errors[case.name] = str(error)
                continue
            try:
                outputs = as_tuple(model.forward(*inputs))
            except InputError as error:
                # ONNX counts a negative index from the end, but an embedding rejects negative token ids.
                if not (operators == {"Gather"} and inputs[0].min() < 0 and "token id" in str(error).lower()):
                    unjustified_errors[case.name] = str(error)
                continue
            assert_expected_outputs(case, proto, outputs)
            verified_operators |= operators

    assert unjustified_errors == {}
    # The cases for these two use only forms that PyTorch does not export. test_pytorch_models.py covers them.
    assert OPERATOR_READERS.keys() - verified_operators == {"Erf", "GRU"}

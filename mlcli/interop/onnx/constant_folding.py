"""Evaluates nodes whose inputs are all constants, such as shape arithmetic, masks and transposed weights."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from mlcli.interop.ir import UnsupportedOperatorError
from mlcli.utils.shapes import Shape

MAX_FOLDED_ELEMENTS = 2**29  # summed over all folded nodes

# Each runs in time linear in the size of its inputs and outputs, so MAX_FOLDED_ELEMENTS also bounds the run time.
FOLDABLE_OPERATORS = {
    *("Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Cos", "Div"),
    *("Equal", "Exp", "Expand", "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity", "Less"),
    *("LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "Range", "Reciprocal"),
    *("ReduceProd", "Reshape", "Shape", "Sin", "Size", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tile"),
    *("Transpose", "Trilu", "Unsqueeze", "Where"),
}


class ConstantFolder:
    """Runs constant nodes on ONNX's reference evaluator, and limits the total size of their outputs."""

    def __init__(self, opset_version: int) -> None:
        self._opset_version = opset_version
        self._element_count = 0

    def fold_node(
        self, node: onnx.NodeProto, inputs: Mapping[str, np.ndarray], output_shapes: Sequence[Shape]
    ) -> list[np.ndarray]:
        """Return the outputs of `node`. The limit is checked on `output_shapes`, before memory is allocated."""
        from onnx.reference import ReferenceEvaluator  # slow to import, and many models have no constant nodes

        self._element_count += sum(math.prod(shape) for shape in output_shapes)
        if self._element_count > MAX_FOLDED_ELEMENTS:
            raise UnsupportedOperatorError(f"constants that exceed the total limit of {MAX_FOLDED_ELEMENTS:,} elements")
        graph = onnx.helper.make_graph(
            [node],
            "constant",
            inputs=[onnx.helper.make_empty_tensor_value_info(name) for name in inputs],
            outputs=[onnx.helper.make_empty_tensor_value_info(name) for name in node.output],
        )
        try:
            with np.errstate(all="ignore"):
                outputs = ReferenceEvaluator(graph, opsets={"": self._opset_version}).run(None, dict(inputs))
        except Exception as error:  # the reference operators have no common exception type
            raise UnsupportedOperatorError(f"constants that cannot be evaluated ({error})") from None
        return [np.asarray(output) for output in outputs]

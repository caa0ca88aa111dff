"""Reporting of unsupported nodes."""

import numpy as np
import onnx
import pytest

from tests.interop.onnx.helpers import get_import_error, write_model_file


def test_error_lists_every_unsupported_node_that_an_output_uses(run_mlcli):
    write_model_file(
        """
        [first] a = Sin(x)
        [supported] b = Relu(a)
        [second] c = Sin(b)
        [reflection] d = Pad<mode="reflect">(c, pads)
        [batch_softmax] e = Softmax<axis=0>(d)
        [extension] f = custom.Operator(e)
        [last] y = Cos(f)
        [unused] z = Tan(x)
        """,
        pads=np.array([0, 1, 0, 1]),
    )
    assert get_import_error(run_mlcli).splitlines()[1:] == [
        "  Sin: first, second",
        "  Pad with mode=reflect: reflection",
        "  Softmax with computation across the samples of a batch: batch_softmax",
        "  custom.Operator: extension",
        "  Cos: last",
    ]


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ("[truncate] i = Cast<to=7>(x)  y = Cast<to=1>(i)", "Cast to integers that are not token ids: truncate"),
        ("y = Erf(x)", "Erf outside a GELU: node 0"),
        ("y = Transpose(x)", "An output without the batch as its first axis: y"),
        (
            "s = Constant<value_ints=[99999, 99999, 4]>()  c = ConstantOfShape(s)  y = MatMul(c, c)",
            "ConstantOfShape with constants that exceed the total limit",
        ),
    ],
    ids=["integer-cast", "erf", "transposed-output", "oversized-constant"],
)
def test_error_states_why_node_is_unsupported(nodes, expected_message, run_mlcli):
    write_model_file(nodes)
    assert expected_message in get_import_error(run_mlcli)


def test_control_characters_in_node_names_are_escaped(run_mlcli):
    proto = write_model_file("y = Sin(x)")
    proto.graph.node[0].name = "\x1b[2J[red]"
    onnx.save(proto, "model.onnx")
    assert "Sin: \\x1b[2J[red]" in get_import_error(run_mlcli)

"""Hypothesis strategies for model configs. `CASES` has one for each layer kind, and every layer test draws from it.

As is usual for Hypothesis, a strategy is named after what it generates. Shapes omit the batch axis.
"""

import math

import numpy as np
from hypothesis import strategies as st

from mlcli.graph.builder import build_graph
from mlcli.graph.config import ModelConfig

SMALL_SIZES = st.integers(1, 5)
CHANNEL_COUNTS = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 40, 70])  # around the SIMD widths and tile sizes
ACTIVATIONS = st.sampled_from([None, "relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh", "bnll"])

_INPUT_NAMES = "abcd"
_MANY_GROUPS = 20


def build_test_graph(model_config):
    """Build the graph of a `model` section that declares its inputs."""
    config = ModelConfig.from_mapping(model_config)
    return build_graph(config, config.input_shapes)


def randomize_weights(weights, rng):
    """Return a random state dict that keeps outputs near 1 and has no zeros or ones that could hide an error."""
    random_weights = {}
    for name, array in weights.items():
        if name.endswith("running_var"):
            values = rng.uniform(0.5, 1.5, array.shape)
        else:
            fan_in = math.prod(array.shape[1:])
            values = rng.standard_normal(array.shape) / math.sqrt(fan_in)
        random_weights[name] = np.asarray(values, np.float32)
    return random_weights


# Shapes


def integer_pairs(min_value, max_value):
    return st.lists(st.integers(min_value, max_value), min_size=2, max_size=2)


def shapes(min_rank=1, max_rank=3):
    leading_sizes = st.lists(SMALL_SIZES, min_size=min_rank - 1, max_size=max_rank - 1)
    return st.builds(lambda sizes, channels: [*sizes, channels], leading_sizes, CHANNEL_COUNTS)


def image_shapes(min_size=1):
    sizes = st.integers(min_size, min_size + 6)
    return st.tuples(CHANNEL_COUNTS, sizes, sizes).map(list)


def sequence_shapes():
    return st.tuples(SMALL_SIZES, CHANNEL_COUNTS).map(list)


# Models with one layer


def case(kind, *input_shapes, **fields):
    """Generate models with one layer of `kind`. Each input shape and field is a strategy or a constant."""

    def to_strategy(value):
        return value if isinstance(value, st.SearchStrategy) else st.just(value)

    def create_config(drawn_shapes, drawn_fields):
        return {"inputs": dict(zip(_INPUT_NAMES, drawn_shapes, strict=False)), "layers": [{kind: drawn_fields}]}

    return st.builds(
        create_config,
        st.tuples(*map(to_strategy, input_shapes)),
        st.fixed_dictionaries({name: to_strategy(value) for name, value in fields.items()}),
    )


@st.composite
def axis_cases(draw, kind, min_axis=0, **fields):
    """Generate any `axis` from `min_axis` on, in its positive or negative form. The batch is axis 0."""
    shape = draw(shapes())
    rank = len(shape) + 1
    axis = draw(st.integers(min_axis, rank - 1))
    return draw(case(kind, shape, axis=st.sampled_from([axis, axis - rank]), **fields))


@st.composite
def convolution_cases(draw, kind):
    groups = draw(st.sampled_from([1, 1, 2, 3, _MANY_GROUPS]))
    stride = draw(integer_pairs(1, 3))
    group_widths = st.sampled_from([1, 1, 2]) if groups == _MANY_GROUPS else CHANNEL_COUNTS
    fields = {
        "filters": groups * draw(group_widths),
        "kernel": integer_pairs(1, 3),
        "stride": stride,
        "dilation": integer_pairs(1, 2),
        "groups": groups,
        "bias": st.booleans(),
        "activation": ACTIVATIONS,
        "padding": draw(st.sampled_from(["valid", "same", 1, [0, 2], [2, 0, 1, 2]])),
    }
    if kind == "deconv2d" and fields["padding"] != "same":
        fields["output_padding"] = [draw(st.integers(0, step - 1)) for step in stride]
    input_shape = [groups * draw(group_widths), *draw(integer_pairs(5, 9))]
    return draw(case(kind, input_shape, **fields))


@st.composite
def pooling_cases(draw, kind, **fields):
    kernel = draw(integer_pairs(1, 4))
    padding = [draw(st.integers(0, size // 2)) for size in kernel]
    strides = st.one_of(st.none(), integer_pairs(1, 3))
    return draw(
        case(kind, image_shapes(4), kernel=kernel, stride=strides, padding=padding, ceil_mode=st.booleans(), **fields)
    )


@st.composite
def matmul_cases(draw):
    m, k, n = draw(st.tuples(CHANNEL_COUNTS, CHANNEL_COUNTS, CHANNEL_COUNTS))
    transpose_a = draw(st.booleans())
    transpose_b = draw(st.booleans())
    a_leading_shape, b_leading_shape = draw(st.sampled_from([([], []), ([3], [3]), ([1], [2]), ([2, 1], [1, 3])]))
    a_shape = a_leading_shape + ([k, m] if transpose_a else [m, k])
    b_shape = b_leading_shape + ([n, k] if transpose_b else [k, n])
    coeffs = st.sampled_from([1, -0.5])
    return draw(case("matmul", a_shape, b_shape, transpose_a=transpose_a, transpose_b=transpose_b, coeff=coeffs))


@st.composite
def concat_cases(draw):
    shape = draw(shapes())
    axis = draw(st.integers(1, len(shape)))
    input_count = draw(st.integers(1, 3))
    input_shapes = [[*shape[: axis - 1], draw(CHANNEL_COUNTS), *shape[axis:]] for _ in range(input_count)]
    return draw(case("concat", *input_shapes, axis=axis))


@st.composite
def slice_cases(draw):
    shape = draw(shapes())
    axis = draw(st.integers(1, len(shape)))
    shape[axis - 1] *= 3
    last_index = shape[axis - 1] - 1
    fields = draw(st.sampled_from([{"parts": 3}, {"points": [1]}, {"points": [1, last_index]}]))
    return draw(case("slice", shape, axis=axis, **fields))


@st.composite
def crop_cases(draw):
    reference_shape = draw(shapes(3, 3))
    axis = draw(st.integers(1, 3))
    cropped_axis_count = 4 - axis
    offset_lists = st.lists(st.integers(0, 2), min_size=cropped_axis_count, max_size=cropped_axis_count)
    offsets = st.one_of(st.integers(0, 2), offset_lists)
    input_shape = [size + 2 for size in reference_shape]
    return draw(case("crop", input_shape, reference_shape, axis=axis, offset=offsets))


@st.composite
def eltwise_cases(draw):
    op = draw(st.sampled_from(["sum", "prod", "max"]))
    input_count = draw(st.integers(2, 4))
    coeffs = st.sampled_from([None, [2, -1, 0.5, 0][:input_count]]) if op == "sum" else None
    input_shapes = [draw(shapes())] * input_count
    return draw(case("eltwise", *input_shapes, op=op, coeff=coeffs))


@st.composite
def scale_cases(draw):
    shape = draw(shapes(3, 3))
    axis = draw(st.integers(1, 3))
    is_learned = draw(st.booleans())
    if is_learned:
        return draw(case("scale", shape, axis=axis, num_axes=st.integers(-1, 4 - axis), bias=st.booleans()))
    return draw(case("scale", shape, shape[:axis], axis=0, bias=st.booleans()))


@st.composite
def reshape_cases(draw):
    shape = draw(shapes(2))
    return draw(case("reshape", shape, shape=st.sampled_from([[-1], shape[::-1], [1, shape[0], -1]])))


@st.composite
def transpose_cases(draw):
    shape = draw(shapes())
    return draw(case("transpose", shape, axes=st.permutations(range(len(shape) + 1))))


def recurrent_cases(kind):
    return case(kind, sequence_shapes(), units=CHANNEL_COUNTS, sequences=st.booleans(), reverse=st.booleans())


CASES = {
    "avgpool2d": pooling_cases("avgpool2d", count_padding=st.booleans()),
    "batchnorm": axis_cases(
        "batchnorm", min_axis=1, momentum=st.sampled_from([0.1, 0.5]), eps=st.sampled_from([1e-3, 0.1])
    ),
    "bnll": case("bnll", shapes()),
    "clip": case("clip", shapes(), min=st.sampled_from([None, -0.5, 0]), max=st.sampled_from([0.7, 6])),
    "concat": concat_cases(),
    "conv2d": convolution_cases("conv2d"),
    "crop": crop_cases(),
    "deconv2d": convolution_cases("deconv2d"),
    "dense": case("dense", shapes(), units=CHANNEL_COUNTS, bias=st.booleans(), activation=ACTIVATIONS),
    "dropout": case("dropout", shapes(), rate=st.sampled_from([0, 0.3])),
    "eltwise": eltwise_cases(),
    "elu": case("elu", shapes(), alpha=st.sampled_from([1, 0.3])),
    "embedding": case("embedding", shapes(1, 2), dim=CHANNEL_COUNTS, vocab=CHANNEL_COUNTS),
    "flatten": axis_cases("flatten"),
    "gelu": case("gelu", shapes(), approximate=st.booleans()),
    "globalavgpool": case("globalavgpool", image_shapes()),
    "globalmaxpool": case("globalmaxpool", st.one_of(image_shapes(), st.just([3, 17, 17]))),
    "gru": recurrent_cases("gru"),
    "hardswish": case("hardswish", shapes()),
    "layernorm": case("layernorm", shapes().filter(lambda shape: shape[-1] > 1), eps=st.sampled_from([1e-3, 0.1])),
    "leaky_relu": case("leaky_relu", shapes(), slope=st.sampled_from([0, 0.01, 0.3])),
    "lstm": recurrent_cases("lstm"),
    "matmul": matmul_cases(),
    "maxpool2d": pooling_cases("maxpool2d"),
    "pad": case("pad", shapes(3, 3), widths=st.sampled_from([1, [1, 0, 2, 3], [[0, 2]], [1, [2, 0], 0]])),
    "positions": case("positions", sequence_shapes(), length=st.sampled_from([None, 7])),
    "power": case("power", shapes(), power=st.sampled_from([1, 2, 0, 0.5, -1, -1.5]), scale=-0.25, shift=2),
    "reduction": axis_cases("reduction", op=st.sampled_from(["sum", "asum", "sumsq", "mean"]), coeff=-0.5),
    "relu": case("relu", shapes()),
    "reshape": reshape_cases(),
    "scale": scale_cases(),
    "sigmoid": case("sigmoid", shapes()),
    "silu": case("silu", shapes()),
    "slice": slice_cases(),
    "softmax": st.one_of(axis_cases("softmax", log=st.booleans()), case("softmax", shapes(2), causal=True)),
    "split": case("split", shapes(), copies=st.integers(1, 3)),
    "stochasticpool2d": case(
        "stochasticpool2d", image_shapes(3), kernel=integer_pairs(1, 3), stride=integer_pairs(1, 3)
    ),
    "tanh": case("tanh", shapes()),
    "tile": axis_cases("tile", tiles=st.integers(1, 3)),
    "transpose": transpose_cases(),
}


# Models with nested containers


@st.composite
def shape_preserving_layers(draw, channels, max_depth):
    """Generate a list of layers, nested up to `max_depth`, that preserves the shape of images with `channels`."""

    def draw_convolution(**fields):
        return {"conv2d": {"filters": channels, "kernel": draw(st.integers(1, 3)), "padding": "same", **fields}}

    def draw_children():
        return draw(shape_preserving_layers(channels, max_depth - 1))

    def draw_named_branches():
        return [
            {"sequential": {"name": "left", "layers": draw_children()}},
            {"sequential": {"name": "right", "from": "input", "layers": draw_children()}},
            {"eltwise": {"op": draw(st.sampled_from(["sum", "prod"])), "from": ["left", "right", "left"]}},
            "tanh",
        ]

    def draw_shortcut():
        return draw_children() if draw(st.booleans()) else []

    leaf_factories = [
        lambda: [draw_convolution(activation=draw(ACTIVATIONS))],
        lambda: [draw_convolution(groups=channels)],
        lambda: [draw_convolution(bias=False), {"batchnorm": {"eps": 0.01}}, draw(ACTIVATIONS) or "relu"],
        lambda: [{"residual": [draw_convolution(), {"batchnorm": {"eps": 0.01}}]}, "relu"],
        lambda: [draw(ACTIVATIONS) or {"dropout": 0.2}],
        lambda: [{"maxpool2d": {"kernel": 3, "stride": 1, "padding": 1}}],
        lambda: [{"avgpool2d": {"kernel": 3, "stride": 1, "padding": 1}}],
        lambda: [{"tile": 2}, draw_convolution(filters=2 * channels), {"slice": {"parts": 2}}, {"eltwise": "max"}],
        lambda: [{"scale": {"bias": True}}],
        lambda: [{"pad": 1}, {"crop": {"from": ["pad_0", "input"], "offset": [0, 2]}}],
    ]
    container_factories = [
        lambda: [{"residual": {"layers": draw_children(), "shortcut": draw_shortcut()}}],
        lambda: [{"parallel": {"branches": [draw_children(), draw_children()], "merge": "sum"}}],
        lambda: [{"parallel": [draw_children(), "tanh"]}, draw_convolution()],
        lambda: [{"sequential": {"layers": draw_children(), "repeat": 2}}],
        lambda: [{"sequential": draw_named_branches()}],
    ]
    factories = list(leaf_factories)
    if max_depth > 0:
        factories += container_factories * 2  # as likely as a leaf

    layers = []
    for _ in range(draw(st.integers(1, 2))):
        create_layers = draw(st.sampled_from(factories))
        layers.append({"sequential": create_layers()})
    return layers


@st.composite
def nested_models(draw):
    """Generate image models with nested containers, and heads that trigger fusion and flatten elimination."""
    channels = draw(st.sampled_from([1, 3, 18]))
    heads = [
        [],
        ["flatten", {"dense": 3}],
        [{"conv2d": {"filters": 5, "kernel": 2, "activation": "relu"}}, {"maxpool2d": 2}, "flatten", {"dense": 70}],
        [
            {"conv2d": {"filters": 20, "padding": 1}},
            {"maxpool2d": [2, 3]},
            "tanh",
            "flatten",
            {"dropout": 0.3},
            {"dense": 3},
        ],
        [
            "globalavgpool",
            {"dense": {"units": channels, "name": "first"}},
            {"dense": {"units": channels, "tie": "first"}},
        ],
    ]
    head = draw(st.sampled_from(heads))
    input_shape = [channels, *draw(integer_pairs(4, 7))]
    body = draw(shape_preserving_layers(channels, max_depth=2))
    return {"input": input_shape, "layers": [*body, *head]}

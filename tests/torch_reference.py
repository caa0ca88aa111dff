"""A PyTorch implementation of any mlcli graph: the reference in tests, and the baseline in benchmarks.

It takes the connections and each layer's fields from mlcli, and all arithmetic and geometry from PyTorch.
"""

import collections
import contextlib
import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch.nn import functional as F

from mlcli.training.objective import Objective

# No backward pass reads the output of these kinds, so a following ReLU may overwrite it.
_KINDS_WITH_OVERWRITABLE_OUTPUT = ("conv2d", "dense", "batchnorm", "eltwise")


@dataclass
class TorchContext:
    """The second argument of each function in `LAYER_FUNCTIONS`."""

    params: dict[str, torch.Tensor]
    training: bool
    in_place: bool  # whether the layer may overwrite its first input


def compute_padding(layer, image_size, stride, dilation=(1, 1)):
    """Return the layer's padding as (top, bottom, left, right)."""
    if layer.padding != "same":
        return layer.padding
    padding = []
    for size, kernel, axis_stride, axis_dilation in zip(image_size, layer.kernel, stride, dilation, strict=True):
        span = axis_dilation * (kernel - 1) + 1
        total = max((math.ceil(size / axis_stride) - 1) * axis_stride + span - size, 0)
        padding += [total // 2, total - total // 2]
    return padding


def apply_asymmetric_padding(x, padding, value=0.0):
    """Return the input and the padding that remains for the operator, which supports only symmetric padding."""
    top, bottom, left, right = padding
    if top == bottom and left == right:
        return x, (top, left)
    return F.pad(x, (left, right, top, bottom), value=value), (0, 0)


def run_conv2d(layer, ctx, x):
    x, padding = apply_asymmetric_padding(x, compute_padding(layer, x.shape[2:], layer.stride, layer.dilation))
    weight = ctx.params["weight"]
    return F.conv2d(x, weight, ctx.params.get("bias"), layer.stride, padding, layer.dilation, layer.groups)


def run_deconv2d(layer, ctx, x):
    def convolve(padding, output_padding):
        weight = ctx.params["weight"]
        bias = ctx.params.get("bias")
        return F.conv_transpose2d(x, weight, bias, layer.stride, padding, output_padding, layer.groups, layer.dilation)

    same_height = x.shape[2] * layer.stride[0]
    same_width = x.shape[3] * layer.stride[1]
    top, bottom, left, right = compute_padding(layer, (same_height, same_width), layer.stride, layer.dilation)
    if layer.padding == "same":
        y = convolve(padding=0, output_padding=[stride - 1 for stride in layer.stride])
        return y[:, :, top : top + same_height, left : left + same_width]
    if top == bottom and left == right:
        return convolve((top, left), layer.output_padding)
    y = convolve(padding=0, output_padding=layer.output_padding)
    return y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]


def run_maxpool2d(layer, ctx, x):
    stride = layer.stride or layer.kernel
    x, padding = apply_asymmetric_padding(x, compute_padding(layer, x.shape[2:], stride), -math.inf)
    return F.max_pool2d(x, layer.kernel, stride, padding, ceil_mode=layer.ceil_mode)


def run_avgpool2d(layer, ctx, x):
    stride = layer.stride or layer.kernel
    x, padding = apply_asymmetric_padding(x, compute_padding(layer, x.shape[2:], stride))
    return F.avg_pool2d(x, layer.kernel, stride, padding, layer.ceil_mode, layer.count_padding)


def run_stochasticpool2d(layer, ctx, x):
    """Implement only evaluation mode, because PyTorch cannot draw the same random numbers."""
    average_windows = functools.partial(F.avg_pool2d, kernel_size=layer.kernel, stride=layer.stride)
    return average_windows(x * x) / average_windows(x)


def run_batchnorm(layer, ctx, x):
    parameters = [ctx.params[key] for key in ("running_mean", "running_var", "weight", "bias")]
    if layer.axis == 1:
        return F.batch_norm(x, *parameters, ctx.training, layer.momentum, layer.eps)
    y = F.batch_norm(x.movedim(layer.axis, 1), *parameters, ctx.training, layer.momentum, layer.eps)
    return y.movedim(1, layer.axis)


def run_layernorm(layer, ctx, x):
    return F.layer_norm(x, x.shape[-1:], ctx.params["weight"], ctx.params["bias"], layer.eps)


def run_recurrent(layer, ctx, x):
    if layer.reverse:
        x = x.flip(1)
    zeros = x.new_zeros(1, len(x), layer.units)
    weights = [ctx.params[key] for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    options = {
        "has_biases": True,
        "num_layers": 1,
        "dropout": 0.0,
        "train": ctx.training,
        "bidirectional": False,
        "batch_first": True,
    }
    if layer.kind == "lstm":
        y, _, _ = torch.lstm(x, (zeros, zeros), weights, **options)
    else:
        y, _ = torch.gru(x, zeros, weights, **options)
    if not layer.sequences:
        return y[:, -1]
    return y.flip(1) if layer.reverse else y


def run_softmax(layer, ctx, x):
    if layer.causal:
        future_mask = torch.ones(x.shape[-2:], dtype=torch.bool).triu(1)
        x = x.masked_fill(future_mask, -math.inf)
    return x.log_softmax(layer.axis) if layer.log else x.softmax(layer.axis)


def run_matmul(layer, ctx, a, b):
    if layer.transpose_a:
        a = a.mT
    if layer.transpose_b:
        b = b.mT
    y = a @ b
    return y if layer.coeff == 1 else y * layer.coeff


def run_crop(layer, ctx, x, reference):
    axes = range(layer.axis % x.ndim, x.ndim)
    offsets = layer.offset * len(axes) if len(layer.offset) == 1 else layer.offset
    for axis, offset in zip(axes, offsets, strict=True):
        x = x.narrow(axis, offset, reference.shape[axis])
    return x


def run_reduction(layer, ctx, x):
    terms = x.flatten(layer.axis)
    if layer.op == "asum":
        terms = terms.abs()
    elif layer.op == "sumsq":
        terms = terms * terms
    elif layer.op == "mean":
        terms = terms / terms.shape[-1]
    return terms.sum(-1) * layer.coeff


def run_eltwise(layer, ctx, *xs):
    if layer.coeff:
        xs = [x * weight for x, weight in zip(xs, layer.coeff, strict=True)]
    operators = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum}
    return functools.reduce(operators[layer.op], xs)


def run_scale(layer, ctx, x, factor=None):
    if factor is None:
        factor = ctx.params["weight"]
    trailing_count = x.ndim - layer.axis % x.ndim - factor.ndim if factor.ndim else 0
    trailing_shape = (1,) * trailing_count
    y = x * factor.reshape(factor.shape + trailing_shape)
    if not layer.bias:
        return y
    bias = ctx.params["bias"]
    return y + bias.reshape(bias.shape + trailing_shape)


def run_transpose(layer, ctx, x):
    includes_batch_axis = len(layer.axes) == x.ndim
    return x.permute(layer.axes if includes_batch_axis else (0, *layer.axes))


def run_slice(layer, ctx, x):
    if layer.points:
        return x.tensor_split(list(layer.points), layer.axis)
    return x.tensor_split(layer.parts or len(layer.outputs), layer.axis)


def run_split(layer, ctx, x):
    return (x,) * (layer.copies or len(layer.outputs or ()) or 2)


LAYER_FUNCTIONS = {
    "avgpool2d": run_avgpool2d,
    "batchnorm": run_batchnorm,
    "bnll": lambda layer, ctx, x: F.softplus(x),
    "clip": lambda layer, ctx, x: x.clamp(layer.min, layer.max),
    "concat": lambda layer, ctx, *xs: torch.cat(xs, layer.axis),
    "conv2d": run_conv2d,
    "crop": run_crop,
    "deconv2d": run_deconv2d,
    "dense": lambda layer, ctx, x: F.linear(x, ctx.params["weight"], ctx.params.get("bias")),
    "dropout": lambda layer, ctx, x: F.dropout(x, layer.rate, ctx.training),
    "eltwise": run_eltwise,
    "elu": lambda layer, ctx, x: F.elu(x, layer.alpha),
    "embedding": lambda layer, ctx, x: F.embedding(x.long(), ctx.params["weight"]),
    "flatten": lambda layer, ctx, x: x.flatten(layer.axis),
    "gelu": lambda layer, ctx, x: F.gelu(x, approximate="tanh" if layer.approximate else "none"),
    "globalavgpool": lambda layer, ctx, x: x.mean((2, 3)),
    "globalmaxpool": lambda layer, ctx, x: F.adaptive_max_pool2d(x, 1).flatten(1),
    "gru": run_recurrent,
    "hardswish": lambda layer, ctx, x: F.hardswish(x),
    "layernorm": run_layernorm,
    "leaky_relu": lambda layer, ctx, x: F.leaky_relu(x, layer.slope),
    "lstm": run_recurrent,
    "matmul": run_matmul,
    "maxpool2d": run_maxpool2d,
    "pad": lambda layer, ctx, x: F.pad(x, [width for pair in reversed(layer.widths) for width in pair]),
    "positions": lambda layer, ctx, x: x + ctx.params["weight"][: x.shape[1]],
    "power": lambda layer, ctx, x: (x * layer.scale + layer.shift) ** layer.power,
    "reduction": run_reduction,
    "relu": lambda layer, ctx, x: F.relu(x, inplace=ctx.in_place),
    "reshape": lambda layer, ctx, x: x.reshape(len(x), *layer.shape),
    "scale": run_scale,
    "sigmoid": lambda layer, ctx, x: x.sigmoid(),
    "silu": lambda layer, ctx, x: F.silu(x),
    "slice": run_slice,
    "softmax": run_softmax,
    "split": run_split,
    "stochasticpool2d": run_stochasticpool2d,
    "tanh": lambda layer, ctx, x: x.tanh(),
    "tile": lambda layer, ctx, x: torch.cat([x] * layer.tiles, layer.axis),
    "transpose": run_transpose,
}


def compute_cross_entropy(loss, logits, target):
    target = target.long()
    if logits.ndim != 4:  # images have their classes on axis 1, as PyTorch expects; all else on the last axis
        logits = logits.flatten(0, -2)
        target = target.flatten()
    return F.cross_entropy(logits, target, label_smoothing=loss.label_smoothing)


LOSS_FUNCTIONS = {
    "cross_entropy": compute_cross_entropy,
    "bce": lambda loss, y, target: F.binary_cross_entropy_with_logits(y, target.detach().reshape(y.shape)),
    "mse": lambda loss, y, target: F.mse_loss(y, target.detach().reshape(y.shape)),
    "mae": lambda loss, y, target: F.l1_loss(y, target.detach().reshape(y.shape)),
    "identity": lambda loss, y, target: y.mean(),
}

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adam": functools.partial(torch.optim.Adam, fused=True),
    "adamw": functools.partial(torch.optim.AdamW, fused=True),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}


def to_tensor(array, dtype=torch.float32):
    """Copy `array` to a tensor, which is channels-last if it has 4 axes."""
    result = torch.tensor(array, dtype=dtype)
    return result.to(memory_format=torch.channels_last) if result.ndim == 4 else result


class TorchReference:
    """Runs an mlcli graph in PyTorch, on a copy of the state dict `weights`."""

    def __init__(self, graph, weights, dtype=torch.float32):
        self.graph = graph
        self.weights = {
            name: to_tensor(array, dtype).requires_grad_(graph.parameters[name].learned)
            for name, array in weights.items()
        }

    def build_forward(self, targets, training):
        """Return a function that maps the input tensors, and then optionally the label, to the `targets`."""
        nodes, _ = self.graph.find_dependencies(targets)
        use_counts = collections.Counter([*targets, *(value for node in nodes for value in node.inputs)])
        last_consumers = {value: node for node in nodes for value in node.inputs if value not in targets}
        overwritable_values = {node.outputs[0] for node in nodes if node.layer.kind in _KINDS_WITH_OVERWRITABLE_OUTPUT}
        steps = []
        for node in nodes:
            ctx = TorchContext(
                params={key: self.weights[name] for key, name in node.parameters.items()},
                training=training,
                in_place=node.inputs[0] in overwritable_values and use_counts[node.inputs[0]] == 1,
            )
            run_layer = functools.partial(LAYER_FUNCTIONS[node.layer.kind], node.layer, ctx)
            dead_values = {value for value in node.inputs if last_consumers.get(value) is node}
            steps.append((run_layer, node, dead_values))
        source_values = [*self.graph.inputs.values(), self.graph.label]

        def run_forward(*source_tensors):
            tensors = dict(zip(source_values, source_tensors, strict=False))
            for run_layer, node, dead_values in steps:
                outputs = run_layer(*[tensors[value] for value in node.inputs])
                if not isinstance(outputs, tuple):
                    outputs = (outputs,)
                tensors.update(zip(node.outputs, outputs, strict=True))
                for value in dead_values:
                    del tensors[value]
            return [tensors[target] for target in targets]

        return run_forward

    def build_train_step(self, config):
        """Return a function of (*inputs, label) that runs one step of the `train` section and returns the loss."""
        terms = Objective(self.graph, config).terms
        run_forward = self.build_forward(
            [value for term in terms for value in (term.loss_input, term.target)], training=True
        )
        learned_weights = [weight for weight in self.weights.values() if weight.requires_grad]
        optimizer_options = config.optimizer.model_dump() | {"lr": config.base_lr}
        self.optimizer = OPTIMIZERS[config.optimizer.kind](learned_weights, **optimizer_options)

        def select_precision():
            if config.precision == "bf16":
                return torch.autocast(learned_weights[0].device.type, torch.bfloat16)
            return contextlib.nullcontext()

        def compute_losses(source_tensors):
            loss_inputs = itertools.batched(run_forward(*source_tensors), 2, strict=True)
            losses = []
            for term, (output, target) in zip(terms, loss_inputs, strict=True):
                loss = LOSS_FUNCTIONS[term.loss.kind](term.loss, output, target)
                losses.append(loss if term.loss.weight == 1 else term.loss.weight * loss)
            return losses

        def run_train_step(*source_tensors):
            self.optimizer.zero_grad()
            with select_precision():
                losses = compute_losses(source_tensors)
            total_loss = functools.reduce(torch.add, losses)
            total_loss.backward()
            if config.clip_norm:
                torch.nn.utils.clip_grad_norm_(learned_weights, config.clip_norm)
            self.optimizer.step()
            return total_loss.item()

        return run_train_step

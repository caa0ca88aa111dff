"""Loss functions. Each computes its batch mean and its gradient in the same pass."""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from mlcli.backends.base import Backend, ElementwiseFunction
from mlcli.config.fields import Fraction, Number
from mlcli.config.registry import Registered
from mlcli.data.dataset import IGNORE_INDEX
from mlcli.errors import InputError
from mlcli.layers import Layer
from mlcli.layers.activations import sigmoid, softplus
from mlcli.layers.embedding import check_indices
from mlcli.layers.sharding import FULL_BATCH, BatchShard
from mlcli.training.weighted_cross_entropy import compute_weighted_cross_entropy
from mlcli.utils.shapes import Array, Shape, invert_permutation


class LossResult(NamedTuple):
    """A loss on one batch. Means are one-element arrays; on a shard, they are its terms of the full batch's means."""

    loss: Array  # not multiplied by the loss's `weight`
    gradient: Array | None  # of weight · loss, with the shape of the output
    accuracy: Array | None = None  # set by classification losses
    label_count: Array | None = None  # without padding; None if every sample counts once


class Loss(Registered):
    """Compares the value named `output` with the one named `target`, which counts as a constant."""

    # Whether the targets are classes, and `LossResult.accuracy` is set.
    is_classification: ClassVar[bool] = False
    # Whether the target has one value for each element of the output.
    has_elementwise_target: ClassVar[bool] = True
    # Whether the loss reads `target` at all.
    uses_target: ClassVar[bool] = True

    output: str | None = Field(default=None, description="The name of the prediction. Defaults to the first output.")
    target: str = Field(default="label", description="The name of the target: `label`, an input or a layer.")
    weight: Number = Field(default=1.0, description="The factor on this loss in the sum of all losses.")

    @property
    def is_categorical_nll(self) -> bool:
        """Whether the loss is the negative log-likelihood of a class index, so that its exponential is a perplexity."""
        return False

    def fuses_activation(self, layer: Layer, input_shape: Shape | None) -> bool:
        """Return whether the loss applies the model's last `layer` itself, and therefore takes that layer's input.

        Args:
            layer: The last layer that changes values.
            input_shape: The shape of its input. None if a later layer rearranges the elements.

        Raises:
            InputError: If the loss cannot follow `layer`.
        """
        return False

    def check_shapes(self, output_shape: Shape, target_shape: Shape) -> None:
        """Raise an InputError unless the shapes, which include the batch axis, are valid for this loss."""
        if _squeeze(output_shape) != _squeeze(target_shape):
            raise InputError(
                f"{self.kind} compares an output of shape {output_shape} with a {self.target} of shape {target_shape}. "
                "Change the last layer's size, or the loss's 'target'."
            )

    def compute_batch(
        self, ops: Backend, output: Array, target: Array, with_gradient: bool, shard: BatchShard = FULL_BATCH
    ) -> LossResult:
        """Compute the loss on one batch. The default averages `compute_elementwise` over all elements.

        Args:
            ops: The backend.
            output: (N, ...) model output, or logits if the loss fuses the last activation.
            target: (N, ...) target.
            with_gradient: If False, the result's `gradient` is None.
            shard: This process's part of the batch.
        """
        target = ops.reshape(target, output.shape)
        loss = compute_batch_mean(ops, shard, self.compute_elementwise, output, target)
        if not with_gradient:
            return LossResult(loss, None)
        scale = self.weight * (1 / shard.scale_to_full_batch(output.size))
        gradient = ops.map(lambda y, t: self.compute_derivative(y, t) * scale, output, target)
        return LossResult(loss, gradient)

    def compute_weighted_batch(
        self, ops: Backend, output: Array, target: Array, class_weights: Sequence[float], shard: BatchShard
    ) -> LossResult:
        """Like `compute_batch` with a gradient, for a classification loss with `class_weights`."""
        raise InputError(f"The loss {self.kind} does not support class_weights.")

    def compute_elementwise(self, y: Array, target: Array) -> Array:
        """Return the loss of each element. This is an elementwise function, which the backend traces."""
        raise NotImplementedError

    def compute_derivative(self, y: Array, target: Array) -> Array:
        """Return the derivative of `compute_elementwise` with respect to `y`."""
        raise NotImplementedError


def compute_batch_mean(
    ops: Backend, shard: BatchShard, function: ElementwiseFunction, *operands: Array, axes: Sequence[int] | None = None
) -> Array:
    """Return the shard's term of the batch mean of `function(*operands)` over `axes`, by default all axes."""
    shape = operands[0].shape
    if axes is None:
        axes = range(len(shape))
    inverse_count = 1 / shard.scale_to_full_batch(math.prod(shape[axis] for axis in axes))
    return ops.reduce("add", lambda *values: function(*values) * inverse_count, *operands, axes=axes)


def _squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class MSE(Loss):
    """The mean of (y - target)²."""

    kind: ClassVar = "mse"
    aliases: ClassVar = ("mean_squared_error",)

    def compute_elementwise(self, y: Array, target: Array) -> Array:
        return np.square(y - target)

    def compute_derivative(self, y: Array, target: Array) -> Array:
        return 2.0 * (y - target)


class MAE(Loss):
    """The mean of |y - target|."""

    kind: ClassVar = "mae"
    aliases: ClassVar = ("mean_absolute_error",)

    def compute_elementwise(self, y: Array, target: Array) -> Array:
        return np.abs(y - target)

    def compute_derivative(self, y: Array, target: Array) -> Array:
        return np.sign(y - target)


class Identity(Loss):
    """The mean of a value that the graph computed."""

    kind: ClassVar = "identity"
    has_elementwise_target: ClassVar = False
    uses_target: ClassVar = False

    def check_shapes(self, output_shape: Shape, target_shape: Shape) -> None:
        """Accept any shape."""

    def compute_elementwise(self, y: Array, target: Array) -> Array:
        return y

    def compute_derivative(self, y: Array, target: Array) -> Array:
        return 1.0


class BCE(Loss):
    """Binary cross-entropy for targets from 0 to 1. It applies the sigmoid exactly once, whether or not the model
    ends in one.
    """

    kind: ClassVar = "bce"
    aliases: ClassVar = ("binary_crossentropy",)
    is_classification: ClassVar = True

    def fuses_activation(self, layer: Layer, input_shape: Shape | None) -> bool:
        if layer.probability_function == "softmax":
            raise InputError("bce needs a model that ends in sigmoid. After softmax, use cross_entropy.")
        return layer.probability_function == "sigmoid"

    def compute_batch(
        self, ops: Backend, output: Array, target: Array, with_gradient: bool, shard: BatchShard = FULL_BATCH
    ) -> LossResult:
        accuracy = self._check_targets_and_score(ops, output, target, shard)
        result = super().compute_batch(ops, output, target, with_gradient, shard)
        return LossResult(result.loss, result.gradient, accuracy)

    def compute_weighted_batch(
        self, ops: Backend, output: Array, target: Array, class_weights: Sequence[float], shard: BatchShard
    ) -> LossResult:
        """Weight the two classes of one label, or else the positive class of each column, as `pos_weight` does."""
        accuracy = self._check_targets_and_score(ops, output, target, shard)
        if output.ndim == 2 and output.shape[1] > 1:
            weights = (ops.constant([1.0]), ops.constant(class_weights))
        else:
            weights = (ops.constant(class_weights[:1]), ops.constant(class_weights[1:]))
        operands = (output, ops.reshape(target, output.shape), *weights)
        scale = self.weight / shard.scale_to_full_batch(output.size)

        def compute_loss(y: Array, target: Array, negative_weight: Array, positive_weight: Array) -> Array:
            return positive_weight * target * softplus(-y) + negative_weight * (1 - target) * softplus(y)

        def compute_gradient(y: Array, target: Array, negative_weight: Array, positive_weight: Array) -> Array:
            return (negative_weight * (1 - target) * sigmoid(y) - positive_weight * target * sigmoid(-y)) * scale

        loss = compute_batch_mean(ops, shard, compute_loss, *operands)
        return LossResult(loss, ops.map(compute_gradient, *operands), accuracy)

    def _check_targets_and_score(self, ops: Backend, output: Array, target: Array, shard: BatchShard) -> Array:
        """Validate the range of the targets, and return the accuracy."""

        def describe_invalid_targets() -> str:
            target_range = f"{target.min().item():g} to {target.max().item():g}"
            return f"bce needs targets from 0 to 1, not {target_range}. Rescale them, or use another loss."

        def is_correct(logit: Array, target: Array) -> Array:
            return (logit > 0) == (target > 0.5)

        ops.check_values(lambda value: (value < 0) | (value > 1), target, describe_invalid_targets)
        return compute_batch_mean(ops, shard, is_correct, output, ops.reshape(target, output.shape))

    def compute_elementwise(self, y: Array, target: Array) -> Array:
        return softplus(y) - y * target

    def compute_derivative(self, y: Array, target: Array) -> Array:
        return sigmoid(y) - target


class CrossEntropy(Loss):
    """-log softmax(y)[label], for labels that are class indices. It applies the softmax once, whether or not the model
    ends in one. The class axis is the last axis, or the channel axis of images. The label -100 marks padding, which is
    ignored.
    """

    kind: ClassVar = "cross_entropy"
    aliases: ClassVar = ("sparse_categorical_crossentropy",)
    is_classification: ClassVar = True
    has_elementwise_target: ClassVar = False
    label_smoothing: Fraction = Field(default=0.0, description="The probability mass that is spread over all classes.")

    @property
    def is_categorical_nll(self) -> bool:
        return not self.label_smoothing

    @staticmethod
    def get_class_axis(shape: Shape) -> int:
        """Return 1 for (N, C, H, W), and otherwise the last axis."""
        return 1 if len(shape) == 4 else len(shape) - 1

    def fuses_activation(self, layer: Layer, input_shape: Shape | None) -> bool:
        if layer.probability_function != "softmax":
            return False
        if input_shape:
            axis = self.get_class_axis(input_shape)
            if layer.get_class_axis(input_shape) != axis:
                raise InputError(
                    f"cross_entropy expects the classes of shape {input_shape} on axis {axis}, but the softmax is "
                    f"causal or has another axis. Give the softmax axis={axis}, without 'causal'."
                )
        return True

    def check_shapes(self, output_shape: Shape, target_shape: Shape) -> None:
        axis = self.get_class_axis(output_shape)
        if axis >= 0 and output_shape[axis] == 1:
            raise InputError(
                f"cross_entropy needs an output unit for each class, but the output has shape {output_shape}. "
                "For a single unit, use bce (classification) or mse (regression)."
            )
        expected_shape = (*output_shape[:axis], *output_shape[axis + 1 :])
        if axis < 0 or _squeeze(expected_shape) != _squeeze(target_shape):
            is_one_hot = output_shape == target_shape
            hint = "Pass class indices, such as y.argmax(-1)." if is_one_hot else "Is a flatten or dense missing?"
            raise InputError(
                f"cross_entropy on an output of shape {output_shape} needs labels of shape {expected_shape}, "
                f"not {target_shape}. {hint}"
            )

    def compute_batch(
        self, ops: Backend, output: Array, target: Array, with_gradient: bool, shard: BatchShard = FULL_BATCH
    ) -> LossResult:
        return self._compute(ops, output, target, with_gradient, shard, class_weights=None)

    def compute_weighted_batch(
        self, ops: Backend, output: Array, target: Array, class_weights: Sequence[float], shard: BatchShard
    ) -> LossResult:
        return self._compute(ops, output, target, True, shard, class_weights)

    def _compute(
        self,
        ops: Backend,
        output: Array,
        target: Array,
        with_gradient: bool,
        shard: BatchShard,
        class_weights: Sequence[float] | None,
    ) -> LossResult:
        axis = self.get_class_axis(output.shape)
        class_count = output.shape[axis]
        axis_order = (*range(axis), *range(axis + 1, output.ndim), axis)
        classes_last = output.transpose(axis_order)
        logits = ops.reshape(classes_last, (-1, class_count))  # (rows, classes)
        labels = ops.reshape(target, (-1,))  # (rows,)

        label_count = ops.reduce("add", lambda label: label != IGNORE_INDEX, labels, axes=[0])
        batch_label_count = _count_labels_in_batch(ops, shard, labels, label_count)

        def mask_padding(label: Array, count: Array) -> tuple[Array, Array, Array]:
            row_weight = np.where(label == IGNORE_INDEX, 0, 1 / np.maximum(count, 1))
            return np.where(label == IGNORE_INDEX, 0, label), row_weight, row_weight * self.weight

        labels, row_weights, gradient_scales = ops.map(mask_padding, labels, batch_label_count)
        message_template = (
            f"The label {{}} is not a class index from 0 to {class_count - 1}. "
            "The last layer needs a unit for each class."
        )
        check_indices(ops, labels, class_count, message_template)
        if class_weights is None:
            row_losses, is_correct, gradient = ops.cross_entropy(
                logits, labels, self.label_smoothing, gradient_scales if with_gradient else None
            )
        else:
            row_losses, is_correct, gradient = compute_weighted_cross_entropy(
                ops, shard, logits, labels, row_weights, class_weights, self.label_smoothing, self.weight
            )

        def apply_row_weight(loss: Array, is_correct: Array, row_weight: Array) -> tuple[Array, Array]:
            return loss * row_weight, is_correct * row_weight

        loss, accuracy = ops.reduce("add", apply_row_weight, row_losses, is_correct, row_weights, axes=[0])
        if gradient is not None:
            gradient = gradient.reshape(classes_last.shape).transpose(invert_permutation(axis_order))
        return LossResult(loss, gradient, accuracy, label_count)


def _count_labels_in_batch(ops: Backend, shard: BatchShard, labels: Array, local_count: Array) -> Array:
    """Return the number of labels that are not padding, over all shards."""
    if not shard.reducer:
        return local_count
    if shard.has_padded_labels:
        return shard.sum_across_shards(ops, local_count)[0]
    return ops.constant([shard.scale_to_full_batch(labels.size)])  # known in advance, which saves an all-reduce

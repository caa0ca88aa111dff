"""Cross-entropy with class weights w, as PyTorch defines it, in terms of the unweighted kernel.

With label smoothing ε, a row with logits z and label y has the loss

    (1 - ε) w[y] · nll[y] + Σ u[c] · nll[c],  where nll = -log softmax(z) and u = ε w / K.

Since nll[c] = nll[y] + z[y] - z[c], that equals

    ((1 - ε) w[y] + Σ u) · nll[y] + Σ d[c] · z[c],  where d = onehot(y) Σ u - u.

The sum of the rows' losses is divided by the sum of their w[y].
"""

from collections.abc import Sequence

import numpy as np

from mlcli.backends.base import Backend
from mlcli.layers.sharding import BatchShard
from mlcli.utils.shapes import Array

_MIN_WEIGHT_SUM = 1e-20  # for a batch that is all padding


def compute_weighted_cross_entropy(
    ops: Backend,
    shard: BatchShard,
    logits: Array,
    labels: Array,
    row_weights: Array,
    class_weights: Sequence[float],
    smoothing: float,
    loss_weight: float,
) -> tuple[Array, Array, Array]:
    """Return the results of `Backend.cross_entropy`, with losses whose sum under `row_weights` is the weighted mean.

    Args:
        ops: The backend.
        shard: This process's part of the batch.
        logits: (N, K).
        labels: (N,) valid class indices.
        row_weights: (N,) weights of the unweighted mean over the full batch, with 0 for padding.
        class_weights: K values.
        smoothing: The label smoothing.
        loss_weight: The factor on the gradient.
    """
    label_weights = ops.take_rows(ops.constant(class_weights)[:, None], labels).reshape(-1)  # (N,)
    (weight_sum,) = shard.sum_across_shards(ops, ops.reduce("add", np.multiply, label_weights, row_weights, axes=[0]))
    normalizer = ops.map(lambda total: 1 / np.maximum(total, _MIN_WEIGHT_SUM), weight_sum)
    smoothing_weights = np.multiply(class_weights, smoothing / len(class_weights))  # u
    smoothing_sum = float(smoothing_weights.sum())

    def compute_row_scales(label_weight: Array, row_weight: Array, normalizer: Array) -> tuple[Array, Array]:
        nll_scale = ((1 - smoothing) * label_weight + smoothing_sum) * normalizer
        return nll_scale, nll_scale * row_weight * loss_weight

    nll_scales, gradient_scales = ops.map(compute_row_scales, label_weights, row_weights, normalizer)
    nll, is_correct, gradient = ops.cross_entropy(logits, labels, 0.0, gradient_scales)
    row_losses = ops.map(np.multiply, nll, nll_scales)
    if not smoothing:
        return row_losses, is_correct, gradient

    def compute_coefficient(label: Array, class_index: Array, smoothing_weight: Array, normalizer: Array) -> Array:
        return (np.where(label == class_index, smoothing_sum, 0) - smoothing_weight) * normalizer

    class_indices = ops.constant(np.arange(len(class_weights)))
    operands = (labels[:, None], class_indices, ops.constant(smoothing_weights), normalizer)
    coefficients = ops.map(compute_coefficient, *operands)  # d, (N, K)
    linear_terms = ops.reduce("add", np.multiply, coefficients, logits, axes=[1]).reshape(-1)
    gradient = ops.map(lambda g, d, weight: g + d * weight * loss_weight, gradient, coefficients, row_weights[:, None])
    return ops.map(np.add, row_losses, linear_terms), is_correct, gradient

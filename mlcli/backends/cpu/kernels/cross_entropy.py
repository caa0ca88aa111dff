"""Fused softmax, cross-entropy and gradient. Each row goes through all passes while it is in cache."""

import math

import numpy as np

from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.simd import (
    add,
    load,
    log,
    mask_lanes,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
    subtract,
    vectorize,
)

_exp_shifted = vectorize(lambda x, max_logit: np.exp(x - max_logit))
_multiply_subtract = vectorize(lambda x, scale, offset: x * scale - offset)


@Kernel
def softmax_cross_entropy(
    logits: Pointer, labels: Pointer, row_weights: Pointer, label_smoothing: Pointer,
    losses: Pointer, is_correct: Pointer, dlogits: Pointer, dlogits_row_stride: int,
    row_count: int, class_count: int,
) -> None:  # fmt: skip
    """For each row x of `logits` (row_count, class_count), with ε = label_smoothing[0] and K = class_count:

    loss       = log Σ exp(x - max x) + (1 - ε) · (max x - x[label]) + ε / K · Σ (max x - x)
    is_correct = argmax x == label
    dlogits    = row_weight · (softmax(x) - ε / K - (1 - ε) · one_hot(label))
    """
    smoothing = label_smoothing[0]
    for row in range(row_count):
        x = logits + row * class_count
        dx = dlogits + row * dlogits_row_stride
        label = int(labels[row])
        row_weight = row_weights[row]

        max_per_lane = splat(-math.inf)
        for j in range(0, class_count, LANES):
            max_per_lane = maximum(max_per_lane, mask_lanes(load(x + j, class_count - j), class_count - j, -math.inf))
        max_logit = reduce_max(max_per_lane)

        exp_sum_per_lane = splat(0)
        margin_sum_per_lane = splat(0)
        for j in range(0, class_count, LANES):
            values = load(x + j, class_count - j)
            exponentials = _exp_shifted(values, max_logit)
            prefetch(x + (class_count + j))  # the next row
            prefetch(dx + (dlogits_row_stride + j))
            store(dx + j, exponentials, class_count - j)  # normalized in the last pass
            exp_sum_per_lane = add(exp_sum_per_lane, mask_lanes(exponentials, class_count - j, 0))
            margin_sum_per_lane = add(margin_sum_per_lane, mask_lanes(subtract(max_logit, values), class_count - j, 0))
        exp_sum = reduce_sum(exp_sum_per_lane)

        log_exp_sum = reduce_max(log(exp_sum))  # all lanes are equal, so the reduction only extracts the scalar
        loss = log_exp_sum + (1 - smoothing) * (max_logit - x[label])
        losses[row] = loss + smoothing * reduce_sum(margin_sum_per_lane) / class_count if smoothing else loss

        is_argmax = x[label] == max_logit
        if is_argmax:  # as in np.argmax, the first of equal logits is the prediction
            for j in range(label):
                is_argmax &= x[j] < max_logit
        is_correct[row] = is_argmax

        for j in range(0, class_count, LANES):
            exponentials = load(dx + j, class_count - j)
            gradient = _multiply_subtract(exponentials, row_weight / exp_sum, row_weight * smoothing / class_count)
            store(dx + j, gradient, class_count - j)
        dx[label] -= row_weight * (1 - smoothing)

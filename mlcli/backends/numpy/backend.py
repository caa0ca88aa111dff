"""The reference backend, written against the array module `xp`. Gradient checks run it in float64."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from mlcli.backends.base import Backend, ElementwiseFunction, Reduction
from mlcli.backends.numpy import im2col
from mlcli.backends.window import Pair, Window
from mlcli.utils.shapes import Array, Shape, view_in_order


class NumpyBackend(Backend):
    name = "numpy"

    def __init__(self, dtype: npt.DTypeLike = np.float32, threads: int = 1) -> None:
        self.dtype = np.dtype(dtype)
        self.threads = threads

    def empty(self, shape: Shape, order: Sequence[int] | None = None) -> Array:
        return view_in_order(self.xp.empty(math.prod(shape), self.dtype), shape, order)

    def capture[Result](
        self, function: Callable[[], Result], separate_arena: bool = False, inference_only: bool = False
    ) -> Callable[[], Result]:
        def run_eagerly() -> Result:
            with self.execution_context():
                return function()

        return run_eagerly

    @contextlib.contextmanager
    def execution_context(self) -> Iterator[None]:
        # Floating-point warnings are off: an overflow reaches the loss, where training reports it.
        with _get_thread_pool_controller().limit(limits=self.threads, user_api="blas"), np.errstate(all="ignore"):
            yield

    def map(self, function: ElementwiseFunction, *operands: Array, out: Array | tuple[Array | None, ...] = None) -> Any:
        if function is np.add and not isinstance(out, tuple | None):  # avoids a temporary
            return np.add(operands[0], operands[1], out=out)
        results, returns_tuple = self._evaluate_function(function, operands)
        # A result that is an unchanged operand is copied first, because another result may overwrite that operand.
        for index, result in enumerate(results):
            if any(np.may_share_memory(result, operand) for operand in operands):
                results[index] = result.copy(order="K")
        destinations = out if isinstance(out, tuple) else (out,) * len(results)
        outputs = [
            result if destination is None else self.copy(result, destination)
            for result, destination in zip(results, destinations, strict=True)
        ]
        return tuple(outputs) if returns_tuple else outputs[0]

    def reduce(self, reduction: Reduction, function: ElementwiseFunction, *operands: Array, axes: Sequence[int]) -> Any:
        results, returns_tuple = self._evaluate_function(function, operands)
        if reduction == "add":  # in float64: NumPy sums pairwise only along the fastest axis
            totals = [result.sum(tuple(axes), dtype=np.float64, keepdims=True) for result in results]
        else:
            totals = [result.max(tuple(axes), keepdims=True) for result in results]
        totals = [self.xp.asarray(total, self.dtype) for total in totals]
        return tuple(totals) if returns_tuple else totals[0]

    def _evaluate_function(self, function: ElementwiseFunction, operands: Sequence[Array]) -> tuple[list[Array], bool]:
        """Return each result in the operands' broadcast shape, and whether `function` returned a tuple."""
        return_value = function(*operands)
        returns_tuple = isinstance(return_value, tuple)
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        results = []
        for value in return_value if returns_tuple else (return_value,):
            result = self.xp.asarray(value)
            if result.dtype != np.uint32:
                result = result.astype(self.dtype, copy=False)
            if result.shape != shape:
                result = np.broadcast_to(result, shape).copy()
            results.append(result)
        return results, returns_tuple

    def copy(self, source: Array, out: Array) -> Array:
        out[...] = source
        return out

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def matmul(self, a: Array, b: Array, bias: Array = None, out: Array = None) -> Array:
        result = a @ b
        if bias is not None:
            result += bias
        return result if out is None else self.copy(result, out)

    def conv2d(self, x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
        y = im2col.conv2d(self, x, weight, window)
        return y if bias is None else self.map(np.add, y, bias[:, None, None], out=y)

    def conv2d_input_gradient(self, dy: Array, weight: Array, window: Window, size: Pair) -> Array:
        return im2col.conv2d_input_gradient(self, dy, weight, window, size)

    def conv2d_weight_gradient(self, x: Array, dy: Array, window: Window, out: Array) -> None:
        self.copy(im2col.conv2d_weight_gradient(self, x, dy, window), out)

    def max_pool(self, x: Array, window: Window, return_indices: bool) -> tuple[Array, Any]:
        return im2col.max_pool(self, x, window, return_indices)

    def max_pool_gradient(self, dy: Array, argmax_indices: Any, window: Window, size: Pair) -> Array:
        return im2col.max_pool_gradient(self, dy, argmax_indices, window, size)

    def take_rows(self, table: Array, indices: Array) -> Array:
        return table[indices.astype(np.intp)]

    def add_rows(self, table: Array, indices: Array, rows: Array) -> None:
        self.xp.add.at(table, indices.astype(np.intp), rows)

    def cross_entropy(
        self, logits: Array, labels: Array, smoothing: float, loss_weights: Array | None
    ) -> tuple[Array, Array, Array | None]:
        class_count = logits.shape[1]

        def compute_terms(logit: Array, max_logit: Array, class_index: Array, label: Array) -> tuple[Array, ...]:
            shifted = logit - max_logit
            label_logit = np.where(class_index == label, shifted, 0)
            is_earlier_maximum = (shifted == 0) & (class_index < label)  # of equal logits, the first is the argmax
            terms = np.exp(shifted), label_logit, is_earlier_maximum
            return (*terms, shifted) if smoothing else terms

        def compute_scores(
            exp_sum: Array, label_logit: Array, earlier_maximum_count: Array, logit_sum: Array = 0
        ) -> tuple[Array, Array]:
            loss = np.log(exp_sum) - (1 - smoothing) * label_logit - logit_sum * smoothing / class_count
            is_correct = (label_logit == 0) & (earlier_maximum_count == 0)
            return loss, is_correct

        def compute_gradient(
            logit: Array, max_logit: Array, class_index: Array, label: Array, exp_sum: Array, loss_weight: Array
        ) -> Array:
            """(softmax - smoothed one-hot label) · loss_weight"""
            gradient = np.exp(logit - max_logit) * (1 / exp_sum) - smoothing / class_count
            return np.where(class_index == label, gradient - (1 - smoothing), gradient) * loss_weight

        max_logits = self.reduce("maximum", lambda logit: logit, logits, axes=[1])
        operands = logits, max_logits, self.constant(np.arange(class_count)), labels[:, None]
        row_sums = self.reduce("add", compute_terms, *operands, axes=[1])
        losses, is_correct = self.map(compute_scores, *row_sums)
        dlogits = None
        if loss_weights is not None:
            dlogits = self.map(compute_gradient, *operands, row_sums[0], loss_weights[:, None])
        return losses[:, 0], is_correct[:, 0], dlogits


@functools.cache
def _get_thread_pool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()

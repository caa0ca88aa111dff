"""The `Backend` interface: the operations that layers, losses and optimizers are written with."""

import contextlib
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from mlcli.backends.window import Pair, Window
from mlcli.errors import InputError
from mlcli.utils.shapes import Array, Shape

ElementwiseFunction = Callable[..., Any]  # NumPy code on one element of each operand: `lambda x: np.maximum(x, 0)`
Precision = Literal["fp32", "bf16"]
Reduction = Literal["add", "maximum"]


class Backend(ABC):
    """Array operations on one device, available to a layer as `ctx.ops`.

    Images are (N, C, H, W) views, whatever their memory order. No operation modifies an argument other than `out`,
    unless it says so.
    """

    name: str
    threads: int
    dtype: np.dtype
    xp: Any = np  # the array module: numpy or cupy
    has_bf16 = False
    convolutions: FusedConvolutions | None = None  # None if the backend does not fuse convolutions

    def describe(self) -> dict[str, str | int]:
        """Return the properties that must match for two runs to be bit-identical."""
        return {"device": self.name, "threads": self.threads, "cpu": platform.machine()}

    # Memory

    @abstractmethod
    def empty(self, shape: Shape, order: Sequence[int] | None = None) -> Array:
        """Allocate an uninitialized temporary, which only backend operations may write to.

        Args:
            shape: The logical shape.
            order: The axes from the slowest to the fastest in memory. By default row-major.
        """

    def persistent(self, shape: Shape, dtype: npt.DTypeLike | None = None) -> Array:
        """Allocate a zero-filled array that keeps its address and content across steps."""
        return self.xp.zeros(shape, dtype or self.dtype)

    def constant(self, values: npt.ArrayLike) -> Array:
        """Convert `values`, which must be the same in every step, to an operand. All but uint32 becomes float."""
        array = self.xp.asarray(values)
        return array if array.dtype == np.uint32 else array.astype(self.dtype)

    def write(self, out: Array, values: Any) -> None:
        """Copy `values`, from the host or the device, into the persistent array `out`. This is never captured."""
        out[...] = self.xp.asarray(values)

    def can_store_dataset(self, byte_count: int) -> bool:
        """Return whether the device has memory of its own that can hold `byte_count` bytes of training data."""
        return False

    def read_scalars(self, arrays: Sequence[Array]) -> list[float]:
        """Return the value of each single-element array, with one synchronization for all."""
        return [array.item() for array in arrays]

    def to_numpy(self, array: Array) -> np.ndarray:
        """Return a row-major copy on the host, which the caller owns."""
        return np.array(array, order="C")

    # Execution

    @abstractmethod
    def capture[Result](
        self, function: Callable[[], Result], separate_arena: bool = False, inference_only: bool = False
    ) -> Callable[[], Result]:
        """Return a callable that records the operations of `function` on the first call and replays them afterwards.

        A replay runs no Python, so whatever changes between calls must reach `function` in persistent arrays.
        Results and temporaries stay valid until another captured function runs.

        Args:
            function: Computes through this backend's operations and views only.
            separate_arena: If True, allocate temporaries from a second arena. Results then stay valid until another
                function captured with `separate_arena=True` runs.
            inference_only: If True, `function` changes no weight. What it derives from weights alone, such as packed
                panels, is then cached until a function without this flag runs or `invalidate_weight_cache` is called.
        """

    def invalidate_weight_cache(self, weights: Array) -> None:  # noqa: B027
        """Declare that the persistent array `weights` holds weights and has just been written to."""

    def execution_context(self) -> contextlib.AbstractContextManager[None]:
        """Return the context that a pass must run in if it is not captured."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def use_precision(self, name: Precision) -> Iterator[None]:
        """With "bf16", matmuls and convolutions in the block may round their operands. Accumulation stays float32."""
        yield

    def python(self, function: Callable[[], tuple[Array | None, ...]]) -> tuple[Array | None, ...]:
        """Call `function`, which may use arrays directly, now and at the same point of every replay.

        Returns:
            The results of `function`, in arrays that keep their addresses across replays.
        """
        return function()

    def loop(self, body: Callable[..., None], *sequences: Array, reverse: bool = False) -> None:
        """Run `body(*(sequence[t] for sequence in sequences))` for each step t. A backend may record one step only.

        Args:
            body: Writes its results to its arguments, and treats each of the N rows independently, because it may
                receive any range of them. It computes through views and this backend's operations other than `python`,
                `check_values` and `loop`. Any other array that it reads, such as a weight, must not change in the loop.
            sequences: Arrays of shape (T, …, N, C). One of shape (1, …, N, C) is passed to every step, and so can
                carry a value from step to step. Sequences that overlap in memory must have the same stride along T.
            reverse: If True, t runs from T - 1 down to 0.
        """
        steps = range(count_loop_steps(sequences))
        for t in reversed(steps) if reverse else steps:
            body(*(sequence[t % len(sequence)] for sequence in sequences))

    def check_values(self, is_invalid: ElementwiseFunction, values: Array, get_message: Callable[[], str]) -> None:
        """Validate `values` in every step.

        Raises:
            InputError: With `get_message()`, if `is_invalid` is true for any element. A GPU defers the error to the
                next `read_scalars` or `to_numpy`.
        """

        def check() -> tuple[()]:
            if is_invalid(values).any():
                raise InputError(get_message())
            return ()

        self.python(check)

    def synchronize(self) -> None:  # noqa: B027
        """Block until all queued work is complete."""

    # Elementwise operations and reductions

    @abstractmethod
    def map(self, function: ElementwiseFunction, *operands: Array, out: Array | tuple[Array | None, ...] = None) -> Any:
        """Compute `function(*operands)` in one pass over memory.

        Args:
            function: Returns one result or a tuple. Its Python floats are run-time arguments of the compiled loop, so
                a new value compiles nothing.
            operands: Arrays that broadcast together.
            out: The destination of each result, which may be an operand. None allocates it.

        Returns:
            An array, or a tuple of arrays if `function` returns a tuple.
        """

    @abstractmethod
    def reduce(self, reduction: Reduction, function: ElementwiseFunction, *operands: Array, axes: Sequence[int]) -> Any:
        """Reduce each result of `function(*operands)` over `axes`, without storing it.

        Returns:
            An array, or a tuple of arrays if `function` returns a tuple. `axes` are kept with size 1.
        """

    @abstractmethod
    def copy(self, source: Array, out: Array) -> Array:
        """Broadcast `source` into `out`, and return `out`."""

    def fill(self, out: Array, value: float) -> Array:
        """Set every element of `out` to `value`, and return `out`."""
        return self.copy(self.constant(value), out)

    def sum(self, array: Array, axes: Sequence[int], out: Array = None) -> Array:
        """Sum over `axes`, which are kept with size 1. `out` may have any shape of the same size."""
        total = self.reduce("add", lambda value: value, array, axes=axes)
        if out is None:
            return total
        return self.copy(self.reshape(total, out.shape), out)

    def sum_to(self, array: Array, shape: Shape) -> Array:
        """Compute the gradient of broadcasting: sum over the axes that `shape` lacks or has with size 1."""
        aligned_shape = (1,) * (array.ndim - len(shape)) + shape
        axes = [axis for axis, size in enumerate(aligned_shape) if size != array.shape[axis]]
        return self.reshape(self.sum(array, axes) if axes else array, shape)

    @abstractmethod
    def reshape(self, array: Array, shape: Shape) -> Array:
        """Return a view if the memory order allows one, and otherwise a copy."""

    # Matrix multiplication and convolution

    @abstractmethod
    def matmul(self, a: Array, b: Array, bias: Array = None, out: Array = None) -> Array:
        """Compute a @ b + bias. Operands may have any strides, so a transposed view costs no copy.

        Args:
            a: (…, M, K).
            b: (…, K, N), or a result of `pack_matrix`. The leading axes of `a` and `b` broadcast.
            bias: (N,), optional.
            out: (…, M, N), optional.
        """

    def _allocate_matmul_output(self, a: Array, b: Array, out: Array) -> Array:
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"matmul needs equal inner dimensions; got a.shape={a.shape}, b.shape={b.shape}")
        if out is not None:
            return out
        return self.empty((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def pack_matrix(self, b: Array) -> Any:
        """Convert the matrix `b` to the backend's layout once, for use as the right operand of many matmuls."""
        return b

    @abstractmethod
    def conv2d(self, x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
        """x (N, C, H, W), weight (F, C / groups, KH, KW), bias (F,) -> (N, F, OH, OW)."""

    @abstractmethod
    def conv2d_input_gradient(self, dy: Array, weight: Array, window: Window, size: Pair) -> Array:
        """dy (N, F, OH, OW) -> dx (N, C, H, W) for `size` (H, W). This is also a transposed convolution."""

    @abstractmethod
    def conv2d_weight_gradient(self, x: Array, dy: Array, window: Window, out: Array) -> None:
        """x (N, C, H, W), dy (N, F, OH, OW) -> out (F, C / groups, KH, KW), which is overwritten."""

    # Pooling, indexing and loss

    @abstractmethod
    def max_pool(self, x: Array, window: Window, return_indices: bool) -> tuple[Array, Any]:
        """Return each window's maximum, and with `return_indices` its position in a backend-specific form."""

    @abstractmethod
    def max_pool_gradient(self, dy: Array, argmax_indices: Any, window: Window, size: Pair) -> Array:
        """Scatter `dy` to the `argmax_indices` from `max_pool`, in an input of `size` (H, W)."""

    @abstractmethod
    def take_rows(self, table: Array, indices: Array) -> Array:
        """Gather `table[indices]`. `indices` are floats, whose range the caller has checked."""

    @abstractmethod
    def add_rows(self, table: Array, indices: Array, rows: Array) -> None:
        """Scatter-add in place: `table[indices] += rows`, where repeated indices accumulate."""

    @abstractmethod
    def cross_entropy(
        self, logits: Array, labels: Array, smoothing: float, loss_weights: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """Compute softmax cross-entropy, accuracy and the gradient together.

        Args:
            logits: (N, K).
            labels: (N,) class indices, as floats.
            smoothing: The label smoothing, from 0 to 1.
            loss_weights: (N,), or None to skip the gradient.

        Returns:
            The loss of each row (N,); 1 where a row's argmax is its label and otherwise 0 (N,); and the gradient of
            Σ loss_weights · loss with respect to `logits` (N, K).
        """


def count_loop_steps(sequences: Sequence[Array]) -> int:
    """Return T for the arguments of `Backend.loop`. Raise a ValueError if two lengths differ and neither is 1."""
    (step_count,) = np.broadcast_shapes(*(len(sequence) for sequence in sequences))
    return step_count


class LazyMap(NamedTuple):
    """An unevaluated `Backend.map`, which another operation fuses into its own pass over memory."""

    function: ElementwiseFunction
    operands: Sequence[Array]


class FusedConvolutions(Protocol):
    """A convolution fused with the max pooling and the elementwise layers that follow it.

    `pool` must be a tiling window. The operands of a `LazyMap` are shaped like the output, or (1, F, 1, 1).
    """

    def forward(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        window: Window,
        pool: Window | None,
        epilogue: LazyMap | None,
        return_indices: bool,
    ) -> tuple[Array, Any]:
        """Return `epilogue.function(max_pool(conv2d(x)), *epilogue.operands)` and the pooling's argmax indices."""

    def backward(
        self,
        x: Array,
        weight: Array,
        window: Window,
        pool: Window | None,
        argmax_indices: Any,
        dy: Array | LazyMap,
        dweight: Array | None,
        dbias: Array | None,
        needs_dx: bool,
        dx_addend: Array | None = None,
    ) -> Array | None:
        """Fill `dweight` and `dbias`, and return the gradient of `x` plus `dx_addend` if `needs_dx`.

        `dy` is the gradient of the pooled convolution. If it is a `LazyMap`, its first operand has the output's shape.
        """


class PythonCallback:
    """A `Backend.python` call inside a captured function. Constructing it makes the first call.

    Captured operations hold addresses, so every replay copies the new results into the arrays of the first.
    """

    def __init__(self, function: Callable[[], tuple[Array | None, ...]], xp: Any) -> None:
        self._function = function
        self._xp = xp
        self.results = tuple(None if result is None else xp.array(result, np.float32) for result in function())

    def __call__(self) -> None:
        for buffer, result in zip(self.results, self._function(), strict=True):
            if buffer is not None:
                buffer[...] = self._xp.asarray(result)

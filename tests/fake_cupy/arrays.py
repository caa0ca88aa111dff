"""The fake GPU's arrays."""

import ctypes
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.fake_cupy.device import Device

# The part of CuPy that mlcli may use. Methods and functions map to their allowed keywords.
ATTRIBUTES = ("T", "dtype", "flags", "itemsize", "mT", "nbytes", "ndim", "shape", "size", "strides")
METHODS = {
    **dict.fromkeys(("all", "any", "argmax", "max", "mean", "min"), ("axis", "keepdims")),
    **dict.fromkeys(("cumsum", "squeeze", "take"), ("axis",)),
    **dict.fromkeys(("reshape", "swapaxes", "transpose"), ()),
    "astype": ("copy",),
    "copy": ("order",),
    "sum": ("axis", "dtype", "keepdims"),
}
FUNCTIONS = {
    **dict.fromkeys(("broadcast_to", "may_share_memory", "moveaxis", "shape", "where"), ()),
    "lib.stride_tricks.as_strided": (),
    "take_along_axis": ("axis",),
    "add.at": (),
}
UFUNCS = (
    *("absolute", "add", "bitwise_and", "bitwise_or", "bitwise_xor", "divide", "equal", "exp", "expm1", "greater"),
    *("invert", "isfinite", "less", "log", "log1p", "matmul", "maximum", "minimum", "multiply", "negative"),
    *("not_equal", "right_shift", "rint", "sign", "sqrt", "square", "subtract", "tanh"),
)

ignore_float_errors = np.errstate(all="ignore")


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"
    __hash__ = None

    def __init__(self, values):
        self.values = np.asarray(values)
        if self.values.base is None:
            Device.require_memory(self.values.nbytes)

    def __getattr__(self, name):
        if name in ("T", "mT"):
            return ndarray(getattr(self.values, name))
        if name in ATTRIBUTES:
            return getattr(self.values, name)
        if name in METHODS:
            return wrap_function(getattr(self.values, name), METHODS[name])
        if name in ("item", "tolist"):
            return getattr(self.download(), name)
        raise AttributeError(f"ndarray.{name} is not listed in the fake. Check that CuPy has it, and add it.")

    @property
    def data(self):
        def copy_to_host_async(address, size):
            Device.assert_not_capturing()
            assert self.values.nbytes == size
            ctypes.memmove(address, self.values.ctypes.data, size)

        return SimpleNamespace(ptr=self.values.ctypes.data, copy_to_host_async=copy_to_host_async)

    def take(self, indices, axis):
        return compute_on_device(lambda: self.values.take(unwrap(indices, allow_host=True), axis, mode="wrap"))

    def set(self, host_array):
        assert (host_array.shape, host_array.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        self.values[...] = asarray(host_array).values

    def download(self):
        Device.stream.synchronize()
        return self.values.copy(order="C")

    def __array__(self, *_, **__):
        raise TypeError("a device array was used as a host array")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        assert ufunc.__name__ in UFUNCS and method == "__call__" and options.keys() <= {"dtype"}, (ufunc, method)
        assert not any(isinstance(operand, list | tuple) for operand in inputs), "CuPy rejects a list as an operand"
        if out is None:
            return compute_on_device(lambda: ufunc(*unwrap(inputs), **options, order="C"))
        Device.enqueue(ignore_float_errors(lambda: ufunc(*unwrap(inputs), **options, out=unwrap(out))))
        return out[0]

    def __array_function__(self, function, _types, arguments, options):
        assert function.__name__ in FUNCTIONS, f"{function.__name__} is not listed in the fake"
        return wrap_function(function, FUNCTIONS[function.__name__])(*arguments, **options)

    def convert_index(self, index):
        """As in CuPy, index arrays may be on the host and wrap around, and a boolean mask synchronizes."""
        items = unwrap(index if isinstance(index, tuple) else (index,), allow_host=True)
        if any(isinstance(item, np.ndarray) and item.dtype == bool for item in items):
            Device.stream.synchronize()
        if all(isinstance(item, np.ndarray) and item.dtype.kind == "i" for item in items):
            return tuple(item % size for item, size in zip(items, self.shape, strict=False))
        if all(isinstance(item, int) for item in items):
            return (*items, ...)  # a 0-d view instead of a scalar
        return items

    def __getitem__(self, index):
        return compute_on_device(lambda: self.values[self.convert_index(index)])

    def __setitem__(self, index, value):
        assert not isinstance(value, list | tuple), "CuPy rejects assigning a list"
        Device.enqueue(lambda: self.values.__setitem__(self.convert_index(index), unwrap(value)))

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self.download())

    def __int__(self):
        return int(self.download())


def unwrap(value, allow_host=False):
    """Replace device arrays, also inside lists and tuples, by the NumPy arrays behind them."""
    if isinstance(value, list | tuple):
        return type(value)(unwrap(item, allow_host) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("a host array was combined with a device array")
    return value.values if isinstance(value, ndarray) else value


def compute_on_device(compute):
    """During capture, a view is valid at once, and any other result is poisoned until its graph is launched."""
    compute = ignore_float_errors(compute)
    result = compute()
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if not Device.stream.is_capturing():
        return ndarray(result)
    is_view = compute().__array_interface__["data"] == result.__array_interface__["data"]
    if is_view:
        return ndarray(result)
    deferred = ndarray(np.full_like(result, np.nan if result.dtype.kind == "f" else 0))
    Device.enqueue(lambda: np.copyto(deferred.values, compute()))
    return deferred


def wrap_function(function, allowed_keywords=()):
    def call(*arguments, **options):
        assert options.keys() <= set(allowed_keywords), f"{[*options]} is not listed for {function.__name__}"
        return compute_on_device(lambda: function(*unwrap(arguments), **options))

    return call


def empty(element_count, dtype):
    """Allocate through the current allocator, and poison the memory with NaN."""
    byte_count = element_count * np.dtype(dtype).itemsize
    Device.require_memory(byte_count)
    memory = Device.allocator(byte_count)
    address = memory.ptr
    memory.__array_interface__ = {"data": (address, False), "shape": (element_count,), "typestr": np.dtype(dtype).str}
    if Device.stream.is_capturing():
        Device.enqueue(lambda: ctypes.memset(address, 0xFF, byte_count))
    else:
        ctypes.memset(address, 0xFF, byte_count)
    return ndarray(np.asarray(memory))


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return compute_on_device(lambda: np.asarray(values.values, dtype))
    Device.assert_not_capturing()
    array = ndarray(np.array(values, dtype))
    Device.uploaded_bytes += array.nbytes
    return array


def add_at(table, indices, rows):
    Device.enqueue(lambda: np.add.at(table.values, table.convert_index(indices), unwrap(rows)))

"""Parameter storage: all values in one flat buffer, and all gradients in another."""

import fnmatch
import itertools
import math
import zlib
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from mlcli.backends import Backend
from mlcli.errors import InputError, Location, suggest_names
from mlcli.layers.base import Parameter
from mlcli.utils import memory
from mlcli.utils.shapes import Array, view_in_order

_ALIGNMENT = 16  # in floats, so that each parameter starts on a cache line
_BUFFERS_PER_PARAMETER = 4  # in training: the value, the gradient and Adam's two moments
_MAX_NAMES_IN_MESSAGE = 10
_IGNORED_PYTORCH_SUFFIX = ".num_batches_tracked"  # a batchnorm buffer that mlcli does not use


def select_parameters(parameter_names: Collection[str], prefixes: Iterable[str], location: Location | None) -> set[str]:
    """Return the parameter names under `prefixes`, each of which names a parameter, a layer or a container.

    A prefix with `*` is a shell-style pattern, as in `*.bias`.

    Raises:
        InputError: If a prefix matches no parameter.
    """
    selected_names = set()
    for prefix in prefixes:
        matches = {name for name in parameter_names if name == prefix or name.startswith(f"{prefix}.")}
        if "*" in prefix:
            matches.update(fnmatch.filter(parameter_names, prefix), fnmatch.filter(parameter_names, f"{prefix}.*"))
        if not matches:
            hint = suggest_names(prefix, _list_layer_paths(parameter_names))
            raise InputError(f"No layer with parameters is named '{prefix}'. {hint}", location)
        selected_names |= matches
    return selected_names


def _list_layer_paths(parameter_names: Iterable[str]) -> list[str]:
    """List the top-level container and the layer of each parameter, without duplicates."""
    paths = []
    for name in parameter_names:
        top_level_name, _, _ = name.partition(".")
        layer_path, _, _ = name.rpartition(".")
        paths += [top_level_name, layer_path]
    return list(dict.fromkeys(paths))


class ParameterStore:
    """Allocates and initializes the parameters of a graph.

    The learned parameters come first in the buffer, and the running statistics after them.

    Attributes:
        declarations: The declaration of each parameter, by name.
        flat_parameters: `flat_values`, followed by `flat_statistics`.
        flat_values: The learned parameters, as one 1-D array with alignment padding.
        flat_gradients: Their gradients, with the same layout.
        flat_statistics: The parameters that are not learned, as one 1-D array.
        values: A view of each parameter, with its logical shape.
        gradients: A view of each learned parameter's gradient.
    """

    def __init__(self, declarations: Mapping[str, Parameter], ops: Backend, seed: int) -> None:
        self.declarations = declarations
        self._ops = ops
        self._spans: dict[str, slice] = {}
        learned_names = [name for name, parameter in declarations.items() if parameter.learned]
        statistic_names = [name for name, parameter in declarations.items() if not parameter.learned]
        learned_size = self._assign_spans(learned_names, offset=0)
        total_size = self._assign_spans(statistic_names, offset=learned_size)

        largest_name = max(declarations, key=lambda name: math.prod(declarations[name].shape), default="")
        byte_count = total_size * ops.dtype.itemsize * _BUFFERS_PER_PARAMETER
        memory.require_memory(byte_count, "The model", f"Make {largest_name} smaller.")

        buffer = ops.persistent((total_size,))
        self.flat_parameters = buffer
        self.flat_values = buffer[:learned_size]
        self.flat_statistics = buffer[learned_size:]
        self.flat_gradients = ops.persistent((learned_size,))
        self.values = self.get_views(buffer)
        self.gradients = self.get_views(self.flat_gradients)
        for name, parameter in declarations.items():
            # Seeding by name keeps a parameter's initial values the same when other layers are added.
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            self.write_array(name, parameter.init.create_array(rng, parameter.shape), self.values[name])

    def _assign_spans(self, names: Iterable[str], offset: int) -> int:
        """Lay out `names` consecutively from `offset`, and return the aligned offset after them."""
        for name in names:
            size = math.prod(self.declarations[name].shape)
            self._spans[name] = slice(offset, offset + size)
            offset += (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        return offset

    def get_views(self, flat: Array) -> dict[str, Array]:
        """Return a view of each parameter that lies within `flat`, a buffer with the store's layout."""
        return {
            name: view_in_order(flat[self._spans[name]], parameter.shape, parameter.order)
            for name, parameter in self.declarations.items()
            if self._spans[name].stop <= len(flat)
        }

    def get_spans(self, names: Collection[str]) -> list[slice]:
        """Return the fewest slices of the flat buffers that cover the learned parameters in `names` and no others."""
        merged_spans = []
        for is_selected, adjacent_names in itertools.groupby(self.gradients, key=lambda name: name in names):
            if is_selected:
                adjacent_spans = [self._spans[name] for name in adjacent_names]
                merged_spans.append(slice(adjacent_spans[0].start, adjacent_spans[-1].stop))
        return merged_spans

    def export_arrays(self, views: Mapping[str, Array]) -> dict[str, np.ndarray]:
        """Copy parameter views to host arrays with PyTorch's shapes and element order."""
        arrays = {}
        for name, view in views.items():
            logical_view = view
            if channels := self.declarations[name].flattened_channels:
                # (units, H · W, C) -> (units, C, H · W)
                logical_view = view.reshape(len(view), -1, channels).swapaxes(1, 2)
            arrays[name] = self._ops.to_numpy(logical_view).reshape(view.shape)
        return arrays

    def write_array(self, name: str, array: np.ndarray, view: Array) -> None:
        """Copy a host array into a view of the parameter `name`. This is the inverse of `export_arrays`."""
        if channels := self.declarations[name].flattened_channels:
            # (units, C, H · W) -> (units, H · W, C)
            array = array.reshape(len(array), channels, -1).swapaxes(1, 2).reshape(array.shape)
        self._ops.write(view, array)
        self._ops.invalidate_weight_cache(self.flat_values)

    def load_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Set every parameter from a state dict.

        Raises:
            InputError: If a name is unknown or missing, or a shape differs. No parameter is changed then.
        """
        try:
            host_arrays = {str(name): np.asarray(array, self._ops.dtype) for name, array in arrays.items()}
        except AttributeError, TypeError, ValueError:
            raise InputError("Weights must be a mapping from names to arrays of numbers.") from None
        self._check_names_and_shapes(host_arrays)
        for name in self.declarations:
            self.write_array(name, host_arrays[name], self.values[name])

    def _check_names_and_shapes(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if name in self.declarations:
                expected_shape = self.declarations[name].shape
                if array.shape != expected_shape:
                    raise InputError(f"'{name}' is {expected_shape} in the model, but {array.shape} in the weights.")
            elif not name.endswith(_IGNORED_PYTORCH_SUFFIX):
                raise InputError(f"The model has no parameter '{name}'. {suggest_names(name, self.declarations)}")
        missing_names = [name for name in self.declarations if name not in arrays]
        if missing_names:
            listed_names = ", ".join(missing_names[:_MAX_NAMES_IN_MESSAGE])
            if len(missing_names) > _MAX_NAMES_IN_MESSAGE:
                listed_names += f" and {len(missing_names) - _MAX_NAMES_IN_MESSAGE:,} more"
            raise InputError(f"Parameters are missing from the weights: {listed_names}.")

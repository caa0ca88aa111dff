"""Capturing a function's GPU work as CUDA graphs, each of which replays with one launch."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mlcli.backends.allocator import FirstFitAllocator, Lease
from mlcli.backends.base import PythonCallback
from mlcli.utils.shapes import Array

_MIN_BLOCK_BYTES = 32 << 20
_ALIGNMENT_BYTES = 512


class DeviceArena:
    """The memory of graphs' temporaries. A graph holds raw addresses, so no block returns to CuPy's pool."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self.allocator = FirstFitAllocator(functools.partial(_allocate_block, cupy), _MIN_BLOCK_BYTES, growth=0.25)

    def allocate(self, size: int) -> Any:
        """The allocator hook for `cupy.cuda.using_allocator`."""
        block, offset, release = self.allocator.allocate(math.ceil(size / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES)
        memory = self._cupy.cuda.UnownedMemory(block.ptr + offset, size, Lease(block, release), block.device_id)
        return self._cupy.cuda.MemoryPointer(memory, 0)


def _allocate_block(cupy: Any, size: int) -> Any:
    with cupy.cuda.Stream.null:  # CuPy's pool has a free list for each stream
        return cupy.get_default_memory_pool().malloc(size)


@dataclass
class GraphSequence:
    """What a replay runs: graph launches, and between them the Python callbacks that cannot be captured."""

    segments: list[Callable[[], object]] = field(default_factory=list)
    retained_arrays: list[Array] = field(default_factory=list)  # constants whose addresses the graphs hold


class GraphCapturer:
    """Captures on a stream of its own, where nothing executes. All execution is ordered on the default stream."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._main_arena = DeviceArena(cupy)
        self._separate_arena = DeviceArena(cupy)
        self._sequence: GraphSequence | None = None  # the one being captured

    def capture[Result](self, function: Callable[[], Result], separate_arena: bool) -> tuple[GraphSequence, Result]:
        """Capture `function`, and execute its work once."""
        arena = self._separate_arena if separate_arena else self._main_arena
        if not separate_arena:  # results of earlier captures need not outlive this call
            arena.allocator.release_all()
        sequence = GraphSequence()
        with self._stream, self._cupy.cuda.using_allocator(arena.allocate):
            self._sequence = sequence
            self._stream.begin_capture()
            try:
                result = function()
                self._end_and_launch_graph(sequence)
            except BaseException:
                with contextlib.suppress(self._cupy.cuda.runtime.CUDARuntimeError):  # already ended, or invalidated
                    self._stream.end_capture()
                raise
            finally:
                self._sequence = None
        return sequence, result

    def create_outside_graph(self, create_array: Callable[[], Array]) -> Array:
        """Call `create_array` once, now. Replays do not initialize the array again."""
        sequence = self._sequence
        if sequence is None:
            return create_array()
        with self._suspend_capture():
            array = create_array()
        sequence.retained_arrays.append(array)
        return array

    def run_on_host(self, function: Callable[[], None]) -> None:
        """Call `function` now and in every replay. It must not use the GPU, and so does not split the graph."""
        function()
        if self._sequence:
            self._sequence.segments.append(function)

    def run_python(self, function: Callable[[], Any]) -> Any:
        """Implements `Backend.python`: ends the current graph, calls `function`, and begins the next graph."""
        sequence = self._sequence
        if sequence is None:
            return function()
        self._end_and_launch_graph(sequence)
        with self._suspend_capture():
            callback = PythonCallback(function, self._cupy)
        sequence.segments.append(callback)
        self._stream.begin_capture()
        return callback.results

    def _end_and_launch_graph(self, sequence: GraphSequence) -> None:
        launch = functools.partial(self._stream.end_capture().launch, self._cupy.cuda.Stream.null)
        sequence.segments.append(launch)
        launch()

    @contextlib.contextmanager
    def _suspend_capture(self) -> Iterator[None]:
        cupy = self._cupy
        sequence = self._sequence
        self._sequence = None
        try:
            with cupy.cuda.Stream.null, cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
                yield
        finally:
            self._sequence = sequence


class CapturedGraphs[Result]:
    """Captures a function on the first call, and replays its graphs on later ones."""

    def __init__(self, capturer: GraphCapturer, function: Callable[[], Result], separate_arena: bool) -> None:
        self._capture = functools.partial(capturer.capture, function, separate_arena)
        self._sequence: GraphSequence | None = None

    def __call__(self) -> Result:
        if self._sequence is None:
            self._sequence, self._result = self._capture()
        else:
            for segment in self._sequence.segments:
                segment()
        return self._result

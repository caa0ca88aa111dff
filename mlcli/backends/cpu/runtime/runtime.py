"""The interface between the planners in `ops` and execution: allocation, running phases, and the weight cache."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from mlcli.backends.base import PythonCallback
from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.runtime.arena import Arena, allocate_aligned, get_memory_owner
from mlcli.backends.cpu.runtime.capture import ArenaGroup, CommandBuffer
from mlcli.backends.cpu.runtime.thread_pool import Job, Phase, PhaseBlock, extract_commands
from mlcli.utils.shapes import Shape, view_in_order

Allocator = Callable[[Shape, Sequence[int]], np.ndarray]  # (shape, axis_order) -> uninitialized float32 array

_MIN_CYCLES_PER_THREAD = 4000  # for less work, dispatching it to another core costs more than it saves
_MIN_CYCLES_PER_EXTRA_CHUNK = 5_000_000  # shorter chunks lose measurably to their cold scratch memory
_MAX_CHUNKS_PER_THREAD = 4


class _WeightCacheEntry(NamedTuple):
    command_buffer: CommandBuffer  # recomputes `result` in place
    result: Any


class CpuRuntime:
    """Allocates temporaries and runs kernel calls for one backend, and records them while a capture is active.

    Attributes:
        thread_count: The maximum number of threads in a phase.
        use_bf16: Whether GEMMs may round their operands to bf16.
        command_buffer: The command buffer that is being recorded, or None outside a capture.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.use_bf16 = False
        self.command_buffer: CommandBuffer | None = None
        self._planned_phases: list[Phase] | None = None  # within `plan_phases`
        # Each thread index has its own arena, so reused scratch memory is still in that thread's cache.
        self._arenas: dict[tuple[ArenaGroup, int | None], Arena] = collections.defaultdict(Arena)
        self._constant_owners: dict[int, object] = {}  # by id: the memory of weights and of weight cache entries
        self._weight_cache: dict[Hashable, _WeightCacheEntry] = {}
        self._is_weight_cache_stale = False

    # Memory

    def empty(
        self,
        shape: Shape,
        axis_order: Sequence[int] | None = None,
        dtype: npt.DTypeLike = np.float32,
        thread_index: int | None = None,
    ) -> np.ndarray:
        """Allocate an uninitialized array. Only kernels may write to it, because a replay repeats nothing else.

        Args:
            axis_order: The axes from the largest stride to the smallest. The default is row-major.
            thread_index: The index of the chunk that uses the array, if it is scratch memory.
        """
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        if self.command_buffer is None:
            buffer = allocate_aligned(byte_count)
        elif self.command_buffer.arena_group is None:  # the array is part of a weight cache entry
            buffer = allocate_aligned(byte_count)
            self.mark_constant(buffer)
        else:
            arena_index = None if thread_index is None else thread_index % self.thread_count
            buffer = self._arenas[self.command_buffer.arena_group, arena_index].allocate(byte_count)
        return view_in_order(buffer.view(dtype), shape, axis_order)

    def release_arenas(self, arena_group: ArenaGroup) -> None:
        """Let the next capture reuse all memory of `arena_group`, including the results of earlier captures."""
        for (group, _), arena in self._arenas.items():
            if group == arena_group:
                arena.release_all()

    # Execution

    def choose_thread_count(self, cycles: float, max_chunk_count: int) -> int:
        """Return how many threads to use for about `cycles` of work that splits into at most `max_chunk_count`."""
        return max(1, min(self.thread_count, max_chunk_count, int(cycles // _MIN_CYCLES_PER_THREAD)))

    def choose_chunk_count(self, thread_count: int, cycles: float, max_chunk_count: int) -> int:
        """Return a multiple of `thread_count`, so that in long work a fast core can take chunks from a slow one.

        Args:
            max_chunk_count: Up to this count, the work that every chunk repeats, such as packing, is negligible.
        """
        if thread_count == 1:
            return 1
        chunk_limit = min(max_chunk_count, int(cycles // _MIN_CYCLES_PER_EXTRA_CHUNK))
        return thread_count * max(1, min(_MAX_CHUNKS_PER_THREAD, chunk_limit // thread_count))

    def run(self, *phase: Sequence[KernelCall]) -> None:
        """Run one phase, and record it if a capture is active. Each argument is a chunk, which any thread may run."""
        if not any(phase):
            return
        if self._planned_phases is None:
            self.run_phases([phase], repeat_count=1)
        else:
            self._planned_phases.append(phase)

    def run_phases(self, phases: Sequence[Phase], repeat_count: int) -> None:
        """Run the sequence `phases` `repeat_count` times, and record that if a capture is active."""
        block = PhaseBlock([extract_commands(phase) for phase in phases], repeat_count)
        Job([block], self.thread_count).run()
        if self.command_buffer is not None:
            self.command_buffer.add_phases(phases, repeat_count)

    def plan_phases(self, function: Callable[[], object], thread_count: int) -> list[Phase]:
        """Call `function`, and return the phases of its operations on `thread_count` threads without running them."""
        phases: list[Phase] = []
        previous_thread_count = self.thread_count
        self.thread_count = thread_count
        self._planned_phases = phases
        try:
            function()
        finally:
            self.thread_count = previous_thread_count
            self._planned_phases = None
        return phases

    def is_recording(self) -> bool:
        """Return whether operations are being recorded, so that only kernel calls can implement them."""
        return self.command_buffer is not None or self._planned_phases is not None

    def run_python(self, function: Callable[[], Any]) -> Any:
        """Call `function` now and in every replay. It returns a tuple whose elements are arrays or None."""
        if self.command_buffer is None:
            return function()
        with self._use_command_buffer(None):
            callback = PythonCallback(function, np)
        self.command_buffer.add_callback(callback)
        return callback.results

    def record[Result](self, command_buffer: CommandBuffer, function: Callable[[], Result]) -> Result:
        """Call `function`, and record the phases that it runs in `command_buffer`."""
        with self._use_command_buffer(command_buffer):
            result = function()
        command_buffer.end_segment()
        return result

    @contextlib.contextmanager
    def _use_command_buffer(self, command_buffer: CommandBuffer | None) -> Iterator[None]:
        previous = self.command_buffer
        previous_phases = self._planned_phases
        self.command_buffer = command_buffer
        self._planned_phases = None  # a loop body may fill the weight cache, which must happen before the loop
        try:
            yield
        finally:
            self.command_buffer = previous
            self._planned_phases = previous_phases

    # The weight cache holds arrays that depend only on weights, such as packed panels, across inference calls.

    def mark_constant(self, array: np.ndarray) -> None:
        """Declare that the allocation behind `array` does not change during inference."""
        owner = get_memory_owner(array)
        self._constant_owners[id(owner)] = owner

    def is_constant(self, array: np.ndarray) -> bool:
        """Return whether an inference-only capture is active and `array` is marked constant."""
        if self.command_buffer is None or not self.command_buffer.inference_only:
            return False
        return id(get_memory_owner(array)) in self._constant_owners

    def memoize[Result](self, purpose: Hashable, source: np.ndarray, compute: Callable[[], Result]) -> Result:
        """Return `compute()`. If `source` is constant, its kernel calls are replayed only after the weights change.

        Args:
            purpose: Distinguishes different computations on the same `source`.
            source: The only array that `compute` reads.
        """
        if not self.is_constant(source):
            return compute()
        key = (purpose, source.ctypes.data, source.shape, source.strides)
        if key not in self._weight_cache:
            command_buffer = CommandBuffer(self.thread_count, arena_group=None)
            result = self.record(command_buffer, compute)
            self._weight_cache[key] = _WeightCacheEntry(command_buffer, result)
        return self._weight_cache[key].result

    def invalidate_weight_cache(self) -> None:
        self._is_weight_cache_stale = True

    def refresh_weight_cache(self) -> None:
        """If the cache is stale, recompute its entries in insertion order, because one may depend on an earlier one."""
        if self._is_weight_cache_stale:
            for entry in self._weight_cache.values():
                entry.command_buffer.replay()
            self._is_weight_cache_stale = False


class ThreadScratch:
    """One chunk's named scratch buffers for one operation. A name maps to the same memory, which stays in cache.

    Attributes:
        content_keys: For a buffer name, a key of what it was last initialized with, so that planners can skip a refill.
    """

    def __init__(self, runtime: CpuRuntime, thread_index: int) -> None:
        self.runtime = runtime
        self.thread_index = thread_index
        self.content_keys: dict[str, Hashable] = {}
        self._buffers: dict[str, np.ndarray] = {}

    def get_buffer(self, name: str, shape: Shape, axis_order: Sequence[int] | None = None) -> np.ndarray:
        """Return the float32 buffer `name` viewed as `shape`. A buffer that is too small is replaced."""
        element_count = math.prod(shape)
        if name not in self._buffers or self._buffers[name].size < element_count:
            self._buffers[name] = self.runtime.empty((element_count,), thread_index=self.thread_index)
        return view_in_order(self._buffers[name][:element_count], shape, axis_order)

    def get_allocator(self, name: str) -> Allocator:
        """Return an allocator that always returns the buffer `name`."""
        return functools.partial(self.get_buffer, name)

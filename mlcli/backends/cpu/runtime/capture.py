"""Capture and replay, as in CUDA graphs: a function's kernel calls are recorded once and replayed without Python."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal

from mlcli.backends.cpu.runtime.arena import get_memory_owner
from mlcli.backends.cpu.runtime.thread_pool import Job, Phase, PhaseBlock, extract_commands

if TYPE_CHECKING:
    from mlcli.backends.cpu.runtime.runtime import CpuRuntime

# Command buffers of the same group reuse the same memory, so each overwrites the others' temporaries and results.
ArenaGroup = Literal["default", "separate"]


class CommandBuffer:
    """A recorded sequence of phases, and of Python callbacks for the operations that cannot be recorded.

    Args:
        thread_count: The maximum number of threads that replay it.
        arena_group: The arenas from which its temporaries are allocated. If None, each has a dedicated allocation.
        inference_only: Whether its commands leave the weights unchanged.
    """

    def __init__(self, thread_count: int, arena_group: ArenaGroup | None, inference_only: bool = False) -> None:
        self._thread_count = thread_count
        self.arena_group = arena_group
        self.inference_only = inference_only
        self._segments: list[Callable[[], object]] = []  # each is a callback, or one native call for several phases
        self._pending_blocks: list[PhaseBlock] = []
        self._memory_owners: dict[int, object] = {}  # by id; they keep the addresses in the commands valid

    def add_phases(self, phases: Sequence[Phase], repeat_count: int) -> None:
        commands = [extract_commands(phase) for phase in phases]
        if repeat_count == 1 and self._pending_blocks and self._pending_blocks[-1].repeat_count == 1:
            self._pending_blocks[-1].phases.extend(commands)
        else:
            self._pending_blocks.append(PhaseBlock(commands, repeat_count))
        for call in (call for phase in phases for chunk in phase for call in chunk):
            for owner in map(get_memory_owner, call.arrays):
                self._memory_owners[id(owner)] = owner

    def add_callback(self, callback: Callable[[], object]) -> None:
        self.end_segment()
        self._segments.append(callback)

    def end_segment(self) -> None:
        """Encode the pending phases, which makes them part of `replay`."""
        if self._pending_blocks:
            self._segments.append(Job(self._pending_blocks, self._thread_count).run)
            self._pending_blocks = []

    def replay(self) -> None:
        for run_segment in self._segments:
            run_segment()


class CapturedFunction[Result]:
    """Runs and records `function` on the first call. Later calls replay the commands and return the same arrays.

    See `Backend.capture` for the contract and for the meaning of `separate_arena` and `inference_only`.
    """

    def __init__(
        self,
        runtime: CpuRuntime,
        function: Callable[[], Result],
        separate_arena: bool = False,
        inference_only: bool = False,
    ) -> None:
        self._runtime = runtime
        self._function = function
        self._arena_group: ArenaGroup = "separate" if separate_arena else "default"
        self._inference_only = inference_only
        self._command_buffer: CommandBuffer | None = None

    def __call__(self) -> Result:
        if self._inference_only:
            self._runtime.refresh_weight_cache()
        else:
            self._runtime.invalidate_weight_cache()

        if self._command_buffer is None:
            if self._arena_group == "default":  # the separate arena holds a forward pass until its backward pass
                self._runtime.release_arenas(self._arena_group)
            command_buffer = CommandBuffer(self._runtime.thread_count, self._arena_group, self._inference_only)
            self._result = self._runtime.record(command_buffer, self._function)
            self._command_buffer = command_buffer
        else:
            self._command_buffer.replay()
        return self._result

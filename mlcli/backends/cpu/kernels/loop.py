"""The kernel that repeats recorded kernel calls on consecutive steps of their operands."""

from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer
from mlcli.backends.cpu.kernels.scheduler import run_command, to_pointer


@Kernel
def run_loop_steps(
    commands: Pointer, command_count: int, relocations: Pointer, relocation_count: int,
    step_index: Pointer, step_count: int, steps_per_call: int,
) -> None:  # fmt: skip
    """Run `commands` for the next `steps_per_call` of `step_count` steps. After the last step, rewind to the first.

    Args:
        relocations: Rows of (the address of a pointer that the commands read, its increment in bytes for each step).
        step_index: One element, which holds the position between calls.
    """
    for _ in range(steps_per_call):
        for command_index in range(command_count):
            run_command(commands, command_index)
        next_step_index = (step_index[0] + 1) % step_count
        for i in range(relocation_count):
            to_pointer(relocations[2 * i])[0] += (next_step_index - step_index[0]) * relocations[2 * i + 1]
        step_index[0] = next_step_index

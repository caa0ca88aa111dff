"""The native scheduler of the thread pool: work stealing over fixed chunks, with no leader thread.

A job is a sequence of phases, a phase is a set of independent chunks, and a chunk is a list of commands. The chunks of
a phase are divided among one queue for each thread. A thread runs its own queue, whose data is in its cache, and then
steals from the others. A phase starts when every queue has completed the previous one, which each thread detects by
itself. So only a thread that is in the middle of a chunk can delay the others.

Phase numbers keep increasing from job to job. A thread that was descheduled for a long time therefore fails to claim
a chunk, and a thread reads a job's memory only while it holds a claim.

Threads synchronize through the control block, an int64 array: a header, followed by the queues. Within a job, a queue's
cache lines are written only by its own thread, unless a chunk is stolen.
"""

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import I32, I64, Value, call_intrinsic
from mlcli.backends.cpu.jit.kernel import COMMAND_LENGTH, Kernel
from mlcli.backends.cpu.jit.language import Int64Pointer, Pointer, intrinsic
from mlcli.backends.cpu.jit.target import IS_X86
from mlcli.backends.cpu.jit.vectors import offset_pointer

QUEUE_LENGTH = 32  # int64 fields of a queue or of the header. Fields from 16 are in another pair of cache lines.

# The fields of the header.
SHUTDOWN_FLAG = 0
YIELD_FUNCTION = 1  # the address of `sched_yield` or its equivalent
_JOB_LIMITS = 2  # the job's last phase · _PHASE_SCALE + its queue count, in one field so that it is read atomically
JOB_ADDRESS = 16
_START_PHASE = 17

# The fields of a queue.
_CLAIM = 0  # its current phase · _PHASE_SCALE - the number of unclaimed chunks
_UNFINISHED_COUNT = 1  # of the chunks of its current phase
_CHUNK_STOP = 2  # the index after the last chunk of its current phase
_COMPLETED_PHASE = 16  # it has no work left up to this phase; all threads poll this field

# The fields of a job. Chunk i is `commands[chunk_offsets[i] : chunk_offsets[i + 1]]`, and chunk 0 must be empty. Each
# row of the phase table is (index of the first chunk, chunk count).
_QUEUE_COUNT, _PHASE_COUNT, _PHASE_TABLE, _CHUNK_OFFSETS, _COMMANDS = range(5)

_PHASE_SCALE = 1 << 16  # exceeds the queue count, and the number of chunks in a queue
_MXCSR_FTZ_DAZ = 0x8040  # x86's flush-to-zero and denormals-are-zero bits; denormals are up to 100 times slower
_SPINS_PER_MICROSECOND = 30 if IS_X86 else 300
_STEAL_DELAY_SPINS = _SPINS_PER_MICROSECOND  # so that in a balanced phase, no thread touches another's claims
_RECENT_STEAL_PHASES = 8  # for this long after a steal, a thread is assumed to be descheduled, and the delay is skipped
# On a busy core, a yield costs a time slice. A job can end without a worker, but not without the main thread.
_WORKER_SPINS_PER_YIELD = 8 * _SPINS_PER_MICROSECOND
_MAIN_SPINS_PER_YIELD = 200 * _SPINS_PER_MICROSECOND
_IDLE_SPIN_LIMIT = 1500 * _SPINS_PER_MICROSECOND  # longer than Python takes between two steps


@Kernel
def run_scheduler(control_block: Pointer, thread_index: int) -> None:
    """On thread 0, run the job at `JOB_ADDRESS`. On the others, take part in all jobs until idle for a while."""
    queues = control_block + QUEUE_LENGTH

    def fill_queue(queue: Pointer, phase: int, chunk_start: int, chunk_stop: int) -> None:
        """Publish the chunks of `phase` in a queue that has no work before it."""
        queue[_UNFINISHED_COUNT] = chunk_stop - chunk_start
        queue[_CHUNK_STOP] = chunk_stop
        _store_release(queue + _CLAIM, phase * _PHASE_SCALE - (chunk_stop - chunk_start))
        _store_release(queue + _COMPLETED_PHASE, phase - 1)

    def start_job(job: Pointer) -> None:
        """Give each queue the empty chunk, in an extra phase. Finishing it advances the queue to its first work."""
        start_phase = control_block[_JOB_LIMITS] // _PHASE_SCALE + 1
        control_block[_START_PHASE] = start_phase
        for queue_index in range(job[_QUEUE_COUNT]):
            fill_queue(queues + queue_index * QUEUE_LENGTH, start_phase, 0, 1)
        last_phase = start_phase + job[_PHASE_COUNT]
        _store_release(control_block + _JOB_LIMITS, last_phase * _PHASE_SCALE + job[_QUEUE_COUNT])

    def advance_queue(job: Pointer, queue: Pointer, queue_index: int, phase: int) -> None:
        """Move a queue that has finished `phase` to the next phase in which it has chunks."""
        phase_table = to_pointer(job[_PHASE_TABLE])
        start_phase = control_block[_START_PHASE]
        row = phase - start_phase
        while row < job[_PHASE_COUNT] and phase_table[2 * row + 1] <= queue_index:
            row += 1
        if row == job[_PHASE_COUNT]:
            _store_release(queue + _COMPLETED_PHASE, start_phase + row)
        else:  # the queues take equal consecutive shares, of at least one chunk
            share_total = max(phase_table[2 * row + 1], job[_QUEUE_COUNT])
            chunk_start = phase_table[2 * row] + queue_index * share_total // job[_QUEUE_COUNT]
            chunk_stop = phase_table[2 * row] + (queue_index + 1) * share_total // job[_QUEUE_COUNT]
            fill_queue(queue, start_phase + row + 1, chunk_start, chunk_stop)

    def try_run_chunk(queue_index: int, phase: int) -> bool:
        """Claim and run the next chunk that a queue has in `phase`. Return False if there is none."""
        queue = queues + queue_index * QUEUE_LENGTH
        claim = _load_acquire(queue + _CLAIM)
        unclaimed_count = phase * _PHASE_SCALE - claim
        if not (0 < unclaimed_count < _PHASE_SCALE and _compare_and_swap(queue + _CLAIM, claim, claim + 1)):
            return False
        job = to_pointer(control_block[JOB_ADDRESS])
        offsets = to_pointer(job[_CHUNK_OFFSETS]) + (queue[_CHUNK_STOP] - unclaimed_count)
        for command_index in range(offsets[0], offsets[1]):
            run_command(to_pointer(job[_COMMANDS]), command_index)
        if _decrement(queue + _UNFINISHED_COUNT) == 0:
            advance_queue(job, queue, queue_index, phase)
        return True

    saved_float_mode = _enable_flush_to_zero()
    if thread_index == 0:
        start_job(to_pointer(control_block[JOB_ADDRESS]))
    spins_per_yield = _MAIN_SPINS_PER_YIELD if thread_index == 0 else _WORKER_SPINS_PER_YIELD
    previous_phase = 0
    last_steal_phase = 0
    spin_count = 0  # since the phase began or this thread finished a chunk
    while True:
        last_phase, queue_count = divmod(_load_acquire(control_block + _JOB_LIMITS), _PHASE_SCALE)
        phase = last_phase + 1
        if thread_index < queue_count:
            for queue_index in range(queue_count):
                phase = min(phase, _load_acquire(queues + (queue_index * QUEUE_LENGTH + _COMPLETED_PHASE)) + 1)
            if phase != previous_phase:
                previous_phase = phase
                spin_count = 0

        if phase <= last_phase:
            may_steal = spin_count >= _STEAL_DELAY_SPINS or phase - last_steal_phase <= _RECENT_STEAL_PHASES
            has_run_chunk = False
            for distance in range(queue_count if may_steal else 1):
                has_run_chunk = try_run_chunk((thread_index + distance) % queue_count, phase)
                if has_run_chunk:
                    last_steal_phase = phase if distance > 0 else last_steal_phase
                    break
            if has_run_chunk:
                spin_count = 0
                continue
        elif thread_index == 0 or spin_count >= _IDLE_SPIN_LIMIT or _load_acquire(control_block + SHUTDOWN_FLAG):
            break
        spin_count += 1
        _pause()
        if spin_count % spins_per_yield == 0:  # the awaited thread may need this core
            _call_function(control_block[YIELD_FUNCTION])
    _set_float_mode(saved_float_mode)


@intrinsic
def run_command(builder: ir.IRBuilder, commands: Pointer, command_index: int) -> None:
    # All 21 arguments are passed as int64. In every 64-bit C calling convention, the callee ignores the extra ones.
    command = offset_pointer(builder, commands, builder.mul(command_index, I64(COMMAND_LENGTH)))
    kernel_address, *arguments = (builder.load(offset_pointer(builder, command, i)) for i in range(COMMAND_LENGTH))
    kernel_type = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(kernel_address, kernel_type.as_pointer()), arguments)


@intrinsic
def to_pointer(builder: ir.IRBuilder, address: int) -> Int64Pointer:
    return builder.inttoptr(address, I64.as_pointer())


@intrinsic
def _load_acquire(builder: ir.IRBuilder, pointer: Pointer) -> int:
    return builder.load_atomic(pointer, "acquire", 8)


@intrinsic
def _store_release(builder: ir.IRBuilder, pointer: Pointer, value: int) -> None:
    builder.store_atomic(value, pointer, "release", 8)


@intrinsic
def _compare_and_swap(builder: ir.IRBuilder, pointer: Pointer, expected: int, desired: int) -> bool:
    return builder.extract_value(builder.cmpxchg(pointer, expected, desired, "acq_rel", "acquire"), 1)


@intrinsic
def _decrement(builder: ir.IRBuilder, pointer: Pointer) -> int:
    """Atomically subtract 1, and return the new value."""
    return builder.sub(builder.atomic_rmw("sub", pointer, I64(1), "acq_rel"), I64(1))


@intrinsic
def _pause(builder: ir.IRBuilder) -> None:
    if IS_X86:
        call_intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())


@intrinsic
def _call_function(builder: ir.IRBuilder, address: int) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(I32, []).as_pointer()), [])


@intrinsic
def _enable_flush_to_zero(builder: ir.IRBuilder) -> int:
    """Treat denormals as zero on this thread, and return the previous floating-point mode."""
    float_mode = _access_mxcsr(builder, "stmxcsr", I64(0))
    _access_mxcsr(builder, "ldmxcsr", builder.or_(float_mode, I64(_MXCSR_FTZ_DAZ)))
    return float_mode


@intrinsic
def _set_float_mode(builder: ir.IRBuilder, float_mode: int) -> None:
    _access_mxcsr(builder, "ldmxcsr", float_mode)


def _access_mxcsr(builder: ir.IRBuilder, instruction: str, value: Value) -> Value:
    """Read ("stmxcsr") or write ("ldmxcsr") x86's floating-point control register. On other CPUs, do nothing."""
    stack_slot = builder.alloca(I32)  # both instructions take a memory operand
    builder.store(builder.trunc(value, I32), stack_slot)
    if IS_X86:
        call_intrinsic(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), stack_slot)
    return builder.zext(builder.load(stack_slot), I64)

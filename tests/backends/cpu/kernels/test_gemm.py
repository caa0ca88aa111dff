"""The machine code of the GEMM micro-kernel, so that a new LLVM cannot slow it down unnoticed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

UNROLL = 4
LOOP_OVERHEAD = 3  # increment, compare, branch
X86 = "x86_64-unknown-linux-gnu"
ARM = "aarch64-unknown-linux-gnu"


def find_unrolled_loop(assembly):
    """Return the instructions of the basic block with the most FMAs."""
    blocks = []
    for block in re.split(r"^(?:\.LBB\w+:|(?:#|//) %bb\.\d+:).*$", assembly, flags=re.MULTILINE):
        instructions = re.findall(r"^\t([a-z].*)$", block, flags=re.MULTILINE)
        branch_indices = [index for index, text in enumerate(instructions) if re.match(r"j|b\.|cbn?z", text)]
        blocks.append(instructions[: branch_indices[0] + 1] if branch_indices else instructions)
    return max(blocks, key=count_fmas)


def count_fmas(instructions):
    return sum(instruction.startswith(("vfmadd", "fmla")) for instruction in instructions)


@pytest.mark.parametrize(
    ("triple", "cpu_name", "lanes", "mr", "nr_vectors"),
    [
        (X86, "znver3", 8, 6, 2),
        (X86, "znver3", 8, 4, 3),
        (X86, "skylake", 8, 6, 2),
        (X86, "znver5", 16, 6, 4),
        (ARM, "neoverse-n1", 4, 6, 4),
    ],
)
def test_inner_loop_has_no_spill_and_no_surplus_instruction(triple, cpu_name, lanes, mr, nr_vectors):
    script = Path(__file__).with_name("emit_gemm_assembly.py")
    command = [sys.executable, script, triple, cpu_name, *map(str, (lanes, mr, nr_vectors))]
    loop = find_unrolled_loop(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)

    fmas_per_step = mr * nr_vectors
    loads_per_step = mr + nr_vectors + 1  # A, B and the k offset
    assert count_fmas(loop) == UNROLL * fmas_per_step
    assert len(loop) <= UNROLL * (fmas_per_step + loads_per_step + 1) + LOOP_OVERHEAD, "\n".join(loop)
    assert not [instruction for instruction in loop if re.search(r"%rsp|\bsp\b|Spill|Reload", instruction)]

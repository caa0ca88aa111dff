"""Software prefetching at an even rate, for compute-bound kernels. `ops/prefetch.py` builds the address tables."""

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import I64, Value
from mlcli.backends.cpu.jit import vectors
from mlcli.backends.cpu.jit.control_flow import loop_while
from mlcli.backends.cpu.jit.language import Pointer, intrinsic
from mlcli.backends.cpu.jit.target import CACHE_LINE_BYTES
from mlcli.backends.cpu.jit.vectors import I8, offset_pointer

PREFETCH_SPAN_BYTES = 512  # prefetched at each address

_ADDRESS_BYTES = 8


@intrinsic
def create_prefetcher(builder: ir.IRBuilder, addresses: Pointer, span_count: int, point_count: int) -> Pointer:
    """Return the state for spreading `span_count` addresses evenly over `point_count` prefetch points."""
    prefetcher = vectors.allocate_vectors(builder, 2)  # at least four int64 fields
    fields = builder.bitcast(prefetcher, I64.as_pointer())
    credit = I64(-1)
    for index, value in enumerate([builder.ptrtoint(addresses, I64), span_count, point_count, credit]):
        builder.store(value, offset_pointer(builder, fields, index))
    return prefetcher


def emit_prefetch_point(builder: ir.IRBuilder, prefetcher: Value) -> None:
    """Prefetch this point's share of the spans, which `credit` tracks as in Bresenham's line algorithm."""
    fields = builder.bitcast(prefetcher, I64.as_pointer())
    next_address, span_count, point_count, credit = (offset_pointer(builder, fields, index) for index in range(4))
    builder.store(builder.add(builder.load(credit), builder.load(span_count)), credit)
    with loop_while(builder, lambda: builder.icmp_signed(">=", builder.load(credit), I64(0))):
        address = builder.load(builder.inttoptr(builder.load(next_address), I64.as_pointer()))
        for offset in range(0, PREFETCH_SPAN_BYTES, CACHE_LINE_BYTES):
            vectors.prefetch(builder, offset_pointer(builder, builder.inttoptr(address, I8.as_pointer()), offset))
        builder.store(builder.add(builder.load(next_address), I64(_ADDRESS_BYTES)), next_address)
        builder.store(builder.sub(builder.load(credit), builder.load(point_count)), credit)


run_prefetch_point = intrinsic(emit_prefetch_point)

"""The transforms of Winograd convolution, which computes the outputs of a 6 × 6 input patch x with 36 multiplications:

    y = Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A

F(4 × 4, 3 × 3) thus replaces 144 multiplications, and F(2 × 2, 5 × 5) replaces 100. Each transform is M p Mᵀ for a
patch p and a constant matrix M, and its gradient is the same with Mᵀ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import I64, Value
from mlcli.backends.cpu.jit import vectors
from mlcli.backends.cpu.jit.control_flow import Variable
from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, Specialization, intrinsic
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.jit.vectors import ZERO_VECTOR, offset_pointer
from mlcli.backends.cpu.kernels.simd import emit_elementwise

PATCH_SIZE = 6  # α in the literature
OUT_OF_BOUNDS = -(2**61)  # an entry of an offset table: the element reads as zero and is not written

# The finite interpolation points; the sixth is infinity. They give far less rounding error than the usual ±1 and ±2.
_INTERPOLATION_POINTS = (0, 0.625, -0.625, 1.5, -1.5)

Operand = Literal["input", "filter", "output"]


@dataclass(frozen=True)
class TransformSpec(Specialization):
    operand: Operand  # selects M: Bᵀ for the input, G for the filter, A for the output
    spatial_size: int  # the side of a patch in the spatial domain
    to_winograd: bool  # if True, from the spatial to the Winograd domain with M; otherwise back, with Mᵀ
    accumulate: bool = False  # to the spatial domain: add to the destination, because patches overlap
    add_bias: bool = False  # to the spatial domain: add the bias
    has_partial_vector: bool = False  # the channel count is not a multiple of LANES


@Kernel
def transform_patches(
    spec: TransformSpec,
    spatial: Pointer, row_offsets: Pointer, column_offsets: Pointer, spare_row: Pointer,
    transformed: Pointer, patch_stride: int, point_stride: int,
    bias: Pointer,
    patch_row_count: int, patch_column_count: int, channels: int,
) -> None:  # fmt: skip
    """Transform a grid of patches between the two domains, vectorized over channels.

    Element (p, q) of patch (i, j) is `spatial[row_offsets[i, p] + column_offsets[j, q] + channel]`, where both tables
    have `PATCH_SIZE` columns. `transformed` has shape (36, patch count, channels padded to full vectors).
    `spare_row` replaces each row that is out of bounds, so it must hold zeros if `spatial` is the source.
    """
    for i in range(patch_row_count):
        for j in range(patch_column_count):
            points = transformed + (i * patch_column_count + j) * patch_stride
            for channel in range(0, channels, LANES):
                _transform_patch(
                    spec,
                    spatial + channel, row_offsets + i * PATCH_SIZE, column_offsets + j * PATCH_SIZE, spare_row,
                    points + channel, point_stride,
                    bias + channel, channels - channel,
                )  # fmt: skip


@intrinsic
def _transform_patch(
    builder: ir.IRBuilder,
    spec: TransformSpec,
    spatial: Pointer,
    row_offsets: Pointer,
    column_offsets: Pointer,
    spare_row: Pointer,
    points: Pointer,
    point_stride: int,
    bias: Pointer,
    lane_count: int,
) -> None:
    """Emit the unrolled transform of one patch. It is separable, and skips the columns that are out of bounds."""
    matrix = _build_transform_matrix(spec.operand, spec.spatial_size)
    if not spec.to_winograd:
        matrix = matrix.T
    spatial_lane_count = lane_count if spec.has_partial_vector else None

    rows = []
    for p in range(spec.spatial_size):
        offset = vectors.load_invariant(builder, row_offsets, p)
        is_out_of_bounds = builder.icmp_signed("<", offset, I64(0))
        rows.append(builder.select(is_out_of_bounds, spare_row, offset_pointer(builder, spatial, offset)))

    def get_column(q: int) -> tuple[Value, list[Value]]:
        """Return whether column `q` of the spatial patch is in bounds, and the pointers to its elements."""
        offset = builder.load(offset_pointer(builder, column_offsets, q))
        return builder.icmp_signed(">=", offset, I64(0)), [offset_pointer(builder, row, offset) for row in rows]

    next_point_row = Variable(builder, points)

    def take_point_row() -> list[Value]:
        """Return the pointers to the next six points. Pinning stops LLVM from keeping all 36 on the stack."""
        first = vectors.pin_to_register(builder, next_point_row.get())
        *row, end = (offset_pointer(builder, first, builder.mul(point_stride, I64(q))) for q in range(PATCH_SIZE + 1))
        next_point_row.set(end)
        return row

    # The result of the first pass, (6, spatial_size) vectors. Pinning keeps it in this aligned buffer, not in spills.
    buffer = vectors.pin_to_register(builder, vectors.allocate_vectors(builder, PATCH_SIZE * spec.spatial_size))
    slots = [
        [offset_pointer(builder, buffer, (p * spec.spatial_size + q) * LANES) for q in range(spec.spatial_size)]
        for p in range(PATCH_SIZE)
    ]

    def transform(sources: Sequence[Value], source_lane_count: Value | None = None) -> list[Value]:
        values = [vectors.load(builder, source, source_lane_count) for source in sources]
        return emit_elementwise(builder, lambda *inputs: tuple(_compute_dot(row, inputs) for row in matrix), values)

    def store_all(destinations: Sequence[Value], values: Sequence[Value]) -> None:
        for destination, value in zip(destinations, values, strict=True):
            vectors.store(builder, destination, value)

    if spec.to_winograd:
        for q, column_slots in enumerate(zip(*slots, strict=True)):
            is_in_bounds, column = get_column(q)
            with builder.if_else(is_in_bounds, likely=True) as (in_bounds, out_of_bounds):
                with in_bounds:
                    store_all(column_slots, transform(column, spatial_lane_count))
                with out_of_bounds:
                    store_all(column_slots, [ZERO_VECTOR] * PATCH_SIZE)
        for row_slots in slots:
            store_all(take_point_row(), transform(row_slots))
        return

    for row_slots in slots:
        store_all(row_slots, transform(take_point_row()))
    for q, column_slots in enumerate(zip(*slots, strict=True)):
        is_in_bounds, column = get_column(q)
        with builder.if_then(is_in_bounds, likely=True):
            for destination, value in zip(column, transform(column_slots), strict=True):
                if spec.accumulate or spec.add_bias:
                    addend = vectors.load(builder, destination if spec.accumulate else bias, spatial_lane_count)
                    value = builder.fadd(value, addend)
                vectors.store(builder, destination, value, spatial_lane_count)


def _build_transform_matrix(operand: Operand, spatial_size: int) -> np.ndarray:
    """Return Bᵀ, G or A, of shape (PATCH_SIZE, spatial_size), by the Toom-Cook construction."""
    points = _INTERPOLATION_POINTS
    # Unnormalized Lagrange basis: polynomial i is zero at every point except point i.
    basis = [np.poly(np.delete(points, i)) for i in range(len(points))]
    if operand == "input":
        finite_rows = [np.append(0, polynomial)[::-1] for polynomial in basis]
        return np.array([*finite_rows, np.poly(points)[::-1]])
    infinity_row = np.eye(spatial_size)[-1]
    vandermonde = np.vstack([np.vander(points, spatial_size, increasing=True), infinity_row])
    if operand == "output":
        return vandermonde
    normalizers = np.append(list(map(np.polyval, basis, points, strict=True)), 1)
    return vandermonde / normalizers[:, None]


class _Term(NamedTuple):
    coefficient: float
    value: Value


def _compute_dot(coefficients: np.ndarray, values: tuple[Value, ...]) -> Value:
    """Return Σ coefficients[i] · values[i], arranged so that the points ±x yield common subexpressions."""
    terms = {
        i: _Term(float(coefficient), values[i])
        for i, coefficient in enumerate(coefficients)
        if abs(coefficient) > 1e-12
    }
    # In Mᵀ, columns (1, 2) and (3, 4) belong to ±x: add or subtract their values before scaling.
    for i in (1, 3):
        if i in terms and i + 1 in terms and abs(terms[i].coefficient) == abs(terms[i + 1].coefficient):
            coefficient = terms[i].coefficient
            has_same_sign = terms.pop(i + 1).coefficient == coefficient
            combined = values[i] + values[i + 1] if has_same_sign else values[i] - values[i + 1]
            terms[i] = _Term(coefficient, combined)
    # In M, the rows of ±x differ only in the sign of their odd terms: compute them as even ± odd.
    even_terms = [term for i, term in terms.items() if i % 2 == 0]
    odd_terms = [term for i, term in terms.items() if i % 2 == 1]
    if not (even_terms and odd_terms):
        return _sum_terms(even_terms + odd_terms)
    if odd_terms[-1].coefficient < 0:
        negated_terms = [_Term(-term.coefficient, term.value) for term in odd_terms]
        return _sum_terms(even_terms) - _sum_terms(negated_terms)
    return _sum_terms(even_terms) + _sum_terms(odd_terms)


def _sum_terms(terms: list[_Term]) -> Value:
    """Sum the unscaled terms first, so that each scaled term after them is one fused multiply-add."""
    unscaled = [term.value for term in terms if term.coefficient == 1]
    scaled = [term.coefficient * term.value for term in terms if term.coefficient != 1]
    first, *others = unscaled + scaled
    return sum(others, first)

"""One `mma.sync`: 16 rows by 8 columns by 32 bytes of K."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32
from cutlass.cute.arch import inline_ptx

from cutegemm.dsl.ptx import vector
from cutegemm.dsl.warp_spec import WarpSpec

TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float4_e2m1fn_x2": "e2m1",
}
# By the bits of a value, and the values that share a scale.
SCALED_KINDS = {
    (8, 32): ("mxf8f6f4", "1X", "ue8m0"),
    (4, 32): ("mxf4", "2X", "ue8m0"),
    (4, 16): ("mxf4nvf4", "4X", "ue4m3"),
}
E8M0_ONES = 0x7F7F7F7F


class Scales(NamedTuple):
    """Where a block-scaled MMA finds one operand's scales."""

    word: Int32
    byte: int
    lanes: int  # which lane of each four holds them; for the left operand, which two


def mma(
    spec: WarpSpec, left: Sequence[Int32], right: Sequence[Int32], total: Sequence[Any],
    scales: Sequence[Scales] = (),
) -> list[Any]:  # fmt: skip
    """`total + left @ right`, from four registers of the left and two of the right."""
    if spec.unit_scales:
        scales = [Scales(Int32(E8M0_ONES), 0, 0)] * 2
    return _issue(_opcode(spec, bool(scales)), left, right, total, scales)


def mma_of_halves(
    dtype: str, left: Sequence[Int32], right: Sequence[Int32], total: Sequence[Float32]
) -> list[Float32]:
    """The same for two operands in BF16 or FP16, where there is no `WarpSpec`."""
    opcode = f"mma.sync.aligned.m16n8k16.row.col.f32.{TYPES[dtype]}.{TYPES[dtype]}.f32"
    return _issue(opcode, left, right, total)


def _issue(
    opcode: str, left: Sequence[Int32], right: Sequence[Int32], total: Sequence[Any],
    scales: Sequence[Scales] = (),
) -> list[Any]:  # fmt: skip
    inputs = [*left, *right, *total]
    operands = [vector("w", 0, len(total)), vector("r", 0, 4), vector("r", 4, 2)]
    operands.append(vector("r", 6, len(total)))
    for word, byte, lanes in scales:
        operands += [vector("r", len(inputs), 1), f"{{{byte}, {lanes}}}"]
        inputs.append(word)
    code = f"{opcode} {', '.join(operands)};"
    results = [type(x) for x in total]
    return list(
        inline_ptx(code, write_only_types=results, read_only_args=inputs, has_side_effects=False)
    )


def _opcode(spec: WarpSpec, scaled: bool) -> str:
    right = TYPES[spec.right.dtype]
    left = right if spec.expands else TYPES[spec.left.dtype]
    total = "s32" if right == "s8" else "f16" if spec.half_sums else "f32"
    start = f"mma.sync.aligned.m16n8k{256 // spec.right.bits}.row.col"
    types = f"{total}.{left}.{right}.{total}"
    if not scaled:
        return f"{start}.{types}"
    kind, count, dtype = SCALED_KINDS[spec.right.bits, spec.word_k // 4 if spec.mma_scales else 32]
    return f"{start}.kind::{kind}.block_scale.scale_vec::{count}.{types}.{dtype}"
